import pytest
import torch
import torch.nn.functional as F

from tests.ops.layer_checks import (
    assert_like_torch,
)


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, torch.inf])
def test_equal_rows_and_tied_columns(p):
    x = torch.tensor([[0.0, 1, 2], [0, 1, 2], [2, 1, 0]], requires_grad=True)
    assert_like_torch(lambda x: (torch.cdist(x, x, p), F.pdist(x, p)), x)


def test_equal_rows_by_matrix_product():
    x = torch.tensor([[0.0, 1], [0, 1], [2, 1]], requires_grad=True)
    assert_like_torch(lambda x: torch.cdist(x, x, compute_mode="use_mm_for_euclid_dist"), x)
