"""Weight syncs into real vLLM: right ones agree with the learner, and wrong ones stop the run."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import grpo
from grpo.config.algorithm import AlgorithmSettings
from grpo.learner.learner import Learner
from grpo.rollout.batches import compute_advantages
from rollout_workers.engine import ENGINES
from tests.support import naive
from tests.support.faults import NanEngine, ScoringEngine, faulty_engine
from tests.support.learning import long_groups
from tests.support.runs import needs_vllm, tiny_config
from tests.support.syncs import fail_without_each_tensor, with_sync
from tests.support.tiny import make_model, save_model

pytestmark = [needs_vllm, pytest.mark.usefixtures("warm_processes")]


@pytest.mark.parametrize(
    ("architecture", "tied", "overrides"),
    [
        ("llama", True, ["rollout.temperature=0.7"]),
        ("qwen3", False, ["train.epochs=2", "train.minibatches=3"]),
        ("gpt2", True, ["algorithm.kl.term=none"]),
        ("gemma2", True, []),  # which has no head in vLLM
        ("mistral", False, ["algorithm.name=rloo"]),
        ("gpt_oss", False, []),
        ("phi3", False, []),
        ("deepseek_v3", False, []),
    ],
)
def test_sampler_and_learner_agree_at_every_step(tiny, tmp_path, capfd, architecture, tied, overrides):
    result = grpo.train(tiny_config(tiny(architecture, tie_word_embeddings=tied), tmp_path), overrides)
    assert max(row["sync/logprob_gap"] for row in result.metrics) < 1e-4
    assert result.evaluations[-1]["reward/mean"] > result.evaluations[0]["reward/mean"]  # so the weights did move
    assert ("sliding window" in capfd.readouterr().err) == (architecture in ("mistral", "gpt_oss"))


@pytest.mark.parametrize(
    ("fault", "tied", "from_version", "message"),
    [
        ("head", True, -1, "self-test failed: these tensors.*: lm_head.weight"),
        ("head", False, -1, "self-test failed: these tensors.*: lm_head.weight"),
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


@pytest.mark.parametrize(
    ("architecture", "overrides"), [("qwen3", []), ("qwen3", ["lora.rank=4"]), ("gpt2", ["lora.rank=4"])]
)
def test_bfloat16_passes_the_checks(tiny, tmp_path, architecture, overrides):
    config = tiny_config(tiny(architecture, tie_word_embeddings=True), tmp_path)
    result = grpo.train(config, ["model.dtype=bfloat16", "train.steps=5", *overrides])
    assert 1e-3 < max(row["sync/logprob_gap"] for row in result.metrics) < 0.05
    assert result.evaluations[-1]["reward/mean"] > result.evaluations[0]["reward/mean"]


@pytest.mark.parametrize(
    ("fault", "from_version", "overrides", "message"),
    [
        ("nothing loaded", -1, [], "self-test failed.*still samples from the old weights"),
        ("nothing loaded", -1, ["lora.rank=4"], "self-test failed.*still samples from the old weights"),
        ("head", -1, [], "self-test failed: these tensors.*: lm_head.weight"),
        ("cache", -1, [], "self-test failed.*prefix cache was not cleared"),
        ("cache", -1, ["sync.max_logprob_gap=5"], "self-test failed.*prefix cache was not cleared"),
        ("nothing loaded", 1, [], "At step 2 .*limit in bfloat16"),
    ],
)
def test_a_stale_sync_is_caught_in_bfloat16(tiny, tmp_path, monkeypatch, fault, from_version, overrides, message):
    monkeypatch.setitem(ENGINES, "vllm", faulty_engine(fault, from_version))
    tied = fault != "head"  # a CPU without bfloat16 kernels keeps no copy of a tied head, which could go stale
    with pytest.raises(grpo.RunError, match=message):
        grpo.train(tiny_config(tiny(tie_word_embeddings=tied), tmp_path), ["model.dtype=bfloat16", *overrides])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_leaving_out_any_one_tensor_fails_the_self_test_which_names_it(tiny, tmp_path, monkeypatch, dtype):
    folder = tiny("qwen2", num_hidden_layers=1)  # its biases are zeros, and are fused
    failures = fail_without_each_tensor(tiny_config(folder, tmp_path), [f"model.dtype={dtype}"], monkeypatch)
    assert failures.keys() == load_file(folder / "model.safetensors").keys()
    for name, message in failures.items():
        in_vllm = re.sub(r"(gate|up)_proj", "gate_up_proj", re.sub(r"[qkv]_proj", "qkv_proj", name))
        assert in_vllm in message, name


def test_a_routers_bias_reaches_a_bfloat16_engine_in_float32(tiny, tmp_path, monkeypatch):
    name, folder = "model.layers.1.mlp.gate.e_score_correction_bias", shutil.copytree(tiny("glm4_moe"), tmp_path / "m")
    bias = torch.tensor([7.001, 7.002, 7.003, 7.004])  # all the same in bfloat16
    save_file(load_file(folder / "model.safetensors") | {name: bias}, folder / "model.safetensors")

    def check(sync):
        sync.push(1)
        assert sync.pool.workers[0].call(ScoringEngine.weight, name).result() == bias.tolist()

    with_sync(tiny_config(folder, tmp_path), ["model.dtype=bfloat16"], monkeypatch, check)


def test_a_small_step_of_an_adapter_moves_a_bfloat16_engine_as_far_as_the_learner(tmp_path, monkeypatch):
    folder = save_model(tmp_path / "base", "qwen2")
    make_model("qwen2", initializer_range=0.05, hidden_size=128, num_attention_heads=4).bfloat16().save_pretrained(
        folder
    )
    groups = long_groups(0, prompts=8, size=8, prompt_length=8, longest=60)
    advantages = compute_advantages(AlgorithmSettings(), groups)
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    sequences = [list(map(int, trajectory.token_ids)) for trajectory in trajectories]

    def objective(rows):
        """The mean log-prob of a sampled token, weighted by its advantage. A step raises it."""
        return sum(a * sum(row) for a, row in zip(advantages.flatten().tolist(), rows, strict=True)) / sum(
            map(len, rows)
        )

    def measure(sync, model):
        by_engine = [row[7:] for row in sync.pool.workers[0].call(ScoringEngine.score, sequences).result()]
        exact = [naive.logprobs(model, trajectory, 1.0).tolist() for trajectory in trajectories]
        return np.array(
            [objective(rows) for rows in (by_engine, sync.learner.run(Learner.logprobs, trajectories), exact)]
        )

    def check(sync):
        base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        before = measure(sync, base)
        sync.learner.run(Learner.step, groups, advantages, 1)
        sync.push(1)
        sync.learner.run(Learner.save, tmp_path / "saved")
        engine, learner, exact = measure(sync, PeftModel.from_pretrained(base, tmp_path / "saved" / "model")) - before
        print(f"{engine=:.3g} {learner=:.3g} {exact=:.3g}")
        assert 0 < exact < 2e-3  # far below bfloat16's noise in one token's log-prob
        assert (engine, learner) == pytest.approx((exact, exact), rel=0.2)

    overrides = ["model.dtype=bfloat16", "lora.rank=16", "train.learning_rate=4e-5", "algorithm.kl.term=none"]
    with_sync(tiny_config(folder, tmp_path), overrides, monkeypatch, check)


def test_a_tensor_that_is_listed_is_not_compared_but_the_logprobs_still_are(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(ENGINES, "vllm", faulty_engine("head"))
    with pytest.raises(grpo.RunError, match="self-test failed: log-probs differ"):
        grpo.train(tiny_config(tiny(), tmp_path), ["sync.unchecked_tensors=[lm_head.*]"])
