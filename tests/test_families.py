"""Trains a tiny model of each family in real vLLM, and writes what happened into the table of docs/scaling.md."""

import json
import re
import shutil
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file

import grpo
from tests.support.runs import ROOT, needs_vllm, tiny_config
from tests.support.syncs import fail_without_each_tensor
from tests.support.tiny import MULTIMODAL

pytestmark = [pytest.mark.slow, needs_vllm, pytest.mark.usefixtures("warm_processes")]

PAGE = ROOT / "docs" / "scaling.md"
FAMILIES = {
    "llama": "Llama",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3 MoE",
    "qwen3_next": "Qwen3-Next (hybrid)",
    "qwen3_5_text": "Qwen3.5 (hybrid)",
    "gemma2": "Gemma 2",
    "gemma3_text": "Gemma 3",
    "mistral": "Mistral",
    "phi3": "Phi-3, with long rope",
    "olmo2": "OLMo 2",
    "olmo3": "OLMo 3",
    "smollm3": "SmolLM3",
    "gpt_oss": "gpt-oss",
    "deepseek_v3": "DeepSeek-V3",
    "glm4_moe": "GLM-4 MoE",
    "gemma3": "Gemma 3, with vision",
    "mistral3": "Mistral 3, with vision",
    "qwen2_5_vl": "Qwen2.5-VL",
    "qwen3_vl": "Qwen3-VL",
    "qwen3_5": "Qwen3.5, with vision",
}
COLUMNS = [["model.dtype=float32"], ["model.dtype=bfloat16"], ["model.dtype=bfloat16", "lora.rank=4"]]
SMALL_CACHE = "rollout.kv_cache_gib=0.2"


def outcome(model, folder, overrides, monkeypatch):
    folder.mkdir()
    config, overrides = tiny_config(model, folder), [*overrides, SMALL_CACHE]
    try:
        result = grpo.train(config, overrides)
    except grpo.InputError as refusal:
        if "in bfloat16 only" not in str(refusal):
            raise
        return "refused: vLLM can't on a CPU"
    assert all(row["grad_norm"] > 0 for row in result.metrics)
    if "lora.rank=4" in overrides:
        return "trains"
    # A new engine that loads the saved model draws the very samples that the synced one did.
    first, last = ({key: value for key, value in row.items() if key != "step"} for row in result.evaluations)
    assert grpo.evaluate(config, [*overrides, f"model.name={result.model_dir}"]) == last != first
    check_saved(model, result.model_dir)
    tied = not any(name.endswith("lm_head.weight") for name in load_file(model / "model.safetensors"))
    failures = fail_without_each_tensor(config, [*overrides, f"output_dir={folder}/omitting"], monkeypatch, tied)
    return f"trains, {len(failures)} tensors"


def check_saved(start, saved):
    before, after = (
        {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
        for folder in (start, saved)
    )
    tower = set(filter(re.compile("vision|visual|projector").search, before))
    assert after.keys() == before.keys()
    assert all(torch.equal(before[name], after[name]) for name in tower)
    for file in start.glob("*processor_config.json"):
        assert (saved / file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_or_is_refused_as_the_table_says(tiny, tmp_path, monkeypatch, family):
    model = shutil.copytree(tiny(family), tmp_path / "model")
    if family in MULTIMODAL:
        (model / "preprocessor_config.json").write_text(json.dumps({"do_resize": True}))
    if (family in MULTIMODAL or family == "qwen3_5_text") and not find_spec("torchvision"):
        with pytest.raises(grpo.InputError, match="needs torchvision"):
            grpo.train(tiny_config(model, tmp_path), ["model.dtype=bfloat16"])
        pytest.skip("vLLM needs torchvision for this family")
    cells = [outcome(model, tmp_path / str(n), overrides, monkeypatch) for n, overrides in enumerate(COLUMNS)]
    row, page = f"| {FAMILIES[family]} | `{family}` | {' | '.join(cells)} |", PAGE.read_text()
    if row not in page:
        PAGE.write_text(re.sub(rf"^.*\| `{family}` \|.*$", row, page, flags=re.MULTILINE))
        pytest.fail(f"docs/scaling.md did not have this row, and has been rewritten: {row}")
