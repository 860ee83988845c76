"""On-policy distillation in the learner, against enumeration and against transformers' own models."""

from dataclasses import replace

import pytest
import torch

from grpo.config.algorithm import AlgorithmSettings
from grpo.config.presets import PRESETS
from grpo.config.teacher import TeacherSettings
from grpo.rollout.batches import compute_advantages
from grpo.types import TrainingGroup
from rollout_workers.types import Phase
from tests.support import naive
from tests.support.learning import (
    MAX_NEW_TOKENS,
    assert_same_gradient,
    build_learner,
    from_turns,
    gradient,
    learn,
    learner_spec,
    load,
    prefixed_episodes,
    random_episodes,
    random_groups,
    record_gradients,
    trajectory,
)
from tests.support.ranks import TRAIN, RankProcesses, compare
from tests.support.tiny import EOS

NO_KL = {"kl": {"term": "none"}, "aggregation": "constant"}
STILL = {"learning_rate": 0.0, "max_grad_norm": None}
OTHER = {"architecture": "llama", "hidden_size": 32, "num_hidden_layers": 1}


def spec_with(teacher, student, kl="sampled", weight=1.0, algorithm=NO_KL, train=STILL, **settings):
    teacher = TeacherSettings(name=str(teacher), kl=kl, weight=weight)
    return replace(learner_spec(student, algorithm, train, **settings), teacher=teacher)


def first_gradient(spec, groups):
    seen = record_gradients(learner := build_learner(spec))
    metrics = learn(learner, groups, 1)
    return seen[0], metrics


@pytest.mark.parametrize("kl", ["sampled", "exact"])
def test_the_expected_gradient_of_a_lone_sample_is_that_of_the_kl_at_each_prefix(tiny, kl):
    """Every completion of up to two tokens, out of four, is a batch of its own."""
    student, teacher, prompt = tiny(vocab_size=4), tiny(**OTHER, vocab_size=4), [1, 3, 0]
    seen = record_gradients(learner := build_learner(spec_with(teacher, student, kl, 0.7, temperature=0.8)))
    ours, theirs = load(student), load(teacher).requires_grad_(False)

    def following(prefix):
        return [naive.distributions(model, prompt + prefix, 0.8)[-1] for model in (ours, theirs)]

    expected = logged = 0
    for completion in [[EOS], *([a, b] for a in range(4) for b in range(4) if a != EOS)]:
        sample = trajectory(prompt, completion)
        chance = float(naive.logprobs(ours, sample, 0.8).detach().sum().exp())
        logged += chance * len(completion) * learn(learner, [TrainingGroup((sample,), (0.0,))], 1)["teacher/kl"]
        expected += chance * seen[-1]

    reached = [([], 1), *(([a], following([])[0][a].detach().exp()) for a in range(4) if a != EOS)]
    total = sum(chance * (p.exp() * (p - q)).sum() for prefix, chance in reached for p, q in [following(prefix)])
    (0.7 * total / MAX_NEW_TOKENS).backward()
    assert_same_gradient(expected, gradient(ours))
    assert logged == pytest.approx(total.item(), rel=1e-4)


@pytest.mark.quick
@pytest.mark.parametrize("name", PRESETS)
def test_no_preset_makes_an_advantage_where_nothing_is_rewarded(name):
    for size in (1, 4):
        groups = [TrainingGroup(group.trajectories, (0.0,) * size, 0.0) for group in random_groups(0, size=size)]
        assert compute_advantages(AlgorithmSettings(name=name), groups).tolist() == [[0] * size] * 3


def naive_teacher_loss(student, teacher, groups, kl):
    scored = [sample for g in groups for sample, r in zip(g.trajectories, g.rewards, strict=True) if r is not None]
    total = 0
    for sample in scored:
        (p, tokens, kept, _), (q, *_) = (naive.sampled(model, sample, 1.0) for model in (student, teacher))
        if kept:
            cut = torch.tensor([[token not in each for token in range(p.shape[1])] for each in kept])
            p, q = (table.masked_fill(cut, -1e4).log_softmax(-1) for table in (p, q))
        picks, q = (range(len(tokens)), tokens), q.detach()
        total += ((p.exp() * (p - q)) if kl == "exact" else -(q - p.detach())[picks] * p[picks]).sum()
    return total / (len(scored) * MAX_NEW_TOKENS)


@pytest.mark.parametrize(
    ("kl", "term", "top_k"),
    [
        ("sampled", "exact", False),
        ("sampled", "k1-in-reward", True),
        ("exact", "k2-as-loss", False),
        ("exact", "none", True),
    ],
)
def test_the_teachers_part_is_added_to_the_rewards_and_the_references_in_episodes(tiny, kl, term, top_k):
    episodes, algorithm = random_episodes(1, prompts=2, lost=0.4, top_k=top_k), NO_KL | {"kl": {"term": term}}
    episodes[1] = replace(episodes[1], rewards=tuple(None if r is None else 0.5 for r in episodes[1].rewards))
    spec = spec_with(tiny(**OTHER), tiny(), kl, 0.3, algorithm, reference=tiny("llama"), micro_batch_tokens=24)
    both, _ = first_gradient(spec, from_turns(episodes))
    without, _ = first_gradient(replace(spec, teacher=None), from_turns(episodes))
    naive_teacher_loss(student := load(tiny()), load(tiny(**OTHER)), episodes, kl).backward()
    assert_same_gradient(both - without, 0.3 * gradient(student))


