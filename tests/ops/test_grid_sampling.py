import pytest
import torch
import torch.nn.functional as F

from tests.ops.layer_checks import (
    assert_like_torch,
)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_points_on_pixels_and_borders(mode, padding, align_corners):
    places = torch.tensor([-3, -1.5, -1, -0.75, 0, 0.25, 0.75, 1, 1.5])
    grid = torch.cartesian_prod(places, places).reshape(1, 9, 9, 2).requires_grad_()
    x = torch.randint(4, (1, 2, 4, 5)).float().requires_grad_()
    assert_like_torch(lambda x, grid: F.grid_sample(x, grid, mode, padding, align_corners), x, grid)
