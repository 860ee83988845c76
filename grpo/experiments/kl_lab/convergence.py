"""Where each KL term converges, with no sampling noise.

Every response of a small language forms one batch, weighted by its probability. The gradient of the trainer's
own loss on that batch is the expected gradient of a training step.
"""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor

from grpo.config.algorithm import AlgorithmSettings, KLSettings
from grpo.errors import InputError
from grpo.objective.advantages import advantages
from grpo.objective.kl import exact_kl, kl_in_reward
from grpo.objective.loss import PolicyOutputs, Targets, policy_loss

MAX_ENTRIES = 200_000  # prompts × responses × tokens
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


class _PromptFile(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    target: int
    counts: dict[str, list[Annotated[float, Field(ge=0)]]]


class _LanguageFile(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    vocabulary_size: int = Field(ge=2, le=10)  # a prefix is written with one digit for each token
    response_length: int = Field(ge=1, le=20)
    smoothing: float = Field(ge=0)
    prompts: list[_PromptFile] = Field(min_length=1)


def _sequences(vocabulary: int, lengths: range) -> list[tuple[int, ...]]:
    return [tokens for length in lengths for tokens in itertools.product(range(vocabulary), repeat=length)]


@dataclass(frozen=True)
class Language:
    """A language small enough to enumerate, with a reference policy and a reward.

    It has P prompts, N prefixes, V tokens, and R responses of T tokens. A policy is [P, N, V] log-probs.
    """

    reference: Tensor  # [P, N, V]
    prefixes: Tensor  # [R, T] the prefix at which each token of a response is chosen
    tokens: Tensor  # [R, T]
    rewards: Tensor  # [P, R] 1 where the tokens sum to the prompt's target, modulo V

    @classmethod
    def from_weights(cls, weights: Tensor, length: int, targets: list[int]) -> Self:
        vocabulary = weights.shape[-1]
        number = {prefix: i for i, prefix in enumerate(_sequences(vocabulary, range(length)))}
        responses = _sequences(vocabulary, range(length, length + 1))
        tokens = torch.tensor(responses)
        wanted = torch.tensor([target % vocabulary for target in targets])
        return cls(
            reference=weights.log().log_softmax(-1),
            prefixes=torch.tensor([[number[response[:t]] for t in range(length)] for response in responses]),
            tokens=tokens,
            rewards=(tokens.sum(-1) % vocabulary == wanted[:, None]).double(),
        )

    @classmethod
    def built_in(cls) -> Self:
        """Responses of four tokens out of four. The seeded reference is peaked, as a trained model is."""
        logits = torch.randn(4, 1 + 4 + 16 + 64, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        weights = (4 * logits).softmax(-1) + 0.003
        # Each prompt asks for its rarest sum: the terms differ most where the reference seldom succeeds.
        options = [cls.from_weights(weights, 4, [target] * 4) for target in range(4)]
        chances = [(o.token_logprobs(o.reference).sum(-1).exp() * o.rewards).sum(-1) for o in options]
        return cls.from_weights(weights, 4, torch.stack(chances).argmin(0).tolist())

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            file = _LanguageFile.model_validate_json(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "the file"
            raise InputError(f"{path}: {where}: {problem['msg']}. docs/kl.md gives the format.") from None
        vocabulary, length = file.vocabulary_size, file.response_length
        entries = len(file.prompts) * vocabulary**length * length
        if entries > MAX_ENTRIES:
            raise InputError(
                f"{path} is too large to enumerate: prompts × responses × tokens is {entries:,}, and the limit is "
                f"{MAX_ENTRIES:,}. Lower response_length or vocabulary_size."
            )
        keys = ["".join(map(str, prefix)) for prefix in _sequences(vocabulary, range(length))]
        for (number, prompt), key in itertools.product(enumerate(file.prompts), keys):
            if len(prompt.counts.get(key, [])) != vocabulary:
                raise InputError(f"{path}: prompts.{number}.counts needs {vocabulary} counts for the prefix {key!r}.")
        counts = torch.tensor([[prompt.counts[key] for key in keys] for prompt in file.prompts], dtype=torch.float64)
        if (counts + file.smoothing).min() == 0:
            raise InputError(f"{path}: a token with no count makes the KL infinite. Set smoothing above 0.")
        return cls.from_weights(counts + file.smoothing, length, [prompt.target for prompt in file.prompts])

    def token_logprobs(self, policy: Tensor) -> Tensor:
        """[P, N, V] to [P, R, T]."""
        return policy[:, self.prefixes, self.tokens]

    def optimal_policy(self, beta: float) -> Tensor:
        """[P, R] log-probs of π* ∝ π_ref·exp(r / β), which maximises reward − β·KL(π ‖ π_ref)."""
        return (self.token_logprobs(self.reference).sum(-1) + self.rewards / beta).log_softmax(-1)


@dataclass(frozen=True)
class Measurement:
    """A policy's expected reward and its two KL divergences, averaged over the prompts."""

    reward: float
    kl_to_reference: float
    kl_to_optimum: float


@dataclass(frozen=True)
class Outcome:
    kl: KLSettings
    path: list[Measurement]  # every RECORD_EVERY steps, from 0

    def row(self) -> dict[str, object]:
        return self.kl.model_dump(include={"term", "level", "importance_weighted"}) | vars(self.path[-1])


def measure(language: Language, responses: Tensor, beta: float) -> Measurement:
    """`responses` is [P, R] log-probs."""
    return Measurement(
        reward=float((responses.exp() * language.rewards).sum(-1).mean()),
        kl_to_reference=float(exact_kl(responses, language.token_logprobs(language.reference).sum(-1)).mean()),
        kl_to_optimum=max(0.0, float(exact_kl(responses, language.optimal_policy(beta)).mean())),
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
    scores = PolicyOutputs(*(values.flatten(0, 1) for values in (logprobs, unused, exact)))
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
            path.append(measure(language, language.token_logprobs(policy.detach()).sum(-1), kl.beta))
        optimizer.zero_grad()
        expected_loss(language, settings, policy, reference).backward()
        optimizer.step()
    return Outcome(kl, path)


def arms(beta: float) -> list[KLSettings]:
    keys = ("term", "level", "importance_weighted")
    return [KLSettings.model_validate({"beta": beta, **dict(zip(keys, arm, strict=True))}) for arm in ARMS]
