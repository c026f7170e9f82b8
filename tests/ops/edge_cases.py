"""Holds a function against plain torch at kinks, ties, infinities and NaN."""

import math

import jax
import pytest
import torch

import flaxbridge as fb
from tests.conformance.comparison import leaves, to_host

INF, NAN = math.inf, math.nan
KINKS = torch.tensor([-30, -6, -3, -1, -0.5, -0.0, 0.0, 0.5, 1, 3, 6, 30])
EXTREMES = torch.cat([KINKS, torch.tensor([-INF, INF, NAN])])


def named(**cases):
    return pytest.mark.parametrize("fn", cases.values(), ids=cases.keys())


def pairs(values):
    return [grid.clone() for grid in torch.meshgrid(values, values, indexing="ij")]


def assert_same_values(fn, *tensors, **tolerance):
    with fb.default_env():
        actual = to_host(fn(*(x.to("jax") for x in tensors)))
    torch.testing.assert_close(actual, leaves(fn(*tensors)), equal_nan=True, **tolerance)


def assert_same_gradients(fn, *tensors, **tolerance):
    """Of a weighted sum of the one result, through both `backward()` and `jax.grad`."""
    result = fn(*tensors)
    weights = torch.randn(result.shape, dtype=result.dtype)

    def loss(weights, *inputs):
        return (fn(*inputs) * weights).sum().real

    def backward(device):
        inputs = [x.to(device).detach().requires_grad_() for x in tensors]
        return list(torch.autograd.grad(loss(weights.to(device), *inputs), inputs, materialize_grads=True))

    expected = backward("cpu")
    with fb.default_env():
        eager = to_host(backward("jax"))
    torch.testing.assert_close(eager, expected, equal_nan=True, **tolerance)
    gradient = jax.jit(jax.grad(fb.interop.jax_view(loss), range(1, 1 + len(tensors))))
    traced = [g.conj() for g in gradient(*fb.default_env().t2j_copy([weights, *tensors]))]
    torch.testing.assert_close(fb.default_env().j2t_copy(traced), expected, equal_nan=True, **tolerance)
