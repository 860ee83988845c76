"""Real runs on SmolLM2-135M-Instruct: a few minutes each."""

import pytest

import grpo
from tests.support.runs import SHARED_DATA, needs_vllm

pytestmark = [pytest.mark.slow, needs_vllm]


@pytest.mark.parametrize(
    ("overrides", "least"),
    [
        ("train.seed=0", 0.65),
        ("train.seed=1", 0.65),
        ("train.seed=2", 0.65),
        ("algorithm.name=rloo", 0.5),
        ("algorithm.kl.term=none", 0.5),
        ("algorithm.kl.term=k1-in-reward", 0.5),
        ("rollout.workers=2", 0.5),
        ("max_staleness=1", 0.6),
        ("max_staleness=2", 0.6),
        ("max_staleness=2 rollout.in_flight=true", 0.6),
        ("lora.rank=16 train.learning_rate=2e-4", 0.65),
    ],
)
def test_the_quickstart_learns(tmp_path, overrides, least):
    result = grpo.train("quickstart", [*overrides.split(), f"output_dir={tmp_path}"])
    assert result.evaluations[0]["pass@1"] < 0.2
    assert result.evaluations[-1]["pass@1"] >= least
    assert max(row["sync/logprob_gap"] for row in result.metrics) < 1e-3


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="MAWPS is not beside the checkout")
def test_word_problems_gains_ten_points(tmp_path):
    result = grpo.train("word-problems", {"data.train": SHARED_DATA / "mawps" / "all.jsonl", "output_dir": tmp_path})
    assert result.evaluations[-1]["pass@1"] - result.evaluations[0]["pass@1"] >= 0.1
    assert max(row["sync/logprob_gap"] for row in result.metrics) < 1e-3


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="GSM8K is not beside the checkout")
def test_the_gsm8k_recipe_runs_on_a_small_model_by_overrides_alone(tmp_path):
    overrides = [
        "model.name=HuggingFaceTB/SmolLM2-135M-Instruct",
        f"data.train={SHARED_DATA}/gsm8k/train.jsonl",
        f"data.eval={SHARED_DATA}/gsm8k/test.jsonl",
        "train.steps=3",
        "train.prompts_per_step=2",
        "rollout.max_new_tokens=128",
        "eval.max_prompts=8",
    ]
    result = grpo.train("gsm8k", [*overrides, f"output_dir={tmp_path}"])
    assert [row["unscored/fraction"] for row in result.metrics] == [0, 0, 0]
    assert [(row["step"], row["prompts"]) for row in result.evaluations] == [(0, 8), (3, 8)]
    assert max(row["sync/logprob_gap"] for row in result.metrics) < 1e-3
