"""`grpo export` of an adapter: it and its base as one model."""

from pathlib import Path

from grpo.config.schema import ModelSettings
from grpo.errors import InputError
from grpo.preflight.adapters import merge_adapter
from grpo.preflight.model_files import NAME_THE_BASE, ModelFiles

# What a config's keys are called here.
FLAGS = {
    "model.name: ": "",
    "set model.trust_remote_code=true": "add --trust-remote-code",
    NAME_THE_BASE: "give it with --base",
}


def merge(adapter: Path, target: Path, dtype: str, base: str | None, trusted: bool) -> None:
    folder = str(adapter.absolute())
    name = str(Path(base).absolute()) if base and Path(base).is_dir() else base or folder
    try:
        files = ModelFiles(ModelSettings(name=name, adapter=folder, trust_remote_code=trusted))
        files.fetch_weights()
    except InputError as error:
        cause = str(error)
        for key, flag in FLAGS.items():
            cause = cause.replace(key, flag)
        raise InputError(f"The adapter's base cannot be loaded: {cause}") from error
    merge_adapter(files, target, dtype)
