import pytest
import torch

from rollout_workers.fingerprints import Changes, Fingerprints

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_is_stale_if_any_row_but_padding_is_the_same(dtype):
    matrix = torch.cat([torch.randn(3, 8), torch.zeros(1, 8)]).to(dtype)
    before = Fingerprints([("matrix", matrix), ("bias", torch.zeros(3, dtype=dtype))])

    def compare(name, tensor):
        return before.compare([(name, tensor.to(dtype))])

    assert compare("matrix", matrix.clone()) == Changes([], ["matrix"])
    assert compare("matrix", matrix.flip(1)) == Changes(["matrix"], [])
    assert compare("matrix", matrix * torch.tensor([[2], [1], [2], [2]])) == Changes(["matrix"], ["matrix"])
    assert compare("bias", torch.tensor([1.0, 1.0, 0.0])) == Changes(["bias"], ["bias"])
    assert compare("bias", -torch.zeros(3)) == Changes([], ["bias"])
