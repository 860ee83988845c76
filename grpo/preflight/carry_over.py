"""Completes a saved model with the tensors of its source that training never loads.

Such are the vision tower of a model that transformers can load as a language model alone, and the layers for
predicting several tokens, which it always passes over.
"""

import json
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file

from rollout_workers.models import quantisation

INDEX = "model.safetensors.index.json"
HEADS = ("lm_head.weight", "embed_out.weight")


def carry_over(source: Path, config: Any, folder: Path) -> None:
    """`config` is that of the model in `source`, and `folder` has the trained weights."""
    theirs, ours = _weight_map(source), _weight_map(folder)
    # Where the weights were converted or are named anew, what the folder seems to lack are their untrained values.
    if quantisation(config) or not ours or not {name for name in ours if not name.endswith(HEADS)} <= theirs.keys():
        return
    missing = [name for name in theirs if name not in ours and not _is_tied_head(name, config)]
    if not missing:
        return
    own, others = sorted(set(ours.values())), sorted({theirs[name] for name in missing})
    count, weight_map = len(own) + len(others), dict[str, str]()
    for number, file in enumerate([*own, *others], start=1):
        target = folder / f"model-{number:05}-of-{count:05}.safetensors"
        if number <= len(own):
            names = [name for name in ours if ours[name] == file]
            file.rename(target)
        else:
            names = [name for name in missing if theirs[name] == file]
            with safe_open(file, "pt") as tensors:
                save_file({name: tensors.get_tensor(name) for name in names}, target, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(names, target.name)
    size = sum((folder / name).stat().st_size for name in set(weight_map.values()))
    _write(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})
    saved, whole = (json.loads((each / "config.json").read_bytes()) for each in (folder, source))
    if saved["model_type"] != whole["model_type"]:  # it describes only the language model
        kept = {key: saved[key] for key in ("dtype", "tie_word_embeddings") if key in saved}
        whole.pop("torch_dtype", None)
        _write(folder / "config.json", whole | kept | {"text_config": whole["text_config"] | kept})


def _is_tied_head(name: str, config: Any) -> bool:
    """Some files hold it beside the embeddings. It is saved as those, and its old copy would replace them."""
    is_tied = any(getattr(each, "tie_word_embeddings", False) for each in (config, config.get_text_config()))
    return is_tied and name.endswith(HEADS)


def _weight_map(folder: Path) -> dict[str, Path]:
    """Each tensor's file, among those that transformers reads."""
    files = [folder / "model.safetensors"]
    if not files[0].is_file() and (folder / INDEX).is_file():
        files = [folder / name for name in sorted({*json.loads((folder / INDEX).read_bytes())["weight_map"].values()})]
    found: dict[str, Path] = {}
    for path in filter(Path.is_file, files):
        with safe_open(path, "pt") as file:
            found |= dict.fromkeys(file.keys(), path)
    return found


def _write(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
