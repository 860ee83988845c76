"""A critic-free GRPO/RLOO trainer for language models.

The names in `__all__` are the public interface. Every submodule is internal.
"""

from grpo import _siblings  # noqa: F401 - first, as the others import `rewards`
from grpo.api import evaluate, export, sft, train
from grpo.errors import InputError, RunError
from grpo.types import RunResult

__all__ = ["InputError", "RunError", "RunResult", "evaluate", "export", "sft", "train"]
