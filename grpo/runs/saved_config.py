"""Reading back a run's config.yaml, and telling two configs apart."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from grpo.config.error_messages import explain
from grpo.config.schema import Config
from grpo.errors import InputError
from rewards.settings import OBJECT_MARK


def as_config(settings: Any) -> Config:
    """So that a key which an older release did not save has its default. A Python object is known by its name."""
    try:
        rewards = [
            reward | {"function": "object:" + re.sub(r"^(?=\d)|\W", "_", reward["function"].rpartition(":")[2])}
            if str(reward.get("function")).startswith(OBJECT_MARK)
            else reward
            for reward in settings["rewards"]
        ]
        return Config.model_validate(settings | {"rewards": rewards})
    except ValidationError as error:
        raise InputError(f"The run's config.yaml is not valid:\n{explain(error)}") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"The run's config.yaml is damaged ({error!r}). Restore it.") from error


def comparable(config: Config) -> dict[str, Any]:
    """By dotted key, in one spelling. A reward's file is known by its name, wherever it lies."""
    settings = config.model_dump(exclude={"output_dir"})
    for key in ("train", "eval"):
        settings["data"][key] = [source.model_dump() for source in getattr(config.data, key) or []]
    settings["eval"] |= {"top_p": config.eval_top_p, "top_k": config.eval_top_k}
    for reward in settings["rewards"]:
        reward["function"] = (reward.get("function") or "").rpartition("/")[2]
    return dict(flat(settings))


def flat(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    entries = isinstance(value, list) and any(isinstance(item, dict) for item in value)
    if isinstance(value, Mapping) or entries:
        for key, item in enumerate(value) if entries else value.items():
            yield from flat(item, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix("."), value
