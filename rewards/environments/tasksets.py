"""A taskset of the library verifiers, as an agent whose reward is its rubric's.

The parent imports the taskset. One fork lists its tasks, as rows. An episode makes its task anew from its row, as the
library's own servers do.
"""

import importlib
import importlib.metadata
import importlib.util
import math
import os
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from rewards.environments import shell_signs
from rewards.environments.agent import Agent, warm_openai
from rewards.environments.episode import seed_all
from rewards.environments.records import Result
from rewards.importing import import_file
from rewards.records import RewardSetupError

INSTALL = "pip install verifiers==0.4.0 && pip install 'mcp>=2.4,<3'"
KEY_VARIABLE = "GRPO_EPISODE_API_KEY"
ENDLESS_LIMIT = 2000  # the tasks that are taken from a taskset without an end
LOCAL_NAME = "grpo_local_taskset"


class Taskset(Agent):
    """The public methods are the driver's tasks."""

    def __init__(self, request: dict[str, Any]) -> None:
        try:
            version = importlib.metadata.version("verifiers")
        except ModuleNotFoundError:
            version = "none"
        if not version.startswith("0.4."):  # keeping it on this machine depends on its internals
            raise RewardSetupError(f"it needs verifiers 0.4, and {version} is installed. Run: {INSTALL}")
        from rewards.environments import local_verifiers

        self.local, self.vf = local_verifiers, importlib.import_module("verifiers.v1")
        super().__init__(request)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"gives_reward": True}

    def rows(self, settings: dict[str, Any]) -> tuple[list[dict[str, Any]], str | None]:
        """The rows, or else why the taskset is refused."""
        try:
            return self._rows(settings), None
        except RewardSetupError as error:
            return [], str(error)

    def _rows(self, settings: dict[str, Any]) -> list[dict[str, Any]]:
        """A row for each task. The source's `settings` go on top of the environment's, but for its `limit`."""
        seed_all(0)  # so that a resume finds the same tasks
        limit = settings.pop("limit", None)
        taskset = self.vf.load_taskset(self._config(self.settings | settings).taskset)
        rows, has_tools = [], shell_signs.has_tools(self.env)
        for task in islice(taskset, limit or (None if taskset.bounded else ENDLESS_LIMIT)):
            data = task.data
            if data.image or data.network_block or "*" not in data.network_allow or data.agent_user:
                raise self.local.needs_sandbox(f"gives task {data.idx} an image, a user or a network policy")
            if self.lacks_shell:
                shell_signs.check_data(data, has_tools)
            again = self._task(fields := data.model_dump(mode="json"))
            has_own_config = task.config not in (again.config, task.config_type()())
            if type(task) is not type(again) or data != again.data or has_own_config:
                raise RewardSetupError(
                    f"task {data.idx} cannot be made again from its data. Give each task the taskset's one class, data "
                    "that JSON can hold, and the `task` config of environment.settings"
                )
            rows.append({"prompt": data.prompt_text, "task": fields})
        prompts = {row["prompt"] for row in rows}
        # The prompt tells which rows are the same problem. In a game it may not, and then all of the data must.
        return rows if all(prompts) and len(prompts) >= min(len(rows), 2) else [{"task": row["task"]} for row in rows]

    def _prepare(self) -> None:
        self.local.confine()
        self.name = _importable(self.request["verifiers"])
        config = self._config(self.settings)
        roles = [(name, value) for name, value in config if isinstance(value, self.vf.AgentConfig)]
        if len(roles) != 1 or roles[0][1].client:
            raise RewardSetupError(
                f"the taskset has the roles {', '.join(name for name, _ in roles)}, and all calls would be trained on. "
                "Choose a taskset with one role, which names no client of its own"
            )
        ((name, role),) = roles
        if "runtime" in role.model_fields_set:
            self.local.runtime_class(role.runtime)
        harness = role.harness or self.vf.default_agent_harness(self.name)
        self.lacks_shell = not role.harness and harness.id == "bash"  # the default, here this machine's own shell
        if self.lacks_shell:
            harness = self.vf.harness_config_type("null")(id="null")
        # After a retry, the calls of the attempt that failed would be trained on too.
        changes = {"runtime": self.vf.SubprocessConfig(), "harness": harness, "retries": self.vf.RetryConfig()}
        self.env = self.vf.load_environment(config.model_copy(update={name: role.model_copy(update=changes)}))
        self._refuse_hosted(self.vf.load_harness(harness))
        if self.lacks_shell:
            shell_signs.check_code(self.env)
        _warm_up()

    def _point_at(self, base_url: str, api_key: str) -> None:
        """OpenAI's variables stay the user's, or a rubric's own judge would be the policy, and be trained."""
        os.environ[KEY_VARIABLE] = api_key

    def _load(self) -> Callable[..., Any]:
        return self._play

    def _config(self, settings: dict[str, Any]) -> Any:
        try:
            return self.vf.resolve_env_config({"taskset": settings | {"id": self.name}})
        except ValidationError as error:
            faults = "; ".join(f"{'.'.join(map(str, each['loc'][1:]))}: {each['msg']}" for each in error.errors())
            known = ", ".join(name for name in self.vf.taskset_config_type(self.name).model_fields if name != "id")
            raise RewardSetupError(f"its `settings` do not fit the taskset ({faults}). It has: {known}") from error

    def _refuse_hosted(self, harness: Any) -> None:
        from verifiers.v1.harnesses.bash import BashHarness
        from verifiers.v1.tasksets import HarborTaskset, OpenEnvTaskset

        taskset, config = self.env.taskset, self.env.config.taskset
        if isinstance(taskset, OpenEnvTaskset):
            raise RewardSetupError("the taskset may fetch its server from a hub. Use environment.openenv instead")
        if taskset.task_type().NEEDS_CONTAINER or isinstance(taskset, HarborTaskset):
            raise self.local.needs_sandbox("needs a container")
        if harness.NEEDS_CONTAINER or isinstance(harness, BashHarness):
            raise self.local.needs_sandbox(f"has the harness {type(harness).__name__}, which needs a sandbox")
        for tools in (*taskset.toolsets(config), *taskset.task_type().toolsets(config.task)):
            if not (tools.config.url or getattr(tools.config, "colocated", False)):
                self.local.runtime_class(tools.config.runtime)
        for part in _parts(self.env.config):
            if isinstance(part, self.vf.BaseClientConfig):
                self.local.check_client(part)

    def _task(self, fields: Any) -> Any:
        kind = self.env.taskset.task_type()
        return kind(kind.data_type().model_validate(fields), self.env.config.taskset.task)

    async def _play(self, task: Any, base_url: str) -> Result:
        self.local.watch_tools()
        client = self.vf.EvalClientConfig(base_url=base_url, api_key_var=KEY_VARIABLE)
        async with self.env.serving():
            episode = await self.env.run_episode(self._task(task), self.vf.ModelContext("policy", client))
        if failures := self.local.tool_failures():
            raise RuntimeError(f"A tool failed. For an error that the model should see, raise ToolError.\n{failures}")
        return _scored(episode)


