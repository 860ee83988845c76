"""A Study is the runs that one report covers, grouped into arms. The runs may still be in progress."""

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from grpo.config.idle import idle_settings
from grpo.config.keys import is_marked
from grpo.config.plugins import Plugin
from grpo.config.schema import Config
from grpo.config.yaml_text import read_yaml
from grpo.errors import InputError
from grpo.runs.folder import WARM_UP, as_config, comparable, read_facts
from grpo.runs.logs import Rows, read_rows, split_key
from grpo.runs.secrets import find_secrets
from rewards.marks import Mark

MANIFEST = "ablation.json"  # lists the runs of an ablation
BETA = "algorithm.kl.beta"
LONGEST_NAME = 60  # of an arm, in characters
# What `train` holds in a supervised run repeats `supervised`, and it samples only to evaluate.
NOT_SUPERVISED = re.compile(r"train\.(steps|prompts_per_step|learning_rate|schedule)|rollout\..*|supervised\.weight")


@dataclass(eq=False)
class Run:
    folder: Path
    label: str  # its path, as it is shown
    seed: int = 0
    status: str = "not started"  # or finished, failed, interrupted, or unfinished: in progress or killed
    error: str | None = None
    config: Config | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    metrics: Rows = field(default_factory=list)
    evaluations: Rows = field(default_factory=list)  # from step 0
    before_warm_up: dict[str, Any] = field(default_factory=dict)  # the evaluation that is logged at a negative step

    @property
    def is_supervised(self) -> bool:
        """Whether `grpo sft` made it. The `train` section of its config then describes the supervised steps."""
        return bool(self.facts.get("supervised"))

    @property
    def control(self) -> str | None:
        return self.config.control if self.config else None

    @property
    def is_blind(self) -> bool:
        """Whether it is trained on a control's reward."""
        return bool(self.config and self.config.reward_control)

    @property
    def fork_at(self) -> int:
        """The steps up to this one are another run's, as in an ablation with `fork_at`. Without a fork it is 0."""
        return self.facts.get("fork", {}).get("step", 0)

    @property
    def planned_steps(self) -> int | None:
        """With train.passes they follow from the number of training prompts, which run.json has."""
        if not self.config or (self.config.train.passes and "training_prompts" not in self.facts):
            return None
        return self.config.train.steps_for(self.facts.get("training_prompts", 0))

    @property
    def early_end(self) -> int | None:
        """The last step of a run that finished before its planned end, as when its curriculum left too few prompts."""
        ended_early = self.status == "finished" and self.facts["model_step"] < (self.planned_steps or 0)
        return self.facts["model_step"] if ended_early else None


@dataclass(eq=False)
class Arm:
    name: str
    baseline: str | None
    grid: dict[str, Any] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    ablation: Path | None = None

    @property
    def control(self) -> str | None:
        return self.config.control if self.config else None

    @property
    def is_supervised(self) -> bool:
        return any(run.is_supervised for run in self.runs)

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "finished"]

    @property
    def counted(self) -> list[Run]:
        """The runs that the arm's means are taken over: the finished ones, or until there is one, those in progress."""
        return self.finished or [r for r in self.runs if r.status != "failed" and (r.metrics or r.evaluations)]

    @property
    def config(self) -> Config | None:
        return next((run.config for run in self.counted + self.runs if run.config), None)


@dataclass(eq=False)
class Study:
    name: str
    arms: list[Arm]

    @property
    def runs(self) -> list[Run]:
        return [run for arm in self.arms for run in arm.runs]

    @property
    def forks(self) -> list[int]:
        return sorted({run.fork_at for run in self.runs} - {0})

    @property
    def configs(self) -> dict[str, Config]:
        return {arm.name: arm.config for arm in self.arms if arm.config}


