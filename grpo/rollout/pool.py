"""MERGED: N rollout workers, used as one. The work of one that is lost is done again.

Which rollout workers there are. One that is lost is replaced, or left out if there is no room for another.
"""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from grpo.cluster.actors import Actor, ActorOptions, Call, as_finished
from grpo.cluster.placement import Reservation
from grpo.errors import ActorError, ActorLostError, StaleSampleError, WorkerBehindError
from grpo.learner.group import LearnerGroup
from grpo.rollout.sync import Transfer
from rollout_workers.engine import Engine
from rollout_workers.types import EngineSpec, Phase, Request, Sample, Sampling

logger = logging.getLogger(__name__)


class Roster:
    def __init__(self, engine: type[Engine], spec: EngineSpec, workers: int, home: ActorOptions) -> None:
        self.engine, self.spec, self.home = engine, spec, home
        self.reservations = {f"rollout-{number}": Reservation(home.resources) for number in range(workers)}
        self.actors: list[Actor] = []
        self.lost: dict[Actor, ActorLostError] = {}
        self.restarts = Counter[str]()  # for the present piece of work
        try:
            for name, reservation in self.reservations.items():
                reservation.wait(name, home.recovery.placement_timeout)
                self.actors.append(self._new(name))
        except BaseException:
            self.stop()
            raise

    def each(self, work: Callable[[Actor], Call], among: Iterable[Actor] | None = None) -> dict[Actor, Any]:
        """The results of those that answered. The others are noted as lost."""
        actors, results = list(self.actors if among is None else among), {}
        for place, result in as_finished([work(actor) for actor in actors]):
            if isinstance(result, ActorLostError):
                self.lost[actors[place]] = result
            elif isinstance(result, ActorError):
                raise result
            else:
                results[actors[place]] = result
        return results

    def replace_lost(self) -> list[Actor]:
        """Returns the new ones, which have started, or are lost in their turn."""
        lost, self.lost, new = self.lost, {}, []
        for actor, loss in lost.items():
            if (count := self.restarts[actor.name]) >= self.home.recovery.max_restarts:
                raise ActorError(f"{loss}\nIt was replaced {count} times (recovery.max_restarts), to no avail.")
            self.restarts[actor.name] += 1
            actor.stop()
            if self._has_room(actor.name):
                logger.warning(f"{loss}\nStarting another {actor.name}.")
                new.append(self._new(actor.name))
                self.actors[self.actors.index(actor)] = new[-1]
                continue
            self.actors.remove(actor)
            self.reservations.pop(actor.name).release()
            if not self.actors:
                raise ActorError(f"{loss}\nIt was the last rollout worker, and the cluster has no room for another.")
            logger.warning(f"{loss}\nThe cluster has no room for another, so the run goes on with {len(self.actors)}.")
        self.each(lambda actor: actor.started, new)
        return new

    def move_to(self, home: ActorOptions) -> None:
        self.home = home
        self.each(lambda actor: actor.move_to(home))

    def halt(self) -> None:
        """Keeps the reservations, as releasing one would kill a learner rank that shares it."""
        for actor in self.actors:
            actor.stop()
        self.actors, self.lost = [], {}

    def stop(self) -> None:
        self.halt()
        for reservation in self.reservations.values():
            reservation.release()

    def _new(self, name: str) -> Actor:
        return Actor(name, replace(self.home, seat=self.reservations[name].seat()), self.engine, self.spec)

    def _has_room(self, name: str) -> bool:
        if not self.spec.shares_gpu:  # or else a learner rank lives in the reservation, and it is needed just there
            self.reservations[name].release()  # its node may be gone
            self.reservations[name] = Reservation(self.home.resources)
        return self.reservations[name].is_granted(self.home.recovery.placement_timeout)


