"""Whole runs with a sharded learner, and with an adapter."""

import hashlib
import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import grpo
from grpo.commands.export import run_export
from tests.support.runs import tiny_config

pytestmark = pytest.mark.usefixtures("warm_processes")


def weights(folder):
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


@pytest.mark.slow
def test_a_run_that_changes_its_ranks_at_each_resume_equals_one_that_never_did(tiny, tmp_path):
    config = tiny_config(tiny(tie_word_embeddings=True), tmp_path)
    config["train"] |= {"learning_rate": 1e-3, "adam_epsilon": 1e-4}
    expected = grpo.train(config, [f"output_dir={tmp_path}/steady", "eval.drift=true"])
    for steps, ranks in ((1, 2), (2, 1), (3, 2)):
        overrides = [f"train.steps={steps}", f"learner.workers={ranks}", "sync.bucket_mib=0.05", "eval.drift=true"]
        result = grpo.train(config, overrides, resume=True)
    for key in ("reward/mean", "grad_norm", "kl/mean"):
        assert [row[key] for row in result.metrics] == pytest.approx([row[key] for row in expected.metrics], rel=1e-3)
    assert result.evaluations[-1] == pytest.approx(expected.evaluations[-1], rel=1e-3)
    torch.testing.assert_close(weights(result.model_dir), weights(expected.model_dir), atol=2e-5, rtol=0)
    assert len(list(result.model_dir.glob("model-*.safetensors"))) > 1
    run_export(result.output_dir, tmp_path / "half", "bfloat16")
    assert {tensor.dtype for tensor in weights(tmp_path / "half").values()} == {torch.bfloat16}
    assert grpo.evaluate(config, [f"model.name={result.model_dir}"])["pass@1"] == result.evaluations[-1]["pass@1"]


def test_an_adapter_learns_resumes_to_the_bit_and_is_merged_on_request(tiny, tmp_path):
    base = shutil.copytree(tiny("llama", tie_word_embeddings=True), tmp_path / "base")
    before = hashlib.sha256((base / "model.safetensors").read_bytes()).digest()
    config = tiny_config(base, tmp_path) | {"lora": {"rank": 4}}
    steady = grpo.train(config, ["train.steps=6", f"output_dir={tmp_path}/steady"])
    grpo.train(config)
    with pytest.raises(grpo.InputError, match=r"lora\.rank: the run's checkpoints"):
        grpo.train(config, ["train.steps=6", "lora.rank=8"], resume=True, allow_changes=True)
    result = grpo.train(config, ["train.steps=6"], resume=True)
    assert result.evaluations[-1]["reward/mean"] > 1.5 * result.evaluations[0]["reward/mean"]
    assert max(row["sync/logprob_gap"] for row in result.metrics) < 1e-4
    adapters = [load_file(run.model_dir / "adapter_model.safetensors") for run in (result, steady)]
    torch.testing.assert_close(*adapters, atol=0, rtol=0)
    assert hashlib.sha256((base / "model.safetensors").read_bytes()).digest() == before
    assert json.loads((result.model_dir / "adapter_config.json").read_text())["base_model_name_or_path"] == str(base)

    merged = grpo.export(result.output_dir, tmp_path / "merged")
    assert grpo.evaluate(config, [f"model.name={merged}"])["reward/mean"] == result.evaluations[-1]["reward/mean"]
    tokens = torch.tensor([[1, 9, 8, 7]])
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), result.model_dir)
    for folder in (merged, result.model_dir):
        logits = AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
        torch.testing.assert_close(logits, adapted(tokens).logits, atol=1e-4, rtol=0)

    shutil.rmtree(result.output_dir / "checkpoints")
    moved = base.rename(tmp_path / "moved")
    for given, message in ((None, "give it with --base"), (str(merged), "not the model that the adapter")):
        with pytest.raises(grpo.InputError, match=message):
            run_export(result.output_dir, tmp_path / "again", "float32", given)
    run_export(result.output_dir, tmp_path / "again", "float32", str(moved))
    torch.testing.assert_close(weights(tmp_path / "again"), weights(merged), atol=0, rtol=0)
