"""What the logs call the figures of a single source or evaluation set."""

import re


def key_in(source: str | None, key: str) -> str:
    """What the logs call a figure of one source. None stands for all sources together."""
    return key if source is None else f"source/{source}/{'reward' if key == 'reward/mean' else key}"


def split_key(key: str) -> tuple[str | None, str]:
    """The reverse of `key_in`."""
    if not (found := re.fullmatch(r"source/([^/]*)/(.+)", key)):
        return None, key
    return found[1], "reward/mean" if found[2] == "reward" else found[2]
