"""N rollout workers, used as one. A worker that is lost is replaced, and its work is done again."""

from collections.abc import Callable, Sequence
from typing import Any

from rollout_workers.actor import Actor, Call, Home, as_finished
from rollout_workers.engine import Engine
from rollout_workers.errors import ActorError, ActorLostError, StaleSampleError
from rollout_workers.records import EngineSpec, Request, Sample, Sampling
from rollout_workers.transport import RawTensor, from_raw


class Worker:
    """What each actor holds."""

    def __init__(self, engine: type[Engine], spec: EngineSpec) -> None:
        self.engine = engine(spec)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        return self.engine.generate(requests, sampling) if requests else []

    def load_weights(self, raw: dict[str, RawTensor], version: int) -> None:
        self.engine.load_weights(from_raw(raw), version)


class Pool:
    def __init__(
        self, engine: type[Engine], spec: EngineSpec, workers: int, home: Home, notify: Callable[[str], None]
    ) -> None:
        self.home, self.notify = home, notify
        self._new = lambda number: Actor(f"rollout-{number}", self.home, Worker, engine, spec)
        self.actors = [self._new(number) for number in range(workers)]
        self.version = 0
        self._export: Callable[[], Call] | None = None

    def wait_until_started(self) -> None:
        self._on_each(lambda number: self.actors[number].started)

    def move_to(self, home: Home) -> None:
        """For another run, which must load its weights before it samples."""
        self.home, self._export = home, None
        self._on_each(lambda number: self.actors[number].move_to(home))

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        """One group for each request. Requests are dealt out in turn, so timing never decides a batch."""
        count = len(self.actors)
        shares = self._generate([requests[i::count] for i in range(count)], sampling)
        return [shares[i % count][i // count] for i in range(len(requests))]

    def generate_on_each(self, request: Request, sampling: Sampling) -> list[list[Sample]]:
        """One group from each worker, for the same request."""
        return [share[0] for share in self._generate([[request]] * len(self.actors), sampling)]

    def load_weights(self, export: Callable[[], Call], version: int) -> None:
        """Gives every worker the weights that the call returns. It is made again for a worker that is replaced."""
        self._export, self.version, raw = export, version, export()
        raw.result()  # or a failure of the sender would be blamed on the receivers
        self._on_each(lambda number: self.actors[number].call("load_weights", raw, version), needs_weights=False)

    def stop(self) -> None:
        for actor in self.actors:
            actor.stop()

    def _generate(self, shares: list[Sequence[Request]], sampling: Sampling) -> list[list[list[Sample]]]:
        results = self._on_each(lambda number: self.actors[number].call("generate", shares[number], sampling))
        for actor, groups in zip(self.actors, results, strict=True):
            stale = {sample.weights_version for group in groups for sample in group} - {self.version}
            if stale:
                raise StaleSampleError(
                    f"{actor.name} sampled with version {min(stale)} of the weights, and the learner's "
                    f"are version {self.version}. It missed a weight sync: see {actor.log}"
                )
        return results

    def _on_each(self, work: Callable[[int], Call], needs_weights: bool = True) -> list[Any]:
        results = {}
        for number, result in as_finished([work(number) for number in range(len(self.actors))]):
            if isinstance(result, ActorLostError):
                result = self._redo(number, result, work, needs_weights)
            if isinstance(result, ActorError):
                raise result
            results[number] = result
        return [results[number] for number in range(len(self.actors))]

    def _redo(self, number: int, loss: ActorLostError, work: Callable[[int], Call], needs_weights: bool) -> Any:
        for _ in range(most := self.home.recovery.max_restarts):
            self.notify(f"{loss}\nStarting another {self.actors[number].name}.")
            self.actors[number].stop()
            actor = self.actors[number] = self._new(number)
            raw = self._export() if self._export and needs_weights else None
            if raw:
                raw.result()
            try:
                actor.started.result()
                if raw:
                    actor.call("load_weights", raw, self.version).result()
                return work(number).result()
            except ActorLostError as again:
                loss = again
        raise ActorError(f"{loss}\nIt was replaced {most} times (recovery.max_restarts), to no avail.")
