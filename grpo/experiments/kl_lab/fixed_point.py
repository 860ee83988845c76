"""Where a config's whole objective converges: the policy at which its expected update is zero.

That update need not be the gradient of any function, so there may be no such policy, or many. The search therefore
starts twice, from the reference and from the uniform policy, and has converged only if both end at the same policy.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from grpo.errors import InputError
from grpo.experiments.kl_lab.convergence import Responses
from grpo.experiments.kl_lab.enumeration import Enumeration, why_not_enumerable
from grpo.experiments.kl_lab.groups import ExpectedBatch, Sampler
from grpo.objective.kl import exact_kl
from grpo.objective.loss import sample_weights

ENUMERATED_STEPS, SAMPLED_STEPS = 500, 1200
# How far apart the two ends may be, in total variation.
EXACT_TOLERANCE, SAMPLED_TOLERANCE = 0.002, 0.1
# Where only the rest of a batch is sampled, that is done anew after so many steps, and not in the last of them.
RESAMPLE_EVERY, SETTLING_STEPS = 30, 100


@dataclass(frozen=True)
class Ends:
    """Where the two searches stopped, as [P, R] log-probs of the responses."""

    from_reference: Tensor
    from_uniform: Tensor
    inexact: str | None  # what was sampled, and why

    @property
    def distance(self) -> float:
        return float((self.from_reference.exp() - self.from_uniform.exp()).abs().sum(-1).mean() / 2)

    @property
    def noise(self) -> float:
        """About what sampling adds to a KL. Both ends have their own noise, so the KL between them has it twice."""
        return max(0.0, float(exact_kl(self.from_reference, self.from_uniform).mean()) / 2) if self.inexact else 0.0

    @property
    def converged(self) -> bool:
        return self.distance < (SAMPLED_TOLERANCE if self.inexact else EXACT_TOLERANCE)


def find_ends(sampler: Sampler) -> Ends:
    language, inexact, follow = sampler.language, None, _follow_enumerated
    if reason := why_not_enumerable(sampler):
        inexact, follow = f"the groups were sampled, as {reason}", _follow_sampled
    elif sampler.needs_batch:
        inexact = "every group was listed, but the rest of its batch, on which its advantages depend, was sampled"
    ends = (follow(sampler, start.clone()) for start in (language.reference, torch.zeros_like(language.reference)))
    from_reference, from_uniform = (language.token_logprobs(logits.log_softmax(-1)).sum(-1) for logits in ends)
    return Ends(from_reference, from_uniform, inexact)


def expected_gradient(sampler: Sampler, expected_batch: Callable[[Responses], ExpectedBatch], logits: Tensor) -> Tensor:
    """[P, N, V]: the gradient of the trainer's loss in a batch's first update, in expectation over the batch."""
    language, settings, logits = sampler.language, sampler.settings, logits.detach().requires_grad_()
    responses = Responses(language, settings, logits.log_softmax(-1))
    batch = expected_batch(responses)
    later = 0 if settings.kl_before_baseline else responses.penalties.flatten(0, 1)[batch.rows]
    # Each response is weighted as in a batch of all of them. For token-mean, that is right up to a common factor.
    weights = len(language.mask) * sample_weights(settings.aggregation, language.mask, language.mask.shape[1])
    weights = batch.probabilities * weights[batch.rows % len(weights)]
    (gradient,) = torch.autograd.grad(responses.loss(batch.rows, batch.advantages - later, weights), logits)
    if not gradient.isfinite().all():
        raise InputError(
            "The objective's gradient became NaN or infinite, where the policy's smallest log-prob of a token was "
            f"{float(responses.old.min()):.3g}. If a function of your own exponentiates a log-ratio, clamp that."
        )
    return gradient


def _follow_enumerated(sampler: Sampler, logits: Tensor) -> Tensor:
    """Rprop goes by the gradient's signs alone, so it also moves tokens whose probabilities are tiny."""
    enumeration, optimizer = Enumeration(sampler), torch.optim.Rprop([logits], lr=0.05, step_sizes=(1e-6, 0.2))
    resampling = range(0, ENUMERATED_STEPS - SETTLING_STEPS, RESAMPLE_EVERY) if sampler.needs_batch else range(0)
    for step in range(ENUMERATED_STEPS):
        if step in resampling:
            responses = Responses(sampler.language, sampler.settings, logits.log_softmax(-1))
            # The last estimate decides where the search ends, so it gets the most batches.
            enumeration.sample_the_rest(responses, sampler.batches * (400 if step == resampling[-1] else 30))
        logits.grad = expected_gradient(sampler, enumeration.expected_batch, logits)
        optimizer.step()
    return logits


def _follow_sampled(sampler: Sampler, logits: Tensor) -> Tensor:
    """The sign of a noisy gradient is biased, so this is Adam, with a rate that falls to zero."""
    optimizer = torch.optim.Adam([logits], betas=(0.9, 0.99), eps=1e-12)
    for step in range(SAMPLED_STEPS):
        optimizer.param_groups[0]["lr"] = 0.1 * math.cos(math.pi / 2 * step / SAMPLED_STEPS) ** 4
        logits.grad = expected_gradient(sampler, sampler.expected_batch, logits)
        optimizer.step()
    return logits
