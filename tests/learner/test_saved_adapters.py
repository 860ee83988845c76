"""Adapters that peft has saved, and modules that are trained whole beside one, against peft itself."""

import warnings

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import grpo
from grpo.config.loading import load_config
from grpo.config.sections import ModelSettings
from grpo.config.training import LoraSettings
from grpo.preflight.adapters import settings_of
from grpo.preflight.model_files import ModelFiles
from grpo.preflight.shape import measure_shape
from tests.support import naive
from tests.support.learning import (
    MAX_NEW_TOKENS,
    assert_same_gradient,
    exported,
    learn,
    make_learner,
    random_groups,
    record_gradients,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie|embedding).*:UserWarning")
TRAIN, TOKENS = {"learning_rate": 1e-2, "max_grad_norm": None}, torch.tensor([[1, 9, 8, 7]])


def load(base, adapter=None, **options):
    model = AutoModelForCausalLM.from_pretrained(base)
    return (PeftModel.from_pretrained(model, adapter, **options) if adapter else model).eval()


def made_by_peft(base, folder, **settings):
    model = get_peft_model(load(base), LoraConfig(**{"r": 3, "target_modules": ["q_proj", "up_proj"]} | settings))
    generator = torch.Generator().manual_seed(0)
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    with warnings.catch_warnings(action="ignore"):
        model.save_pretrained(folder)
    return folder


def synced(learner, base):
    model = load(base)
    model.load_state_dict(exported(learner))
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_dropout": 0.5, "target_modules": "all-linear"},
        {"use_rslora": True, "rank_pattern": {"up_proj": 5}, "modules_to_save": ["lm_head", "norm"]},
    ],
)
def test_a_peft_adapter_is_trained_further_and_is_its_own_reference(tiny, tmp_path, settings):
    base = tiny("llama")
    start = made_by_peft(base, tmp_path / "start", **settings)
    lora = settings_of(ModelFiles(ModelSettings(name=str(start))), LoraSettings())
    learner = make_learner(base, {"kl": {"beta": 0.5}}, TRAIN, lora=lora.model_dump(), sync={"adapter": str(start)})
    torch.testing.assert_close(
        synced(learner, base)(TOKENS).logits, load(base, start)(TOKENS).logits, atol=1e-4, rtol=0
    )
    assert learn(learner, random_groups(1), 1)["kl/mean"] == 0
    learner.save(str(tmp_path))

    model, groups = load(base, tmp_path / "model", is_trainable=True), random_groups(2)
    naive.loss((model, model, load(base, start)), groups, learner.algorithm, 1.0, MAX_NEW_TOKENS).backward()
    seen = record_gradients(learner)
    assert learn(learner, groups, 2)["kl/mean"] > 1e-3
    assert_same_gradient(seen[0], torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]))


@pytest.mark.parametrize("tied", [False, True])
def test_modules_to_save_are_trained_synced_saved_and_resumed(tiny, tmp_path, tied):
    base, lora = tiny("llama", tie_word_embeddings=tied), {"rank": 2, "modules_to_save": ["lm_head", "norm", "o_proj"]}
    learner = make_learner(base, train=TRAIN, lora=lora)
    assert [learn(learner, random_groups(step), step)["kl/mean"] > 0 for step in (1, 2)] == [False, True]
    before, after = load(base).state_dict(), exported(learner)
    still = {name for name in before if torch.equal(before[name], after[name])}
    assert still == {name for name in before if "layernorm" in name or ("embed_tokens" in name and not tied)}
    trained = sum(p.numel() for p in learner.model.parameters() if p.requires_grad)
    assert measure_shape(ModelFiles(ModelSettings(name=str(base))), LoraSettings(**lora)).trained == trained

    learner.save(str(tmp_path))
    merged = grpo.export(tmp_path / "model", tmp_path / "merged", base=base)
    for model in (load(base, tmp_path / "model"), load(merged)):
        torch.testing.assert_close(model(TOKENS).logits, synced(learner, base)(TOKENS).logits, atol=1e-4, rtol=0)
    files = ModelFiles(ModelSettings(name=str(base), adapter=str(tmp_path / "model")))
    assert settings_of(files, LoraSettings(**lora)).rank == 2

    resumed = make_learner(base, train=TRAIN, lora=lora)
    resumed.load(str(tmp_path), 2)
    assert learn(resumed, random_groups(3), 3) == learn(learner, random_groups(3), 3)


