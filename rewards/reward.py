"""What a reward's process does: it loads the reward, and scores samples with it.

A fork loads the user's code, and never the parent, so that the code may open threads and connections as it likes.
"""

import importlib
import importlib.util
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rewards.environments.snapshots import restore
from rewards.forms import FORM_BY_PARAMETER, SampleForm, form_of
from rewards.importing import find_function, release_package_name, with_variables
from rewards.records import Outcome, Progress, RewardInput, RewardSetupError
from rewards.worker import as_failure, event_loop, limit_memory, seed_generators

# A function that asks for one of these scores completions, and so is no factory.
_COMPLETION_PARAMETERS = {"completion", "completion_ids", "finished", "without_reasoning", *FORM_BY_PARAMETER}


class Reward:
    """The public methods are the driver's tasks."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.request = request

    def describe(self) -> dict[str, Any]:
        request = self.request
        if request["has_environments"] and request["kind"] != "built-in":
            from rewards.environments import stand_ins  # which brings pydantic

            stand_ins.install()  # the reward may share a file with the tools, or be given a copy of an agent
        self.form = form_of(load_reward(request["kind"], request["source"], request["arguments"]), request["form"])
        limit_memory(request["memory"])
        return vars(self.form.signature())

    def readable(self, golds: list[Any]) -> list[bool]:
        return [bool(self.form.function.readable(gold)) for gold in golds]  # type: ignore[attr-defined]

    def score(self, items: list[dict[str, Any]], progress: dict[str, int]) -> list[dict[str, Any]]:
        samples = [RewardInput(**item) for item in items]
        return list(map(vars, _score(self.form, samples, Progress(**progress), self.request["timeout"])))


def _score(form: SampleForm, samples: list[RewardInput], progress: Progress, timeout: float) -> list[Outcome]:
    calls = [samples] if form.batched else [[sample] for sample in samples]
    results: list[Any] = []
    for call in calls:
        seed_generators(call[0].seed)
        try:  # outside the event loop, as a plain function may run a loop of its own
            results.append(form.call(list(map(_with_environment, call)), progress))
        except BaseException as error:
            results.append(as_failure(error))
    if any(map(inspect.isawaitable, results)):
        results = event_loop().run_until_complete(_await_all(results, timeout))
    outcomes: list[Outcome] = []
    for call, result in zip(calls, results, strict=True):
        outcomes += [result] * len(call) if isinstance(result, Outcome) else form.read(result, len(call))
    return outcomes


def _with_environment(sample: RewardInput) -> RewardInput:
    return sample if sample.environment is None else replace(sample, environment=restore(sample.environment))


async def _await_all(results: Sequence[Any], timeout: float) -> list[Any]:
    import asyncio

    async def wait_for(result: Any) -> Any:
        try:
            async with asyncio.timeout(timeout) as deadline:
                return await result if inspect.isawaitable(result) else result
        except BaseException as error:
            return as_failure(error, late=deadline.expired())

    return await asyncio.gather(*map(wait_for, results))


def load_reward(kind: str, source: Any, arguments: dict[str, Any]) -> Callable[..., Any]:
    """Returns the callable that scores, with `arguments` bound or given to its class or factory.

    `source` is a built-in's module:name, an entry point's group and name, or a config's `function`, perhaps pickled.
    """
    arguments = with_variables(arguments)
    if kind == "built-in":
        module, _, name = source.partition(":")
        return getattr(importlib.import_module(f"rewards.builtin.{module}"), name)(**arguments)
    release_package_name()
    if kind == "entry point":
        from importlib.metadata import entry_points

        found = entry_points(group=source[0])[source[1]].load()
    else:
        found = find_function(source)
    signature = inspect.signature(found)
    is_factory = inspect.isclass(found) or "Callable" in str(signature.return_annotation)  # as TRL's get_* functions do
    if not is_factory and (made := _try_as_factory(found, arguments)) is not None:
        return made
    if not is_factory and not arguments:
        return found
    try:
        (signature.bind if is_factory else signature.bind_partial)(**arguments)
    except TypeError as error:
        raise RewardSetupError(f"its `settings` do not fit {signature}: {error}") from error
    reward = found(**arguments) if is_factory else partial(found, **arguments)
    if not callable(reward):
        raise RewardSetupError("the class has no __call__ method. Add one, which scores a sample")
    return reward


def _try_as_factory(found: Any, arguments: dict[str, Any]) -> Callable[..., Any] | None:
    """The reward that a function returns, if it is a factory that does not say so in an annotation.

    Only a call can tell. One is made if the settings are all that the function needs, and it asks for no completion.
    """
    inner = inspect.unwrap(found.func if isinstance(found, partial) else found)
    if not (inspect.isfunction(inner) or inspect.ismethod(inner)) or inspect.iscoroutinefunction(inner):
        return None
    signature = inspect.signature(found)
    try:
        signature.bind(**arguments)
    except TypeError:
        return None
    if (signature.parameters.keys() - arguments.keys()) & _COMPLETION_PARAMETERS:
        return None
    takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    nested = (constant.co_name for constant in inner.__code__.co_consts if inspect.iscode(constant))
    defines_function = any(name.isidentifier() or name == "<lambda>" for name in nested)
    if takes_all and not defines_function:  # it finds the sample in **kwargs, and a call may cost money
        return None
    try:
        made = found(**arguments)
    except Exception:
        if defines_function and not takes_all:
            raise
        return None  # as a reward it may work, and if not, its failure is shown then
    return made if callable(made) else None
