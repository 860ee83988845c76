"""Where each KL term converges, with no sampling noise.

Every response of a small language forms one batch, weighted by its probability. The gradient of the trainer's
own loss on that batch is the expected gradient of a training step.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from grpo.config.algorithm import AlgorithmSettings, KLSettings
from grpo.experiments.kl_lab.language import Language
from grpo.objective.advantages import advantages
from grpo.objective.kl import exact_kl, kl_in_reward
from grpo.objective.loss import Scores, Targets, policy_loss

STEPS = 1500
LEARNING_RATE = 0.05
RECORD_EVERY = 10
# term, level, importance_weighted
ARMS: list[tuple[str, str | None, bool]] = [
    ("none", None, False),
    ("k1-in-reward", "sequence", False),
    ("k1-in-reward", "token", False),
    ("k1-as-loss", "sequence", False),
    ("k1-as-loss", "token", False),
    ("k2-as-loss", "sequence", False),
    ("k2-as-loss", "token", False),
    ("k3-as-loss", "sequence", False),
    ("k3-as-loss", "token", False),
    ("k3-as-loss", "sequence", True),
    ("k3-as-loss", "token", True),
    ("k3-in-reward", "sequence", False),
    ("exact-as-loss", "token", False),
    ("exact", "token", False),
]


@dataclass(frozen=True)
class Position:
    """A policy's figures, averaged over the prompts."""

    reward: float
    kl_to_reference: float
    kl_to_optimum: float


@dataclass(frozen=True)
class Outcome:
    kl: KLSettings
    path: list[Position]  # every RECORD_EVERY steps, from 0

    def row(self) -> dict[str, object]:
        return self.kl.model_dump(include={"term", "level", "importance_weighted"}) | vars(self.path[-1])


def position(language: Language, responses: Tensor, beta: float) -> Position:
    """`responses` is [P, R] log-probs."""
    return Position(
        reward=float((responses.exp() * language.rewards).sum(-1).mean()),
        kl_to_reference=float(exact_kl(responses, language.token_logprobs(language.reference).sum(-1)).mean()),
        kl_to_optimum=max(0.0, float(exact_kl(responses, language.tilted(beta)).mean())),
    )


def expected_loss(language: Language, settings: AlgorithmSettings, policy: Tensor, reference: Tensor) -> Tensor:
    """`policy` is [P, N, V], and `reference` is its [P, R, T] token log-probs."""
    logprobs = language.token_logprobs(policy)
    old, unused = logprobs.detach(), torch.zeros_like(reference)
    mask = torch.ones_like(old, dtype=torch.bool)
    exact = exact_kl(policy, language.reference)[:, language.prefixes] if settings.kl.is_exact else unused
    # A prompt's responses are one group. Its baseline is the same for all of them, so it adds no bias.
    penalties = settings.kl.beta * kl_in_reward(settings.kl, old, reference, exact, mask)
    gains = advantages(settings, language.rewards, penalties, mask)
    scores = Scores(*(values.flatten(0, 1) for values in (logprobs, unused, exact)))
    constants = (old, old, reference, gains, mask, old.sum(-1).exp() / len(old))
    return policy_loss(settings, settings.kl.beta, scores, Targets(*(c.flatten(0, 1) for c in constants))).value


def converge(language: Language, kl: KLSettings) -> Outcome:
    settings = AlgorithmSettings(scale="none", kl=kl)
    reference = language.token_logprobs(language.reference)
    logits = language.reference.clone().requires_grad_()
    optimizer = torch.optim.Adam([logits], lr=LEARNING_RATE, fused=True)
    path = []
    for step in range(STEPS + 1):
        policy = logits.log_softmax(-1)
        if step % RECORD_EVERY == 0:
            path.append(position(language, language.token_logprobs(policy.detach()).sum(-1), kl.beta))
        optimizer.zero_grad()
        expected_loss(language, settings, policy, reference).backward()
        optimizer.step()
    return Outcome(kl, path)


def arms(beta: float) -> list[KLSettings]:
    keys = ("term", "level", "importance_weighted")
    return [KLSettings.model_validate({"beta": beta, **dict(zip(keys, arm, strict=True))}) for arm in ARMS]
