"""N rollout workers, used as one."""

from collections.abc import Sequence
from pathlib import Path

from rollout_workers.actor import Actor, Call, Resources, gather
from rollout_workers.engine import Engine
from rollout_workers.errors import StaleSampleError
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
    def __init__(self, engine: type[Engine], spec: EngineSpec, workers: int, each: Resources, logs: Path) -> None:
        self.actors = [Actor(f"rollout-{i}", each, logs, Worker, engine, spec) for i in range(workers)]
        self.version = 0

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        """One group for each request. Requests are dealt out in turn, so timing never decides a batch."""
        count = len(self.actors)
        shares = self._generate([requests[i::count] for i in range(count)], sampling)
        return [shares[i % count][i // count] for i in range(len(requests))]

    def generate_on_each(self, request: Request, sampling: Sampling) -> list[list[Sample]]:
        """One group from each worker, for the same request."""
        return [share[0] for share in self._generate([[request]] * len(self.actors), sampling)]

    def _generate(self, shares: list[Sequence[Request]], sampling: Sampling) -> list[list[list[Sample]]]:
        work = zip(self.actors, shares, strict=True)
        results = gather([actor.call("generate", share, sampling) for actor, share in work])
        for actor, groups in zip(self.actors, results, strict=True):
            stale = {sample.weights_version for group in groups for sample in group} - {self.version}
            if stale:
                raise StaleSampleError(
                    f"{actor.name} sampled with version {min(stale)} of the weights, and the learner's "
                    f"are version {self.version}. It missed a weight sync: see {actor.log}"
                )
        return results

    def load_weights(self, raw: Call, version: int) -> None:
        """Gives every worker the weights that the call `raw` returns."""
        gather([actor.call("load_weights", raw, version) for actor in self.actors])
        self.version = version
