"""`grpo eval --out`: each prompt's columns, pass rate and samples, in a file that can be trained on."""

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from grpo.config.schema import Config
from grpo.errors import InputError
from grpo.evaluation import count_passes
from grpo.rollouts import Group
from grpo.runs.durable import write_text
from grpo.runs.secrets import find_secrets


def check_out(path: Path, config: Config) -> None:
    """Before the evaluation. Only an earlier evaluation's file is overwritten, and never one that is being read."""
    if path.suffix.lower() not in (".jsonl", ".ndjson") or path.is_dir():
        raise InputError(f"--out must name a .jsonl file: {path}")
    sources = config.data.sources(False) + config.data.sources(True)
    if any(path.resolve().match(os.path.realpath(source.path)) for source in sources) and path.exists():
        raise InputError(f"--out: {path} is among the config's data, so it is not overwritten. Name another.")
    try:
        if path.exists() and path.stat().st_size:
            with path.open("rb") as file:
                if b'"pass_rate": ' not in file.readline():
                    raise InputError(
                        f"--out: {path} is not an evaluation's file, so it is not overwritten. Name another."
                    )
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"--out: cannot write {path}: {error.strerror}. Name another.") from error


def write_pass_rates(path: Path, config: Config, groups: Sequence[Group]) -> None:
    mixed = len({group.source for group in groups}) > 1
    layouts = (group.prompt.problem.layout for group in groups)
    alike = not mixed or len({(layout.prompt_field, layout.answer_field) for layout in layouts}) == 1
    secrets = find_secrets(config)
    rows = (
        ({"source": group.source} if mixed else {})
        | group.prompt.problem.columns
        | ({} if alike else {"prompt": group.prompt.problem.content, "answer": group.prompt.problem.answer})
        | {
            "pass_rate": count_passes(config.eval, group) / len(group.rollouts),
            "samples": [
                {
                    "completion": rollout.text,
                    "reward": rollout.score.total,
                    "rewards": rollout.score.parts | rollout.score.extras,
                    **secrets.reward_texts(rollout.score),
                    "finish_reason": rollout.sample.finish_reason,
                }
                for rollout in group.rollouts
            ],
        }
        for group in groups
    )
    write_text(path, "".join(json.dumps(row, default=str) + "\n" for row in rows))