def _scored(episode: Any) -> Result:
    """verifiers raises nothing. It notes an error or a timeout on the trace, whose reward then reads as 0."""
    if not episode.ok:
        error = [*(error for trace in episode.traces for error in trace.errors), *episode.errors][0]
        raise RuntimeError(error.traceback or f"{error.type}: {error.message}")
    if len(episode.traces) != 1:
        raise RuntimeError(f"The taskset ran its agent {len(episode.traces)} times, and an episode has one reward.")
    (trace,) = episode.traces
    if trace.is_timeout:
        raise TimeoutError(f"The task's own deadline has passed: {trace.stop_condition}.")
    if not trace.rewards or None in trace.rewards.values() or not math.isfinite(trace.reward):
        raise ValueError(f"The rubric must give finite rewards, and gave {trace.rewards}.")
    parts = trace.metrics | {name: reward.score for name, reward in trace.rewards.items()}
    extras = {name: value for name, value in parts.items() if value is not None and math.isfinite(value)}
    return Result(reward=float(trace.reward), extras=extras)


def _importable(name: str) -> str:
    """The name under which verifiers finds the taskset."""
    if name.endswith(".py"):
        sys.modules[LOCAL_NAME] = import_file(Path(name))
        return LOCAL_NAME
    module = name.rpartition("/")[2].partition("@")[0].replace("-", "_").lower()  # a hub's id is owner/name@version
    places = (f"verifiers.v1.tasksets.{module}", module)
    if not (module.isidentifier() and any(map(importlib.util.find_spec, places))):
        raise RewardSetupError(
            f"the taskset {name} is not installed, and none is ever fetched. Install its package, or put {module}.py "
            "beside the config"
        )
    return name


def _parts(config: Any) -> Iterator[Any]:
    """The config, and all that is nested in it."""
    yield config
    inner = dict(config) if isinstance(config, BaseModel) else config
    for part in inner.values() if isinstance(inner, dict) else inner if isinstance(inner, list | tuple) else ():
        yield from _parts(part)


def _warm_up() -> None:
    """Each episode would otherwise import these modules, and build the types of a streamed reply."""
    from openai.lib.streaming.chat import ChatCompletionStreamState
    from openai.types.chat import ChatCompletionChunk

    for name in ("anyio._backends._asyncio", "mcp.client.streamable_http", "uvicorn"):
        importlib.import_module(name)
    warm_openai()
    choice = {"index": 0, "finish_reason": "stop", "delta": {"role": "assistant", "content": "a"}}
    chunk = {"id": "1", "created": 0, "model": "m", "object": "chat.completion.chunk", "choices": [choice]}
    ChatCompletionStreamState().handle_chunk(ChatCompletionChunk.model_validate(chunk))
