"""Tells whether a taskset of verifiers may count on the shell that the library gives the model by default.

A taskset does not declare that. But work in a shell can be set up and scored only through the runtime, through the
fields that describe a workspace, or from the calls in the trace. Or else a prompt asks for it.
"""

import dis
import inspect
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any

from rewards.records import RewardSetupError

RUNTIME = {"runtime", "provision"}
CALLS = {"tool_calls", "tool_messages"}
WORKSPACE = ("workdir", "artifacts", "skills", "resources")
ASKS_FOR_SHELL = re.compile(
    r"\b(bash|shell|terminal)`? (tool|access|session)"
    r"|\b(use|using|access to) (the|a|your) `?"
    r"(bash\b|command.line\b|(shell|terminal)(?=`?\s*([.,:;]|$|(to|and|for|commands?)\b)))"
    r"|\b(run|execute) (the|this|these|a|any)? ?(following )?(bash |shell )?commands?\b",
    re.IGNORECASE,
)


def has_tools(env: Any) -> bool:
    taskset, config = env.taskset, env.config.taskset
    return bool(taskset.toolsets(config) or taskset.task_type().toolsets(config.task))


def check_code(env: Any) -> None:
    taskset, config = env.taskset, env.config.taskset
    task = object.__new__(taskset.task_type())  # its hooks depend only on its class and its config
    task.config = config.task
    signs = RUNTIME if has_tools(env) else RUNTIME | CALLS
    hooks = [task.setup, task.finalize, task.stage_verifier, env.run, env.finalize]
    hooks += [hook for kind in ("reward", "metric", "stop") for hook in task.hooks(kind)]
    for hook in hooks + [judge.score for judge in task.plugged_judges()]:
        if used := signs.intersection(_names_with_helpers(hook, getattr(hook, "__self__", task), set())):
            raise _refusal(f"its `{hook.__name__}` uses `{min(used)}`")


def check_data(data: Any, with_tools: bool) -> None:
    """A taskset's own tools may be the shell that a prompt speaks of."""
    if not with_tools and (asked := ASKS_FOR_SHELL.search(f"{data.system_prompt}\n{data.prompt_text}")):
        raise _refusal(f"the prompt of task {data.idx} says {asked[0]!r}")
    fields = data.model_dump(include=set(WORKSPACE), exclude_none=True)
    for name in WORKSPACE:
        if fields.get(name):
            raise _refusal(f"task {data.idx} has `{name}`")


def _names_with_helpers(function: Any, owner: Any, seen: set[CodeType]) -> Iterator[str]:
    """It follows the functions and methods that are named, within the package that has the first."""
    function = inspect.unwrap(function)
    if not (code := getattr(function, "__code__", None)):
        yield from inspect.signature(function).parameters
        return
    seen.add(code)
    yield from (names := set(_names(code)))
    package, known = _package(function), function.__globals__ | inspect.getclosurevars(function).nonlocals
    named = [known[name] for name in names if name in known]
    holders = [owner, *(each for each in named if _package(each) == package)]
    for found in named + [inspect.getattr_static(holder, name, None) for holder in holders for name in names]:
        helper = inspect.unwrap(found.fget if isinstance(found, property) else found)  # type: ignore[arg-type]
        if inspect.isfunction(helper) and helper.__code__ not in seen and _package(helper) == package != "verifiers":
            yield from _names_with_helpers(helper, owner, seen)


def _package(part: Any) -> str:
    return str(part.__name__ if inspect.ismodule(part) else getattr(part, "__module__", "")).partition(".")[0]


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
