"""β from step to step."""

import math

from grpo.objective.kl_settings import KLSettings


def next_beta(settings: KLSettings, beta: float, kl: float, step: int, steps: int) -> float:
    """β for the step after `step` (from 1), which used `beta` and measured `kl`."""
    if settings.target is not None:  # the proportional controller of Ziegler et al. 2019
        error = min(max(kl / settings.target - 1, -0.2), 0.2) if math.isfinite(kl) else 0.0
        return beta * (1 + settings.adapt_rate * error)
    if settings.final_beta is None:
        return beta
    progress = min(step / max(steps - 1, 1), 1)
    share = progress if settings.schedule == "linear" else (1 - math.cos(math.pi * progress)) / 2
    return settings.beta + (settings.final_beta - settings.beta) * share
