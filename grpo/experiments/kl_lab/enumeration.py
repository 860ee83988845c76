"""The expected batch, from a list of every group.

R responses make R^K groups of K, which are far too many. But rewards are 0 or 1, so for most objectives only the
number of successes matters. That leaves K + 1 patterns, whose chances are binomial. A KL penalty that enters the
baseline differs from response to response, but where the advantage is linear in it, its mean is all that matters.
"""

from dataclasses import replace

import torch
from torch import Tensor

from grpo.experiments.kl_lab.convergence import Responses
from grpo.experiments.kl_lab.groups import ExpectedBatch, Groups, Sampler

MAX_SIZE = 1024
MAX_TOKENS = 170_000  # of a batch that lists each response once for each pattern


def why_not_enumerable(sampler: Sampler) -> str | None:
    settings, size, trial = sampler.settings, sampler.size, sampler.trial
    before, found = settings.kl_before_baseline, trial.advantages(settings)
    tokens = size * len(sampler.language.rewards) * sampler.language.mask.numel()
    if size > MAX_SIZE:
        return f"groups of over {MAX_SIZE:,} are too large to list"
    if not torch.equal(found, trial.advantages(settings)):
        return "the advantage is random"
    if not sampler.has_linear_loss and (before or sampler.needs_batch or tokens > MAX_TOKENS):
        return "the surrogate is not linear in the advantage"
    if before and sampler.retries:
        return "dynamic sampling chooses the groups whose KL penalties enter the baseline"
    order = trial.rewards.argsort(descending=True)
    longest = torch.ones_like(trial.mask)
    plain = replace(trial, rewards=trial.rewards.gather(1, order), mask=longest).advantages(settings, False)[..., 0]
    # The first success of a sorted group stands for all its successes, and the last failure for all its failures.
    predicted = torch.where(trial.rewards > 0, plain[:, :1], plain[:, -1:])[..., None]
    if not torch.allclose(predicted * trial.mask, trial.advantages(settings, with_penalties=False)):
        return "the advantage depends on the order or the lengths of the samples"
    own, other = _effects_of_penalty(sampler)
    predicted = predicted + own * trial.penalties + other * (trial.penalties.sum(1, keepdim=True) - trial.penalties)
    if not torch.allclose(predicted * trial.mask, found):
        return "the KL penalty enters an advantage that is not linear in the rewards"
    return None


def _effects_of_penalty(sampler: Sampler) -> tuple[Tensor, Tensor]:
    """What a KL penalty of 1 adds to the advantage of its own sample, and to that of each other in the group."""
    failures, settings = _patterns(sampler)[:1], sampler.settings
    penalties = failures.penalties.index_fill(1, torch.tensor(0), 1)
    change = (replace(failures, penalties=penalties).advantages(settings) - failures.advantages(settings))[0, :, 0]
    return change[0], change[-1] * (sampler.size > 1)


def _patterns(sampler: Sampler) -> Groups:
    """Group m starts with m successes. All come again with a greedy response that succeeds, if that matters."""
    size, kinds = sampler.size, 1 + sampler.settings.needs_greedy_sample
    rewards = (torch.arange(size) < torch.arange(size + 1)[:, None]).double().repeat(kinds, 1)
    mask = torch.ones(*rewards.shape, sampler.language.mask.shape[1], dtype=torch.bool)
    return Groups(rewards, 0 * mask.double(), mask, torch.arange(kinds).double().repeat_interleave(size + 1))


class Enumeration:
    """It is exact, unless the advantages depend on the rest of the batch. Only that rest is then sampled."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.patterns = sampler, _patterns(sampler)
        self.own, self.other = _effects_of_penalty(sampler)
        self.replaced = self.patterns.are_replaced(sampler.settings).view(-1, sampler.size + 1)
        self.listed = self.patterns.advantages(sampler.settings)[..., 0]

    def sample_the_rest(self, responses: Responses, batches: int) -> None:
        """Averages each pattern's advantages over about `batches` batches in all, in which it is the first group."""
        sampler, patterns, count = self.sampler, self.patterns, len(self.listed)
        repeats, self.listed = max(1, batches // count), torch.zeros_like(self.listed)
        for _ in range(repeats):
            rest = sampler.draw(responses, sampler.batch_groups)[1][1:]
            for number in range(count):
                batch = patterns[number : number + 1].followed_by(rest)
                self.listed[number] += batch.advantages(sampler.settings)[0, :, 0] / repeats

    def expected_batch(self, responses: Responses) -> ExpectedBatch:
        size, retries, rewards = self.sampler.size, self.sampler.retries, self.sampler.language.rewards.long()
        chances, greedy = responses.probabilities, responses.greedy_rewards.long() * (len(self.replaced) > 1)
        # Failure has a sum of its own, as 1 − success would round a rare failure to zero.
        failure, success = ((chances * (rewards == value)).sum(-1, keepdim=True) for value in (0, 1))
        # `gains` and `odds` are [P, 2, K]: by the prompt, a sample's own reward, and the others' number of successes.
        listed = self.listed.view(-1, size + 1, size)[:, :, [-1, 0]][greedy]
        gains = torch.stack([listed[:, :-1, 0], listed[:, 1:, 1]], 1)
        odds = _binomial(size - 1, success, failure)[:, None].expand_as(gains)
        if retries:
            # A draw is followed by another with the chance `again`, and only the last draw may keep any pattern.
            replaced = self.replaced[greedy]
            again = (_binomial(size, success, failure) * replaced).sum(-1).mean()
            kept = torch.where(replaced, again**retries, (again ** torch.arange(retries + 1)).sum())
            odds = odds * torch.stack([kept[:, :-1], kept[:, 1:]], 1)
        if self.sampler.has_linear_loss:
            total = odds.sum(-1, keepdim=True)
            gains, odds = ((odds * gains).sum(-1, keepdim=True) / total).nan_to_num(), total
        mean_penalty = (chances[..., None] * responses.penalties).sum(1, keepdim=True)
        penalties = self.own * responses.penalties + self.other * (size - 1) * mean_penalty
        by_response = torch.arange(len(rewards))[:, None], rewards
        return ExpectedBatch(
            rows=torch.arange(rewards.numel()).repeat_interleave(gains.shape[-1]),
            advantages=(gains[by_response][..., None] + penalties[:, :, None]).flatten(0, 2),
            probabilities=(chances[..., None] * odds[by_response]).flatten() / len(rewards),
        )


def _binomial(trials: int, success: Tensor, failure: Tensor) -> Tensor:
    """[P, 1] to [P, trials + 1]: the chance of each number of successes."""
    wins = torch.arange(trials + 1, dtype=torch.float64)
    ways = -(wins + 1).lgamma() - (trials - wins + 1).lgamma()
    return (ways + wins.xlogy(success) + (trials - wins).xlogy(failure)).softmax(-1)
