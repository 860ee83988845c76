"""One rank of the learner. `Learner.step` learns from a batch; the other methods serve syncs and checkpoints."""

import contextlib
import gc
import math
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain, compress
from pathlib import Path

import torch
from torch import Tensor

from grpo.cluster.timeline import span
from grpo.config.teacher import TEACHER_KL
from grpo.learner.attention import has_tree_attention
from grpo.learner.batch import Batch
from grpo.learner.checkpoint import load_state, save_state
from grpo.learner.frozen import Frozen, forward
from grpo.learner.metrics import Update, measure_drift, ratio_metrics, update_metrics
from grpo.learner.models import LearnerSpec, Models
from grpo.learner.offload import Offloader
from grpo.learner.optimizer import learning_rate, make_optimizer
from grpo.learner.packing import MIN_SHARED_PREFIX, MicroBatch, Pack, plan_micro_batches, shared_prefix, token_budget
from grpo.learner.policy import Policy
from grpo.learner.probes import Probe, Prober, Sketches
from grpo.learner.ranks import Ranks, RankSpec, full_tensor
from grpo.learner.reference import Reference
from grpo.learner.supervised import Imitation, imitate
from grpo.learner.teacher import Teacher
from grpo.learner.thinning import Thinning
from grpo.learner.weights import SENDERS, NcclSender, Perturbation, Weights, in_buckets
from grpo.objective.kl import next_beta
from grpo.objective.loss import PolicyOutputs, policy_loss
from grpo.types import StepResult, TrainingGroup, Trajectory
from rollout_workers.buckets import Bucket
from rollout_workers.types import Phase