def read_study(paths: Sequence[Path]) -> Study:
    """Each path is a run or an ablation."""
    paths = list({path.resolve(): path for path in paths}.values())
    for path in paths:
        if not any((path / name).is_file() for name in ("run.json", MANIFEST)):
            hint = f" For the runs inside it, write {path}/*." if any(path.glob("*/run.json")) else ""
            raise InputError(f"{path} is not a run or an ablation: it has no run.json or {MANIFEST}.{hint}")
    ablations, arms = [path for path in paths if (path / MANIFEST).is_file()], []
    for path in ablations:
        arms += _read_ablation(path, f"{path}/" if len(paths) > 1 else "")
    alone = [read_run(path, str(path)) for path in paths if path not in ablations]
    arms += _group(alone, arms[0].name if arms else None)
    name = read_facts(paths[0] / MANIFEST)["name"] if len(paths) == 1 and ablations else None
    more = ", …" if len(paths) > 3 else ""
    return Study(name or ", ".join(path.resolve().name for path in paths[:3]) + more, arms)


def experiment_settings(config: Config) -> dict[str, Any]:
    """Those of a run that make it the experiment that it is, whatever its seed."""
    settings = {key: value for key, value in comparable(config).items() if not is_marked(key, Mark.NOTHING)}
    del settings["train.seed"]
    for key in ("temperature", "max_new_tokens"):
        if settings[f"eval.{key}"] is None:
            settings[f"eval.{key}"] = settings[f"rollout.{key}"]
    return settings


def effective_settings(config: Config) -> dict[str, Any]:
    idle = idle_settings(config)
    return {key: value for key, value in experiment_settings(config).items() if not lies_under(key, idle)}


