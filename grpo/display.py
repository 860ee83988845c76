"""Progress on stderr: a table above a live bar on a terminal, and plain lines elsewhere."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from grpo.terminal import console, say, speaker

Metrics = Mapping[str, float | None]

# The loss is left out on purpose: on-policy, with centred advantages, it is near zero while all is well.
COLUMNS = [
    ("reward", "reward/mean", ".3f"),
    ("grad", "grad_norm", ".3g"),
    ("equal", "groups/equal_fraction", ".0%"),
    ("kl", "kl/mean", ".4f"),
    ("entropy", "entropy", ".3f"),
    ("length", "length/mean", ".1f"),
    ("clip", "clip/fraction", ".1%"),
    ("time", "time/step", ".1f"),
]
RECENT_STEPS = 10


class Display:
    def __init__(self, steps: int, done: int) -> None:
        self.steps, self.is_live = steps, console.is_interactive and not speaker.get()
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
        self.task = self.progress.add_task("", total=steps, completed=done, left="")

    def __enter__(self) -> Self:
        if self.is_live:
            self.progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.is_live:
            self.progress.stop()

    def phase(self, name: str) -> None:
        self.progress.update(self.task, description=name)

    def step(self, step: int, metrics: Metrics) -> None:
        self.durations = [*self.durations[1 - RECENT_STEPS :], metrics["time/step"] or 0.0]
        left = timedelta(seconds=round((self.steps - step) * sum(self.durations) / len(self.durations)))
        cells = {name: _format(metrics.get(key), style) for name, key, style in COLUMNS}
        self.progress.update(self.task, completed=step, left=f"{left} left")
        if not self.is_live:
            say("  ".join([f"step {step}/{self.steps}", *map(" ".join, cells.items()), f"left {left}"]))
            return
        if step % 25 == 1 or len(self.durations) == 1:
            say("".join(f"{name:>8}" for name in ["step", *cells]), style="bold")
        say("".join(f" {cell:>7}" for cell in [step, *cells.values()]))

    def evaluation(self, step: int, metrics: Metrics) -> None:
        cells = [f"{key} {value:.1%}" for key, value in metrics.items() if key.startswith("pass@")]
        cells += [f"reward {_format(metrics['reward/mean'], '.3f')}", f"length {metrics['length/mean']:.1f}"]
        say("  ".join([f"eval at step {step}:", *cells]), style="cyan")


def _format(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
