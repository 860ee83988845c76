"""Terms of the memory estimate against the tensors that a real step holds, as torch's profiler counts them."""

import random
from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from grpo.preflight.memory import estimate
from grpo.types import TrainingGroup
from tests.support import tiny as tiny_models
from tests.support.learning import build_learner, learn, trajectory
from tests.support.runs import plan_for, tiny_config

HEADS = {"num_attention_heads": 8, "head_dim": 8, "num_hidden_layers": 3, "max_position_embeddings": 1024}
GPT_OSS = {"num_local_experts": 2, "num_experts_per_tok": 1, "rope_parameters": {"rope_type": "default"}}


def planned(folder, tmp_path, overrides, length=128):
    """A plan whose longest sample has `length` tokens."""
    plan = plan_for(tiny_config(folder, tmp_path), ["rollout.engine=transformers", *overrides.split()])
    return replace(plan, engine_spec=replace(plan.engine_spec, max_length=length))


def peak(plan):
    """The most bytes that a step on two of the longest samples adds."""
    learner, rng = build_learner(plan.learner_spec), random.Random(0)
    samples = (trajectory([1], rng.choices(range(4, 64), k=plan.engine_spec.max_length - 1)) for _ in range(2))
    with torch.profiler.profile(profile_memory=True) as profile:
        learn(learner, [TrainingGroup(tuple(samples), (0.0, 1.0))], 1)
    changes = (event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
    return max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        ("gemma2", ""),
        ("gemma2", "model.dtype=bfloat16 learner.activation_checkpointing=true"),
        ("gpt_oss", ""),
        ("gpt_oss", "model.dtype=bfloat16"),
    ],
)
def test_eager_attention_takes_what_is_estimated(tiny, tmp_path, monkeypatch, architecture, overrides):
    """Both have a window shorter than a sample, so each sample goes alone whatever the budget is."""
    monkeypatch.setitem(tiny_models.ARCHITECTURES, "gpt_oss", tiny_models.DECODER | GPT_OSS)
    folder = tiny(architecture, sliding_window=16, **HEADS)
    short, long = (planned(folder, tmp_path, overrides, length) for length in (192, 384))
    # If peak(n) = b n + c n², then 2 (peak(2n) − 2 peak(n)) = c (2n)².
    assert estimate(long).learner["attention"] == pytest.approx(2 * (peak(long) - 2 * peak(short)), rel=0.2)


@pytest.mark.parametrize(
    ("architecture", "overrides", "pair"),
    [("qwen3", "", 0), ("qwen3", "learner.sparse_attention=false", 4), ("mamba", "", 0), ("gemma2", "", 4 + 2 * 24)],
)
def test_a_tree_is_quadratic_only_with_a_dense_mask(tiny, tmp_path, architecture, overrides, pair):
    plan = planned(
        tiny(architecture), tmp_path, f"learner.micro_batch_tokens=1000 train.prompts_per_step=30 {overrides}"
    )
    assert estimate(plan).learner["attention"] == 1000**2 * pair


@pytest.mark.parametrize("setting", ["algorithm.kl.measure=exact", "algorithm.kl.term=exact"])
def test_an_exact_kl_takes_the_logits_that_are_estimated(tiny, tmp_path, setting):
    """An entropy bonus and a cap on the logits make this the dearest case."""
    folder, overrides = tiny("gemma2", vocab_size=8000), f"{setting} algorithm.entropy_bonus=0.01"
    small, large = (planned(folder, tmp_path, f"{overrides} learner.logit_chunk_tokens={n}", 256) for n in (120, 240))
    estimated = estimate(large).learner["logits"] - estimate(small).learner["logits"]
    assert estimated == pytest.approx(peak(large) - peak(small), rel=0.1)
