"""Tells whether a taskset of verifiers may count on the shell that the library gives the model by default.

A taskset does not declare that. But work in a shell can be set up and scored only through the runtime, through the
fields that describe a workspace, or from the calls in the trace.
"""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from rewards.records import RewardSetupError

RUNTIME = {"runtime", "provision"}
CALLS = {"tool_calls", "tool_messages"}
WORKSPACE = ("workdir", "artifacts", "skills", "resources")


def check_code(env: Any) -> None:
    taskset, config = env.taskset, env.config.taskset
    task = object.__new__(taskset.task_type())  # its hooks depend only on its class and its config
    task.config = config.task
    signs = RUNTIME if taskset.toolsets(config) or task.toolsets(config.task) else RUNTIME | CALLS
    hooks = [task.setup, task.finalize, task.stage_verifier, env.run, env.finalize]
    hooks += [hook for kind in ("reward", "metric", "stop") for hook in task.hooks(kind)]
    for hook in hooks + [judge.score for judge in task.plugged_judges()]:
        code = getattr(inspect.unwrap(hook), "__code__", None)
        if used := signs.intersection(_names(code) if code else inspect.signature(hook).parameters):
            raise _refusal(f"its `{hook.__name__}` uses `{min(used)}`")


def check_data(data: Any) -> None:
    fields = data.model_dump(include=set(WORKSPACE), exclude_none=True)
    for name in WORKSPACE:
        if fields.get(name):
            raise _refusal(f"task {data.idx} has `{name}`")


def _names(code: CodeType) -> Iterator[str]:
    """The variables and attributes that it uses. `setup` takes a runtime whether it wants one or not."""
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _names(step.argval)
        elif step.opcode not in dis.hasconst:
            yield from map(str, step.argval if isinstance(step.argval, tuple) else [step.argval])


def _refusal(sign: str) -> RewardSetupError:
    return RewardSetupError(
        f"the taskset may count on verifiers' default shell, as {sign}. The model gets none here, and could then never "
        "score. Run the taskset in your own sandbox as environment.command. Or, if it needs no shell, add NullHarness "
        "from verifiers.v1.harnesses.null to its `__all__`. See docs/agents.md"
    )
