"""What a run shows on stderr as it trains: its progress, and warnings if it is unlikely to end well.

Progress is a table above a live bar on a terminal, and plain lines elsewhere.
"""

import contextvars
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from statistics import median
from typing import Any, Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from grpo.config.teacher import TEACHER_KL
from grpo.runs.logs import split_key
from grpo.runs.terminal import console, line_prefix, say
from grpo.types import UNSCORED

Metrics = Mapping[str, float | None]
History = Sequence[Mapping[str, Any]]  # each step's metrics so far

EQUAL_REWARDS, ZERO_ADVANTAGES = "groups/equal_fraction", "groups/zero_advantage_fraction"
# The loss is left out on purpose: on-policy, with centred advantages, it is near zero while all is well.
COLUMNS = [
    ("supervised", "supervised/loss", ".3f"),
    ("grad", "grad_norm", ".3g"),
    ("equal", EQUAL_REWARDS, ".0%"),
    ("zero", ZERO_ADVANTAGES, ".0%"),
    ("kl", "kl/mean", ".4f"),
    ("entropy", "entropy", ".3f"),
    ("length", "length/mean", ".1f"),
    ("clip", "clip/fraction", ".1%"),
    ("time", "time/step", ".1f"),
]
RECENT_STEPS = 10
LONGEST_SILENCE = 15.0  # seconds, in plain output
PATIENCE = 3  # steps for which a symptom must last before it gets a warning


class Display:
    """A context manager that shows the current phase, and the metrics of each step and evaluation."""

    def __init__(self, done: int = 0) -> None:
        self.started = time.perf_counter()
        self.is_live = console.is_interactive and not line_prefix.get()
        self.durations: list[float] = []
        self.progress = Progress(
            SpinnerColumn(),
            TextColumn("{task.description:<22}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[left]}"),
            console=console,
            transient=True,
            refresh_per_second=2,
        )
        self.task = self.progress.add_task("", total=None, completed=done, left="")
        self.steps, self.unit = 0, "step"  # until `set_steps`
        self._header = ""
        self.phase("starting")
        self._last_output, self._closed = time.monotonic(), threading.Event()
        self._watcher = threading.Thread(target=contextvars.copy_context().run, args=[self._watch], daemon=True)

    def __enter__(self) -> Self:
        if self.is_live:
            self.progress.start()
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._watcher.join()
        if self.is_live:
            self.progress.stop()

    def set_steps(self, steps: int, done: int | None = None, unit: str = "step") -> None:
        self.steps, self.unit, self.durations = steps, unit, []
        self.progress.update(self.task, total=steps, completed=done)

    def phase(self, name: str, announce: bool = False, unfinished: Callable[[], int] = int) -> None:
        """Without a terminal, it is printed only if it takes long, unless `announce` is set. It may count samples."""
        self._phase = name, time.monotonic(), unfinished
        self.progress.update(self.task, description=name)
        if announce and not self.is_live:
            self._say(f"{name}...")

    def step(self, step: int, metrics: Metrics) -> None:
        self.durations = [*self.durations[1 - RECENT_STEPS :], metrics["time/step"] or 0.0]
        left = timedelta(seconds=round((self.steps - step) * sum(self.durations) / len(self.durations)))
        optional = ("supervised/loss", EQUAL_REWARDS, ZERO_ADVANTAGES, *["kl/mean"] * (TEACHER_KL in metrics))
        is_rl = "length/mean" in metrics
        columns = [column for column in COLUMNS if column[1] in metrics or (is_rl and column[1] not in optional)]
        cells = _scores(metrics) + [(name, _format(metrics.get(key), style)) for name, key, style in columns]
        cells += _turns(metrics)
        cells += [("retired", _format(metrics["curriculum/retired"], ".0f"))] if "curriculum/retired" in metrics else []
        sources = sorted(_sources(metrics).items())
        cells += [(source, _format(own["reward/mean"], ".3f")) for source, own in sources if "reward/mean" in own]
        self.progress.update(self.task, completed=step, left=f"{left} left")
        if not self.is_live:
            self._say("  ".join([f"{self.unit} {step}/{self.steps}", *map(" ".join, cells), f"left {left}"]))
            return
        cells.insert(0, ("step", str(step)))
        header = "".join(f" {name:>7}" for name, _ in cells)
        if step % 25 == 1 or header != self._header:
            self._header = header
            say(header, style="bold")
        say("".join(f" {cell:>{max(7, len(name))}}" for name, cell in cells))

    def evaluation(self, step: int | None, metrics: Metrics) -> None:
        when = "" if step is None else f" at {self.unit} {step}"
        sets = {f"  {source} ({own['prompts']} prompts):": own for source, own in _sources(metrics).items()}
        for title, own in ({f"eval{when}:": metrics} | sets).items():
            cells = [(key, _with_interval(own, key)) for key in own if re.fullmatch(r"pass@\d+", key)]
            cells += [("unscored", f"{own[UNSCORED]} samples")] if own.get(UNSCORED) else []
            cells += [*_scores(own), ("length", _format(own["length/mean"], ".1f")), *_turns(own)]
            self._say("  ".join([title, *map(" ".join, cells)]), style="cyan")

    def _say(self, line: str, style: str | None = None) -> None:
        self._last_output = time.monotonic()
        say(line, style)

    def _watch(self) -> None:
        while not self._closed.wait(min(1.0, LONGEST_SILENCE)):
            (name, since, unfinished), now = self._phase, time.monotonic()
            to_go = f", {count:,} samples to go" if (count := unfinished()) else ""
            silence = now - self._last_output
            if self.is_live:
                self.progress.update(self.task, description=name + to_go)
            elif min(silence, now - since) >= LONGEST_SILENCE or silence >= 2 * LONGEST_SILENCE:
                self._say(f"{name}: {now - since:.0f} s so far{to_go}")


