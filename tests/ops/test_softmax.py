import pytest
import torch

from tests.ops.layer_checks import (
    assert_like_torch,
)


@pytest.mark.parametrize("fn", [torch.softmax, torch.log_softmax, torch._safe_softmax])
def test_masked_and_huge_entries(fn):
    x = torch.tensor([[0.0, -torch.inf, 1.0], [-torch.inf] * 3, [1e30, 1e30, -1e30]], requires_grad=True)
    assert_like_torch(lambda x: fn(x, -1), x)
