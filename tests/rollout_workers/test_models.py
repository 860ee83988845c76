"""transformers is made to compute what vLLM does."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from grpo.learner.loading import open_model
from rollout_workers.models import fix_long_rope
from tests.support.tiny import LONG_ROPE, make_model

pytestmark = pytest.mark.quick
SCALES = {"short_mscale": 1.0, "long_mscale": 1.5, "original_max_position_embeddings": 76, "rope_theta": 1e4}


@pytest.mark.parametrize(("architecture", "scales"), [("phi3", {}), ("phimoe", SCALES)])
def test_with_long_rope_a_short_sample_is_read_as_the_start_of_a_long_one(architecture, scales):
    model = make_model(architecture, rope_parameters=LONG_ROPE["rope_parameters"] | scales)
    tokens = torch.arange(100)[None] % 64
    expected = model(tokens).logits[:, :10]
    assert not torch.allclose(model(tokens[:, :10]).logits, expected, atol=1e-2)
    fix_long_rope(model, max_length=100)
    torch.testing.assert_close(model(tokens[:, :10]).logits, expected, atol=1e-4, rtol=0)


def test_fp8_weights_are_loaded_as_plain_ones(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "fp8")
    tensors, expected = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name] = (tensors[name] * 8).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full([size // 32 for size in tensors[name].shape], 1 / 8)
        expected[name] = tensors[name].float() / 8
    save_file(tensors, folder / "model.safetensors")
    method = {"quant_method": "fp8", "weight_block_size": [32, 32], "activation_scheme": "dynamic"}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": method}
    (folder / "config.json").write_text(json.dumps(config))
    model, _ = open_model(str(folder))
    torch.testing.assert_close({name: model.state_dict()[name] for name in expected}, expected)
    assert not getattr(model.config, "quantization_config", None)
