"""Comparisons of bridge tensors and JAX arrays with plain torch."""

import copy

import jax
import numpy as np
import pytest
import torch

import flaxbridge as fb
from flaxbridge.interop import jax_view
from flaxbridge.tensor.context import context


def plain(x):
    """A tensor or an array as a detached CPU tensor."""
    return x.detach().cpu() if isinstance(x, torch.Tensor) else fb.default_env().j2t_copy(x)


def assert_same(actual, expected, **tolerances):
    """Same containers, shapes, dtypes and values. JAX's int32 may stand for torch's int64."""
    if isinstance(expected, dict):
        assert set(actual) == set(expected)
        for key in expected:
            assert_same(actual[key], expected[key], **tolerances)
    elif isinstance(expected, tuple | list):
        assert len(actual) == len(expected)
        for a, e in zip(actual, expected, strict=True):
            assert_same(a, e, **tolerances)
    elif isinstance(expected, torch.Tensor | jax.Array):
        got, wanted = plain(actual), plain(expected)
        if isinstance(actual, jax.Array) and (got.dtype, wanted.dtype) == (torch.int32, torch.int64):
            got = got.long()
        torch.testing.assert_close(got, wanted, equal_nan=True, **tolerances)
    else:
        assert actual == expected


def assert_same_error(fn, *tensors, match=None):
    """Eagerly, the bridge refuses the call with the type of error that torch does. Both messages match."""
    with pytest.raises((RuntimeError, IndexError, ValueError), match=match) as refusal:
        fn(*(x.clone() for x in tensors))
    with fb.default_env(), pytest.raises(refusal.type, match=match):
        fn(*(x.to("jax") for x in tensors))
    if fb.default_env().config.check_traced_values:
        with pytest.raises(refusal.type, match=match):
            fb.interop.jax_jit(fn)(*(x.clone() for x in tensors))


def relative_error(actual, expected):
    got, wanted = plain(actual).double(), plain(expected).double()
    return float((got - wanted).norm() / wanted.norm())


def weighted_sum(y):
    """A scalar to which every element contributes differently."""
    weights = torch.from_numpy(np.cos(np.arange(y.numel()) + 1.0)).to(y.dtype).reshape(y.shape)
    return (y * weights).sum()


def check_gradients(fn, *inputs):
    """`fn` has torch's value and gradients eagerly, under `jax.grad`, and compiled with `backward()`."""

    def loss(*xs):
        return weighted_sum(fn(*(x.clone() for x in xs)))

    def by_backward(function, xs):
        xs = [x.detach().requires_grad_() for x in xs]
        value = function(*xs)
        value.backward()
        return value, [torch.zeros_like(x) if x.grad is None else x.grad for x in xs]

    env = fb.default_env()
    expected = by_backward(loss, inputs)
    with env:
        assert_same(by_backward(loss, env.to_xla(inputs)), expected)
    assert_same(by_backward(fb.interop.jax_jit(loss), inputs), expected)
    with_jax = jax.value_and_grad(jax_view(loss), argnums=tuple(range(len(inputs))))
    assert_same(jax.jit(with_jax)(*env.t2j_copy(inputs)), expected)
    assert_same(with_jax(*env.t2j_copy(inputs)), expected)


def twins(module):
    """The module, and a compiled copy of it."""
    return module, fb.JittableModule(copy.deepcopy(module))


def gradients_of(module):
    return {name: p.grad for name, p in module.named_parameters()}


def trace_number():
    """Tells the running trace from all others. Appends to a list can't count traces, as each call repeats them."""
    return context.scope and context.scope.first_serial
