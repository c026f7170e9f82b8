import pytest
import torch
import torch.nn.functional as F

import flaxbridge as fb
from tests.ops.layer_checks import (
    assert_like_torch,
    learned,
    on_jax,
)


def test_large_mean_does_not_cancel():
    x = torch.tensor([[4095.0, 4096.0, 4097.0, 4100.0]], requires_grad=True)
    with fb.default_env():
        y = F.layer_norm(*on_jax(x), [4]).cpu()
    torch.testing.assert_close(y, F.layer_norm(x.double(), [4]).float())


def test_half_input_with_float32_parameters():
    x = learned(3, 8, dtype=torch.bfloat16)
    assert_like_torch(
        lambda x, w, b: torch.native_layer_norm(x, [8], w, b, 1e-5),
        x.detach(),
        torch.randn(8),
        torch.randn(8),
    )


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, w: F.layer_norm(x, [4], w),
        lambda x, w: F.group_norm(x, 2, w),
        lambda x, w: F.batch_norm(x, None, None, w, training=True),
        lambda x, w: F.rms_norm(x, [4], w),
    ],
    ids=["layer", "group", "batch", "rms"],
)
def test_gradient_penalty(norm, accuracy_mode):
    def penalty(x, w):
        x = x.requires_grad_()
        return torch.autograd.grad(norm(x, w).sin().sum(), x, create_graph=True)[0].square().sum()

    assert_like_torch(penalty, learned(3, 4, 4, dtype=torch.float64), learned(4, dtype=torch.float64))


@pytest.mark.parametrize(("dim", "shape"), [(0, (3, 1, 1)), (1, (1, 4, 1)), (2, (1, 1, 5))])
def test_weight_norm(dim, shape):
    assert_like_torch(lambda v, g: torch._weight_norm(v, g, dim), learned(3, 4, 5), learned(*shape))
