import pytest
import torch
import torch.nn.functional as F

from tests.ops.layer_checks import (
    assert_like_torch,
    gradient_program,
)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.parametrize("factor", [0.37, 1.1, (2, 3), 2.1])
def test_scale_factors(mode, factor):
    assert_like_torch(lambda x: F.interpolate(x, scale_factor=factor, mode=mode), torch.randn(1, 2, 7, 23))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("antialias", [False, True])
def test_bytes(mode, antialias):
    image = torch.randint(256, (1, 3, 17, 9), dtype=torch.uint8)
    assert_like_torch(lambda x: F.interpolate(x, (6, 14), mode=mode, antialias=antialias), image)


def test_whole_factors_need_no_gather():
    program = gradient_program(lambda x: F.interpolate(x, scale_factor=2), torch.ones(1, 2, 4, 4))
    assert "stablehlo.gather" not in program
