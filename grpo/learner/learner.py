"""One learning step: reference and old log-probs, advantages, and the updates."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from grpo.cluster.timeline import span
from grpo.learner.batch import Batch
from grpo.learner.checkpoint import load_state, save_state
from grpo.learner.metrics import Update, batch_metrics, measure_drift, update_metrics
from grpo.learner.models import LearnerSpec, Models
from grpo.learner.offload import Offloader
from grpo.learner.optimizer import learning_rate, make_optimizer
from grpo.learner.packing import MicroBatch, plan_micro_batches
from grpo.learner.ranks import Ranks, RankSpec, full_tensor
from grpo.learner.weights import Perturbation, Weights, blend, in_buckets
from grpo.objective.kl import next_beta
from grpo.objective.loss import Scores, policy_loss, sample_weights
from grpo.types import ScoredGroup, Trajectory
from rollout_workers.transport import SENDERS
from rollout_workers.types import Phase


class Learner:
    """One rank. Every rank is given the same calls with the same arguments, and returns the same results."""

    def __init__(self, spec: LearnerSpec, seat: RankSpec | None = None) -> None:
        self.spec, self.algorithm, self.train = spec, spec.algorithm, spec.train
        self.ranks = Ranks(spec.device, seat)
        self.models = Models(spec, self.ranks)
        self.policy, self.reference, self.model = self.models.policy, self.models.reference, self.models.policy.model
        self.reference_has_moved = False
        self.optimizer = make_optimizer(self.model, self.train)
        self.beta = self.algorithm.kl.beta
        self.perturbation: Perturbation | None = None
        self.parking = Offloader(self.ranks.device)
        weights, dtype = Weights(self.model), self.policy.dtype
        buckets = in_buckets(weights.units(), spec.bucket_bytes / dtype.itemsize)
        self.sender = SENDERS[spec.transport](
            self.ranks.rank, len(buckets), lambda number: weights.gather(buckets[number], dtype, spec.checkpoint_names)
        )

    def timed_step(self, groups: Sequence[ScoredGroup], step: int) -> dict[str, float]:
        """By its own clock, as the driver may be sampling meanwhile."""
        start = time.perf_counter()
        return self.step(groups, step) | {"time/learn": time.perf_counter() - start}

    def step(self, groups: Sequence[ScoredGroup], step: int) -> dict[str, float]:
        """Learns from one batch, and returns its metrics."""
        batch = Batch(groups, self.ranks.device)
        count = self.train.minibatches
        minibatches = [self._minibatch(batch, batch.groups[first::count]) for first in range(count)]
        self._score_ahead(batch, minibatches)
        rate = learning_rate(self.train, step)
        for parameters in self.optimizer.param_groups:
            parameters["lr"] = rate
        updates = []
        for rounds in minibatches * self.train.epochs:
            updates.append(self._update(batch, rounds))
            if updates[-1].over_limit or not updates[-1].finite:
                break
        batch.exchange(self.ranks)
        packed = sum(len(turn.pack.token_ids) for rounds in minibatches for turn in rounds if not turn.is_idle)
        metrics = update_metrics(updates) | batch_metrics(batch, self.algorithm)
        metrics |= {"learning_rate": rate, "tokens/packed": int(self.ranks.totals([packed])[0])}
        if self.algorithm.kl.term != "none":
            metrics["kl/beta"] = self.beta
            self.beta = next_beta(self.algorithm.kl, self.beta, metrics["kl/mean"], step, self.train.steps)
        every = self.algorithm.reference.refresh_every
        if self.reference and every and step % every == 0:
            blend(self.reference.model, self.model, self.algorithm.reference.mix)
            self.reference_has_moved = True
        return metrics

    def _minibatch(self, batch: Batch, groups: range) -> list[MicroBatch]:
        """Groups without a gradient get no backward pass. One always has it, so that the optimiser sees a zero."""
        moving = [group for group in groups if batch.has_gradient(self.algorithm, group)] or [groups[0]]
        still = [group for group in groups if group not in moving]
        rounds = [self._rounds(batch.trajectories, list(map(batch.members_of, some))) for some in (still, moving)]
        return [replace(turn, has_gradient=False) for turn in rounds[0]] + rounds[1]

    def _rounds(self, trajectories: Sequence[Trajectory], groups: list[range]) -> list[MicroBatch]:
        budget = self._budget(max(map(len, groups), default=0))
        return plan_micro_batches(trajectories, groups, budget, self.ranks.rank, self.ranks.size)

    def _budget(self, group_size: int) -> int | None:
        spec = self.spec
        packs = spec.settings.prefix_tree and not self.models.no_packing_reason
        return spec.settings.budget(spec.device, group_size * spec.max_new_tokens) if packs else None

    @torch.no_grad()
    def _score_ahead(self, batch: Batch, minibatches: list[list[MicroBatch]]) -> None:
        """Pays for a separate pass only where the first update cannot supply the old log-probs in time."""
        for number, rounds in enumerate(minibatches):
            for turn in rounds:
                divided = any(batch.depends_on_others(self.algorithm, share) for share in turn.members_by_rank)
                if number > 0 or (self.algorithm.kl.before_baseline and divided):
                    self._score(batch, turn)
        batch.exchange(self.ranks)

    def _score(self, batch: Batch, turn: MicroBatch) -> Scores:
        """A round's first scores, which must come before any update, are also its old ones."""
        first, kl, bonus = not batch.has_old(turn), self.algorithm.kl, self.algorithm.entropy_bonus > 0
        reference = forward = None
        if self.reference and (kl.is_exact or (first and kl.needs_full_vocabulary)):
            with span("forward and reference"):
                scores, reference, forward = self.policy.compare(self.reference, turn.pack, batch.width, bonus)
        else:
            if self.reference and first:
                with span("reference"), torch.no_grad():
                    reference = self.reference.score(turn.pack, batch.width).logprobs
            with span("forward"):
                scores = self.policy.score(turn.pack, batch.width, bonus)
        if first:
            batch.record_old(turn, scores, reference, forward)
        return scores

    def _update(self, batch: Batch, rounds: list[MicroBatch]) -> Update:
        members = [member for turn in rounds for member in turn.members]
        weights = torch.zeros_like(batch.rewards)
        weights[members] = sample_weights(self.algorithm.aggregation, batch.mask[members], self.spec.max_new_tokens)
        update = Update(tokens=int(batch.mask[members].sum()))
        for turn in rounds:
            with torch.set_grad_enabled(turn.has_gradient):
                scores = self._score(batch, turn)
            if turn.is_idle:
                value = 0 * scores.logprobs.sum()
            else:
                targets = batch.targets(self.algorithm, self.beta, turn.pack, weights)
                loss = policy_loss(self.algorithm, self.beta, scores, targets)
                update.add(loss, scores, targets)
                value = loss.value * self.ranks.size  # FSDP averages over the ranks, and the loss is a sum
            if turn.has_gradient:
                with span("backward"):
                    value.backward()
        self.models.reshard()
        update.add_other_ranks(self.ranks)
        with span("optimiser"):
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.train.max_grad_norm or torch.inf)
            update.grad_norm = float(full_tensor(norm))
            update.over_limit = update.old_kl > (self.algorithm.old_kl.limit or torch.inf)
            if update.applied:
                self.optimizer.step()
            self.optimizer.zero_grad()
        return update

    def drift(self, trajectories: Sequence[Trajectory], group_size: int, temperature: float) -> dict[str, float]:
        """From the reference as it was at the start, which is loaded for the occasion if it is not at hand."""
        original = (not self.reference_has_moved and self.reference) or self.models.starting_reference()
        ours, theirs = (replace(policy, temperature=temperature) for policy in (self.policy, original))
        groups = [range(first, first + group_size) for first in range(0, len(trajectories), group_size)]
        metrics = measure_drift(ours, theirs, self._rounds(trajectories, groups), self.ranks)
        self.models.reshard()
        return metrics

    def no_packing_reason(self) -> str | None:
        return self.models.no_packing_reason

    def hold(self, phase: Phase) -> None:
        """Keeps on a shared GPU only what that phase needs."""
        weights = list(self.model.parameters())
        rest = [moment for state in self.optimizer.state.values() for moment in state.values() if moment.ndim]
        if self.reference and self.reference.model is not self.model:
            rest += self.reference.model.parameters()
        self.parking.park({Phase.SAMPLE: weights + rest, Phase.SYNC: rest, Phase.LEARN: []}[phase])
        self.parking.fetch({Phase.SAMPLE: [], Phase.SYNC: weights, Phase.LEARN: weights + rest}[phase])

    def save(self, folder: str) -> None:
        reference = self.reference.model if self.reference and self.reference_has_moved else None
        save_state(Path(folder), self.model, self.optimizer, reference, self.beta, self.ranks)

    def load(self, folder: str, step: int) -> None:
        reference, kl = self.reference.model if self.reference else None, self.algorithm.kl
        beta, self.reference_has_moved = load_state(Path(folder), self.model, self.optimizer, reference)
        # Only an adaptive β has a past. Any other follows from the config, which the resume may have changed.
        self.beta = beta if kl.target is not None else next_beta(kl, kl.beta, 0.0, step, self.train.steps)

    @torch.no_grad()
    def logprobs(self, trajectories: Sequence[Trajectory]) -> list[list[float]]:
        """The current policy's log-probs of each trajectory's choices."""
        everyone, found = range(len(trajectories)), dict[int, list[float]]()
        budget = self._budget(len(everyone))
        for turn in plan_micro_batches(trajectories, [everyone], budget, rank=0, ranks=1):  # each rank does them all
            rows = self.policy.score(turn.pack, max(turn.pack.lengths)).logprobs.tolist()
            found |= {m: row[:n] for m, row, n in zip(turn.pack.members, rows, turn.pack.lengths, strict=True)}
        self.models.reshard()
        return [found[member] for member in everyone]

    def perturb(self, size: float) -> None:
        self.perturbation = self.perturbation or Perturbation(self.model)
        self.perturbation.apply(size)

    def restore(self) -> None:
        if self.perturbation:
            self.perturbation.undo()
        self.perturbation = None
