"""Rollouts and groups that no engine has drawn, and a scheduler around a bare pool."""

import contextlib
from types import SimpleNamespace

import numpy as np

from grpo.data.prompts import Prompt
from grpo.episodes.player import Player
from grpo.episodes.rollout import Rollout
from grpo.rollout.groups import Sampler
from grpo.rollout.scheduler import Scheduler
from grpo.types import Turn

PLAIN = SimpleNamespace(layout=SimpleNamespace(environment=None))  # a problem that is asked once


def rollout_of(sample, score=None, text="", context=(1,)):
    turn = Turn(np.asarray(context, np.int32), sample)
    return Rollout([turn], sample.finish_reason, sample.weights_version, text, score)


@contextlib.contextmanager
def sampler_on(pool, in_rounds=True):
    with contextlib.closing(Scheduler(pool, pool.replace_all_lost, in_rounds, 1)) as scheduler:
        yield Sampler(scheduler, Player(None, 0, None))


def generate(pool, requests, sampling):
    """The samples of each request, as a run's scheduler draws them."""
    with sampler_on(pool) as sampler:
        begun = [sampler.begin(Prompt(PLAIN, r.prompt_ids), r.seed, sampling, n) for n, r in enumerate(requests)]
        sampler.scheduler.finish([job for _, job in begun])
    return [[rollout.turns[0].sample for rollout in group.rollouts] for group, _ in begun]
