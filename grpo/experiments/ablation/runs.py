"""An ablation's runs, one for each arm, point of the grid and seed, and the folder whose ablation.json lists them."""

import hashlib
import itertools
import json
import os
import re
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo.config.loading import dotted, overridden, read_settings, validate
from grpo.config.schema import Config
from grpo.errors import InputError, logger
from grpo.experiments.ablation.spec import Overrides, Spec
from grpo.experiments.report.study import BETA, MANIFEST, uses_beta
from grpo.runs.checkpoints import FORMAT_VERSION, Checkpoints
from grpo.runs.files import OutputFolder, new_folder, remove_partial_files, write_text
from grpo.runs.folder import read_facts
from grpo.runs.resume import with_saved_defaults
from grpo.runs.secrets import find_secrets
from rewards.secret_fields import leaves

EVAL_SAMPLES = 4
BASE = "the base before the fork"  # what stands for an arm's name in that run
# These settings are valid only once `eval.samples` is set, so a config is first validated with them turned off.
NEED_EVAL_SAMPLES: dict[str, Any] = {"eval.pass_at": [], "checkpoint.keep_best": None}
# The ablation sets these keys itself. Each has the advice for a spec that sets it.
RESERVED = {"train.seed": "Use `seeds`", "output_dir": "Set it for the whole ablation"}


@dataclass(frozen=True)
class Variant:
    """An arm at one point of the grid. The report treats each as an arm of its own."""

    name: str
    arm: str
    point: Overrides
    given: Overrides  # all that the spec sets for it
    settings: dict[str, Any]


@dataclass(frozen=True)
class PlannedRun:
    arm: str  # a variant's name
    baseline: str | None
    point: Overrides
    config: Config  # without output_dir
    fork_at: int | None = None
    base: "PlannedRun | None" = None  # with `fork_at`, the run that it starts from
    of_arm: str = ""  # the spec's arm, of which this may be one point of the grid

    @property
    def seed(self) -> int:
        return self.config.train.seed

    @property
    def stop_at(self) -> int | None:
        """The base of a fork ends there. For any other run it is None."""
        return None if self.base else self.fork_at

    @property
    def title(self) -> str:
        return f"{self.arm}, seed {self.seed}"

    @property
    def path(self) -> str:
        return f"fork/seed-{self.seed}" if self.stop_at else f"runs/{_folder_name(self.arm)}/seed-{self.seed}"

    def placed_in(self, folder: Path) -> Config:
        """The config with its output_dir and its W&B names, for an ablation in that folder."""
        logging = self.config.logging
        if logging.wandb:
            names = {"group": logging.group or folder.name, "name": logging.name or self.title}
            logging = logging.model_copy(update=names)
        return self.config.model_copy(update={"output_dir": str(folder / self.path), "logging": logging})


def plan_runs(spec: Spec) -> list[PlannedRun]:
    """The runs are ordered by seed, so that an ablation which is stopped early has pairs to compare."""
    base = spec.settings.base
    if isinstance(base, str) and os.path.isfile(file := spec.base_dir("base") / os.path.expanduser(base)):
        base = str(file)
    shared = read_settings(base) if isinstance(base, str) else overridden(base, {}, spec.folder)
    shared = _apply(spec, shared | {"output_dir": None}, "overrides", spec.settings.overrides)
    listed = _listed_arms(spec)
    variants = [variant for arm in spec.settings.all_arms for variant in _variants(spec, arm, shared, listed)]
    if unused := [key for key in spec.settings.grid if not any(key in variant.point for variant in variants)]:
        also = " or has no KL term" if unused[0] == BETA else ""
        raise InputError(
            f"grid.{unused[0]}: every arm sets this key itself{also}, so none would vary. Remove one or the other."
        )
    folders = [_folder_name(variant.name).lower() for variant in variants]
    if clash := [v.name for v, folder in zip(variants, folders, strict=True) if folders.count(folder) > 1]:
        raise InputError(f"arms: {clash[0]!r} and {clash[1]!r} would share a folder on some disks. Rename one.")
    first, fork_at, runs = _validated(variants[0], NEED_EVAL_SAMPLES), spec.settings.fork_at, []
    unchanged = Variant(BASE, BASE, {}, dict(dotted(spec.settings.overrides)), shared)
    for seed in spec.settings.seeds:
        start = PlannedRun(BASE, None, {}, _config(spec, unchanged, first, seed), fork_at) if fork_at else None
        for variant in variants:
            config, baseline = _config(spec, variant, first, seed), _baseline(spec, variant, variants)
            runs.append(PlannedRun(variant.name, baseline, variant.point, config, fork_at, start, variant.arm))
    return runs


