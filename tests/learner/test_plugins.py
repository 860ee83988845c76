"""A user's advantage, surrogate and KL estimator in the learner. tests/learner/test_sharding.py has several ranks."""

from dataclasses import replace

import pytest

from tests.support import naive
from tests.support.learning import (
    assert_same_gradient,
    drifted_learner,
    from_turns,
    gradient,
    learn,
    load,
    make_learner,
    random_episodes,
    random_groups,
    record_gradients,
)
from tests.support.own_objective import restated

pytestmark = pytest.mark.filterwarnings("ignore:std")  # of a lone sample

# The built-in, and the same as plug-ins.
SAME = {
    "grpo": ({"kl": {"beta": 0.3}}, restated("normalised", "token_ratio", "k3", beta=0.3)),
    "scaled-again": ({"scale": "batch"}, restated("group_mean", "token_ratio", "k3") | {"scale": "batch"}),
    "k3-by-sequence": ({"kl": {"level": "sequence"}}, restated(term="k3", level="sequence", place="loss")),
    "rloo": (
        {"name": "rloo"},
        {"name": "rloo"} | restated("leave_one_out", term="k1", place="reward", enters="before-baseline"),
    ),
    "k1-by-token": (
        {"scale": "batch", "kl": {"term": "k1-in-reward", "level": "token", "enters": "before-baseline"}},
        {"scale": "batch"} | restated("group_mean", term="k1", place="reward", level="token", enters="before-baseline"),
    ),
}


def gradients(folder, algorithm, groups, **options):
    """Of two updates. The second has ratios on both sides of the clip."""
    learner = drifted_learner(folder, algorithm, {"epochs": 2, "learning_rate": 3e-3, "adam_epsilon": 1e-2}, **options)
    seen = record_gradients(learner)
    return seen, learn(learner, groups, 1)


@pytest.mark.parametrize(
    ("name", "budget", "episodes"),
    [("grpo", 1, False), ("grpo", 25, False), ("grpo", 512, False), ("grpo", 30, True), ("rloo", 30, True)]
    + [(name, 25, False) for name in list(SAME)[1:]],
)
def test_plugins_that_restate_the_built_ins_give_their_gradient(tiny, name, budget, episodes):
    groups = from_turns(random_episodes(0, lost=0.5)) if episodes else random_groups(0, unscored=0.2)
    groups[0] = replace(groups[0], rewards=(1.0, None, None, None))
    (theirs, metrics), (ours, _) = (gradients(tiny(), each, groups, micro_batch_tokens=budget) for each in SAME[name])
    assert metrics["clip/fraction"] > 0 or name == "rloo"
    assert_same_gradient(ours[0], theirs[0], 1e-6)
    assert_same_gradient(ours[1], theirs[1], 1e-5)  # the weights now differ by rounding


@pytest.mark.parametrize(
    "algorithm",
    [
        {"advantage": lambda rewards: rewards},
        {"advantage": lambda rewards: rewards, "scale": "group"},
        {"advantage": lambda lengths: lengths, "aggregation": "sample-mean", "surrogate": "reinforce"},
        {"surrogate": lambda policy, advantages: -(advantages + 1) * policy},
    ],
    ids=["advantage", "scaled", "lengths", "surrogate"],
)
def test_a_plugin_that_has_a_gradient_on_equal_rewards_trains_on_every_group(tiny, algorithm):
    """Each of these is the plain log-likelihood of the samples, times a constant."""
    groups = [replace(group, rewards=(1.0,) * 4) for group in random_groups(0)]
    learner = make_learner(
        tiny(), {"aggregation": "constant", "kl": {"term": "none"}} | algorithm, {"max_grad_norm": None}
    )
    seen, model = record_gradients(learner), load(tiny())
    learn(learner, groups, 1)
    divisor = 12 * (1 if "aggregation" in algorithm else 7)
    (-sum(naive.logprobs(model, t, 1.0).sum() for group in groups for t in group.trajectories) / divisor).backward()
    assert_same_gradient(seen[0], gradient(model))


def test_a_surrogate_may_read_the_reference(tiny):
    def with_k2(policy, advantages, reference):
        return -advantages * policy + 0.3 * (policy - reference).square() / 2

    built_in = {"surrogate": "reinforce", "kl": {"term": "k2-as-loss", "beta": 0.3}}
    own = {"surrogate": with_k2, "kl": {"term": "none", "measure": "estimates"}}
    assert_same_gradient(*(gradients(tiny(), each, random_groups(0))[0][0] for each in (own, built_in)), 1e-6)