@pytest.mark.parametrize(
    ("settings", "given", "message"),
    [
        ({"use_dora": True}, {}, "use_dora=True"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights=pissa"),
        ({"target_modules": ["lm_head"]}, {}, "it adapts lm_head"),
        ({"modules_to_save": ["lm_head"]}, {}, "trained apart"),
        ({}, {"rank": 4}, "lora.rank is not that of the adapter"),
        ({}, {"rank": 3, "targets": ["q_proj"]}, "lora.targets is not that of the adapter"),
    ],
)
def test_an_adapter_that_the_learner_would_get_wrong_is_refused_and_can_be_merged(
    tiny, tmp_path, settings, given, message
):
    base = tiny("llama", tie_word_embeddings=True)
    adapter = made_by_peft(base, tmp_path / "adapter", **settings)
    with pytest.raises(grpo.InputError, match=message):
        settings_of(ModelFiles(ModelSettings(name=str(base), adapter=str(adapter))), LoraSettings(**given))
    merged = load(grpo.export(adapter, tmp_path / "merged"))
    torch.testing.assert_close(merged(TOKENS).logits, load(base, adapter)(TOKENS).logits, atol=1e-4, rtol=0)


def test_a_config_that_is_used_again_has_the_adapter_that_was_asked_for_last(tiny, tmp_path):
    base = tiny("llama")
    first, second = (made_by_peft(base, tmp_path / name) for name in ("first", "second"))
    config = {"data": {"train": "arithmetic"}, "rewards": ["math"]}
    for model, overrides, expected in (
        ({"name": first}, {"model.adapter": second}, second),
        ({"name": base, "adapter": first}, {"model.name": second}, second),
        ({"name": base, "adapter": first}, {"model.name": tiny("qwen3")}, None),  # as after an export
    ):
        assert ModelFiles(load_config(config | {"model": model}, overrides).model).adapter == expected


def test_an_adapter_of_another_model_and_a_folder_without_one_are_refused(tiny, tmp_path):
    adapter, other = made_by_peft(tiny("llama"), tmp_path), str(tiny("llama", intermediate_size=64))
    with pytest.raises(grpo.InputError, match=r"model\.adapter: .*up_proj.* has no place"):
        settings_of(ModelFiles(ModelSettings(name=other, adapter=str(adapter))), LoraSettings())
    with pytest.raises(grpo.InputError, match=r"model\.adapter: .* has no adapter_config"):
        ModelFiles(ModelSettings(name=other, adapter=other))
    with pytest.raises(grpo.InputError, match=r"lora\.modules_to_save: .*'head'. Choose among: .*lm_head"):
        measure_shape(ModelFiles(ModelSettings(name=other)), LoraSettings(rank=2, modules_to_save=["head"]))


@pytest.mark.parametrize("whole", [None, ["embed_tokens", "lm_head"]])
@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_with_resized_embeddings_is_merged(tiny, tmp_path, tied, whole):
    model = AutoModelForCausalLM.from_pretrained(tiny("llama", tie_word_embeddings=tied))
    model.resize_token_embeddings(size := model.config.vocab_size + 3, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj"], modules_to_save=whole, init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    merged, tokens = load(grpo.export(tmp_path / "adapter", tmp_path / "merged")), torch.tensor([[1, size - 1, 8]])
    assert merged.config.vocab_size == size
    torch.testing.assert_close(merged(tokens).logits, model.eval()(tokens).logits, atol=1e-4, rtol=0)