def lies_under(key: str, sections: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def uses_beta(config: Config) -> bool:
    """A user's surrogate may hold a KL term of its own, and read β from the settings."""
    return config.algorithm.kl.term != "none" or isinstance(config.algorithm.surrogate, Plugin)


def differences(configs: Mapping[str, Config]) -> dict[str, dict[str, Any]]:
    """Maps each key in which the arms differ to every arm's value for it."""
    settings = {name: experiment_settings(config) for name, config in configs.items()}
    keys = dict.fromkeys(key for values in settings.values() for key in values)
    table = {key: {name: values.get(key) for name, values in settings.items()} for key in keys}
    return {key: row for key, row in table.items() if any(a != b for a in row.values() for b in row.values())}


def controls_of(arm: Arm, arms: Sequence[Arm]) -> list[Arm]:
    """The arm's control of each kind: the one at its point of the grid whose settings are closest to its own."""

    def fits(control: Arm) -> bool:
        is_foreign = arm.ablation and control.ablation and arm.ablation != control.ablation
        return not is_foreign and all(arm.grid.get(key, value) == value for key, value in control.grid.items())

    def distance(control: Arm) -> int:
        return len(differences({each.name: each.config for each in (arm, control) if each.config}))

    fitting = [control for control in arms if control.control and fits(control)]
    kinds = dict.fromkeys(control.control for control in fitting)
    return [min((control for control in fitting if control.control == kind), key=distance) for kind in kinds]


def read_run(folder: Path, label: str) -> Run:
    if not (folder / "run.json").is_file() or not (folder / "config.yaml").is_file():
        return Run(folder, label)
    facts = read_facts(folder / "run.json")
    try:
        settings = read_yaml(folder / "config.yaml")
        config = as_config(find_secrets(as_config(settings)).hide(settings))  # an older one may spell out a key
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None
    metrics, evaluations = (read_rows(folder / name, math.inf) for name in ("metrics.jsonl", "eval.jsonl"))
    before_warm_up = next((row for row in evaluations if row["step"] < 0), {})
    evaluations = [row for row in evaluations if row["step"] >= 0]
    is_evaluated = bool(config.data.eval or config.data.eval_fraction)
    if facts.get("supervised") and config.supervised:
        if folder.resolve().name == WARM_UP and not any(row["step"] for row in evaluations):
            evaluations = []  # the run around it has the evaluation of its result
        config, is_evaluated = config.for_warm_up(), bool(evaluations)
    fork = facts.get("fork", {})
    if fork.get("evaluation") and fork["step"] not in [row["step"] for row in evaluations]:
        evaluations = sorted([*evaluations, fork["evaluation"]], key=lambda row: row["step"])
    if config.reward_control:
        metrics = [row if row["step"] <= fork.get("step", 0) else _without_total(row) for row in metrics]
    status = facts["status"].replace("running", "unfinished")
    cause = facts.get("error")
    measured = evaluations if is_evaluated else metrics
    if status == "finished" and facts.get("model_step") not in [row["step"] for row in measured]:
        status, cause = "failed", "It finished, but its logs have lost its last step."
    return Run(folder, label, config.train.seed, status, cause, config, facts, metrics, evaluations, before_warm_up)


def _without_total(row: dict[str, Any]) -> dict[str, Any]:
    """A control's total is the blind reward, which must not be drawn or compared as the real one."""
    return {key: value for key, value in row.items() if split_key(key)[1] != "reward/mean"}


def _read_ablation(folder: Path, prefix: str) -> list[Arm]:
    arms: dict[str, Arm] = {}
    for entry in read_facts(folder / MANIFEST)["runs"]:
        place, label = folder / entry["path"], prefix + entry["path"]
        try:
            run = read_run(place, label)
        except InputError as damage:
            run = Run(place, label, status="failed", error=str(damage))
        run.seed = entry["seed"]
        if run.status == "finished" and _is_extended(run, entry):
            run.status = "unfinished"
        if entry["error"] and run.status != "finished":
            run.status, run.error = "failed", entry["error"]
        baseline = entry["baseline"] and prefix + entry["baseline"]
        arm = Arm(prefix + entry["arm"], baseline, entry["grid"], ablation=folder)
        arms.setdefault(arm.name, arm).runs.append(run)
    return list(arms.values())


def _is_extended(run: Run, entry: dict[str, Any]) -> bool:
    """Whether the ablation has asked for more steps since the run finished. One that was ended early is complete."""
    return entry["steps"] not in (run.facts.get("model_step"), run.planned_steps)


def _group(runs: list[Run], baseline: str | None) -> list[Arm]:
    """Runs that differ only in their seed make an arm. A repeated seed is no new evidence, and starts another."""
    groups: list[list[Run]] = []
    for run in runs:
        matching = next((group for group in groups if all(_is_another_seed(run, other) for other in group)), None)
        if matching:
            matching.append(run)
        else:
            groups.append([run])
    names = _names(groups)
    first = baseline or next(iter(names), None)
    return [Arm(name, first if name != first else None, runs=group) for name, group in zip(names, groups, strict=True)]


def _is_another_seed(a: Run, b: Run) -> bool:
    if (a.fork_at, a.is_supervised) != (b.fork_at, b.is_supervised):
        return False
    # A run from before thinning is like a later one in which that has no effect.
    settings = [experiment_settings(c) | {"algorithm.thinning": c.thins} for c in (a.config, b.config) if c]
    return len(settings) == 2 and a.seed != b.seed and settings[0] == settings[1]


def _names(groups: list[list[Run]]) -> list[str]:
    """Names arms by the settings in which they differ, if they have several seeds and that is short, or by folder."""
    differing = differences({str(n): group[0].config for n, group in enumerate(groups) if group[0].config})
    if all(group[0].is_supervised for group in groups):
        differing = {key: row for key, row in differing.items() if not NOT_SUPERVISED.fullmatch(key)}
    by_setting = [",".join(f"{key}={row.get(str(n))}" for key, row in differing.items()) for n in range(len(groups))]
    by_folder = [os.path.basename(os.path.abspath(group[0].folder)) + _and_more(group) for group in groups]
    by_path = [group[0].label + _and_more(group) for group in groups]
    choices = [by_folder]
    if any(len(group) > 1 for group in groups) and all(0 < len(name) <= LONGEST_NAME for name in by_setting):
        choices.insert(0, by_setting)
    return next((names for names in choices if len(set(names)) == len(groups)), by_path)


def _and_more(group: list[Run]) -> str:
    return f" and {len(group) - 1} more" if len(group) > 1 else ""
