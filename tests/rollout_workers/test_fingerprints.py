import pytest
import torch

from rollout_workers.fingerprints import Changes, Fingerprints

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_is_stale_if_any_row_but_padding_is_the_same(dtype):
    matrix = torch.cat([torch.randn(3, 8), torch.zeros(1, 8)]).to(dtype)
    before = Fingerprints([("matrix", matrix), ("bias", torch.zeros(3, dtype=dtype))])

    def compare(name, tensor):
        changes = before.compare([(name, tensor.to(dtype))])
        return changes.changed, changes.stale

    assert compare("matrix", matrix.clone()) == ([], ["matrix"])
    assert compare("matrix", matrix.flip(1)) == (["matrix"], [])
    assert compare("matrix", matrix * torch.tensor([[2], [1], [2], [2]])) == (["matrix"], ["matrix"])
    assert compare("bias", torch.tensor([1.0, 1.0, 0.0])) == (["bias"], ["bias"])
    assert compare("bias", -torch.zeros(3)) == ([], ["bias"])


def test_zeros_may_stay_on_some_devices_but_not_on_all():
    before = Fingerprints([("biases", torch.zeros(4, 8))])
    same, new = (before.compare([("biases", torch.full((4, 8), value))]) for value in (0.0, 1.0))
    assert Changes.join([new, same]).stale == []
    assert Changes.join([same, same]).stale == ["biases"]
