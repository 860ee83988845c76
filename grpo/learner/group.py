"""Actors that do everything together, as the learner's ranks do."""

from collections.abc import Callable, Sequence
from typing import Any

from grpo.cluster.actors import Actor, ActorOptions, Call, gather
from grpo.errors import ActorError


class LearnerGroup:
    def __init__(self, name: str, homes: Sequence[ActorOptions]) -> None:
        names = [f"{name}-{rank}" for rank in range(len(homes))] if len(homes) > 1 else [name]
        self.actors = [Actor(name, home) for name, home in zip(names, homes, strict=True)]
        self.before_work: Callable[[], None] = lambda: None
        self._failure: BaseException | None = None

    def run(self, method: str, *args: Any) -> Any:
        """The first one's result."""
        self.before_work()
        return self.wait(self.start(method, *args))[0]

    def start(self, method: str, *args: Any) -> list[Call]:
        self._check()
        return [actor.call(method, *args) for actor in self.actors]

    def hand_over(self, method: str, *args: Any) -> list[Call]:
        """Finished calls, whose results stay where they are until they are passed to another actor."""
        self._check()
        calls = [actor.hand_over(method, *args) for actor in self.actors]
        self.wait(calls)
        return calls

    def wait(self, calls: Sequence[Call]) -> list[Any]:
        """`calls` may include those of other actors that the team's depend on."""
        try:
            return gather(calls)
        except BaseException as error:
            # The rest may be waiting in a collective, which another call would meet with the wrong data. After a
            # signal the team finishes its calls, but the others are stopped.
            with_others = any(call.actor not in self.actors for call in calls)
            if with_others or (isinstance(error, ActorError) and len(calls) > 1):
                self._failure = error
            raise

    def stop(self) -> None:
        for actor in self.actors:
            actor.stop()

    def _check(self) -> None:
        if self._failure:
            raise ActorError("the learner was cut off in the middle of an exchange") from self._failure
