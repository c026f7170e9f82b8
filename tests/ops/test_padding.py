import pytest
import torch.nn.functional as F

from tests.ops.layer_checks import (
    assert_like_torch,
    learned,
)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_one_side_cropped(mode):
    assert_like_torch(lambda x: F.pad(x, (2, -3, -1, 1), mode), learned(1, 2, 4, 5))
