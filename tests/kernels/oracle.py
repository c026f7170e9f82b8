"""Attention in float64 torch, head by head, sharing no code with the back ends."""

import jax
import jax.numpy as jnp
import numpy as np
import torch

from flaxbridge.kernels import attention

# Relative L2 error against float64.
TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 3e-3, "bfloat16": 2e-2}


def normal(seed, *shape, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape).astype(jnp.dtype(dtype))


def operands(dtype="float32", batch=2, q_len=24, kv_len=None, heads=4, kv_heads=None, dim=16, v_dim=None):
    keys = batch, q_len if kv_len is None else kv_len, kv_heads or heads
    shapes = (batch, q_len, heads, dim), (*keys, dim), (*keys, v_dim or dim)
    return [normal(seed, *shape, dtype=dtype) for seed, shape in enumerate(shapes)]


def allowed(
    shape,
    mask=True,
    causal=False,
    window=(None, None),
    q_lengths=None,
    kv_lengths=None,
    q_segment_ids=None,
    kv_segment_ids=None,
):
    batch, _, q_len, kv_len = shape
    table = np.broadcast_to(mask, shape).copy()
    left, right = window
    for b, i in np.ndindex(batch, q_len):
        row, own = table[b, :, i], i + (kv_len - q_len if causal == "bottom_right" else 0)
        if causal:
            row[:, max(own + 1, 0) :] = False
        if left is not None:
            row[:, : max(own - left, 0)] = False
        if right is not None:
            row[:, max(own + right + 1, 0) :] = False
        if q_lengths is not None and i >= q_lengths[b]:
            row[:] = False
        if kv_lengths is not None:
            row[:, kv_lengths[b] :] = False
        if q_segment_ids is not None:
            row[:, kv_segment_ids[b] != q_segment_ids[b][i]] = False
    return torch.from_numpy(table)


def exact(q, k, v, bias=None, *, scale=None, softcap=None, multiplier=1.0, **masks):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    scores = scores.masked_fill(~allowed(scores.shape, **masks).to(q.device), -torch.inf)
    empty = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(empty, 0).softmax(-1) * ~empty * multiplier
    return (weights @ v.transpose(1, 2)).transpose(1, 2)


def double(array):
    return torch.from_numpy(np.array(array, np.float64))


def cotangent(q, k, v, *_):
    return normal(9, *q.shape[:-1], v.shape[-1], dtype=q.dtype)


def expected(inputs, device="cpu", **options):
    """The output, then the gradient of each input."""
    tensors = [double(x).to(device).requires_grad_() for x in inputs]
    out = exact(*tensors, **options)
    return [
        x.cpu()
        for x in (out.detach(), *torch.autograd.grad(out, tensors, double(cotangent(*inputs)).to(device)))
    ]


def both_passes(attend=attention, **options):
    """A jitted function from q, k, v and perhaps bias to the output, then the gradient of each."""

    @jax.jit
    def run(*inputs):
        out, pull = jax.vjp(lambda q, k, v, bias=None: attend(q, k, v, bias=bias, **options), *inputs)
        return [out, *pull(jnp.zeros_like(out) + cotangent(*inputs))]

    return run


def assert_close(results, wanted, dtype):
    for index, (got, want) in enumerate(zip(results, wanted, strict=True)):
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        assert got.shape == want.shape
        # A result that is exactly 0, such as dq for a lone key, is judged against the inputs' size of 1.
        size = np.linalg.norm(want) or np.sqrt(want.size)
        assert np.linalg.norm(got - want) <= TOLERANCE[jnp.dtype(dtype).name] * size, f"result {index}"