def _config(spec: Spec, variant: Variant, first: Config, seed: int) -> Config:
    evaluation = _shared_evaluation(_validated(variant, NEED_EVAL_SAMPLES), first, variant.given)
    # Only some objectives can be thinned, and the arms should not differ in their noise by that.
    whole = {} if "algorithm.thinning" in variant.given else {"algorithm.thinning": False}
    config = _validated(variant, evaluation | whole | {"train.seed": seed})
    if _has_secret_in_name(variant, config):
        raise InputError("grid: a value holds a secret, and values name the folders. Write the secret as ${NAME}.")
    if not spec.output_dir:
        return config
    # A seed that is added to an arm must be trained as the earlier ones were, though a default may have changed.
    place = spec.output_dir / ("fork" if variant.name == BASE else f"runs/{_folder_name(variant.name)}")
    begun = [
        path.parent
        for path in [place / f"seed-{seed}/metrics.jsonl", *sorted(place.glob("seed-*/metrics.jsonl"))]
        if os.path.isfile(path)
    ]
    return with_saved_defaults(config, begun[0]) if begun else config


def _shared_evaluation(config: Config, first: Config, given: Collection[str]) -> dict[str, Any]:
    """Overrides that make an arm evaluate as the first arm does. `given` has the keys that the spec sets for it."""
    settings: dict[str, Any] = {}
    for key in ("temperature", "max_new_tokens"):  # an evaluation would otherwise sample as its own arm does
        found = (getattr(section, key) for section in (config.eval, first.eval, first.rollout))
        settings[f"eval.{key}"] = next(value for value in found if value is not None)
    if any(c.rollout.effective_top_k for c in (config, first)):
        for key in ("top_p", "top_k"):
            own = getattr(config.eval, key)
            settings[f"eval.{key}"] = getattr(first, f"eval_{key}") if own is None else own
    if "samples" not in config.eval.model_fields_set and settings["eval.temperature"]:
        settings["eval.samples"] = EVAL_SAMPLES
    # A run's config.yaml, as a base, spells these two out. Only the spec itself can turn them off.
    if "eval.drift" not in given:
        settings["eval.drift"] = True
    if "algorithm.kl.measure" not in given and config.algorithm.kl.measure == "auto":
        settings["algorithm.kl.measure"] = "estimates"
    return settings


def _has_secret_in_name(variant: Variant, config: Config) -> bool:
    holders = ("rewards", "environment", "data")  # a source of the data may have an environment
    values = [value for key, value in variant.point.items() if key.partition(".")[0] in holders]
    return any(value in find_secrets(config).written.values() for _, value in leaves(values))


def _listed_arms(spec: Spec) -> set[str]:
    """The arms of the ablation that is being resumed."""
    manifest = spec.output_dir / MANIFEST if spec.output_dir else None
    return {run["arm"] for run in read_facts(manifest)["runs"]} if manifest and os.path.isfile(manifest) else set()


def _variants(spec: Spec, arm: str, shared: dict[str, Any], listed: Collection[str]) -> list[Variant]:
    """Without a KL term, β changes nothing, so such a variant is run once for all its values.

    An ablation that has already `listed` one run for each value keeps them, so that a resume trains nothing again.
    """
    own = dict(dotted(spec.settings.all_arms[arm]))
    settings = _apply(spec, shared, f"arms.{arm}", own)
    grid = {key: values for key, values in spec.settings.grid.items() if key not in own}
    for key in (key for key in own | grid if f"overrides.{key}" in spec.from_command_line):
        setter = "arm" if key in own else "grid"
        logger.warning(f"{key} on the command line has no effect on {arm}, as the {setter} sets it.")
    ends = [key.rpartition(".")[2] for key in spec.settings.grid]
    labels = {key: end if ends.count(end) == 1 else key for key, end in zip(spec.settings.grid, ends, strict=True)}

    def at(point: Overrides) -> Variant:
        parts = [f"{labels[key]}={v if isinstance(v, str) else json.dumps(v, default=str)}" for key, v in point.items()]
        given = dict(dotted(spec.settings.overrides)) | own | point
        return Variant(",".join([arm, *parts]), arm, point, given, _apply(spec, settings, "grid", point))

    variants = [at(dict(zip(grid, values, strict=True))) for values in itertools.product(*grid.values())]
    no_term = [v.name for v in variants if BETA in grid and not uses_beta(_validated(v, NEED_EVAL_SAMPLES))]
    if not no_term or any(name in listed for name in no_term):
        return variants
    once = (at({k: x for k, x in v.point.items() if k != BETA}) if v.name in no_term else v for v in variants)
    return list({variant.name: variant for variant in once}.values())