def _sources(metrics: Metrics) -> dict[str, dict[str, float | None]]:
    """Each data source's metrics, under the names that the overall metrics have."""
    sources: dict[str, dict[str, float | None]] = {}
    for key, value in metrics.items():
        source, pooled_key = split_key(key)
        if source is not None:
            sources.setdefault(source, {})[pooled_key] = value
    return sources


def _scores(metrics: Metrics) -> list[tuple[str, str]]:
    """The cells for the total reward, for each reward function unless it is the total, and for the KL to a teacher."""
    labels = [key.removeprefix("reward/") for key in metrics if re.fullmatch(r"reward/(?!mean$|std$)[^/]+", key)]
    parts = [(label, f"reward/{label}") for label in labels if len(labels) > 1 or "reward/mean" not in metrics]
    keys = [("reward", "reward/mean"), *parts, ("teacher", TEACHER_KL)]
    return [(name, _format(metrics[key], ".3f")) for name, key in keys if key in metrics]


def _with_interval(metrics: Metrics, key: str) -> str:
    low, high = metrics.get(f"{key}/low"), metrics.get(f"{key}/high")
    return _format(metrics[key], ".1%") + ("" if low is None else f" (95% interval {low:.1%} to {high:.1%})")


def _turns(metrics: Metrics) -> list[tuple[str, str]]:
    return [("turns", _format(metrics["turns/mean"], ".1f"))] if "turns/mean" in metrics else []


def _format(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


class Health:
    def __init__(self) -> None:
        self.showing: set[Callable[[History], str | None]] = set()

    def warnings(self, history: History) -> list[str]:
        """A warning is given when its symptom appears, and not again while that lasts."""
        advice = {symptom: text for symptom in SYMPTOMS if (text := symptom(history))}
        new = [text for symptom, text in advice.items() if symptom not in self.showing]
        self.showing = set(advice)
        return new


def _lasting(history: History, shows: Callable[[Mapping[str, Any]], bool]) -> bool:
    return len(history) >= PATIENCE and all(map(shows, history[-PATIENCE:]))


def equal_rewards(history: History) -> str | None:
    """Some advantages are not zero on equal rewards, or are zero on others. A run that has those logs their share."""
    if not _lasting(history, lambda step: step.get(ZERO_ADVANTAGES, step.get(EQUAL_REWARDS)) == 1):
        return None
    if ZERO_ADVANTAGES in history[-1]:
        return (
            f"in every group all advantages have been zero for {PATIENCE} steps, so the rewards teach nothing. Compare "
            "the rewards in samples/ with what algorithm.baseline or algorithm.advantage makes of them."
        )
    return (
        f"in every group all rewards have been equal for {PATIENCE} steps, so the rewards teach nothing. Read the "
        "completions in samples/. If all fail, use easier problems or raise rollout.group_size; if all pass, "
        "use harder ones."
    )


def all_truncated(history: History) -> str | None:
    # A teacher needs no finished answer, unless all the others are masked and so no update was made.
    only_distils = TEACHER_KL in history[-1] and "reward/mean" not in history[-1] and history[-1].get("updates") != 0
    if history[-1]["truncated/fraction"] < 1 or only_distils:
        return None
    if history[-1].get("finish/max_turns") or history[-1].get("finish/max_context"):
        return (
            "no episode finished within its limits. finish/max_turns and finish/max_context say which were met: "
            "raise environment.max_turns or environment.max_context_tokens, unless that is how the task ends."
        )
    return (
        "every sample ran into the token limit. Raise rollout.max_new_tokens, or, if the model ends its answers "
        "with a token that it does not declare, name that in rollout.stop_tokens."
    )


def kl_spike(history: History) -> str | None:
    *earlier, now = [step.get("kl/mean") or 0.0 for step in history[-11:]]
    if len(earlier) < 5 or now < max(10 * median(earlier), 0.1):
        return None
    return (
        f"kl/mean jumped to {now:.3g} from about {median(earlier):.3g}. If it stays there, lower "
        "train.learning_rate or raise algorithm.kl.beta. If kl/k1 did not jump too, a few rare tokens did it, "
        "and algorithm.kl.term=k1-in-reward is far less moved by those."
    )


def entropy_collapse(history: History) -> str | None:
    start = history[0]["entropy"] or 0.0
    if not _lasting(history, lambda step: step["entropy"] is not None and step["entropy"] < min(start / 10, 0.05)):
        return None
    return (
        f"entropy has fallen to {history[-1]['entropy']:.2g} from {start:.2g}, so the policy hardly explores. Unless "
        "the task is solved, lower train.learning_rate, or raise algorithm.entropy_bonus or algorithm.kl.beta."
    )


def skipped(history: History) -> str | None:
    if not history[-1].get("skipped"):
        return None
    return f"at step {history[-1]['step']} the loss or the gradient was not finite, so that update was skipped."


SYMPTOMS = (skipped, equal_rewards, all_truncated, kl_spike, entropy_collapse)
