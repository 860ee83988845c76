"""A few completions from early and from late in a run."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo.experiments.report.study import Arm

PROMPTS = 3
LONGEST = 3000  # characters


@dataclass(frozen=True)
class Example:
    prompt: str
    completion: str
    reward: float | None
    finished: bool


def examples(arm: Arm) -> dict[str, list[Example]]:
    """By heading. They are the first of their files, so all arms show the same prompts and nothing is picked."""
    run = next((run for run in arm.counted + arm.runs if run.metrics or run.evaluations), None)
    if run is None:
        return {}
    held_out = len(run.evaluations) > 1 or not run.metrics
    kind, title, rows = ("eval", "held-out", run.evaluations) if held_out else ("step", "training", run.metrics)
    steps = dict.fromkeys([rows[0]["step"], rows[-1]["step"]])
    return {
        f"Step {n}, seed {run.seed}, {title}": _first(run.folder / "samples" / f"{kind}-{n:06}.jsonl") for n in steps
    }


def _first(path: Path) -> list[Example]:
    found: dict[object, Example] = {}
    try:
        with path.open("rb") as file:
            for row in map(json.loads, file):
                texts = (_shortened(_as_text(row["prompt"])), _shortened(row["completion"]))
                found.setdefault(
                    (row["source"], row["row"]), Example(*texts, row["reward"], row["finish_reason"] == "stop")
                )
                if len(found) == PROMPTS:
                    break
    except (FileNotFoundError, ValueError):  # removed to save space, or cut short. The page says so if none is left.
        pass
    return list(found.values())


def _as_text(prompt: Any) -> str:
    return (
        "\n".join(f"{m.get('role')}: {m.get('content')}" for m in prompt) if isinstance(prompt, list) else str(prompt)
    )


def _shortened(text: str) -> str:
    half, cut = LONGEST // 2, len(text) - LONGEST
    return text if cut <= 0 else f"{text[:half]}\n[{cut:,} characters left out]\n{text[-half:]}"
