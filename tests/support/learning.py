"""Learners and batches for tests that need no Ray."""

import copy
import functools
import random
from unittest import mock

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from grpo.config.algorithm import AlgorithmSettings
from grpo.config.training import LearnerSettings, LoraSettings, TrainSettings
from grpo.learner.learner import Learner
from grpo.learner.models import LearnerSpec, Models
from grpo.learner.packing import build_pack, plan_trees
from grpo.learner.ranks import full_tensor
from grpo.rollout.batches import compute_advantages
from grpo.types import TrainingGroup, Trajectory, Turn
from rollout_workers.types import Sample
from tests.support import naive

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
        spec.trained_vision,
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
    """Thinning is off unless it is asked for, as most tests compare a single batch's gradient."""
    return LearnerSpec(
        model=str(folder),
        device=device,
        dtype=dtype,
        temperature=temperature,
        max_new_tokens=MAX_NEW_TOKENS,
        max_length=32,
        algorithm=AlgorithmSettings.model_validate({"thinning": False} | (algorithm or {})),
        train=TrainSettings.model_validate(train or {}),
        settings=LearnerSettings(**settings),
        reference=reference and str(reference),
        lora=LoraSettings(**lora or {}),
        **sync or {},
    )


def learn(learner, groups, step):
    """Makes one learning step, and returns its metrics."""
    result = learner.step(groups, compute_advantages(learner.algorithm, groups), step)
    return result.metrics | {"sync/logprob_gap": result.logprob_gap}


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


def mostly_equal(groups):
    """All but the first get equal rewards. All get the log-probs of a sampler that is about as unsure as the policy."""
    rng = np.random.default_rng(0)
    for each in (each for group in groups for each in group.trajectories):
        each.sampler_logprobs = rng.normal(-4, 0.3, each.length).astype(np.float32)
    equal = [TrainingGroup(g.trajectories, tuple(None if r is None else 1.0 for r in g.rewards)) for g in groups[1:]]
    return [groups[0], *equal]


def long_groups(seed, prompts, size, prompt_length, longest):
    """Samples that share their prompt, and sometimes an opening."""
    rng, groups = random.Random(seed), []
    for _ in range(prompts):
        prompt, opening = (rng.choices(range(4, 64), k=length) for length in (prompt_length, longest // 3))
        endings = (rng.choices(range(4, 64), k=rng.randint(1, longest - len(opening))) for _ in range(size))
        trajectories = tuple(trajectory(prompt, opening * rng.randint(0, 1) + ending) for ending in endings)
        groups.append(TrainingGroup(trajectories, tuple(rng.random() for _ in range(size))))
    return groups


def turn(context, tokens, logprobs=None, kept=()):
    return Turn(np.array(context, np.int32), Sample(tokens, logprobs or [0.0] * len(tokens), "stop", 0, kept))


def random_episodes(seed, prompts=3, size=4, lost=0.0, top_k=False):
    """Groups whose episodes are lists of up to four turns, as the naive implementation takes them.

    A later context keeps all that went before, or only a beginning of it. A lost episode may have no turns at all.
    """
    rng = random.Random(seed)

    def tokens(fewest, most):
        return rng.choices([2, 5, 6], k=rng.randint(fewest, most))

    def episode(context, count):
        turns = []
        for _ in range(count):
            sampled = tokens(1, 4)
            kept = [(token, *rng.sample(range(8, 64), rng.randint(1, 5))) for token in sampled if top_k]
            turns.append(turn(context, sampled, [rng.gauss(-4, 0.3) for _ in sampled], kept))
            whole = context + sampled
            context = whole[: rng.choice([len(whole), len(whole), len(context), rng.randint(1, len(whole))])]
            context += tokens(0, 2)
        return turns

    groups = []
    for _ in range(prompts):
        prompt = [1, 7, *tokens(1, 5)]
        rewards = tuple(None if i > 1 and rng.random() < lost else rng.random() for i in range(size))
        counts = [rng.choice([0, 2]) if reward is None else rng.randint(1, 4) for reward in rewards]
        groups.append(TrainingGroup(tuple(episode(prompt, count) for count in counts), rewards))
    return groups


def prefixed_episodes(seed):
    """`random_episodes` after a system prompt that is long enough to be computed apart."""
    system = random.Random(seed).choices(range(4, 64), k=70)

    def prefixed(turns):
        return [Turn(np.array([*system, *each.context], np.int32), each.sample) for each in turns]

    groups = random_episodes(seed)
    return [TrainingGroup(tuple(map(prefixed, group.trajectories)), group.rewards) for group in groups]


def from_turns(groups):
    """`random_episodes` as the learner takes them."""
    return [TrainingGroup(tuple(map(Trajectory.from_turns, group.trajectories)), group.rewards) for group in groups]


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


def drifted_learner(folder, *args, **kwargs):
    """A learner whose policy has left its reference, in the same way each time."""
    learner = make_learner(folder, *args, **kwargs)
    generator = torch.Generator().manual_seed(0)
    for weights in (parameter.data for parameter in learner.model.parameters() if parameter.requires_grad):
        noise = torch.empty(weights.shape).uniform_(-(3**0.5), 3**0.5, generator=generator)
        weights.add_(noise, alpha=0.1 * (float(weights.square().mean().sqrt()) or 0.02))
    return learner


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


class NaiveModels:
    """transformers' own models for one folder, with none of the learner's kernels or attention."""

    def __init__(self, folder):
        old, self.policy = load(folder), load(folder)
        self.drifted_weights = drifted_learner(folder).model.state_dict()
        old.load_state_dict(self.drifted_weights)
        self.old = naive.memoised(old.requires_grad_(False))
        self.reference = naive.memoised(load(folder).requires_grad_(False))

    def gradient(self, learner, groups, weights=None, minibatch=slice(None)):
        """The gradient of a drifted learner's loss, at `weights` or else before its first update."""
        self.policy.load_state_dict(weights or self.drifted_weights)
        self.policy.zero_grad()
        models, temperature = (naive.memoised(self.policy), self.old, self.reference), learner.spec.temperature
        naive.loss(models, groups, learner.spec.algorithm, temperature, MAX_NEW_TOKENS, minibatch).backward()
        return gradient(self.policy)


naive_models = functools.cache(NaiveModels)


def record_weights(learner):
    """A list that receives the weights before each update."""
    seen = []
    learner.optimizer.register_step_pre_hook(
        lambda *_: seen.append({name: tensor.clone() for name, tensor in learner.model.state_dict().items()})
    )
    return seen
