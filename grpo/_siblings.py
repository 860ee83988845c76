"""Lets our `rewards` package live beside a user's `rewards.py`, whichever of the two is imported first.

If the user has one, the name `rewards` stays theirs. Our modules are still found, as Python looks up
`rewards.scorer` among the loaded modules before it looks at `rewards`.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import PathFinder
from pathlib import Path

# These, with the modules that they import, must cover every module of `rewards` that `grpo` imports.
_DRIVER_MODULES = ("rewards.user_code", "rewards.controls", "rewards.importing", "rewards.forms", "rewards.image_marks")


def _load_ours() -> None:
    ours = PathFinder.find_spec("rewards", [str(Path(__file__).parent.parent)])
    theirs = sys.modules.get("rewards")
    found = getattr(theirs, "__spec__", None) if theirs else importlib.util.find_spec("rewards")
    if not ours or not ours.loader or (found and found.origin == ours.origin):
        return
    sys.modules["rewards"] = importlib.util.module_from_spec(ours)
    try:
        for name in _DRIVER_MODULES:
            importlib.import_module(name)
    finally:
        del sys.modules["rewards"]
        if theirs:
            sys.modules["rewards"] = theirs


_load_ours()