@pytest.mark.parametrize("kl", ["sampled", "exact"])
@pytest.mark.parametrize(("ours", "theirs", "tied"), [(64, 72, True), (72, 64, True), (72, 64, False)])
def test_a_teacher_may_pad_its_vocabulary_differently(tiny, kl, ours, theirs, tied):
    student, teacher = tiny(vocab_size=ours), tiny(**OTHER, vocab_size=theirs, tie_word_embeddings=tied)
    samples = [trajectory([1, 7], [5, ours - 1, 6]), trajectory([1, 8], [9, EOS])]
    groups, spec = [TrainingGroup((sample,), (0.0,)) for sample in samples], spec_with(teacher, student, kl)

    def padded(token_ids):
        table = model.get_input_embeddings().weight
        logits = model(inputs_embeds=torch.cat([table, table.mean(0).expand(8, -1)])[token_ids]).logits
        logits = torch.cat([logits, logits.mean(-1, keepdim=True).expand(1, -1, 8)], -1)[..., :ours]
        return type("Output", (), {"logits": logits})

    model, policy = load(teacher), load(student)
    naive_teacher_loss(policy, padded, groups, kl).backward()
    assert_same_gradient(first_gradient(spec, groups)[0], gradient(policy))
    exact = naive_teacher_loss(policy, padded, groups, "exact").item() * MAX_NEW_TOKENS
    held_out = build_learner(spec).teacher_kl(samples, 1, 1.0)
    assert held_out == pytest.approx({"teacher/kl": exact * 2 / 5, "teacher/kl_per_sequence": exact}, rel=1e-4)


def test_an_adapter_moves_towards_a_teacher_that_is_offloaded_between_steps(tiny):
    learner = build_learner(spec_with(tiny(**OTHER), tiny(), "exact", train={"learning_rate": 1e-2}, lora={"rank": 4}))
    groups = [TrainingGroup(group.trajectories, (0.0,) * 4) for group in random_groups(0)]
    before = learn(learner, groups, 1)["teacher/kl"]
    learner.set_phase(Phase.SAMPLE)
    assert {p.untyped_storage().nbytes() for p in learner.teacher.policy.model.parameters()} == {0}
    learner.set_phase(Phase.LEARN)
    assert [learn(learner, groups, step)["teacher/kl"] for step in range(2, 7)][-1] < 0.8 * before


@pytest.mark.slow
def test_two_ranks_distil_as_one_does(tiny):
    batches = [from_turns(random_episodes(0, lost=0.3)), random_groups(1, prompts=3, size=1)]
    samples = [sample for group in batches[0] for sample in group.trajectories]
    with RankProcesses(2) as ranks:
        for teacher, kl, lora, train in [
            (tiny(**OTHER, vocab_size=72, tie_word_embeddings=True), "exact", None, TRAIN),
            (tiny("gpt2"), "sampled", {"rank": 4}, TRAIN | {"minibatches": 2, "epochs": 2}),
            (tiny("mamba"), "sampled", None, TRAIN),
        ]:
            spec = spec_with(teacher, tiny(), kl, algorithm={"kl": {"beta": 0.3}}, train=train, lora=lora)
            alone = compare(ranks, 2, spec, batches)
            held_out = ranks.run(type(alone).teacher_kl, samples, 4, 1.0)
            assert held_out == pytest.approx(alone.teacher_kl(samples, 4, 1.0), rel=1e-3)


@pytest.mark.parametrize(("kl", "term"), [("sampled", "k1-in-reward"), ("exact", "k3-as-loss")])
def test_a_shared_prefix_changes_no_update_beside_a_teacher_a_reference_and_plugins(tiny, kl, term):
    algorithm = {
        "advantage": lambda rewards: rewards - 0.3,
        "surrogate": lambda policy, old, advantages: -(policy - old).exp() * advantages,
        "kl": {"term": term},
    }
    train, found = {"learning_rate": 1e-4, "epochs": 2, "minibatches": 2}, []
    for budget in (80, 4096):  # the larger one makes a single tree, which shares nothing with another
        spec = spec_with(tiny(**OTHER), tiny(), kl, 0.7, algorithm, train, micro_batch_tokens=budget)
        found.append(record_gradients(learner := build_learner(spec)))
        learn(learner, from_turns(prefixed_episodes(0)), 1)
    for shared, whole in zip(*found, strict=True):
        assert_same_gradient(shared, whole, 2e-3)