def _apply(spec: Spec, settings: dict[str, Any], place: str, overrides: Overrides) -> dict[str, Any]:
    for key, value in dotted(overrides):
        if key in RESERVED:
            raise InputError(f"{place}: {key} is the ablation's to set. {RESERVED[key]}.")
        try:
            settings = overridden(settings, {key: value}, spec.base_dir(f"{place}.{key}"))
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
    return settings


def describe(arm: str) -> str:
    return arm if arm == BASE else f"the arm {arm}"


def _validated(variant: Variant, more: Overrides) -> Config:
    try:
        return validate(overridden(variant.settings, more, Path.cwd()))
    except InputError as error:
        raise InputError(f"In {describe(variant.name)}:\n{error}") from None


def _baseline(spec: Spec, variant: Variant, variants: list[Variant]) -> str | None:
    """The baseline arm at the same point of the grid. That arm's own variants are compared with its first."""
    ours = [other for other in variants if other.arm == (spec.settings.baseline or variants[0].arm)]
    alike = (
        other for other in ours if all(variant.given.get(key, value) == value for key, value in other.point.items())
    )
    chosen = ours[0] if variant.arm == ours[0].arm else next(alike, ours[0])
    return None if chosen is variant else chosen.name


def _folder_name(name: str) -> str:
    safe = re.sub(r"^[^A-Za-z0-9]|[^A-Za-z0-9_.,=+-]", "_", name)[:80]
    return safe if safe == name else f"{safe}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"


class AblationFolder(OutputFolder):
    kind = "ablation"
    needs_resume = (
        "holds an ablation, which is never overwritten. Choose another, or add --resume to run what it lacks."
    )
    holds_other_files = "is in use, and holds no ablation. Choose another."

    def __init__(self, name: str, path: Path | None, resume: bool) -> None:
        super().__init__(path or Path("runs", f"{name}-DATE").absolute(), bool(path), resume)
        self.name = name
        self._entries: dict[str, dict[str, Any]] = {}
        self._fork_at: int | None = None
        self._writing = threading.Lock()

    def check_fork(self, fork_at: int | None) -> None:
        """Runs that started from different steps cannot be compared, so not even --allow-changes mixes them."""
        earlier = read_facts(self.path / MANIFEST).get("fork_at") if self.existed else fork_at
        if earlier != fork_at and any(any(self.path.glob(f"{runs}/metrics.jsonl")) for runs in ("runs/*/*", "fork/*")):
            raise InputError(
                f"fork_at: {json.dumps(earlier)} in {self.path}, {json.dumps(fork_at)} now. Put that back, or choose "
                "a new output_dir."
            )

    def begin(self, runs: Sequence[PlannedRun], lengths: Sequence[int]) -> None:
        """Creates or takes over the folder, and lists the runs in it. `lengths` has each run's number of steps."""
        if self.existed:
            earlier = {entry["path"] for entry in read_facts(self.path / MANIFEST)["runs"]}
            unlisted = sorted(earlier - {run.path for run in runs})
            if dropped := [path for path in unlisted if (self.path / path).exists()]:
                logger.warning(f"no longer in the spec, so left on disk and out of the report: {', '.join(dropped)}.")
        else:
            self.path = self.path if self.is_named else new_folder(self.path.parent, f"{self.name}-")
            self.create()
        for folder in {self.path, *((self.path / run.path).parent for run in runs)}:
            remove_partial_files(folder)
        self._fork_at = runs[0].fork_at
        for run, steps in zip(runs, lengths, strict=True):
            entry = {"arm": run.arm, "grid": run.point, "baseline": run.baseline, "seed": run.seed, "path": run.path}
            self._entries[run.path] = entry | {"steps": steps, "error": None}
        self._write()

    def remove_checkpoints(self, run: PlannedRun) -> None:
        """The checkpoint of a fork stays, so that an arm which is added later starts from the very same one."""
        checkpoints = Checkpoints(self.path / run.path / "checkpoints")
        if run.stop_at:
            checkpoints.prune(1, [])
        else:
            checkpoints.remove_all()

    def record_failure(self, run: PlannedRun, error: str) -> None:
        """The error goes into ablation.json, because a run can fail before it has a folder of its own."""
        if run.stop_at:  # the base of a fork is not listed, and its arms cannot start
            return
        self._entries[run.path]["error"] = error
        self._write()

    def _write(self) -> None:
        with self._writing:
            content = {"format_version": FORMAT_VERSION, "name": self.name, "runs": list(self._entries.values())}
            content |= {"fork_at": self._fork_at} if self._fork_at else {}
            write_text(self.path / MANIFEST, json.dumps(content, indent=2, default=str) + "\n")
