"""Weight syncs into real vLLM: right ones agree with the learner, and wrong ones stop the run."""

import json

import pytest

import grpo
from rollout_workers.engine import ENGINES
from tests.support.faults import NanEngine, faulty_engine
from tests.support.runs import needs_vllm, tiny_config

pytestmark = [needs_vllm, pytest.mark.usefixtures("warm_processes")]


@pytest.mark.parametrize(
    ("architecture", "tied", "overrides"),
    [
        ("llama", True, ["rollout.temperature=0.7"]),
        ("qwen3", False, ["train.epochs=2", "train.minibatches=3"]),
        ("gpt2", True, ["algorithm.kl.term=none"]),
        ("gemma2", True, []),  # which has no head in vLLM
        ("mistral", False, ["algorithm.name=rloo"]),
    ],
)
def test_sampler_and_learner_agree_at_every_step(tiny, tmp_path, capfd, architecture, tied, overrides):
    result = grpo.train(tiny_config(tiny(architecture, tie_word_embeddings=tied), tmp_path), overrides)
    assert max(row["sync/logprob_gap"] for row in result.metrics) < 1e-4
    assert result.evaluations[-1]["reward/mean"] > result.evaluations[0]["reward/mean"]  # so the weights did move
    assert ("sliding window" in capfd.readouterr().err) == (architecture == "mistral")


@pytest.mark.parametrize(
    ("fault", "tied", "from_version", "message"),
    [
        ("head", True, -1, "self-test failed.*stale output head"),
        ("head", False, -1, "self-test failed.*stale output head"),
        ("cache", True, -1, "self-test failed.*prefix cache was not cleared"),
        ("nothing loaded", True, -1, "self-test failed.*still samples from the old weights"),
        ("head", True, 1, "At step 2 .*output head"),
        ("cache", True, 1, "At step 2 .*prefix cache"),
        ("missed", True, 1, "version 0 of the weights.* are version 1"),
    ],
)
def test_a_faulty_sync_stops_the_run_and_names_the_cause(
    tiny, tmp_path, monkeypatch, fault, tied, from_version, message
):
    monkeypatch.setitem(ENGINES, "vllm", faulty_engine(fault, from_version))
    with pytest.raises(grpo.RunError, match=message):
        grpo.train(tiny_config(tiny("llama", tie_word_embeddings=tied), tmp_path))
    assert json.loads((tmp_path / "run" / "run.json").read_text())["status"] == "failed"
    assert not (tmp_path / "run" / "model").exists()


def test_a_sampler_whose_logprobs_are_nan_does_not_pass_the_check(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(ENGINES, "vllm", NanEngine)
    with pytest.raises(grpo.RunError, match=r"At step 2 .* by nan"):
        grpo.train(tiny_config(tiny(), tmp_path))


@pytest.mark.parametrize("overrides", [[], ["lora.rank=4"]])
def test_bfloat16_passes_the_checks(tiny, tmp_path, overrides):
    config = tiny_config(tiny(tie_word_embeddings=True), tmp_path)
    result = grpo.train(config, ["model.dtype=bfloat16", "train.steps=5", *overrides])
    assert 1e-3 < max(row["sync/logprob_gap"] for row in result.metrics) < 0.05
    assert result.evaluations[-1]["reward/mean"] > result.evaluations[0]["reward/mean"]


@pytest.mark.parametrize(
    ("fault", "from_version", "overrides", "message"),
    [
        ("nothing loaded", -1, [], "self-test failed.*still samples from the old weights"),
        ("nothing loaded", -1, ["lora.rank=4"], "self-test failed.*still samples from the old weights"),
        ("head", -1, [], "self-test failed.*stale output head"),
        ("cache", -1, [], "self-test failed.*prefix cache was not cleared"),
        ("nothing loaded", 1, [], "At step 2 .*limit in bfloat16"),
    ],
)
def test_a_stale_sync_is_caught_in_bfloat16(tiny, tmp_path, monkeypatch, fault, from_version, overrides, message):
    monkeypatch.setitem(ENGINES, "vllm", faulty_engine(fault, from_version))
    with pytest.raises(grpo.RunError, match=message):
        grpo.train(tiny_config(tiny(tie_word_embeddings=True), tmp_path), ["model.dtype=bfloat16", *overrides])
