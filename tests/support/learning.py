"""Learners and batches for tests that need no Ray."""

import copy
import random
from unittest import mock

import torch

from grpo.config.algorithm import AlgorithmSettings
from grpo.config.training import LearnerSettings, LoraSettings, TrainSettings
from grpo.learner.learner import Learner
from grpo.learner.models import LearnerSpec, Models
from grpo.learner.packing import build_pack, plan_trees
from grpo.learner.ranks import full_tensor
from grpo.rollout.batches import compute_advantages
from grpo.types import TrainingGroup, Trajectory

MAX_NEW_TOKENS = 7
_opened = {}


def make_learner(*arguments, **options):
    return build_learner(learner_spec(*arguments, **options))


def build_learner(spec, rank_spec=None):
    """Reading and checking a tiny model takes longer than a step, so that is done once and the model is copied.

    A test of the loading itself, or one that changes a folder's files, calls `Learner` directly.
    """
    with mock.patch.object(Models, "_open", _open_once):
        return Learner(spec, rank_spec)


def _open_once(models, folder, real_open=Models._open):
    spec, settings = models.spec, models.spec.settings
    key = (
        folder,
        spec.device,
        spec.max_length,
        settings.prefix_tree,
        settings.sparse_attention,
        models.no_packing_reason,
    )
    if key not in _opened:
        _opened[key] = real_open(models, folder)[0], models.no_packing_reason
    model, models.no_packing_reason = _opened[key]
    return copy.deepcopy(model), iter(())


def learner_spec(
    folder,
    algorithm=None,
    train=None,
    temperature=1.0,
    dtype="float32",
    device="cpu",
    reference=None,
    lora=None,
    sync=None,
    **settings,
):
    return LearnerSpec(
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
        lora=LoraSettings(**lora or {}),
        **sync or {},
    )


def learn(learner, groups, step):
    """Makes one learning step, and returns its metrics."""
    return learner.step(groups, compute_advantages(learner.algorithm, groups), step).metrics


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
        groups.append(TrainingGroup(trajectories, rewards))
    return groups


def long_groups(seed, prompts, size, prompt_length, longest):
    """Samples that share their prompt, and sometimes an opening."""
    rng, groups = random.Random(seed), []
    for _ in range(prompts):
        prompt, opening = (rng.choices(range(4, 64), k=length) for length in (prompt_length, longest // 3))
        endings = (rng.choices(range(4, 64), k=rng.randint(1, longest - len(opening))) for _ in range(size))
        trajectories = tuple(trajectory(prompt, opening * rng.randint(0, 1) + ending) for ending in endings)
        groups.append(TrainingGroup(trajectories, tuple(rng.random() for _ in range(size))))
    return groups


def gradient(model):
    return torch.cat([full_tensor(p.grad).flatten().cpu() for p in model.parameters() if p.requires_grad])


def plan_packs(trajectories, groups, budget, ranks=1):
    return [build_pack(trajectories, members) for members in plan_trees(trajectories, groups, budget, ranks)]


def packed_buckets(learner):
    """The buckets of a sync, as they travel."""
    return [learner.make_bucket(number, {0}) for number in range(learner.count_buckets())]


def exported(learner):
    """All that a sync would send."""
    buckets = (learner.weights.gather(b, learner.policy.dtype, learner.spec.on_disk_names) for b in learner.buckets)
    return {name: tensor.cpu().clone() for bucket in buckets for name, tensor in bucket.items()}


def record_gradients(learner):
    """A list that receives the gradient of each update, as the optimiser sees it."""
    seen = []
    learner.optimizer.register_step_pre_hook(lambda *_: seen.append(gradient(learner.model)))
    return seen


def assert_same_gradient(ours, theirs, tolerance=1e-4):
    assert theirs.norm() > 0
    assert (ours - theirs).norm() <= tolerance * theirs.norm()
