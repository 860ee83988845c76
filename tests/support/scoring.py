"""Rewards in their real processes, on synthetic samples."""

from dataclasses import replace

from rewards.records import Progress, RewardInput
from rewards.scorer import Scorer
from rewards.settings import parse_reward, spell_out_reward


def reward_input(completion="42", **fields):
    plain = RewardInput(completion, (7, 8), True, "the prompt", 42, {"level": 3}, completion, "Q:", "Q:A", "a file", ())
    return replace(plain, **fields)


def make_scorer(entries, keep_going=False):
    entries = entries if isinstance(entries, list) else [entries]
    return Scorer([parse_reward(spell_out_reward(entry)) for entry in entries], keep_going)


def score_groups(scorer, *groups):
    everything = [[replace(sample, rewards=sample.rewards or tuple(scorer.settings)) for sample in g] for g in groups]
    return [result for group in scorer.score(everything, Progress(4, 9)) for result in group]


def scores(entries, *groups):
    with make_scorer(entries, keep_going=True) as scorer:
        return score_groups(
            scorer, *([reward_input(s) if isinstance(s, str) else s for s in group] for group in groups)
        )


def totals(entries, *groups):
    """Of rewards that must not fail."""
    results = scores(entries, *groups)
    assert [result.failures for result in results if result.failures] == []
    return [result.total for result in results]