class Learner:
    """Every rank is given the same calls with the same arguments, and returns the same results."""

    def __init__(self, spec: LearnerSpec, rank: RankSpec | None = None) -> None:
        self.spec, self.algorithm, self.train = spec, spec.algorithm, spec.train
        self.ranks = Ranks(spec.device, rank)
        self.models = Models(spec, self.ranks)
        self.policy, self.model = self.models.policy, self.models.policy.model
        self.reference = Reference(self.models) if self.algorithm.kl.needs_reference else None
        self.teacher = spec.teacher and Teacher(
            self.models.load_frozen(spec.teacher.name), spec.teacher, self.algorithm
        )
        self.frozen: list[Frozen] = [each for each in (self.reference, self.teacher) if each]
        self.loaded = [self.policy, *(each.policy for each in self.frozen)]
        self.optimizer = make_optimizer(self.model, self.train)
        self.beta = self.algorithm.kl.beta
        self.perturbation: Perturbation | None = None
        self.offloader = Offloader(self.ranks.device)
        self.weights, self.sender = Weights(self.model, spec.trained_vision), SENDERS[spec.transport]()
        self.buckets = in_buckets(self.weights.units(), spec.bucket_bytes / self.policy.dtype.itemsize)

    def step(
        self, groups: Sequence[TrainingGroup], advantages: Tensor, step: int, examples: Sequence[Trajectory] = ()
    ) -> StepResult:
        """Makes one optimiser update for each minibatch and epoch. `advantages` is [groups, samples in a group].

        The minibatches share out any worked `examples`, and each gets at least one.
        """
        start = time.perf_counter()
        batch = Batch(self.algorithm, groups, advantages, self.ranks.device, (self.train.seed, step))
        thinning, count = self._thin(batch, step), self.train.minibatches
        minibatches = [self._plan_minibatch(batch, batch.groups[first::count]) for first in range(count)]
        batch.allocate(chain(*minibatches))
        for each in self.frozen:
            each.begin(batch)
        self._compute_old_logprobs(batch, minibatches)
        rate, updates = self._set_rate(step), []
        for number, minibatch in list(enumerate(minibatches)) * self.train.epochs:
            own_examples = examples and examples[number % len(examples) :: count]
            updates.append(self._update(batch, batch.groups[number::count], minibatch, own_examples))
            if updates[-1].over_kl_limit or not updates[-1].finite:
                break
        if thinning:
            thinning.complete_means()
        metrics = update_metrics(updates) | ratio_metrics(updates) | batch.means.over(self.ranks)
        if self.thins:
            metrics["groups/thinned"] = sum(not batch.is_kept(group) for group in batch.groups)
        kept = compress(batch.trajectories, batch.counts.tolist())
        metrics["tokens/unpacked"] = sum(each.unpacked_tokens for each in kept)
        metrics |= {"learning_rate": rate, "tokens/packed": int(self.ranks.totals([batch.packed_tokens])[0])}
        if self.algorithm.kl.term != "none":
            metrics["kl/beta"] = self.beta
            measured = metrics["kl/mean"] if batch.lengths.any() else math.nan  # NaN leaves an adaptive β as it is
            self.beta = next_beta(self.algorithm.kl, self.beta, measured, step, self.train.steps)
        for each in self.frozen:
            each.end_step(step)
        applied, skipped = sum(u.applied for u in updates), not all(u.finite for u in updates)
        return StepResult(applied, skipped, metrics.pop("logprob_gap"), time.perf_counter() - start, metrics)

    def supervised_step(self, examples: Sequence[Trajectory], step: int) -> StepResult:
        """One optimiser update on worked examples alone."""
        start, rate, update = time.perf_counter(), self._set_rate(step), Update(tokens=0)
        imitation = self._imitate(update, examples, weight=1.0)
        self._apply(update)
        metrics = update_metrics([update]) | {"learning_rate": rate, "tokens/packed": imitation.packed_tokens}
        metrics["tokens/unpacked"] = sum(each.unpacked_tokens for each in examples)
        return StepResult(int(update.applied), not update.finite, 0.0, time.perf_counter() - start, metrics)

    def _set_rate(self, step: int) -> float:
        rate = learning_rate(self.train, step)
        for parameters in self.optimizer.param_groups:
            parameters["lr"] = rate
        return rate

    @property
    def thins(self) -> bool:
        return self.algorithm.thins(with_teacher=bool(self.teacher))

    def _thin(self, batch: Batch, step: int) -> Thinning | None:
        """Only where some groups have an advantage. Without any, the KL term's gradient is all that there is."""
        if not (self.reference and self.thins and 0 < sum(map(batch.has_gradient, batch.groups)) < len(batch.groups)):
            return None
        micro_batches = self._pack(batch.trajectories, list(map(batch.members_of, batch.groups)))
        prefix = shared_prefix(batch.trajectories, micro_batches, MIN_SHARED_PREFIX[self.spec.device])
        self.reference.score_ahead(batch, micro_batches, prefix)
        (thinning := Thinning(batch, self.reference)).draw(self.beta, (self.train.seed, step))
        return thinning

    def _plan_minibatch(self, batch: Batch, groups: range) -> list[MicroBatch]:
        """Groups without a gradient get no backward pass. At least one gets it, so gradients are zero and not None."""
        has_further_term = any(each.adds_gradient for each in self.frozen)
        kept = list(filter(batch.is_kept, groups))
        trained = [group for group in kept if has_further_term or batch.has_gradient(group)] or [groups[0]]
        others = sorted(set(kept) - set(trained))
        forward_only = self._pack(batch.trajectories, [batch.members_of(g) for g in others])
        with_backward = self._pack(batch.trajectories, [batch.members_of(g) for g in trained])
        with_backward = with_backward or [MicroBatch([], [])]  # if these groups have no tokens, all ranks idle
        return [replace(micro_batch, has_gradient=False) for micro_batch in forward_only] + with_backward

    def _pack(self, trajectories: Sequence[Trajectory], groups: list[range]) -> list[MicroBatch]:
        budget = self._token_budget(trajectories, max(map(len, groups), default=0))
        return plan_micro_batches(trajectories, groups, budget, self.ranks.rank, self.ranks.size)

    def _token_budget(self, trajectories: Sequence[Trajectory], group_size: int) -> int | None:
        """The most tokens in one micro-batch, or None if each sample must go alone."""
        spec, turns = self.spec, max((trajectory.turns for trajectory in trajectories), default=0)
        if not spec.settings.prefix_tree or self.models.no_packing_reason:
            return None
        is_sparse = all(has_tree_attention(each.model) for each in self.loaded)
        config = self.model.config.get_text_config() if is_sparse else None
        return token_budget(spec.settings, spec.device, group_size * spec.max_new_tokens, turns, config)

    @torch.no_grad()
    def _compute_old_logprobs(self, batch: Batch, minibatches: list[list[MicroBatch]]) -> None:
        """An extra pass, for later minibatches and for KL baselines that span micro-batches. The rest needs none."""

        def spans_others(micro_batch: MicroBatch) -> bool:
            return any(each.needs_other_samples(own) for each in self.frozen for own in micro_batch.members_by_rank)

        for number, minibatch in enumerate(minibatches):
            wanted = [each for each in minibatch if number or spans_others(each)]
            with self._sharing_prefix(batch, wanted):
                for micro_batch in wanted:
                    self._forward(batch, micro_batch, micro_batch.pack(batch.trajectories))
        for frozen in self.frozen:
            frozen.exchange()

    @contextlib.contextmanager
    def _sharing_prefix(self, batch: Batch, micro_batches: list[MicroBatch]) -> Iterator[None]:
        token_ids = shared_prefix(batch.trajectories, micro_batches, MIN_SHARED_PREFIX[self.spec.device])
        first_passes = sum(not each.is_idle and not batch.has_old(each) for each in micro_batches)
        with contextlib.ExitStack() as stack:
            for policy in self.loaded:
                stack.enter_context(policy.sharing(token_ids))
            if self.policy.prefix and first_passes:
                batch.packed_tokens -= (first_passes - 1) * len(token_ids)
            yield

    def _forward(self, batch: Batch, micro_batch: MicroBatch, pack: Pack) -> PolicyOutputs:
        """A micro-batch's first pass always comes before any update, so its log-probs are recorded as the old ones."""
        is_first, bonus = not batch.has_old(micro_batch), self.algorithm.entropy_bonus > 0
        outputs, scores = forward(self.policy, self.frozen, pack, batch.width, is_first, bonus)
        if is_first:
            with torch.no_grad():
                sampled = batch.record_old(micro_batch, pack, outputs)
                for each in self.frozen:
                    each.record(pack.members if micro_batch.own else [], outputs, scores[each], sampled)
        return outputs

    def _update(
        self, batch: Batch, groups: range, minibatch: list[MicroBatch], examples: Sequence[Trajectory]
    ) -> Update:
        members = [member for group in groups for member in batch.members_of(group)]  # the thinned ones count too
        weights = batch.sample_weights(members, self.spec.max_new_tokens)
        update = Update(tokens=int(batch.loss_tokens[members].sum()))
        with self._sharing_prefix(batch, minibatch):
            for micro_batch in minibatch:
                pack = micro_batch.pack(batch.trajectories)
                with torch.set_grad_enabled(micro_batch.has_gradient):
                    outputs = self._forward(batch, micro_batch, pack)
                if micro_batch.is_idle:
                    value = 0 * outputs.logprobs.sum()
                else:
                    targets = batch.targets(pack.members, weights)
                    for each in self.frozen:
                        targets = each.adjust(pack.members, self.beta, targets)
                    loss = policy_loss(self.algorithm, self.beta, outputs, targets)
                    loss = replace(loss, value=loss.value + sum(each.loss(outputs, targets) for each in self.frozen))
                    update.add(loss, outputs, targets, batch.counts[pack.members])
                    value = loss.value * self.ranks.size  # FSDP averages over the ranks, and the loss is a sum
                if micro_batch.has_gradient:
                    with span("backward"):
                        value.backward()
        update.add_other_ranks(self.ranks)
        if examples:
            self._imitate(update, examples, self.spec.supervised_weight)
        self._apply(update)
        return update

    def _imitate(self, update: Update, examples: Sequence[Trajectory], weight: float) -> Imitation:
        micro_batches = self._pack(examples, [range(each, each + 1) for each in range(len(examples))])
        prefix = shared_prefix(examples, micro_batches, MIN_SHARED_PREFIX[self.spec.device])
        update.add_imitation(found := imitate(self.policy, examples, micro_batches, prefix, weight, self.ranks), weight)
        return found

    def _apply(self, update: Update) -> None:
        self._reshard()
        with span("optimiser"):
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.train.max_grad_norm or torch.inf)
            update.grad_norm = float(full_tensor(norm))
            update.over_kl_limit = update.old_kl > (self.algorithm.old_kl.limit or torch.inf)
            if update.applied:
                self.optimizer.step()
            self.optimizer.zero_grad()

    def drift(self, trajectories: Sequence[Trajectory], group_size: int, temperature: float) -> dict[str, float]:
        """The policy's entropy, and its KL to the reference of step 0, which is loaded on demand."""
        original = self.reference.policy if self.reference and not self.reference.has_moved else None
        reference = original or self.models.starting_reference()
        other = None if self.models.equals_policy(reference) else reference
        metrics = self._compare(other, trajectories, group_size, temperature)
        del reference, other  # or the collection could not free them
        if not original:  # FSDP's hooks tie a model into cycles, which could hold its weights for many steps
            gc.collect()
        return metrics

    def teacher_kl(self, trajectories: Sequence[Trajectory], group_size: int, temperature: float) -> dict[str, float]:
        if not self.teacher:
            return {}
        found = self._compare(self.teacher.policy, trajectories, group_size, temperature)
        return {TEACHER_KL: found["kl/per_token"], f"{TEACHER_KL}_per_sequence": found["kl/per_sequence"]}

    def _compare(
        self, other: Policy | None, trajectories: Sequence[Trajectory], group_size: int, temperature: float
    ) -> dict[str, float]:
        policy, other = replace(self.policy, temperature=temperature), other and replace(other, temperature=temperature)
        groups = [range(first, first + group_size) for first in range(0, len(trajectories), group_size)]
        micro_batches = self._pack(trajectories, groups)
        prefix = shared_prefix(trajectories, micro_batches, MIN_SHARED_PREFIX[self.spec.device])
        with torch.no_grad(), policy.sharing(prefix), other.sharing(prefix) if other else contextlib.nullcontext():
            metrics = measure_drift(policy, other, trajectories, micro_batches, self.ranks)
        self._reshard()
        return metrics

    def probe(self, groups: Sequence[TrainingGroup], probes: Sequence[Probe], seed: int) -> Sketches:
        """Sketches the gradient of each of these objectives on one batch. The weights stay as they are."""
        assert self.reference
        batch = Batch(probes[0].settings, groups, torch.zeros(0), self.ranks.device)
        micro_batches = self._pack(batch.trajectories, list(map(batch.members_of, batch.groups)))
        sketches = Prober(self.reference, groups, micro_batches, probes, seed).run()
        self._reshard()
        return sketches

    def _reshard(self) -> None:
        for policy in self.loaded:
            policy.backbone.reshard()

    def notices(self) -> list[str]:
        """What the user should know of how this rank computes. Each compiles for itself, so they may differ."""
        slower = {
            "this model is trained one sample at a time, without prefix sharing": self.models.no_packing_reason,
            "attention uses the dense mask, which takes more time and memory": self.models.no_sparse_reason,
        }
        return [f"{what}, because {reason}." for what, reason in slower.items() if reason]

    def save(self, folder: str | Path) -> None:
        reference = self.reference.policy.model if self.reference and self.reference.has_moved else None
        save_state(Path(folder), self.model, self.optimizer, reference, self.beta, self.ranks)

    def load(self, folder: str | Path, step: int) -> None:
        reference, kl = self.reference.policy.model if self.reference else None, self.algorithm.kl
        beta, has_moved = load_state(Path(folder), self.model, self.optimizer, reference)
        self.models.kept_images.clear()  # or the probe could not show a tower that differs from the engines'
        if self.reference:
            self.reference.has_moved = has_moved
        # Only an adaptive β depends on earlier steps. Any other follows from the config, which a resume may change.
        self.beta = beta if kl.target is not None else next_beta(kl, kl.beta, 0.0, step, self.train.steps)

    # The rest is called by the weight sync and its check.

    def count_buckets(self) -> int:
        return len(self.buckets)

    def make_bucket(self, number: int, senders: Collection[int]) -> Bucket:
        """All ranks gather the bucket's tensors together. Only the ranks in `senders` return them."""
        self.sender.release()
        tensors = self.weights.gather(self.buckets[number], self.policy.dtype, self.spec.on_disk_names)
        # GPU memory whose IPC handle is never opened is never freed, so the other ranks make no handles.
        return self.sender.pack(tensors) if self.ranks.rank in senders else Bucket([], [], [])

    def release_bucket(self) -> None:
        self.sender.release()

    def connect(self, host: str, port: int, world_size: int) -> None:
        if self.ranks.rank == 0 and isinstance(self.sender, NcclSender):
            self.sender.connect(host, port, world_size)

    def broadcast_bucket(self) -> None:
        if self.ranks.rank == 0 and isinstance(self.sender, NcclSender):
            self.sender.broadcast()

    def set_phase(self, phase: Phase) -> None:
        """Keeps on a shared GPU only what that phase needs, and offloads the rest to main memory."""
        weights = list(self.model.parameters())
        rest = [moment for state in self.optimizer.state.values() for moment in state.values() if moment.ndim]
        rest += [p for each in self.loaded if each.model is not self.model for p in each.model.parameters()]
        self.offloader.offload({Phase.SAMPLE: weights + rest, Phase.SYNC: rest, Phase.LEARN: []}[phase])
        self.offloader.reload({Phase.SAMPLE: [], Phase.SYNC: weights, Phase.LEARN: weights + rest}[phase])

    @torch.no_grad()
    def logprobs(self, trajectories: Sequence[Trajectory]) -> list[list[float]]:
        """The current policy's log-probs of each trajectory's sampled tokens. Each rank computes them all."""
        members, found = range(len(trajectories)), dict[int, list[float]]()
        budget = self._token_budget(trajectories, len(members))
        for micro_batch in plan_micro_batches(trajectories, [members], budget, 0, 1):
            pack = micro_batch.pack(trajectories)
            rows = self.policy.forward(pack, max(pack.lengths)).logprobs.tolist()
            found |= {m: row[:length] for m, row, length in zip(pack.members, rows, pack.lengths, strict=True)}
        self._reshard()
        return [found.get(member, []) for member in members]

    def perturb(self, size: float) -> None:
        self.perturbation = self.perturbation or Perturbation(self.model, self.spec.trained_vision)
        self.perturbation.apply(size)

    def restore(self) -> None:
        if self.perturbation:
            self.perturbation.undo()
        self.perturbation = None
