"""A critic-free GRPO/RLOO trainer for language models.

The names in `__all__` are the public interface. Every submodule is internal.
"""

import sys

from grpo import _siblings  # noqa: F401 - first, as the others import `rewards`
from grpo.api import evaluate, export, train
from grpo.errors import InputError, RunError
from grpo.types import RunResult

__all__ = ["InputError", "RunError", "RunResult", "evaluate", "export", "train"]

sys.modules["grpo.results"] = sys.modules["grpo.types"]  # where an earlier release's pickles look for RunResult
