"""The optimiser, and its learning rate at each step."""

import math
from typing import Any

import torch

from grpo.config.training import TrainSettings


def make_optimizer(model: torch.nn.Module, settings: TrainSettings) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    betas = (settings.adam_beta1, settings.adam_beta2)
    optimizer = torch.optim.AdamW(groups, betas=betas, eps=settings.adam_epsilon, fused=True)
    # On a CPU the moments are allocated now, while the engines are still starting. At the first update they would take
    # the memory that the activations had just freed, and the second step would have to wait for new pages.
    for parameter in (parameter for parameter in trained if parameter.is_cpu):
        moments = {kind: torch.zeros_like(parameter) for kind in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.zeros(()), **moments}
    return optimizer


def learning_rate(settings: TrainSettings, step: int) -> float:
    """`step` counts from 1. Neither the first step nor the last is spent at a rate of zero."""
    if step <= settings.warmup_steps:
        return settings.learning_rate * step / settings.warmup_steps
    progress = (step - 1 - settings.warmup_steps) / (settings.steps - settings.warmup_steps)
    remaining = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return settings.learning_rate * (1 - (1 - settings.final_rate_fraction) * (1 - remaining[settings.schedule]))
