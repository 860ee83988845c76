"""Groups of the toy language's responses, and the expected batch that is estimated by sampling them."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from grpo.config.algorithm import AlgorithmSettings
from grpo.experiments.kl_lab.convergence import Language, Responses
from grpo.objective.advantages import advantages
from grpo.objective.loss import PolicyOutputs, Targets, policy_loss

SAMPLES_PER_STEP = 2048
MAX_BATCHES_PER_STEP = 8
MAX_PLUGIN_CALLS_PER_STEP = 32  # a user's advantage is called for one group at a time


@dataclass(frozen=True)
class Groups:
    """All that the advantages of G groups of K samples may depend on."""

    rewards: Tensor  # [G, K]
    penalties: Tensor  # [G, K, T] the KL penalties in the reward
    mask: Tensor  # [G, K, T]
    greedy: Tensor  # [G] the reward of the prompt's greedy response

    def __getitem__(self, index: slice | Tensor) -> Self:
        return type(self)(*(values[index] for values in vars(self).values()))

    def followed_by(self, others: Self) -> Self:
        return type(self)(*map(torch.cat, zip(vars(self).values(), vars(others).values(), strict=True)))

    def advantages(self, settings: AlgorithmSettings, with_penalties: bool = True) -> Tensor:
        """[G, K, T]. As in the trainer, a penalty that enters after the scaling is subtracted later."""
        greedy = self.greedy if settings.needs_greedy_sample else None
        if with_penalties and settings.kl_before_baseline:
            return advantages(settings, self.rewards, self.penalties, self.mask, greedy=greedy)
        inputs = self.rewards, torch.zeros_like(self.rewards)[..., None], self.mask[..., :1], self.mask.sum(-1)
        return advantages(settings, *inputs, greedy=greedy) * self.mask

    def are_replaced(self, settings: AlgorithmSettings) -> Tensor:
        """[G]: which of them dynamic sampling drops."""
        if settings.follows_reward_differences:
            return (self.rewards == self.rewards[:, :1]).all(-1)
        return ~self.advantages(settings.model_copy(update={"whiten": False}), with_penalties=False).any((1, 2))


@dataclass(frozen=True)
class ExpectedBatch:
    """S samples whose losses, weighted by `probabilities`, add up to the expected loss of one sample in training."""

    rows: Tensor  # [S] rows of `Responses`
    advantages: Tensor  # [S, T]
    probabilities: Tensor  # [S]


class Sampler:
    """Draws batches as training would. It tries the objective on random inputs to learn what that depends on."""

    def __init__(self, language: Language, settings: AlgorithmSettings, size: int, batch_groups: int) -> None:
        self.language, self.settings, self.size = language, settings, size
        self.retries = settings.dynamic_sampling.max_retries if settings.dynamic_sampling.enabled else 0
        self.has_linear_loss = _has_linear_loss(language, settings)
        self.trial = _random_groups(language, settings, size)
        self.needs_batch = not torch.allclose(
            self.trial.advantages(settings)[:24], self.trial[:24].advantages(settings)
        )
        groups = max(1, SAMPLES_PER_STEP // size)
        if settings.advantage:
            positions = language.mask.shape[1] if settings.kl_before_baseline and not settings.kl.by_sequence else 1
            groups = min(groups, max(1, MAX_PLUGIN_CALLS_PER_STEP // positions))
        # Groups that do not affect each other go into one large batch, which is faster.
        self.batch_groups = min(batch_groups, groups) if self.needs_batch else groups
        self.batches = min(groups // self.batch_groups, MAX_BATCHES_PER_STEP)

    def draw(self, responses: Responses, count: int) -> tuple[Tensor, Groups]:
        """[count, K] rows, and their groups. Each group's prompt is drawn by itself, as from a large data set."""
        chances = responses.probabilities
        tables = self.language.rewards, responses.penalties, responses.mask

        def new_rows() -> Tensor:
            options = torch.multinomial(chances, count * self.size, replacement=True).view(-1, count, self.size)
            prompts = torch.randint(len(chances), (count,))
            return prompts[:, None] * chances.shape[1] + options[prompts, torch.arange(count)]

        def groups_of(rows: Tensor) -> Groups:
            rewards, penalties, mask = (table.flatten(0, 1)[rows] for table in tables)
            return Groups(rewards, penalties, mask, responses.greedy_rewards[rows[:, 0] // chances.shape[1]])

        rows = new_rows()
        for _ in range(self.retries):
            rows = torch.where(groups_of(rows).are_replaced(self.settings)[:, None], new_rows(), rows)
        return rows, groups_of(rows)

    def expected_batch(self, responses: Responses) -> ExpectedBatch:
        """An estimate without bias, for any objective."""
        drawn, groups = self.draw(responses, self.batches * self.batch_groups)
        batches = (groups[index] for index in torch.arange(len(drawn)).chunk(self.batches))
        rows, gains = drawn.flatten(), torch.cat([each.advantages(self.settings) for each in batches]).flatten(0, 1)
        if not self.has_linear_loss:
            return ExpectedBatch(rows, gains, gains.new_full(rows.shape, 1 / len(rows)))
        chances, kinds = responses.probabilities.flatten() / len(responses.probabilities), self._kinds()
        expected = len(rows) * kinds.bincount(chances)[kinds]
        counts = kinds[rows].bincount(minlength=len(kinds))[kinds] if self.retries else expected
        sums = gains.new_zeros(len(kinds), gains.shape[1]).index_add(0, kinds[rows], gains)[kinds]
        means, probabilities = sums / counts[:, None], chances * counts / expected
        return ExpectedBatch(torch.arange(len(kinds)), means.nan_to_num(), probabilities.nan_to_num())

    def _kinds(self) -> Tensor:
        """One number for the rows that the advantage cannot tell apart. Pooling their samples removes most noise."""
        rewards, lengths = self.language.rewards.long(), self.language.mask.sum(-1)
        if self.settings.kl_before_baseline:
            return torch.arange(rewards.numel())
        keys = (2 * torch.arange(len(rewards))[:, None] + rewards) * lengths.max() + lengths
        return keys.flatten().unique(return_inverse=True)[1]


def _random_groups(language: Language, settings: AlgorithmSettings, size: int) -> Groups:
    """The chances of success and the sizes of the penalties span their ranges, to show a clip or a special case."""
    rewards = torch.linspace(0, 1, 48, dtype=torch.float64)[:, None].expand(-1, size).bernoulli()
    mask = language.mask[torch.randint(len(language.mask), rewards.shape)]
    penalties = torch.randn(mask.shape, dtype=torch.float64) * torch.logspace(-2, 2, len(mask))[:, None, None]
    groups = Groups(rewards, penalties, mask, torch.randint(2, (len(mask),)).double())
    return replace(groups, penalties=penalties[..., :1].expand(mask.shape)) if settings.kl.by_sequence else groups


def _has_linear_loss(language: Language, settings: AlgorithmSettings) -> bool:
    """Whether a token's expected gradient is that of its expected advantage, as with every built-in surrogate."""
    mask = language.mask[torch.randint(len(language.mask), (64,))]
    old, reference, entropy = torch.rand(3, *mask.shape, dtype=torch.float64) * mask

    def gradient(gains: Tensor) -> Tensor:
        policy = (-old).requires_grad_()
        targets = Targets(-old, -old, -reference, gains * mask, mask, torch.ones(len(mask)))
        loss = policy_loss(settings, 0, PolicyOutputs(policy, entropy, 0 * policy), targets)
        return torch.autograd.grad(loss.value, policy)[0]

    first, second = torch.randn(2, *mask.shape, dtype=torch.float64) * torch.logspace(-2, 2, len(mask))[:, None]
    return torch.allclose(gradient(first) + gradient(second), 2 * gradient((first + second) / 2))
