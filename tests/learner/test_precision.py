"""Rounding to half precision keeps a small update on average."""

import pytest
import torch

from grpo.learner.precision import for_export, round_unbiased

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("start", [1.0, -1.0, 0.0234375])
@pytest.mark.parametrize("change", [1e-4, -1e-4])
def test_an_update_below_the_spacing_is_kept_on_average(dtype, start, change):
    exact = torch.full((1000, 1000), start * (1 + change)).T  # which is not contiguous
    assert (exact.to(dtype) == start).all()
    rounded = round_unbiased(exact, dtype, "a.weight")
    assert float(rounded.double().mean()) - start == pytest.approx(start * change, rel=0.03)
    low, high = rounded.unique()
    assert torch.nextafter(low, high) == high
    assert torch.equal(rounded, round_unbiased(exact, dtype, "a.weight"))
    assert not torch.equal(rounded, round_unbiased(exact, dtype, "b.weight"))


def test_exact_numbers_are_unchanged():
    numbers = torch.cat([torch.randn(100_000), torch.tensor([0.0, 1.0, -2.0, torch.inf])]).bfloat16()
    assert torch.equal(round_unbiased(numbers.float(), torch.bfloat16, "a.weight"), numbers)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("model.layers.3.mlp.gate.e_score_correction_bias", torch.float32),
        ("model.layers.3.mlp.gate.weight", torch.float32),
        ("model.layers.3.linear_attn.A_log", torch.float32),
        ("model.layers.3.mlp.gate_proj.weight", torch.bfloat16),
    ],
)
def test_an_export_keeps_routers_and_decays_in_float32(name, dtype):
    assert for_export(torch.randn(4), torch.bfloat16, name).dtype == dtype
