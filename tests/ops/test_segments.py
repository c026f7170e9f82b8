import pytest
import torch

from tests.conformance.one_call import assert_conforms


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "prod"])
def test_an_empty_segment_and_elements_outside_all(reduce):
    x = torch.randn(6, 2, requires_grad=True)
    assert_conforms(torch.segment_reduce, x, reduce, offsets=torch.tensor([1, 3, 3, 5]))
