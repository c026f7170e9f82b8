"""Holds a layer against plain torch: values and gradients, eagerly and under `jax.jit` and `jax.grad`."""

import jax
import torch

import flaxbridge as fb
from tests.conformance.comparison import leaves, to_host


def on_jax(*tensors):
    with fb.default_env():
        return [x.detach().to("jax").requires_grad_(x.requires_grad) for x in tensors]


def arrays_of(*tensors):
    return fb.default_env().t2j_iso([x.detach() for x in on_jax(*tensors)])


def under_jit(fn, *tensors):
    return fb.default_env().j2t_copy(jax.jit(fb.interop.jax_view(fn))(*arrays_of(*tensors)))


def _cotangent(y):
    return torch.linspace(-1, 2, y.numel()).reshape(y.shape).to(y.dtype)


def _with_gradients(fn, tensors, device):
    outputs = leaves(fn(*(x.clone() for x in tensors)))
    varied = [y for y in outputs if y.requires_grad]
    if not varied:
        return outputs
    weights = [_cotangent(y).to(device) for y in varied]
    inputs = [x for x in tensors if x.requires_grad]
    return [*outputs, *torch.autograd.grad(varied, inputs, weights, materialize_grads=True)]


def _with_jax_gradients(fn, tensors, expected):
    def on_tensors(*traced):
        return leaves(fn(*(x.to(like.dtype, copy=True) for x, like in zip(traced, tensors, strict=True))))

    weights = {i: arrays_of(_cotangent(y))[0] for i, y in enumerate(expected) if y.requires_grad}

    def loss(*arrays):
        outputs = fb.interop.jax_view(on_tensors)(*arrays)
        return sum(((outputs[i] * weight).sum() for i, weight in weights.items()), 0.0), outputs

    varied = tuple(i for i, x in enumerate(tensors) if x.requires_grad)
    step = jax.grad(loss, varied, has_aux=True) if varied else lambda *arrays: ((), loss(*arrays)[1])
    gradients, outputs = jax.jit(step)(*arrays_of(*tensors))
    return [fb.to_torch(array).cpu() for array in (*outputs, *gradients)]


def assert_like_torch(fn, *tensors, **tolerance):
    """Gradients are taken for the tensors that require them."""
    expected = _with_gradients(fn, tensors, "cpu")
    with fb.default_env():
        eager = to_host(_with_gradients(fn, on_jax(*tensors), "jax"))
    torch.testing.assert_close(eager, expected, equal_nan=True, **tolerance)
    traced = _with_jax_gradients(fn, tensors, expected)
    traced = [x.long() if x.dtype == torch.int32 else x for x in traced]
    expected = [x.long() if x.dtype == torch.int32 else x for x in expected]
    torch.testing.assert_close(traced, expected, equal_nan=True, **tolerance)


def learned(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def gradient_program(fn, *tensors):
    """The StableHLO of the gradient of `fn(...).sum()` for its first argument, with dead code removed."""
    loss = fb.interop.jax_view(lambda *args: fn(*args).sum())
    return jax.jit(jax.value_and_grad(loss)).lower(*arrays_of(*tensors)).as_text()
