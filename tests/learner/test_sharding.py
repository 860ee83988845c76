"""Several ranks, with FSDP2 over gloo, against one."""

from dataclasses import replace
from typing import get_args

import pytest
import torch
from transformers import AutoModelForCausalLM

from grpo.config.algorithm import Term
from grpo.learner.learner import Learner
from grpo.types import TrainingGroup
from rollout_workers.types import Phase
from tests.support.learning import (
    assert_same_gradient,
    build_learner,
    from_turns,
    learn,
    learner_spec,
    mostly_equal,
    plan_packs,
    prefixed_episodes,
    random_episodes,
    random_groups,
)
from tests.support.own_objective import restated
from tests.support.ranks import (
    TRAIN,
    RankProcesses,
    assert_same_run,
    compare,
    drift_apart,
    elements_held,
    flat,
    references_left_by_drift,
    train,
)

TERMS = get_args(Term)


@pytest.fixture(scope="module")
def ranks():
    with RankProcesses(3) as processes:
        yield processes


@pytest.mark.parametrize("term", TERMS)
def test_two_ranks_give_the_gradients_and_weights_of_one(ranks, tiny, term):
    """Three groups of seven: one is divided between the ranks, and some samples are unscored."""
    batches = [random_groups(seed, prompts=3, size=7, unscored=0.2) for seed in (3, 4)]
    trajectories = [trajectory for group in batches[0] for trajectory in group.trajectories]
    packs = plan_packs(trajectories, [range(0, 7), range(7, 14), range(14, 21)], 512, ranks=2)
    assert [len(pack.members) % 7 > 0 for pack in packs] == [True, True]
    compare(ranks, 2, learner_spec(tiny(), {"kl": {"term": term, "beta": 0.3}}, TRAIN), batches)


@pytest.mark.parametrize(
    ("architecture", "algorithm", "more", "options"),
    [
        (
            "llama",
            {"kl": {"term": "k1-in-reward", "enters": "before-baseline"}, "scale": "batch"},
            {},
            {"micro_batch_tokens": 15},
        ),
        ("gpt2", {"aggregation": "sample-mean"}, {"epochs": 2, "minibatches": 2}, {"activation_checkpointing": True}),
        ("qwen3_moe", {}, {}, {}),
        ("mistral", {"name": "rloo"}, {}, {}),  # the plain path
        ("qwen3", {"kl": {"term": "exact"}, "entropy_bonus": 0.1}, {}, {"lora": {"rank": 2}, "logit_chunk_tokens": 3}),
        ("qwen3", {}, {"epochs": 2}, {"lora": {"rank": 4}, "activation_checkpointing": True}),
        ("llama", {"reference": {"refresh_every": 1, "mix": 0.5}}, {"weight_decay": 0.1}, {}),
    ],
)
def test_three_ranks_with_uneven_and_empty_shards(ranks, tiny, architecture, algorithm, more, options):
    """No tensor divides by three, a rank-2 adapter leaves one with no rows, and the last batch has two samples."""
    spec = learner_spec(tiny(architecture, tie_word_embeddings=True), algorithm, TRAIN | more, **options)
    prompts = spec.train.minibatches
    alone = compare(ranks, 3, spec, [random_groups(1, prompts=5, size=4), random_groups(2, prompts, size=2)])
    samples = [trajectory for group in random_groups(3, prompts=1, size=2) for trajectory in group.trajectories]
    assert ranks.run(Learner.drift, samples, 2, 0.8) == pytest.approx(alone.drift(samples, 2, 0.8), rel=1e-3)
    assert ranks.run(Learner.logprobs, samples)[0] == pytest.approx(alone.logprobs(samples)[0], abs=1e-4)


@pytest.mark.parametrize(
    ("architecture", "algorithm", "options"),
    [
        ("llama", {"kl": {"term": "k1-in-reward"}, "surrogate": "sequence-ratio"}, {"micro_batch_tokens": 30}),
        ("mistral", {"aggregation": "sample-mean"}, {"activation_checkpointing": True}),  # the plain path
    ],
)
def test_two_ranks_learn_from_episodes_as_one_does(ranks, tiny, architecture, algorithm, options):
    """The ranks' episodes have different numbers of branches. The first batch has no tokens at all."""
    lost = TrainingGroup(([],) * 5, (None,) * 5)
    batches = [from_turns([lost]), from_turns([lost, *random_episodes(0, size=5, lost=0.4, top_k=True)])]
    assert {len(each.branches) for group in batches[1] for each in group.trajectories} >= {0, 1, 2, 3}
    alone = compare(ranks, 2, learner_spec(tiny(architecture), algorithm, TRAIN, **options), batches)
    episodes = [each for group in batches[1] for each in group.trajectories]
    assert ranks.run(Learner.drift, episodes, 5, 0.8) == pytest.approx(alone.drift(episodes, 5, 0.8), rel=1e-3)


