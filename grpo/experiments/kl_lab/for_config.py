"""`grpo kl-lab --config`: takes the objective from a config, and says where it ends and what the lab left out."""

from typing import Any

import torch

from grpo.config.algorithm import AlgorithmSettings
from grpo.config.schema import Config
from grpo.errors import logger
from grpo.experiments.kl_lab.convergence import Language, measure
from grpo.experiments.kl_lab.fixed_point import find_ends
from grpo.experiments.kl_lab.groups import Sampler
from grpo.objective.plugin_check import check_plugins

OTHER_BETAS = [float(f"{10 ** (n / 100):.3g}") for n in range(-300, 301)]


def study(config: Config, language: Language) -> dict[str, Any]:
    """The command's result. docs/kl.md explains each key."""
    settings, size = _at_the_end(config.algorithm), config.rollout.group_size
    check_plugins(settings, size)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(config.train.seed)
        sampler = Sampler(language, settings, size, config.train.prompts_per_step)
        left_out = _not_modelled(config, sampler)
        for line in left_out:
            logger.warning(f"not modelled: {line}")
        ends = find_ends(sampler)
    beta = settings.kl.beta

    def figures(responses: torch.Tensor) -> dict[str, Any]:
        return vars(measure(language, responses, beta or 1.0)) | ({} if beta else {"kl_to_optimum": None})

    distances = {other: measure(language, ends.from_reference, other).kl_to_optimum for other in OTHER_BETAS}
    nearest = min(distances, key=distances.__getitem__)
    return {
        **figures(ends.from_reference),
        "converged": ends.converged,
        "exact": not ends.inexact,
        "inexact_because": ends.inexact,
        "noise": ends.noise,
        "objective": settings.summary(),
        "group_size": size,
        "beta": beta,
        "from_uniform": figures(ends.from_uniform) | {"distance": ends.distance},
        "reference": figures(language.token_logprobs(language.reference).sum(-1)),
        "optimum": figures(language.optimal_policy(beta)) if beta else None,
        "nearest_optimum": {"beta": nearest, "kl": distances[nearest]},
        "not_modelled": left_out,
    }


def _at_the_end(settings: AlgorithmSettings) -> AlgorithmSettings:
    """Where training ends depends on the last β of a schedule."""
    if settings.kl.final_beta is None:
        return settings
    return settings.model_copy(update={"kl": settings.kl.model_copy(update={"beta": settings.kl.final_beta})})


def _not_modelled(config: Config, sampler: Sampler) -> list[str]:
    """The settings of this config that could change where real training ends."""
    settings, rollout, train = config.algorithm, config.rollout, config.train
    same_lengths = bool(sampler.language.mask.all())
    checks = {
        f"the length bias of algorithm.aggregation={settings.aggregation}. In this language all responses have one "
        "length. For one with a stop token, see docs/kl.md.": same_lengths and settings.aggregation != "constant",
        "how token-mean's denominator varies between batches. The lab takes a very large batch.": (
            not same_lengths and settings.aggregation == "token-mean"
        ),
        "the `lengths` that algorithm.advantage asks for. In this language they are all the same.": (
            same_lengths and settings.advantage and settings.advantage.asks_for("lengths")
        ),
        "train.epochs and train.minibatches. The lab makes one update on each batch, so no ratio leaves 1, and no clip "
        "or gate acts.": train.updates > 1,
        f"train.prompts_per_step. The lab's batches have {sampler.batch_groups} groups.": (
            sampler.needs_batch and sampler.batch_groups < train.prompts_per_step
        ),
        "max_staleness and algorithm.mismatch. The lab's samples come from the policy itself.": (
            config.max_staleness or settings.mismatch.correction != "none"
        ),
        "algorithm.kl.schedule=adaptive. The lab keeps the first beta.": settings.kl.target,
        "algorithm.reference.refresh_every. The lab's reference never moves.": settings.reference.refresh_every,
        "algorithm.overlong. No response is cut off.": settings.overlong.penalty or settings.overlong.mask_truncated,
        "algorithm.random_prefix. It adds noise, and no bias, to the gradient.": settings.random_prefix.min_tokens,
        "rollout.temperature, top_p and top_k. The lab samples from the whole policy, at temperature 1.": (
            rollout.temperature != 1 or rollout.effective_top_k
        ),
        "train.weight_decay. The lab's policy has no weights but its logits.": train.weight_decay,
        "the several rewards. The language has one, of 0 or 1.": sum(bool(r.weight) for r in config.rewards) > 1,
        "a reward's weight. The language's reward is 0 or 1, so beta is relative to a weight of 1.": any(
            reward.weight not in (0, 1) for reward in config.rewards
        ),
        "the environment. A response is one turn.": config.environments,
        "data.curriculum. The lab draws every prompt equally often.": config.data.curriculum.retire_above is not None,
        "control. The lab trains on the language's real reward.": config.control,
    }
    return [line for line, applies in checks.items() if applies]
