"""Uniform, normal, integer and Bernoulli draws, and dropout. The streams are JAX's, not torch's."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from flaxbridge.base import dtypes, wide
from flaxbridge.base.failures import Check, Checks
from flaxbridge.ops.pointwise.elementwise import Out
from flaxbridge.ops.promotion import cast, math_dtype, widen
from flaxbridge.ops.table import aten, decomposition, lowering


def require(condition: Any, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def float_type(out: Out, name: str) -> np.dtype:
    """The real dtype to draw in. JAX's own half-precision draws take too few distinct values."""
    if not jnp.issubdtype(out.dtype, jnp.inexact):
        raise NotImplementedError(f"{name} is not implemented for {out.dtype}. Use a floating-point dtype.")
    return np.finfo(math_dtype(out.dtype)).dtype


def like_first(x: torch.Tensor, *_: Any, generator: Any = None, **options: Any) -> torch.Tensor:
    """The meta kernel of a draw that is laid out as its first argument."""
    return torch.empty_like(x, **options)


@lowering(aten.uniform.default, aten.uniform_.default, meta=like_first)
def uniform(x: Any, low: float, high: float, *, key: jax.Array, out: Out) -> jax.Array:
    require(low <= high, f"uniform_ expects to return a [from, to) range, but found from={low} > to={high}")
    dtype = float_type(out, "uniform_")
    if jnp.iscomplexobj(out):
        return lax.complex(*jax.random.uniform(key, (2, *out.shape), dtype, low, high))
    draws = jax.random.uniform(key, out.shape, dtype, low, high)
    # Rounding must not reach the open end. XLA may skip a cast and its reverse, but not `reduce_precision`.
    limits = jnp.finfo(out.dtype)
    reached = lax.reduce_precision(draws, limits.nexp, limits.nmant) >= cast(high, out.dtype).astype(dtype)
    return jnp.where(reached, cast(low, dtype), draws)


@lowering(aten.rand.default, aten.rand.generator, aten.rand_like)
def rand(_: Any, *, key: jax.Array, out: Out) -> jax.Array:
    return uniform(None, 0.0, 1.0, key=key, out=out)


@lowering(aten.randn.default, aten.randn.generator, aten.randn_like)
def randn(_: Any, *, key: jax.Array, out: Out) -> jax.Array:
    dtype = float_type(out, "normal_")
    return jax.random.normal(key, out.shape, out.dtype if jnp.iscomplexobj(out) else dtype)


def _check_std(mean: Any, std: Any, *_: Any) -> Checks:
    if isinstance(std, jax.Array):
        yield Check(~(std >= 0), "normal expects all elements of std >= 0.0")


@lowering(aten.normal, check=_check_std)
def normal(mean: Any, std: Any, *_: Any, key: jax.Array, out: Out) -> jax.Array:
    if not isinstance(std, jax.Array):
        require(std >= 0, f"normal expects std >= 0.0, but found std {std}")
    noise = randn(None, key=key, out=out)
    # Torch gives the mean and the deviation a gradient of zero.
    return lax.stop_gradient(noise * cast(std, noise.dtype) + cast(mean, noise.dtype))


@lowering(aten.normal_.default, aten.normal_functional.default, meta=like_first)
def normal_like(x: jax.Array, mean: float, std: float, *, key: jax.Array, out: Out) -> jax.Array:
    return normal(complex(mean, mean) if jnp.iscomplexobj(out) else mean, std, key=key, out=out)


# Integers


def _exact_integers(dtype: np.dtype) -> range:
    if dtype == np.bool_:
        return range(2)
    if jnp.issubdtype(dtype, jnp.integer):
        return range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
    limit = 2 ** (jnp.finfo(dtype).nmant + 1)
    return range(-limit, limit + 1)


def _integers(low: int, high: int, key: jax.Array, out: Out) -> jax.Array:
    require(low < high, f"random_ expects 'from' to be less than 'to', but got from={low} >= to={high}")
    if not jnp.issubdtype(out.dtype, jnp.floating):
        held = _exact_integers(out.dtype)
        require(low in held and high - 1 in held, f"from={low} or to={high} is out of bounds for {out.dtype}")
    bits = 32 if out.dtype == np.uint32 or (low >= -(2**31) and high <= 2**31) else 64
    if bits == 64 and not dtypes.x64_enabled():  # A float32 tensor with huge bounds.
        return wide.call(lambda key: cast(_integers(low, high, key, out), out.dtype), key)
    unsigned = np.dtype(f"uint{bits}")
    if high - low == 2**bits:
        offsets = jax.random.bits(key, out.shape, unsigned)
    else:
        offsets = jax.random.randint(key, out.shape, unsigned.type(0), unsigned.type(high - low), unsigned)
    return lax.bitcast_convert_type(offsets + unsigned.type(low % 2**bits), f"int{bits}")