@pytest.mark.parametrize("algorithm", [{"thinning": True}, {"thinning": True, "name": "rloo"}])
def test_three_ranks_thin_as_one_does(ranks, tiny, algorithm):
    batches = [mostly_equal(random_groups(seed, prompts=8, unscored=0.2)) for seed in (0, 1)]
    alone = compare(ranks, 3, learner_spec(tiny("llama"), algorithm, TRAIN, micro_batch_tokens=20), batches)
    assert learn(alone, batches[1], 2)["groups/thinned"] > 2


@pytest.mark.parametrize("options", [{}, {"lora": {"rank": 2}, "activation_checkpointing": True}])
def test_ranks_share_a_long_prefix_as_one_does(ranks, tiny, options):
    """Each episode is a tree, and there are eight. So one of the three ranks idles in the last pass."""
    spec = learner_spec(tiny("llama"), {}, TRAIN, micro_batch_tokens=20, **options)
    compare(ranks, 3, spec, [from_turns(prefixed_episodes(seed)[:2]) for seed in (0, 1)])


@pytest.mark.parametrize(
    ("built_in", "own"),
    [
        ({}, restated("normalised", "token_ratio", "k3")),
        (
            {"name": "rloo"},
            {"name": "rloo"} | restated("leave_one_out", term="k1", place="reward", enters="before-baseline"),
        ),
    ],
    ids=["grpo", "rloo"],
)
def test_plugins_give_the_built_ins_gradient_on_two_ranks(ranks, tiny, built_in, own):
    gradients = []
    for algorithm in (own, built_in):
        ranks.build(learner_spec(tiny(), algorithm, TRAIN, micro_batch_tokens=30), 2)
        ranks.run(drift_apart)
        gradients += ranks.run(train, [random_groups(3, prompts=3, size=7, unscored=0.2)])[1]
    assert_same_gradient(*gradients, 1e-6)


def test_two_ranks_skip_the_same_backward_passes(ranks, tiny):
    groups = random_groups(0, prompts=4)
    groups[1] = replace(groups[1], rewards=(1.0,) * 4)
    compare(ranks, 2, learner_spec(tiny(), {"kl": {"term": "none"}}, TRAIN | {"epochs": 2}), [groups, groups[:2]])


def test_each_rank_holds_half_of_the_policy_the_reference_and_the_optimiser(ranks, tiny):
    spec = learner_spec(tiny())
    ranks.build(spec, 2)
    ranks.run(train, [random_groups(1)])
    total = build_learner(spec).model.num_parameters()
    assert ranks.each(elements_held) == [[total / 2, total / 2, total]] * 2


def test_a_reference_that_is_loaded_to_measure_drift_is_gone_afterwards(ranks, tiny):
    ranks.build(learner_spec(tiny(), {"kl": {"term": "none"}}), 2)
    assert ranks.each(references_left_by_drift, random_groups(1)[0].trajectories) == [[False], [False]]


def test_bfloat16_ranks_keep_float32_weights_and_follow_the_float32_gradient(ranks, tiny):
    spec = learner_spec(tiny(), train={"learning_rate": 1e-6}, dtype="bfloat16")
    ranks.build(spec, 2)
    metrics, gradients, _ = ranks.run(train, [random_groups(1)])
    assert metrics[0]["kl/mean"] == 0
    assert gradients[0].dtype == torch.float32
    assert_same_gradient(
        gradients[0], train(build_learner(replace(spec, dtype="float32")), [random_groups(1)])[1][0], 0.1
    )


def test_ranks_that_gave_their_memory_back_go_on_to_the_bit(ranks, tiny):
    results = []
    for phases in ([], [Phase.SYNC, Phase.SAMPLE, Phase.LEARN]):
        ranks.build(learner_spec(tiny(), train=TRAIN), 3)
        ranks.run(train, [random_groups(1)])
        for phase in phases:
            ranks.run(Learner.set_phase, phase)
        results.append(flat(ranks.run(train, [random_groups(2)], 2)[2]))
    assert torch.equal(*results)


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2), (3, 2)])
def test_a_checkpoint_resumes_under_another_number_of_ranks(ranks, tiny, tmp_path, before, after, lora):
    algorithm = {"kl": {"schedule": "adaptive", "target": 0.01}} | (
        {} if lora else {"reference": {"refresh_every": 1, "mix": 0.5}}
    )
    spec = learner_spec(tiny("llama", tie_word_embeddings=True), algorithm, TRAIN, lora=lora)
    batches = [random_groups(step) for step in range(4)]

    def runner(size):
        if size == 1:
            learner = build_learner(spec)
            return lambda function, *args: function(learner, *args)
        ranks.build(spec, size)
        return ranks.run

    first = runner(before)
    saved = first(train, batches[:2])[2]
    first(Learner.save, str(tmp_path))
    expected = first(train, batches[2:], 3)
    second = runner(after)
    second(Learner.load, str(tmp_path), 2)
    assert_same_run(second(train, batches[2:], 3), expected, flat(saved))
    assert len(list(tmp_path.glob("optimizer*.safetensors"))) >= before
    if not lora:
        assert torch.equal(flat(AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict()), flat(saved))
