"""What a run's models, data and reward files held, so that a resume can tell a moved file from a changed one."""

import hashlib
import json
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

from grpo.config.data import PYTHON_ROWS
from grpo.runs.checkpoints import ADAPTER_FILE

if TYPE_CHECKING:
    from grpo.data.loading import PromptSet
    from grpo.preflight.plan import Plan

PIECES, PIECE_BYTES = 256, 4096  # of each weights file: training changes every tensor, so a sample will do


def fingerprints(plan: "Plan") -> dict[str, str]:
    """By config key."""
    found = {"model.name": model_fingerprint(plan.model.folder), "data.train": _data(plan.train)}
    found |= {"model.reference": model_fingerprint(plan.reference.folder)} if plan.reference else {}
    found |= {"model.adapter": model_fingerprint(plan.model.adapter)} if plan.model.adapter else {}
    found |= {"data.eval": _data(plan.held_out)} if plan.held_out else {}
    for place, reward in enumerate(plan.config.model_dump()["rewards"]):
        if (file := Path((reward.get("function") or "").rpartition(":")[0])).suffix == ".py":
            found[f"rewards.{place}.function"] = hashlib.sha256(file.read_bytes()).hexdigest()
    return found


def model_fingerprint(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in filter(
        Path.exists, (folder / name for name in ("config.json", "generation_config.json", ADAPTER_FILE))
    ):
        digest.update(json.dumps(json.loads(path.read_bytes()), sort_keys=True).encode())
    for path in sorted(folder.glob("*.safetensors")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(size // PIECES, PIECE_BYTES)):
                file.seek(start)
                digest.update(file.read(PIECE_BYTES))
    return digest.hexdigest()


def same_content(saved: str | None, now: str | None) -> bool:
    """An older run folder lacks the part after the `+`, which stands for the values of the data's decimals."""
    return saved == now or (now is not None and saved == now.partition("+")[0])


def _data(shares: Sequence["PromptSet"]) -> str:
    """Of the prompts as tokens, so that another tokenizer or chat template shows too."""
    digest, decimals = hashlib.sha256(), list[str]()

    def by_type(value: object) -> str:
        if isinstance(value, Decimal):
            decimals.append(str(value))
        return type(value).__name__

    for share in shares:
        describe = _content if share.source.path == PYTHON_ROWS else by_type
        for prompt in share.prompts:
            row = [list(prompt.token_ids), prompt.problem.answer, prompt.problem.cells]
            digest.update(json.dumps(row, skipkeys=True, default=describe).encode())
        digest.update(b"\n")
    values = "+" + hashlib.sha256(" ".join(decimals).encode()).hexdigest() if decimals else ""
    return digest.hexdigest() + values


def _content(value: object) -> object:
    """Of a cell that JSON has no form for, in a form that is the same in every process."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if type(value).__repr__ is object.__repr__:
        return getattr(value, "__dict__", None)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
