"""The draws behind `torch.distributions`, and the gradients that reparameterise them."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax
from jax.scipy.special import digamma

from flaxbridge.base.failures import Check, Checks
from flaxbridge.ops.pointwise.elementwise import Out
from flaxbridge.ops.promotion import cast, widen
from flaxbridge.ops.random.sampling import float_type, like_first, require
from flaxbridge.ops.table import aten, lowering

# The continued fraction of the beta function needs about the square root of its larger parameter.
_BETA_TERMS = 300


def _like_broadcast(*args: Any) -> torch.Tensor:
    return torch.empty_like(torch.broadcast_tensors(*(x for x in args if isinstance(x, torch.Tensor)))[0])


def _open_uniform(key: jax.Array, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    """Strictly between 0 and 1, so that a logarithm is neither infinite nor zero."""
    return jax.random.uniform(key, shape, dtype) + np.finfo(dtype).eps / 2


@lowering(aten.exponential.default, aten.exponential_.default, meta=like_first)
def exponential(x: jax.Array, rate: float, *, key: jax.Array, out: Out) -> jax.Array:
    require(rate > 0, f"exponential_ expects lambda > 0.0, but found lambda={rate}")
    return -jnp.log(_open_uniform(key, out.shape, float_type(out, "exponential_"))) / rate


@lowering(aten.cauchy.default, aten.cauchy_.default, meta=like_first)
def cauchy(x: jax.Array, median: float, sigma: float, *, key: jax.Array, out: Out) -> jax.Array:
    require(sigma > 0, f"cauchy_ expects sigma > 0.0, but found sigma={sigma}")
    return median + sigma * jax.random.cauchy(key, out.shape, float_type(out, "cauchy_"))


@lowering(aten.log_normal.default, aten.log_normal_.default, meta=like_first)
def log_normal(x: jax.Array, mean: float, std: float, *, key: jax.Array, out: Out) -> jax.Array:
    require(std > 0, f"log_normal_ expects std > 0.0, but found std={std}")
    return jnp.exp(mean + std * jax.random.normal(key, out.shape, float_type(out, "log_normal_")))


@lowering(aten.geometric.default, aten.geometric_.default, meta=like_first)
def geometric(x: jax.Array, p: float, *, key: jax.Array, out: Out) -> jax.Array:
    require(0 < p < 1, f"geometric_ expects p to be in (0, 1), but got p={p}")
    return jnp.ceil(jnp.log(_open_uniform(key, out.shape, np.dtype("float32"))) / float(np.log1p(-p)))


def _check_rates(rates: jax.Array, *_: Any) -> Checks:
    yield Check(~(rates >= 0), "invalid Poisson rate, expected rate to be non-negative")


def _threefry(key: jax.Array) -> jax.Array:
    """JAX draws Poisson numbers with this kind of key only."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), np.uint32), impl="threefry2x32")


@lowering(aten.poisson.default, check=_check_rates, meta=like_first)
def poisson(rates: jax.Array, *_: Any, key: jax.Array, out: Out) -> jax.Array:
    rates = lax.stop_gradient(cast(rates, float_type(out, "poisson")))
    counting_key, normal_key = jax.random.split(key)
    # JAX's rejection test is in float32 and distorts large rates, where the normal limit with its first
    # correction for skew is closer.
    large = rates > 1e4
    counted = jax.random.poisson(_threefry(counting_key), jnp.where(large, 0, rates)).astype(rates.dtype)
    z = jax.random.normal(normal_key, rates.shape, rates.dtype)
    draws = jnp.where(large, jnp.round(rates + jnp.sqrt(rates) * z + (z * z - 1) / 6), counted)
    return jnp.where(rates >= 0, draws, jnp.nan)


@lowering(aten.binomial.default, meta=_like_broadcast)
def binomial(count: jax.Array, p: jax.Array, *_: Any, key: jax.Array, out: Out) -> jax.Array:
    dtype = float_type(out, "binomial")
    count, p = (lax.stop_gradient(cast(x, dtype)) for x in (count, p))
    return jax.random.binomial(key, jnp.maximum(count, 0), jnp.clip(p, 0, 1), out.shape, dtype)


# Gamma and Dirichlet


@lowering(aten._standard_gamma.default, meta=like_first)
def standard_gamma(alpha: jax.Array, *_: Any, key: jax.Array, out: Out) -> jax.Array:
    dtype = float_type(out, "gamma")
    draws = jax.random.gamma(key, cast(alpha, dtype), dtype=dtype)
    return jnp.maximum(draws, cast(float(jnp.finfo(out.dtype).tiny), dtype))


