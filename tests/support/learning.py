"""Learners and batches for tests that need no Ray."""

import random

import torch

from grpo.learner.learner import Learner
from grpo.learner.records import LearnerSpec, ScoredGroup, Trajectory
from grpo.learner.settings import LearnerSettings, TrainSettings
from grpo.objective.settings import AlgorithmSettings

MAX_NEW_TOKENS = 7


def make_learner(
    folder, algorithm=None, train=None, temperature=1.0, dtype="float32", device="cpu", reference=None, **settings
):
    return Learner(
        LearnerSpec(
            model=str(folder),
            device=device,
            dtype=dtype,
            temperature=temperature,
            max_new_tokens=MAX_NEW_TOKENS,
            max_length=32,
            algorithm=AlgorithmSettings.model_validate(algorithm or {}),
            train=TrainSettings.model_validate(train or {}),
            settings=LearnerSettings(**settings),
            reference=reference and str(reference),
        )
    )


def trajectory(prompt, completion):
    chosen = tuple(range(len(prompt), len(prompt) + len(completion)))
    return Trajectory((*prompt, *completion), chosen, (0.0,) * len(completion))


def random_groups(seed, prompts=3, size=4, unscored=0.0):
    """From three tokens only, so that shared openings, duplicates and samples inside others are common."""
    rng = random.Random(seed)

    def tokens(most):
        return rng.choices([2, 5, 6], k=rng.randint(1, most))

    groups = []
    for _ in range(prompts):
        prompt = [1, 7, *tokens(6)]
        trajectories = tuple(trajectory(prompt, tokens(MAX_NEW_TOKENS)) for _ in range(size))
        rewards = tuple(None if i and rng.random() < unscored else rng.random() for i in range(size))
        groups.append(ScoredGroup(trajectories, rewards))
    return groups


def gradient(model):
    return torch.cat([parameter.grad.flatten().cpu() for parameter in model.parameters()])


def record_gradients(learner):
    """A list that receives the gradient of each update, as the optimiser sees it."""
    seen = []
    learner.optimizer.register_step_pre_hook(lambda *_: seen.append(gradient(learner.model)))
    return seen


def assert_same_gradient(ours, theirs, tolerance=1e-4):
    assert theirs.norm() > 0
    assert (ours - theirs).norm() <= tolerance * theirs.norm()
