"""Hashes of a run's models, data and chat template, by which a resume tells a moved file from a changed one."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

from grpo.config.data import PYTHON_ROWS
from grpo.runs.checkpoints import ADAPTER_FILE
from grpo.types import Trajectory

if TYPE_CHECKING:  # resuming a finished run does not need the slow imports of the data readers
    from grpo.data.loading import PromptSet

PIECES, PIECE_BYTES = 256, 4096  # of each weights file: training changes every tensor, so a sample will do
TEMPLATE = "data.chat_template"  # its key, also if the template is the tokenizer's own


def model_fingerprint(folder: Path) -> str:
    digest = hashlib.sha256()
    configs = [folder / name for name in ("config.json", "generation_config.json", ADAPTER_FILE)]
    for path in filter(Path.exists, configs):
        digest.update(json.dumps(json.loads(path.read_bytes()), sort_keys=True).encode())
    for path in sorted(folder.glob("*.safetensors")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(size // PIECES, PIECE_BYTES)):
                file.seek(start)
                digest.update(file.read(PIECE_BYTES))
    return digest.hexdigest()


def same_content(saved: str | None, current: str | None) -> bool:
    """An older run folder lacks the part after the `+`, which stands for the values of the data's decimals."""
    return saved == current or (current is not None and saved == current.partition("+")[0])


def data_fingerprint(prompt_sets: Sequence["PromptSet"]) -> str:
    """Hashes the prompts as tokens, so that another tokenizer or chat template shows too."""
    digest, decimals = hashlib.sha256(), list[str]()

    def by_type(value: object) -> str:
        if isinstance(value, Decimal):
            decimals.append(str(value))
        return type(value).__name__

    for prompt_set in prompt_sets:
        describe = _content if prompt_set.source.path == PYTHON_ROWS else by_type
        for prompt in prompt_set.prompts:
            row = [list(prompt.token_ids), prompt.problem.answer, prompt.problem.cells]
            row += [image.digest for image in prompt.images]
            digest.update(json.dumps(row, skipkeys=True, default=describe).encode())
        digest.update(b"\n")
    values = "+" + hashlib.sha256(" ".join(decimals).encode()).hexdigest() if decimals else ""
    return digest.hexdigest() + values


def worked_fingerprint(examples: Sequence[Trajectory]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        branches = [[each.token_ids.tolist(), list(map(int, each.sampled_positions))] for each in example.branches]
        branches += [[image.digest] for each in example.branches for image in each.images]
        digest.update(json.dumps(branches).encode())
    return digest.hexdigest()


def _content(value: object) -> object:
    """Describes a cell that JSON has no form for, in a way that is the same in every process."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if type(value).__repr__ is object.__repr__:
        return getattr(value, "__dict__", None)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def template_fingerprint(template: str | Mapping[str, str]) -> str:
    """The prompts alone do not show how it writes an episode's later turns. A tokenizer may have several, by name."""
    named = {"default": template} if isinstance(template, str) else template
    return hashlib.sha256(json.dumps(dict(named), sort_keys=True).encode()).hexdigest()


def saved_template_fingerprint(model: Path) -> str | None:
    files = {"default": model / "chat_template.jinja"} | {
        p.stem: p for p in model.glob("additional_chat_templates/*.jinja")
    }
    found = {name: path.read_bytes().decode() for name, path in files.items() if path.is_file()}
    return template_fingerprint(found) if found else None
