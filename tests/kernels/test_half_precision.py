"""Every back end in half precision at the sizes of real models, against Flax and against float64."""

import functools

import jax
import numpy as np
import pytest
import torch
from flax import linen

import flaxbridge as fb
from flaxbridge.kernels import attention
from tests.kernels.oracle import TOLERANCE, exact

# On the largest difference of the output in bfloat16, and the mean squared difference of each gradient in float16.
BOUNDS = {(1, 20, 16, 32): 1e-3, (16, 100, 28, 64): 2e-4, (16, 512, 32, 128): 1e-4, (21, 50, 17, 160): 5e-4}


@functools.partial(jax.jit, static_argnums=(0, 1))
def both_passes(name, causal, q, k, v, d_out):
    attend = functools.partial(attention, causal=causal, backend=name)
    if name == "flax":
        mask = np.tri(q.shape[1], dtype=bool) if causal else None
        attend = functools.partial(linen.dot_product_attention, mask=mask)
    out, pull = jax.vjp(attend, q, k, v)
    return out, *pull(d_out)


def results(name, causal, tensors):
    if name == "float64":
        *inputs, d_out = (x.double().requires_grad_() for x in tensors)
        out = exact(*inputs, causal=causal)
        return [out.detach(), *torch.autograd.grad(out, inputs, d_out)]
    return [x.double() for x in fb.to_torch(both_passes(name, causal, *fb.to_jax(tensors)))]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("shape", "device"),
    [((1, 20, 16, 32), "cpu"), *(pytest.param(shape, "cuda", marks=pytest.mark.gpu) for shape in BOUNDS)],
    ids=str,
)
@pytest.mark.sampled
def test_against_flax_and_float64(shape, device, causal):
    bound, drawn = BOUNDS[shape], torch.randn(4, *shape, device=device)
    bf16, fp16 = list(drawn.bfloat16()), list(drawn.half())
    small = [*bf16[:2], bf16[2] / shape[1], bf16[3]]

    target, true = (results(name, causal, small)[0] for name in ("flax", "float64"))
    # A bound under one step of bfloat16 would ask for Flax's very rounding errors, which even the exact answer lacks.
    distance, step = (target - true).abs().max(), 2 ** (true.abs().max().log2().floor() - 7)
    if max(distance, step) > bound:
        print(
            f"{shape}, {causal=}: Flax is {distance:.2e} from float64 and a step is {step:.2e}: float64 is the target"
        )
        target = true
    flax_gradients = results("flax", causal, fp16)[1:]
    wanted = {"bfloat16": results("float64", causal, bf16), "float16": results("float64", causal, fp16)}

    for name in ["reference", "blockwise", *(["cudnn", "flash"] if device == "cuda" else [])]:
        assert (results(name, causal, small)[0] - target).abs().max() <= bound, name
        got = {"bfloat16": results(name, causal, bf16), "float16": results(name, causal, fp16)}
        for ours, theirs in zip(got["float16"][1:], flax_gradients, strict=True):
            assert (ours - theirs).square().mean() <= bound, name
        for dtype in got:
            for ours, theirs in zip(got[dtype], wanted[dtype], strict=True):
                assert (ours - theirs).norm() < TOLERANCE[dtype] * theirs.norm(), (name, dtype)