class Pool:
    def __init__(self, engine: type[Engine], spec: EngineSpec, workers: int, home: ActorOptions) -> None:
        self.roster, self.shares_gpu = Roster(engine, spec, workers, home), spec.shares_gpu
        self.version = 0
        self._transfer: Transfer | None = None
        self._behind: set[Actor] = set()  # without that version
        self._phase: Phase | None = Phase.SAMPLE  # None while the engines may differ in it
        self._learner_phase = Phase.LEARN
        self._may_sync = True

    @property
    def actors(self) -> list[Actor]:
        return self.roster.actors

    def unfinished(self) -> int:
        """The samples that the workers have yet to finish, as of their last signs of life."""
        return sum(actor.unfinished for actor in self.actors)

    def wait_until_started(self) -> None:
        self.roster.each(lambda actor: actor.started)
        while self.roster.lost:
            self._replace_lost()

    def attach(self, learner: LearnerGroup) -> None:
        """From now on weights come from this learner, and each side makes room for the other on a shared GPU."""
        self._transfer, self._learner_phase = Transfer(learner, self.roster), Phase.LEARN
        learner.before_work = self.make_room

    def move_to(self, home: ActorOptions) -> None:
        """For another run, which must load its weights before it samples."""
        self._transfer = None
        self.roster.move_to(home)

    def make_room(self) -> None:
        if self.shares_gpu:
            self._prepare(Phase.LEARN)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        """One group for each request. Requests are dealt out in turn, so timing never decides a batch."""
        count, shares = len(self.actors), dict[int, list[list[Sample]]]()
        self.roster.restarts.clear()
        while missing := [first for first in range(min(count, len(requests))) if first not in shares]:
            self._prepare(Phase.SAMPLE)
            dealt = dict(zip(self.actors, missing, strict=False))
            drawn = self._generate({actor: requests[first::count] for actor, first in dealt.items()}, sampling)
            shares |= {dealt[actor]: groups for actor, groups in drawn.items()}
        return [shares[i % count][i // count] for i in range(len(requests))]

    def generate_on_each(self, request: Request, sampling: Sampling) -> list[list[Sample]]:
        """One group from each worker, for the same request."""
        self.roster.restarts.clear()
        while True:
            self._prepare(Phase.SAMPLE)
            drawn = self._generate({actor: [request] for actor in self.actors}, sampling)
            if not self.roster.lost:
                return [drawn[actor][0] for actor in self.actors]

    def load_weights(self, version: int) -> None:
        """Gives every worker the learner's weights. So is one that is replaced later."""
        self.version, self._behind = version, set(self.actors)
        self.roster.restarts.clear()
        self._prepare(Phase.SYNC)

    @contextlib.contextmanager
    def keeping_weights(self) -> Iterator[None]:
        """For while the learner changes its own. A worker that would need them raises WorkerBehindError."""
        self._may_sync = False
        try:
            yield
        finally:
            self._may_sync = True

    def stop(self) -> None:
        self.roster.stop()

    def _generate(self, shares: dict[Actor, Sequence[Request]], sampling: Sampling) -> dict[Actor, list[list[Sample]]]:
        results = self.roster.each(lambda actor: actor.call("generate", shares[actor], sampling), shares)
        for actor, groups in results.items():
            stale = {sample.weights_version for group in groups for sample in group} - {self.version}
            if stale:
                raise StaleSampleError(
                    f"{actor.name} sampled with version {min(stale)} of the weights, and the learner's "
                    f"are version {self.version}. It missed a weight sync: see {actor.log}"
                )
        return results

    def _prepare(self, phase: Phase) -> None:
        """Afterwards no worker is lost, and all have the weights, unless the learner is about to change those."""
        while True:
            behind = [actor for actor in self.actors if actor in self._behind]
            if self.roster.lost:
                self._replace_lost()
            elif behind and self._transfer and phase != Phase.LEARN:
                if not self._may_sync:
                    raise WorkerBehindError(behind[0].name)
                if self._turn_to(Phase.SYNC):
                    self._behind.difference_update(self._transfer.send(behind, self.version))
            elif self._turn_to(phase):
                return

    def _replace_lost(self) -> None:
        self._learner_holds(Phase.SAMPLE)  # an engine starts awake
        self._phase = None
        self._behind.update(self.roster.replace_lost())

    def _turn_to(self, phase: Phase) -> bool:
        """The side that needs less of a shared GPU than before goes first. False if a worker was lost meanwhile."""
        if self.shares_gpu and phase != self._phase:
            self._phase = None
            self._learner_holds(min(phase, self._learner_phase))
            self.roster.each(lambda actor: actor.call("hold", phase))
            if self.roster.lost:
                return False
            self._learner_holds(phase)
            self._phase = phase
        return True

    def _learner_holds(self, phase: Phase) -> None:
        if self.shares_gpu and self._transfer and phase != self._learner_phase:
            calls = self._transfer.learner.start("hold", phase)
            self._learner_phase = phase  # now, as a signal may cut the wait short but not the calls
            self._transfer.learner.wait(calls)
