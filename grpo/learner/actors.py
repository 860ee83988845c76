"""The driver's handle on the learner: one actor for each rank, and every call goes to all of them."""

from collections.abc import Callable, Sequence
from typing import Any, Concatenate, cast

from grpo.cluster.actors import Actor, ActorOptions, Call, P, R, T, gather
from grpo.cluster.host import init_method
from grpo.errors import ActorError
from grpo.learner.learner import Learner
from grpo.learner.models import LearnerSpec
from grpo.learner.ranks import RankSpec


class LearnerActors:
    def __init__(self, options: ActorOptions, scheduling_strategies: Sequence[Any]) -> None:
        """Starts one process for each scheduling strategy. `build` loads the model into them."""
        alone = len(scheduling_strategies) == 1
        self.actors = [
            Actor[Learner]("learner" if alone else f"learner-{rank}", options, strategy)
            for rank, strategy in enumerate(scheduling_strategies)
        ]
        self.buckets = 0  # in which it sends its weights, once it is built
        self._failure: BaseException | None = None

    def start_imports(self) -> list[Call[int]]:
        """Passing the class to a process makes it import torch and transformers, which takes no GPU memory."""
        return [actor.run(id, Learner) for actor in self.actors]

    def build(self, spec: LearnerSpec) -> None:
        first, size = self.actors[0], len(self.actors)
        if size == 1:
            self.wait([first.build(Learner, spec)])
        else:
            rendezvous, timeout = first.run(init_method).result(), first.options.recovery.call_timeout
            ranks = [RankSpec(rank, size, rendezvous, timeout) for rank in range(size)]
            self.wait([actor.build(Learner, spec, rank) for actor, rank in zip(self.actors, ranks, strict=True)])
        self.buckets = self.run(Learner.count_buckets)

    def share(self, value: T) -> T:
        """Puts the value into Ray's object store, and returns a reference that is good only as an argument of a call.

        Ray would store a plain argument once for each rank. The ranks get its arrays as views, without a copy.
        A lone rank gets the value itself, so a small one never goes through the store.
        """
        import ray

        return cast(T, ray.put(value)) if len(self.actors) > 1 else value

    def run(self, method: Callable[Concatenate[Learner, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls the method on every rank and waits. All ranks return the same, so the first one's result is used."""
        return self.wait(self.start(method, *args, **kwargs))[0]

    def start(self, method: Callable[Concatenate[Learner, P], R], *args: P.args, **kwargs: P.kwargs) -> list[Call[R]]:
        self._check_usable()
        return [actor.call(method, *args, **kwargs) for actor in self.actors]

    def run_by_reference(
        self, method: Callable[Concatenate[Learner, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        """Returns a reference to each rank's result, to be passed to another actor: see `Actor.call_by_reference`."""
        self._check_usable()
        started = [actor.call_by_reference(method, *args, **kwargs) for actor in self.actors]
        self.wait([call for call, _ in started])
        return [reference for _, reference in started]

    def wait(self, calls: Sequence[Call[R]]) -> list[R]:
        """`calls` may include those of rollout workers that take part in the same collective."""
        try:
            return gather(calls)
        except BaseException as error:
            # The other ranks may be waiting in a collective, which a later call would join with the wrong data.
            # After a signal the ranks finish their calls and stay usable, unless they depend on rollout workers.
            with_workers = any(call.actor not in self.actors for call in calls)
            if with_workers or (isinstance(error, ActorError) and len(calls) > 1):
                self._failure = error
            raise

    def stop(self) -> None:
        for actor in self.actors:
            actor.stop()

    def _check_usable(self) -> None:
        if self._failure:
            raise ActorError("the learner was cut off in the middle of an exchange") from self._failure