@lowering(aten.randint.default, aten.randint.generator)
def randint(high: int, size: Any, *, key: jax.Array, out: Out) -> jax.Array:
    return _integers(0, high, key, out)


@lowering(aten.randint.low, aten.randint.low_generator)
def randint_from(low: int, high: int, size: Any, *, key: jax.Array, out: Out) -> jax.Array:
    return _integers(low, high, key, out)


def _check_high(x: jax.Array, *bounds: Any) -> Checks:
    if bounds and isinstance(high := bounds[0], jax.Array):
        yield Check(
            high <= 0, "random_ expects 'from' to be less than 'to', but got from=0 >= to={}", (high,)
        )


@lowering(aten.random, aten.random_, aten.randint_like, check=_check_high, meta=like_first)
def integers_like(x: jax.Array, *bounds: Any, key: jax.Array, out: Out) -> jax.Array:
    low, high = bounds if len(bounds) == 2 else (0, bounds[0] if bounds else None)
    if isinstance(high, jax.Array):
        return jax.random.randint(key, out.shape, 0, lax.stop_gradient(high))
    return _integers(low, _exact_integers(out.dtype).stop if high is None else high, key, out)


@lowering(aten.randperm.default, aten.randperm.generator)
def randperm(n: int, *, key: jax.Array, out: Out) -> jax.Array:
    require(n <= _exact_integers(out.dtype).stop, f"randperm: {out.dtype} can't hold every number below {n}")
    return jax.random.permutation(key, n)


# Coin flips


def _hashed_positions(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Random bits for dropout's masks, with about a sixth of the arithmetic of JAX's own."""
    bits = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        bits = bits * np.uint32(size % 2**32) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    for word in jax.random.key_data(key):  # The key was made for this draw, so its words are random too.
        # A bijection in which each input bit reaches every output bit, with MurmurHash3's constants.
        bits ^= word
        bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
        bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits


def _flips(p: Any, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    if not isinstance(p, jax.Array) and all(isinstance(n, int) for n in shape) and math.prod(shape) <= 2**32:
        return jnp.ones(shape, bool) if p == 1 else _hashed_positions(key, shape) < np.uint32(int(p * 2**32))
    dtype = np.dtype("float64" if isinstance(p, jax.Array) and p.dtype == np.float64 else "float32")
    return jax.random.uniform(key, shape, dtype) < cast(p, dtype)


def _check_probabilities(*args: Any) -> Checks:
    if isinstance(p := args[-1], jax.Array):
        yield Check(~((p >= 0) & (p <= 1)), "Expected p_in >= 0 && p_in <= 1 to be true, but got false.")


@lowering(aten.bernoulli, aten.bernoulli_, check=_check_probabilities)
def bernoulli(*args: Any, key: jax.Array, out: Out) -> jax.Array:
    p = args[-1]
    if not isinstance(p, jax.Array):
        require(0 <= p <= 1, f"bernoulli_ expects p to be in [0, 1], but got p={p}")
    return _flips(p, key, out.shape)


@decomposition(aten.native_dropout.default)
def dropout_in_eval(x: torch.Tensor, p: float, train: bool | None) -> Any:
    # Nothing is drawn, so this needs no key.
    return (x.clone(), torch.ones_like(x, dtype=torch.bool)) if train is False else NotImplemented


@lowering(aten.native_dropout.default)
def native_dropout(x: jax.Array, p: float, train: bool | None, *, key: jax.Array) -> tuple[jax.Array, ...]:
    require(0 <= p <= 1, f"dropout probability has to be between 0 and 1, but got {p}")
    keep = _flips(1 - p, key, x.shape)
    return native_dropout_backward(x, keep, 0.0 if p == 1 else 1 / (1 - p)), keep


@lowering(aten.native_dropout_backward.default)
def native_dropout_backward(grad: jax.Array, keep: jax.Array, scale: float) -> jax.Array:
    grad = widen(grad)
    return grad * keep.astype(grad.dtype) * scale
