"""One weight sync, as the driver conducts it: bucket by bucket, none of which passes through the driver."""

from collections.abc import Iterable

from grpo.cluster.actors import Actor, gather
from grpo.cluster.host import free_address
from grpo.learner.group import LearnerGroup
from grpo.rollout.pool import Roster


class Transfer:
    def __init__(self, learner: LearnerGroup, roster: Roster) -> None:
        self.learner, self.roster, self.transport = learner, roster, roster.spec.transport
        (self.buckets, *_) = learner.wait(learner.start("sender.count"))
        self._connected: list[Actor] = []

    def send(self, workers: Iterable[Actor], version: int) -> Iterable[Actor]:
        """Returns the workers that now hold the weights. The roster knows of any that were lost."""
        done = self._broadcast(version) if self.transport == "nccl" else self._hand_out(workers, version)
        self.learner.wait(self.learner.start("sender.release"))
        return done

    def _hand_out(self, workers: Iterable[Actor], version: int) -> Iterable[Actor]:
        workers = self.roster.each(lambda worker: worker.call("begin_weights"), workers)
        for number in range(self.buckets):
            workers = self._hand_out_bucket(workers, number)
        return self.roster.each(lambda worker: worker.call("finish_weights", version), workers)

    def _hand_out_bucket(self, workers: Iterable[Actor], number: int) -> Iterable[Actor]:
        ranks = {worker: self.roster.actors.index(worker) if self.transport == "cuda-ipc" else 0 for worker in workers}
        buckets = self.learner.hand_over("sender.pack", number, set(ranks.values()))
        return self.roster.each(lambda worker: worker.call("receive_weights", buckets[ranks[worker]]), workers)

    def _broadcast(self, version: int) -> Iterable[Actor]:
        """To all workers or to none. One that is lost half-way leaves the others waiting, and so ends the run."""
        workers, learner = self.roster.actors, self.learner
        self.roster.each(lambda worker: worker.ask(int))
        if self.roster.lost:
            return []
        if workers != self._connected:
            self._connect()
        gather([worker.call("begin_weights") for worker in workers])
        for number in range(self.buckets):
            bucket = learner.hand_over("sender.pack", number)[0]
            learner.wait([*learner.start("sender.broadcast"), *(w.call("receive_weights", bucket) for w in workers)])
        return self.roster.each(lambda worker: worker.call("finish_weights", version))

    def _connect(self) -> None:
        """The sender is rank 0. Engines know nothing of each other, so each is told where its ranks begin."""
        workers, each = self.roster.actors, self.roster.spec.tensor_parallel
        place = *self.learner.actors[0].ask(free_address).result(), 1 + each * len(workers)
        joining = [worker.call("connect", *place, 1 + each * number) for number, worker in enumerate(workers)]
        self.learner.wait([*self.learner.start("sender.connect", *place), *joining])
        self._connected = list(workers)
