"""What is decided, and refused, before any weights load."""

import json
import shutil

import pytest

import grpo
from rollout_workers.vllm_engine import kv_cache_bytes
from tests.support.runs import needs_vllm, plan_for, tiny_config
from tests.support.tiny import with_own_code


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.name=./missing", "no config.json"),
        ("rollout.max_new_tokens=256", "rollout.max_new_tokens is 256.* context of 256"),
        ("eval.max_new_tokens=250", "Every row of .*eval.jsonl has a prompt of over 6 tokens"),
        ("rollout.stop_tokens=[xyz]", "'xyz' is 3 tokens"),
        ("rewards.0.function=missing.py:f", "missing.py does not exist"),
        ("rewards.1.name=math", "no column 'answer'"),
        ("output_dir=train.jsonl/run", "cannot write"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_no_folder(tiny, tmp_path, monkeypatch, override, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(grpo.InputError, match=message):
        grpo.train(tiny_config(tiny(), tmp_path), [override])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("pattern", "message"), [("*.safetensors", "no .safetensors"), ("tokenizer*", "tokenizer")])
def test_an_incomplete_model_folder_is_refused(tiny, tmp_path, pattern, message):
    model = shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns(pattern))
    with pytest.raises(grpo.InputError, match=message):
        grpo.train(tiny_config(model, tmp_path))


@pytest.mark.parametrize(
    ("settings", "overrides", "message"),
    [
        ({"vocab_size": 80}, ["algorithm.reference.refresh_every=5"], "of the model's shape"),
        ({"max_position_embeddings": 32}, [], "model.reference: its context is 32"),
        ({"num_hidden_layers": 1}, ["algorithm.reference.refresh_every=5"], "of the model's shape"),
    ],
)
def test_a_reference_that_cannot_work_is_refused(tiny, tmp_path, settings, overrides, message):
    with pytest.raises(grpo.InputError, match=message):
        grpo.train(tiny_config(tiny(), tmp_path), [f"model.reference={tiny(**settings)}", *overrides])


def test_a_reference_whose_tokens_are_numbered_differently_is_refused(tiny, tmp_path):
    file = shutil.copytree(tiny(), tmp_path / "other") / "tokenizer.json"
    file.write_text(file.read_text().replace('"x":', '"?x":').replace('"y":', '"x":').replace('"?x":', '"y":'))
    with pytest.raises(grpo.InputError, match=r"another tokenizer .* first to differ is 'x'"):
        grpo.train(tiny_config(tiny(), tmp_path), [f"model.reference={file.parent}"])


def test_a_models_own_code_runs_only_if_asked_for(tiny, tmp_path):
    config = tiny_config(with_own_code(tiny("llama"), tmp_path / "own", mark := tmp_path / "ran"), tmp_path)
    with pytest.raises(grpo.InputError, match=r"model\.trust_remote_code=true"):
        grpo.train(config)
    assert not mark.exists()
    assert plan_for(config, ["model.trust_remote_code=true"]).engine_spec.trust_remote_code
    assert mark.exists()


def test_without_vllm_auto_means_transformers_and_says_so(tiny, tmp_path, monkeypatch, notes):
    monkeypatch.setattr("grpo.preflight.machines.vllm_installed", lambda: False)
    config = tiny_config(tiny(), tmp_path)
    assert plan_for(config).engine == "transformers"
    assert "vLLM is not installed" in notes[0]
    with pytest.raises(grpo.InputError, match="not installed"):
        grpo.train(config, ["rollout.engine=vllm"])


@needs_vllm
def test_a_vllm_that_is_built_for_another_device_is_not_used(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("grpo.preflight.machines.vllm_device", lambda: "tpu")
    with pytest.raises(grpo.InputError, match="built for tpu"):
        grpo.train(tiny_config(tiny(), tmp_path), ["rollout.engine=vllm"])


def test_evaluation_has_sampling_settings_of_its_own(tiny, tmp_path):
    overrides = ["rollout.temperature=0.8", "eval.top_p=0.9", "eval.max_new_tokens=50", "eval.max_prompts=5"]
    plan = plan_for(tiny_config(tiny(), tmp_path), overrides)
    assert (plan.sampling.samples, plan.sampling.top_p, plan.sampling.max_new_tokens) == (7, 1, 6)
    assert (plan.eval_sampling.samples, plan.eval_sampling.top_p, plan.eval_sampling.temperature) == (4, 0.9, 0.8)
    assert len(plan.held_out[0].prompts) == 5
    assert plan.engine_spec.max_length == len(plan.held_out[0].prompts[0].token_ids) + 50


@pytest.mark.parametrize(("key", "method"), [pytest.param("name", "fp8", marks=needs_vllm), ("reference", "gptq")])
def test_a_quantised_model_is_refused(tiny, tmp_path, key, method):
    model = shutil.copytree(tiny(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | {"quantization_config": {"quant_method": method}}
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(grpo.InputError, match=rf"model.{key}: .* is quantised \({method}\)"):
        plan_for(tiny_config(tiny(), tmp_path), [f"model.{key}={model}"])


@needs_vllm
def test_a_hybrid_model_needs_bfloat16_on_a_cpu_and_gets_the_largest_cache(tiny, tmp_path):
    config = tiny_config(tiny("qwen3_next"), tmp_path)
    with pytest.raises(grpo.InputError, match="in bfloat16 only"):
        plan_for(config)
    plan = plan_for(config, ["model.dtype=bfloat16"])
    assert kv_cache_bytes(plan.model.config, plan.engine_spec) == 4 * 2**30


@pytest.mark.parametrize(
    ("architecture", "override", "note"),
    [("qwen3_moe", "lora.rank=2", "get no adapter"), ("phi3", "rollout.max_new_tokens=8", "long factors")],
)
def test_what_a_user_would_not_expect_of_a_model_is_said(tiny, tmp_path, notes, architecture, override, note):
    plan_for(tiny_config(tiny(architecture), tmp_path), [override])
    assert any(note in text for text in notes)


def test_compiling_without_a_compiler_is_refused(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "missing-compiler")
    with pytest.raises(grpo.InputError, match=r"learner\.compile needs .* missing-compiler was not found"):
        plan_for(tiny_config(tiny(), tmp_path), ["learner.compile=true"])
