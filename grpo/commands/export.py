"""`grpo export`: a checkpoint's model as a Hugging Face folder of its own.

`import grpo` imports this module, so whatever needs torch or transformers is imported where it is used.
"""

import json
import math
import shutil
from pathlib import Path

from grpo.config.sections import ModelSettings
from grpo.config.yaml_text import read_yaml
from grpo.errors import InputError, logger, public_errors
from grpo.runs.checkpoints import ADAPTER_FILE, Checkpoints, DamageError, find_checkpoint
from grpo.runs.files import atomic_folder
from grpo.runs.folder import as_config, read_facts
from grpo.runs.logs import read_rows
from grpo.runs.outcome import name_best

DTYPES = ("float32", "bfloat16", "float16")


def run_export(
    source: Path, target: Path, dtype: str, base: str | None = None, trusted: bool = False, best: bool = False
) -> dict[str, object]:
    """`source` is a checkpoint, or a run, which stands for its newest whole one or its `best`."""
    if dtype not in DTYPES:
        raise InputError(f"--dtype is {dtype!r}. Choose one of: {', '.join(DTYPES)}.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} is in use, and is never overwritten. Choose another folder.")
    model, step = _find(_best_in(source) if best else source)
    # A folder that exists is filled and not replaced, as it may be a link, a mount or the current folder.
    staging = target / ".export" if target.exists() else target
    with public_errors(), atomic_folder(staging.absolute()) as folder:
        if (model / ADAPTER_FILE).exists():
            _merge(model, folder, dtype, base, trusted)
        elif base:
            raise InputError(f"--base is for a LoRA adapter, and {source} holds a whole model. Remove it.")
        else:
            _copy(model, folder, dtype)
    if staging != target:
        for file in staging.iterdir():
            file.rename(target / file.name)
        staging.rmdir()
    return {"model_dir": str(target.absolute()), "step": step, "dtype": dtype}


def _best_in(run: Path) -> Path:
    if not all((run / name).is_file() for name in ("run.json", "config.yaml")):
        raise InputError(f"--best chooses among a run's checkpoints, and {run} is no run folder. Give one.")
    if not (evaluations := read_rows(run / "eval.jsonl", math.inf)):
        raise InputError(f"--best needs evaluations, and {run} has none. Remove it, to take the newest checkpoint.")
    facts, checkpoints = read_facts(run / "run.json"), Checkpoints(run / "checkpoints")
    metric = as_config(read_yaml(run / "config.yaml")).checkpoint.keep_best
    if not (found := name_best(evaluations, facts, metric, checkpoints)):
        raise InputError(f"--best: {run} has kept no checkpoint that was evaluated. Remove it, to take the newest.")
    return checkpoints.path(found.step)


def _find(source: Path) -> tuple[Path, int | None]:
    try:
        found = find_checkpoint(source)
    except DamageError as damage:
        raise InputError(f"The checkpoint {source} is damaged: {damage}.") from damage
    if found:
        return found.path / "model", found.state.step
    for folder in (source, source / "model"):  # checkpoints are often removed once a run has ended
        if (folder / ADAPTER_FILE).is_file():
            return folder, None
    raise InputError(f"{source} is neither a checkpoint nor a run that has a whole one. Check the path.")


def _merge(adapter: Path, target: Path, dtype: str, base: str | None, trusted: bool) -> None:
    """Saves a LoRA adapter and its base as one model."""
    from grpo.preflight.adapters import merge_adapter
    from grpo.preflight.model_files import NAME_THE_BASE, ModelFiles

    folder = str(adapter.absolute())
    name = str(Path(base).absolute()) if base and Path(base).is_dir() else base or folder
    try:
        files = ModelFiles(ModelSettings(name=name, adapter=folder, trust_remote_code=trusted))
        files.fetch_weights()
    except InputError as error:
        # The message speaks of a config's keys, and this command has flags instead.
        cause = str(error).replace("model.name: ", "")
        cause = cause.replace("set model.trust_remote_code=true", "add --trust-remote-code")
        cause = cause.replace(NAME_THE_BASE, "give it with --base")
        raise InputError(f"The adapter's base cannot be loaded: {cause}") from error
    merge_adapter(files, target, dtype)


def _copy(source: Path, target: Path, dtype: str) -> None:
    to_nearest = dtype != "float32" and _was_trained_in(source, dtype)
    for file in source.iterdir():
        if file.is_dir():
            shutil.copytree(file, target / file.name)
        elif dtype == "float32" or file.suffix != ".safetensors":
            shutil.copy(file, target)
        else:
            _convert(file, target / file.name, dtype, to_nearest)
    config = json.loads((target / "config.json").read_bytes())
    (target / "config.json").write_text(json.dumps(config | {"dtype": dtype}, indent=2) + "\n")


def _was_trained_in(model: Path, dtype: str) -> bool:
    """Such a run sampled and learned with its weights rounded to the nearest. Any other needs them unbiased."""
    facts = model.absolute().parent.parent.parent / "run.json"  # from RUN/checkpoints/STEP/model
    try:
        return facts.is_file() and read_facts(facts).get("dtype") == dtype
    except InputError:
        logger.warning(f"{facts} cannot be read, so the weights are rounded as for a run in float32.")
        return False


def _convert(source: Path, target: Path, dtype: str, to_nearest: bool) -> None:
    import torch
    from safetensors.torch import load_file, save_file

    from grpo.learner.precision import for_export

    cast = {name: for_export(t, getattr(torch, dtype), name, to_nearest) for name, t in load_file(source).items()}
    save_file(cast, target, metadata={"format": "pt"})
