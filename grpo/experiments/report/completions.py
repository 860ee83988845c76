"""Picking the completions that a report shows. A file of samples is read line by line, as it can be large."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from grpo.experiments.report.study import Arm

SHOWN = 3  # of the best, and of the worst
LONGEST = 3000  # characters


@dataclass(frozen=True)
class Completion:
    source: str
    prompt_id: int  # the same for all samples of a prompt
    prompt: str
    answer: str | None
    text: str
    reward: float | None
    rewards: dict[str, float | None]
    finished: bool


@dataclass
class Examples:
    """The completions that are shown for one evaluation set, or one training source."""

    after: Completion
    before: Completion | None = None
    best: list[Completion] = field(default_factory=list)
    worst: list[Completion] = field(default_factory=list)


@dataclass(frozen=True)
class ArmCompletions:
    seed: int
    held_out: bool
    blind: bool  # the samples' reward is a control's
    first_step: int
    last_step: int
    by_source: dict[str, Examples]


def pick_completions(arm: Arm) -> ArmCompletions | None:
    """Picks the examples from the arm's first run that has logged anything."""
    run = next((run for run in arm.counted + arm.runs if run.metrics or run.evaluations), None)
    if run is None:
        return None
    held_out = bool(run.evaluations)
    kind, rows = ("eval", run.evaluations) if held_out else ("step", run.metrics)
    first, last = rows[0]["step"], rows[-1]["step"]
    early, late = (run.folder / "samples" / f"{kind}-{step:06}.jsonl" for step in (first, last))
    picks = _pick(early if first != last else None, late)
    return ArmCompletions(run.seed, held_out, bool(run.control) and not held_out, first, last, picks)


def _pick(early: Path | None, late: Path) -> dict[str, Examples]:
    """Before and after are the first samples of the first prompt that both files have, so no result decides it."""
    early_prompts = {sample.prompt_id for sample in _read(early)}
    picks: dict[str, Examples] = {}
    for sample in _read(late):
        own = picks.setdefault(sample.source, Examples(sample))
        if own.after.prompt_id not in early_prompts and sample.prompt_id in early_prompts:
            own.after = sample
        if sample.reward is not None:
            own.best, own.worst = _top([*own.best, sample], sign=1), _top([*own.worst, sample], sign=-1)
    for sample in _read(early):
        if (wanted := picks.get(sample.source)) and not wanted.before:
            in_both_steps = wanted.after.prompt_id in early_prompts  # two training steps seldom share a prompt
            wanted.before = sample if not in_both_steps or sample.prompt_id == wanted.after.prompt_id else None
    return picks


def _top(samples: list[Completion], sign: int) -> list[Completion]:
    """The best samples, or with a sign of -1 the worst. A prompt appears once, and a tie goes to the earlier."""
    by_prompt: dict[int, Completion] = {}
    for sample in sorted(samples, key=lambda sample: -sign * (sample.reward or 0)):
        by_prompt.setdefault(sample.prompt_id, sample)
    return list(by_prompt.values())[:SHOWN]


def _read(path: Path | None) -> Iterator[Completion]:
    """The file may have been removed to save space, or cut short. The page says so if nothing is left."""
    if path is None or not path.is_file():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                yield _completion(json.loads(line))
            except (ValueError, KeyError, TypeError, AttributeError):
                continue


def _completion(row: dict[str, Any]) -> Completion:
    prompt, answer = row["prompt"], row.get("answer")
    if isinstance(prompt, list):
        prompt = "\n".join(f"{message.get('role')}: {message.get('content')}" for message in prompt)
    return Completion(
        source=row["source"],
        prompt_id=hash((row["source"], row["row"], prompt)),
        prompt=_shortened(prompt),
        answer=None if answer is None else _shortened(str(answer)),
        text=_shortened(row["completion"]),
        reward=_number(row["reward"]),
        rewards={label: _number(value) for label, value in row.get("rewards", {}).items()},
        finished=row["finish_reason"] != "length",
    )


def _number(value: Any) -> float | None:
    return None if value is None else float(value)


def _shortened(text: str) -> str:
    half, cut = LONGEST // 2, len(text) - LONGEST
    return text if cut <= 0 else f"{text[:half]}\n[{cut:,} characters left out]\n{text[-half:]}"
