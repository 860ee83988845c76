"""Adapters, against peft's own loading and merging."""

import copy

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support import naive
from tests.support.learning import (
    MAX_NEW_TOKENS,
    assert_same_gradient,
    exported,
    gradient,
    learn,
    make_learner,
    random_groups,
    record_gradients,
)
from tests.support.tiny import make_model

LORA, TRAIN = {"rank": 4, "alpha": 8}, {"learning_rate": 1e-2, "max_grad_norm": None}


def trained(folder, *arguments, **options):
    learner = make_learner(folder, *arguments, train=TRAIN, lora=LORA, **options)
    for step in (1, 2):
        learn(learner, random_groups(step), step)
    return learner


def through_peft(learner, base, folder):
    learner.save(str(folder))
    return PeftModel.from_pretrained(copy.deepcopy(base), folder / "model", is_trainable=True).eval()


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("term", ["k3-as-loss", "k1-in-reward", "exact"])
def test_the_gradient_is_the_naive_one_with_the_base_as_the_reference(tiny, tmp_path, architecture, term):
    learner = trained(tiny(architecture), {"kl": {"term": term, "beta": 0.5}}, activation_checkpointing=True)
    assert learner.reference.policy.model is learner.model
    base = AutoModelForCausalLM.from_pretrained(tiny(architecture)).eval()
    model, groups = through_peft(learner, base, tmp_path), random_groups(3)
    naive.loss((model, model, base), groups, learner.algorithm, 1.0, MAX_NEW_TOKENS).backward()
    seen = record_gradients(learner)
    assert learn(learner, groups, 3)["kl/mean"] > 0.01
    assert_same_gradient(seen[0], gradient(model))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_sync_sends_what_peft_would_merge(tiny, tmp_path, architecture):
    learner, base = trained(tiny(architecture)), AutoModelForCausalLM.from_pretrained(tiny(architecture))
    torch.testing.assert_close(exported(learner), through_peft(learner, base, tmp_path).merge_and_unload().state_dict())
    assert not all(torch.allclose(exported(learner)[name], tensor) for name, tensor in base.state_dict().items())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_base_stays_bit_identical(tmp_path, dtype):
    make_model("llama").bfloat16().save_pretrained(tmp_path)
    learner = make_learner(tmp_path, train=TRAIN | {"weight_decay": 0.1}, lora=LORA, dtype=dtype)
    learner.perturb(0.5)
    exported(learner)
    learner.restore()
    for step in range(1, 11):
        assert (learn(learner, random_groups(step), step)["kl/mean"] == 0) == (step == 1)
        exported(learner)
    held = {name.replace(".base_layer", ""): p for name, p in learner.model.named_parameters() if "lora_" not in name}
    saved = load_file(tmp_path / "model.safetensors")
    assert held.keys() == saved.keys()
    assert all(torch.equal(held[name].float(), saved[name].float()) for name in saved)
    assert held["model.layers.0.mlp.up_proj.weight"].dtype == getattr(torch, dtype)
    assert {p.dtype for p in learner.model.parameters() if p.requires_grad} == {torch.float32}


def test_the_seed_decides_the_start(tiny):
    def start(seed):
        model = make_learner(tiny(), train={"seed": seed}, lora=LORA).model
        return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])

    assert torch.equal(start(0), start(0))
    assert not torch.equal(start(0), start(1))
