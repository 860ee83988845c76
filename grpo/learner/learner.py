"""One learning step: reference and old log-probs, advantages, and the updates."""

import copy
from collections.abc import Sequence
from pathlib import Path

import torch

from grpo.learner.batch import Batch
from grpo.learner.compatibility import check_head, tree_obstacle
from grpo.learner.drift import measure_drift
from grpo.learner.metrics import Update, batch_metrics, update_metrics
from grpo.learner.optimizer import learning_rate, make_optimizer
from grpo.learner.packing import Pack, build_pack, plan_packs
from grpo.learner.policy import Policy, load_model
from grpo.learner.records import LearnerSpec, ScoredGroup, Trajectory
from grpo.learner.state import load_state, save_state
from grpo.learner.weights import Disturbance, blend, named_weights
from grpo.objective.aggregation import sample_weights
from grpo.objective.beta import next_beta
from grpo.objective.loss import Scores, policy_loss
from rollout_workers.transport import RawTensor, to_raw


class Learner:
    def __init__(self, spec: LearnerSpec) -> None:
        self.spec, self.algorithm, self.train = spec, spec.algorithm, spec.train
        self.model = load_model(spec.model, spec.device, spec.trust_remote_code)
        given = [load_model(spec.reference, spec.device, spec.trust_remote_code)] if spec.reference else []
        self.obstacle: str | None = None
        for model in (self.model, *given):
            check_head(model)
            if spec.settings.prefix_tree:
                self.obstacle = self.obstacle or tree_obstacle(model, spec.max_length)
        self.budget = spec.settings.micro_batch_tokens or (512 if spec.device == "cpu" else 4096)
        scoring = (spec.temperature, getattr(torch, spec.dtype), spec.settings.logit_chunk_tokens)
        self.policy = Policy(self.model, *scoring)
        self.reference = None
        if self.algorithm.kl.needs_reference:
            self.reference = Policy((given[0] if given else copy.deepcopy(self.model)).requires_grad_(False), *scoring)
        self.reference_has_moved = False
        self.optimizer = make_optimizer(self.model, self.train)
        self.beta = self.algorithm.kl.beta
        self.disturbance: Disturbance | None = None

    def step(self, groups: Sequence[ScoredGroup], step: int) -> dict[str, float]:
        """Learns from one batch, and returns its metrics."""
        batch = Batch(groups, self.model.device)
        count = self.train.minibatches
        members = [batch.members_of(group) for group in batch.groups]
        minibatches = [self._pack(batch.trajectories, members[first::count]) for first in range(count)]
        self._score_ahead(batch, minibatches)
        rate = learning_rate(self.train, step)
        for parameters in self.optimizer.param_groups:
            parameters["lr"] = rate
        updates = []
        for packs in minibatches * self.train.epochs:
            updates.append(self._update(batch, packs))
            if updates[-1].over_limit or not updates[-1].finite:
                break
        packed = sum(len(pack.token_ids) for packs in minibatches for pack in packs)
        metrics = update_metrics(updates) | batch_metrics(batch, self.algorithm)
        metrics |= {"learning_rate": rate, "tokens/packed": packed}
        if self.algorithm.kl.term != "none":
            metrics["kl/beta"] = self.beta
            self.beta = next_beta(self.algorithm.kl, self.beta, metrics["kl/mean"], step, self.train.steps)
        every = self.algorithm.reference.refresh_every
        if self.reference and every and step % every == 0:
            blend(self.reference.model, self.model, self.algorithm.reference.mix)
            self.reference_has_moved = True
        return metrics

    def _pack(self, trajectories: Sequence[Trajectory], groups: list[range]) -> list[Pack]:
        if self.spec.settings.prefix_tree and not self.obstacle:
            return plan_packs(trajectories, groups, self.budget)
        return [build_pack(trajectories, [member]) for group in groups for member in group]

    @torch.no_grad()
    def _score_ahead(self, batch: Batch, minibatches: list[list[Pack]]) -> None:
        """Pays for a separate pass only where the first update cannot supply the old log-probs in time."""
        for number, packs in enumerate(minibatches):
            for pack in packs:
                scope = len(batch.advantage_scope(self.algorithm, pack)) * batch.group_size
                if number > 0 or (self.algorithm.kl.before_baseline and len(pack.members) < scope):
                    self._score(batch, pack)

    def _score(self, batch: Batch, pack: Pack) -> Scores:
        """A pack's first scores, which must come before any update, are also its old ones."""
        first, kl, bonus = not batch.has_old(pack), self.algorithm.kl, self.algorithm.entropy_bonus > 0
        if self.reference and (kl.is_exact or (first and kl.needs_full_vocabulary)):
            scores, reference, forward = self.policy.compare(self.reference, pack, batch.width, bonus)
            if first:
                batch.reference[pack.members], batch.forward_kl[pack.members] = reference, forward
        else:
            if self.reference and first:
                with torch.no_grad():
                    batch.reference[pack.members] = self.reference.score(pack, batch.width).logprobs
            scores = self.policy.score(pack, batch.width, bonus)
        if first:
            batch.record_old(pack, scores)
        return scores

    def _update(self, batch: Batch, packs: list[Pack]) -> Update:
        members = [member for pack in packs for member in pack.members]
        weights = torch.zeros_like(batch.rewards)
        weights[members] = sample_weights(self.algorithm.aggregation, batch.mask[members], self.spec.max_new_tokens)
        update = Update(tokens=int(batch.mask[members].sum()))
        for pack in packs:
            scores = self._score(batch, pack)
            targets = batch.targets(self.algorithm, self.beta, pack, weights)
            loss = policy_loss(self.algorithm, self.beta, scores, targets)
            loss.value.backward()
            update.add(loss, scores, targets)
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.train.max_grad_norm or torch.inf)
        update.grad_norm = float(norm)
        update.over_limit = update.old_kl > (self.algorithm.old_kl.limit or torch.inf)
        if update.applied:
            self.optimizer.step()
        self.optimizer.zero_grad()
        return update

    def drift(self, trajectories: Sequence[Trajectory], group_size: int, temperature: float) -> dict[str, float]:
        """From the reference as it was at the start, which is loaded for the occasion if it is not at hand."""
        if self.reference and not self.reference_has_moved:
            original = self.reference.model
        else:
            original = load_model(self.spec.reference or self.spec.model, self.spec.device, self.spec.trust_remote_code)
        ours, theirs = (Policy(m, temperature, self.policy.dtype, self.policy.chunk) for m in (self.model, original))
        groups = [range(first, first + group_size) for first in range(0, len(trajectories), group_size)]
        return measure_drift(ours, theirs, self._pack(trajectories, groups))

    def plain_path_reason(self) -> str | None:
        return self.obstacle

    def export(self, checkpoint_names: bool) -> dict[str, RawTensor]:
        return to_raw(named_weights(self.model, checkpoint_names), self.policy.dtype)

    def save(self, folder: str) -> None:
        reference = self.reference.model if self.reference and self.reference_has_moved else None
        save_state(Path(folder), self.model, self.optimizer, reference, self.beta)

    def load(self, folder: str, step: int) -> None:
        reference, kl = self.reference.model if self.reference else None, self.algorithm.kl
        beta, self.reference_has_moved = load_state(Path(folder), self.model, self.optimizer, reference)
        # Only an adaptive β has a past. Any other follows from the config, which the resume may have changed.
        self.beta = beta if kl.target is not None else next_beta(kl, kl.beta, 0.0, step, self.train.steps)

    @torch.no_grad()
    def logprobs(self, trajectories: Sequence[Trajectory]) -> list[list[float]]:
        """The current policy's log-probs of each trajectory's choices."""
        packs = [build_pack(trajectories, [member]) for member in range(len(trajectories))]
        return [self.policy.score(pack, pack.lengths[0]).logprobs[0].tolist() for pack in packs]

    def disturb(self, size: float) -> None:
        self.disturbance = self.disturbance or Disturbance(self.model)
        self.disturbance.apply(size)

    def restore(self) -> None:
        if self.disturbance:
            self.disturbance.undo()
        self.disturbance = None