@lowering(aten._standard_gamma_grad.default, meta=_like_broadcast)
def standard_gamma_grad(alpha: jax.Array, draws: jax.Array) -> jax.Array:
    return lax.random_gamma_grad(*jnp.broadcast_arrays(widen(alpha), widen(draws)))


@lowering(aten._sample_dirichlet.default, meta=like_first)
def sample_dirichlet(alpha: jax.Array, *_: Any, key: jax.Array, out: Out) -> jax.Array:
    dtype, limits = float_type(out, "dirichlet"), jnp.finfo(out.dtype)
    draws = jax.random.dirichlet(key, cast(alpha, dtype), dtype=dtype)
    return jnp.clip(draws, float(limits.tiny), 1 - float(limits.epsneg))


def _beta_fraction(a: jax.Array, b: jax.Array, x: jax.Array) -> jax.Array:
    """The continued fraction of the incomplete beta function (DLMF 8.17.22), summed from its tail."""

    def step(i: jax.Array, tail: jax.Array) -> jax.Array:
        m = (_BETA_TERMS - 1 - i).astype(x.dtype)
        even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        return 1 + odd / (1 + even / tail)

    return 1 / lax.fori_loop(0, _BETA_TERMS, step, jnp.ones_like(x))


@lowering(aten._dirichlet_grad.default, meta=_like_broadcast)
def dirichlet_grad(x: jax.Array, alpha: jax.Array, total: jax.Array) -> jax.Array:
    """`-(d cdf / d alpha) / pdf / (1 - x)` for the Beta(alpha, total - alpha) distribution."""
    x, alpha, total = jnp.broadcast_arrays(widen(x), widen(alpha), widen(total))
    beta = total - alpha
    # The fraction converges below the mean. Above it, the mirrored distribution's does.
    below = x < (alpha + 1) / (total + 2)

    def fraction(alpha: jax.Array) -> jax.Array:
        return _beta_fraction(
            jnp.where(below, alpha, beta), jnp.where(below, beta, alpha), jnp.where(below, x, 1 - x)
        )

    value, slope = jax.jvp(fraction, (alpha,), (jnp.ones_like(alpha),))
    log_slope = jnp.log(x) + digamma(total) - digamma(jnp.where(below, alpha + 1, alpha))
    return x / jnp.where(below, -alpha, beta) * (value * log_slope + slope)


# Categories


def _check_weights(weights: jax.Array, *_: Any) -> Checks:
    valid = jnp.isfinite(weights) & (weights >= 0)
    yield Check(~valid, "probability tensor contains either `inf`, `nan` or element < 0")
    yield Check(~(weights > 0).any(-1), "invalid multinomial distribution (sum of probabilities <= 0)")


def _multinomial_meta(weights: torch.Tensor, count: int, replacement: bool, **_: Any) -> torch.Tensor:
    require(weights.ndim in (1, 2), "prob_dist must be 1 or 2 dim")
    require(
        weights.is_floating_point(),
        f"multinomial only supports floating-point dtypes for input, got: {weights.dtype}",
    )
    require(count > 0, "cannot sample n_sample <= 0 samples")
    require(
        replacement or count <= weights.shape[-1],
        "cannot sample n_sample > prob_dist.size(-1) samples without replacement",
    )
    return weights.new_empty((*weights.shape[:-1], count), dtype=torch.int64)


@lowering(aten.multinomial.default, check=_check_weights, meta=_multinomial_meta)
def multinomial(weights: jax.Array, count: int, replacement: bool, *, key: jax.Array, out: Out) -> jax.Array:
    weights = lax.stop_gradient(widen(weights))
    if count == 1 or not replacement:
        # Each category waits an exponential time at its own rate, and the first to arrive are drawn.
        scores = jnp.log(weights) - jnp.log(-jnp.log(_open_uniform(key, weights.shape, weights.dtype)))
        drawn = scores.argmax(-1, keepdims=True) if count == 1 else lax.top_k(scores, count)[1]
    else:
        # A parallel sum may round differently at each place, which would give a zero weight some width.
        ends = lax.cummax(jnp.where(weights > 0, weights.cumsum(-1), 0), weights.ndim - 1)
        targets = _open_uniform(key, out.shape, weights.dtype) * ends[..., -1:]
        drawn = (jnp.searchsorted if weights.ndim == 1 else jax.vmap(jnp.searchsorted))(ends, targets)
    # Traced weights that torch would refuse give a category that does not exist.
    valid = (jnp.isfinite(weights) & (weights >= 0)).all(-1, keepdims=True) & weights.any(-1, keepdims=True)
    return jnp.where(valid, drawn, weights.shape[-1])
