"""Picks the completions that a report shows, from the runs' saved samples."""

import base64
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from grpo.experiments.report.study import Arm
from grpo.runs.logs import PICTURES
from rewards.image_marks import MARK

SHOWN = 3  # of the best completions, and of the worst
MOST_PICTURES = 8  # of a sample
LONGEST = 3000  # characters of a text
# What the page says of a sample that did not finish.
ENDINGS = {
    "length": "cut at the token limit",
    "max_turns": "stopped at the turn limit",
    "max_context": "stopped at the context limit",
    "failed": "the environment failed",
}


@dataclass(frozen=True)
class Completion:
    source: str
    prompt_id: int  # the same for all samples of a prompt
    prompt: str
    answer: str | None
    text: str
    reward: float | None
    rewards: dict[str, float | None]
    ending: str | None  # None if it finished
    turns: list[tuple[str, str]]  # an episode's messages after its opening, each with its role
    pictures: list[Path] = field(default_factory=list)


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
    warmed_up: bool  # before step 0


def pick_completions(arm: Arm) -> ArmCompletions | None:
    """Picks the examples from the arm's first run that has logged anything."""
    run = next((run for run in arm.counted + arm.runs if run.metrics or run.evaluations), None)
    if run is None or (run.is_supervised and not run.evaluations):
        return None
    held_out = bool(run.evaluations)
    kind, rows = ("eval", run.evaluations) if held_out else ("step", run.metrics)
    files = {row["step"]: run.folder / "samples" / f"{kind}-{row['step']:06}.jsonl" for row in rows}
    # With logging.samples_every, only some training steps have a file.
    steps = [step for step, path in files.items() if held_out or path.is_file()] or list(files)
    first, last = steps[0], steps[-1]
    picks = _pick(files[first] if first != last else None, files[last])
    blind = run.is_blind and not held_out
    return ArmCompletions(run.seed, held_out, blind, first, last, picks, bool(run.before_warm_up))


def _pick(early: Path | None, late: Path) -> dict[str, Examples]:
    """Before and after are the first samples of the first prompt that both files have, so no result decides it."""
    early_prompts = {sample.prompt_id for sample in _read_samples(early)}
    picks: dict[str, Examples] = {}
    for sample in _read_samples(late):
        own = picks.setdefault(sample.source, Examples(sample))
        if own.after.prompt_id not in early_prompts and sample.prompt_id in early_prompts:
            own.after = sample
        if sample.reward is not None:
            own.best, own.worst = _top([*own.best, sample], sign=1), _top([*own.worst, sample], sign=-1)
    for sample in _read_samples(early):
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


def _read_samples(path: Path | None) -> Iterator[Completion]:
    """Reads line by line, as the file can be large.

    It may have been removed to save space, or cut short. The page says so if nothing is left.
    """
    if path is None or not path.is_file():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                found = _completion(row := json.loads(line))
                found = _with_pictures(found, row.get(PICTURES, []), path.parent)
                yield _with_calls(found, row["calls"]) if row.get("calls") else found
            except (ValueError, KeyError, TypeError, AttributeError):
                continue


def _completion(row: dict[str, Any]) -> Completion:
    prompt, answer = row["prompt"], row.get("answer")
    prompt = _chat_text(prompt) if isinstance(prompt, list) else prompt
    messages, opening = row.get("messages") or [], row.get("opening_messages", 0)
    return Completion(
        source=row["source"],
        prompt_id=hash((row["source"], row["row"], prompt)),
        prompt=_shortened(_chat_text(messages[:opening]) or prompt),  # an environment may have added to it
        answer=None if answer is None else _shortened(str(answer)),
        text=_shortened(row["completion"]),
        reward=_number(row["reward"]),
        rewards={label: _number(value) for label, value in row.get("rewards", {}).items()},
        ending=ENDINGS.get(row["finish_reason"]),
        turns=[(_speaker(message), _shortened(_message_text(message))) for message in messages[opening:]],
    )


def _with_calls(completion: Completion, calls: list[dict[str, Any]]) -> Completion:
    """An agent's episode is shown call by call, each with what is new in it, and then what the agent returned."""
    turns: list[tuple[str, str]] = []
    for number, call in enumerate(calls, start=1):
        after = "" if call["extends"] in (None, number - 2) else f", after call {call['extends'] + 1}"
        after = ", a new chat" if call["extends"] is None and number > 1 else after
        shown = call["messages"][-1:] if number == 1 else call["messages"]
        turns += [(f"call {number}{after}: {_speaker(each)}", _shortened(_message_text(each))) for each in shown]
    prompt = _shortened(_chat_text(calls[0]["messages"][:-1]))
    return replace(completion, prompt=prompt, turns=[*turns, ("completion", completion.text)])


def _chat_text(messages: list[dict[str, Any]]) -> str:
    return "\n".join(f"{_speaker(message)}: {_message_text(message)}" for message in messages)


def _speaker(message: dict[str, Any]) -> str:
    role, name = str(message.get("role")), message.get("name")
    return f"{role} {str(name)[:80]}" if role == "tool" and name else role


def _message_text(message: dict[str, Any]) -> str:
    functions = (call.get("function", call) for call in message.get("tool_calls") or [])
    calls = (f"→ {f.get('name')}({json.dumps(f.get('arguments'), ensure_ascii=False)})" for f in functions)
    return "\n".join(filter(None, [str(message.get("content") or ""), *calls]))


def _number(value: Any) -> float | None:
    return None if value is None else float(value)


def _shortened(text: str) -> str:
    half, cut = LONGEST // 2, len(text) - LONGEST
    return text if cut <= 0 else f"{text[:half]}\n[{cut:,} characters left out]\n{text[-half:]}"


def _with_pictures(completion: Completion, names: list[str], folder: Path) -> Completion:
    """The texts call each by its number. A name is never taken for a path, as a run folder may come from anywhere."""
    digests = [found[1] for name in names if (found := re.fullmatch(rf"{PICTURES}/([a-p]+)\.jpg", name))]
    numbers = {digest: f"[image {number}]" for number, digest in enumerate(digests, start=1)}

    def numbered(text: str) -> str:
        return MARK.sub(lambda found: numbers.get(found[1], found[0]), text)

    turns = [(speaker, numbered(text)) for speaker, text in completion.turns]
    files = [folder / PICTURES / f"{digest}.jpg" for digest in digests[:MOST_PICTURES]]
    return replace(completion, prompt=numbered(completion.prompt), turns=turns, pictures=files)


def picture_url(path: Path) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(path.read_bytes() if path.is_file() else b"").decode()
