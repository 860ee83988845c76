"""The driver's side of an environment. With a process to itself, an episode shares no state and no fault."""

import contextlib
import math
import os
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rewards.code_names import object_name
from rewards.environments.records import Action, Description, Ending, Message, Reply, Start
from rewards.environments.settings import EnvironmentSettings
from rewards.pool import Pool, Process, portable
from rewards.records import ProcessLostError, RewardSetupError

SPARE_FILES = 256  # for Ray, the rewards and the logs
FILES_OF_AN_AGENT = 8  # its process, a pipe, and a few connections to the endpoint


class Environment:
    """A config's tools and environment. It loads in the background. Any thread may call it."""

    def __init__(self, settings: EnvironmentSettings, key: str, scrub: Callable[[str], str]) -> None:
        """`key` is where the config first gives it."""
        _make_room_for_episodes(settings.max_concurrent, FILES_OF_AN_AGENT if settings.is_agent else 2)
        self.settings, self.key = settings, key
        code = (settings.factory, settings.agent, *settings.tools)
        factory, agent, *tools = (portable(each, f"environment's {object_name(each)}") for each in code)
        request = settings.model_dump() | {"factory": factory, "agent": agent, "tools": tools}
        # OpenMP's threads do not survive a fork, and a pool of them for each episode would swamp the cores.
        variables = {**os.environ, "OMP_NUM_THREADS": "1"}
        if settings.command or settings.mcp:  # so that `python` in a command is the one that runs the tools
            variables["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        program = "agent:Agent" if settings.is_agent else "episode:Episode"
        program = "tasksets:Taskset" if settings.verifiers else program
        self._pool = Pool("environment", settings, f"rewards.environments.{program}", request, variables, scrub)
        self._thread = ThreadPoolExecutor(1, "environment")
        self._description = self._thread.submit(self._describe)

    @property
    def description(self) -> Description:
        """Waits until the code has loaded, and raises RewardSetupError if it cannot."""
        return self._description.result()

    def start(self, start: Start) -> "EpisodeProcess":
        """Makes the environment in a new process and resets it, or raises ProcessLostError."""
        has_tools = bool(self.description.tools)
        return EpisodeProcess(self._pool.fork(), start, self.settings.timeout, has_tools)

    def start_agent(self, start: Start, base_url: str, api_key: str) -> Process:
        """The process answers once, with the fields of a `Result`."""
        (process := self._pool.fork()).send("play", vars(start), base_url, api_key)
        return process

    def tasks(self, settings: dict[str, Any]) -> list[dict[str, Any]]:
        """The rows of a taskset of verifiers, under a source's settings. Raises RewardSetupError."""
        self._description.result()
        try:
            with contextlib.closing(self._pool.fork()) as process:
                rows, refusal = process.request(self.settings.start_timeout, "rows", settings)
        except ProcessLostError as lost:
            rows, refusal = [], f"listing its tasks failed:\n{lost.detail or 'It took longer than start_timeout.'}"
        if refusal:
            raise RewardSetupError(f"The environment: {self._pool.scrub(refusal)}")
        return rows

    def close(self) -> None:
        self._pool.kill()
        self._thread.shutdown()
        self._pool.close()

    def _describe(self) -> Description:
        """A fork makes one environment to look at, so that the parent stays as the import left it."""
        probe, fields = self._pool.describe()
        probe.close()
        return Description(**fields)


class EpisodeProcess:
    """One episode, for one thread. A call that raises ProcessLostError has ended the process."""

    def __init__(self, process: Process, start: Start, timeout: float, has_tools: bool) -> None:
        self.process, self._timeout, self._has_tools = process, timeout, has_tools
        self.opening: list[Message] = process.request(timeout, "start", vars(start))  # all before the first turn

    def act(self, action: Action) -> Reply:
        """A turn's tool calls run in order, each with a deadline of its own. Any other turn goes to `step`."""
        if not (action.calls and self._has_tools):
            return Reply(**self.process.request(self._timeout, "step", action.text))
        replies = [Reply(**self.process.request(self._timeout, "call", vars(call))) for call in action.calls]
        rewards = [reply.reward for reply in replies if reply.reward is not None]
        return Reply(
            messages=[message for reply in replies for message in reply.messages],
            reward=math.fsum(rewards) if rewards else None,
            done=any(reply.done for reply in replies),
            tool_errors=sum(reply.tool_errors for reply in replies),
            cut_observations=sum(reply.cut_observations for reply in replies),
        )

    def finish(self, snapshot: bool) -> Ending:
        """Asks for the last reward, and ends the process."""
        ending = self.process.request(self._timeout, "finish", snapshot)
        self.close()
        return Ending(**ending)

    def close(self) -> None:
        self.process.close()


def _make_room_for_episodes(wanted: int, each: int) -> None:
    """An episode holds up to `each` file descriptors. This raises the limit on those as far as is needed."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (needed := SPARE_FILES + each * wanted):
        soft = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        if soft < needed:
            raise RewardSetupError(
                f"environment.max_concurrent is {wanted:,}, and this process may open only {hard:,} files. Lower it to "
                f"{max(1, (hard - SPARE_FILES) // each):,}, or raise `ulimit -n`."
            )
