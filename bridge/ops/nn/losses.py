"""Losses. Those not here are compositions in torch itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from flaxbridge.base.failures import Check, Checks, outside
from flaxbridge.kernels import cross_entropy
from flaxbridge.ops.linalg.matmul import biased_product_dtype, matmul
from flaxbridge.ops.pointwise.elementwise import with_tangent_of
from flaxbridge.ops.promotion import cast, math_dtype, widen
from flaxbridge.ops.reduce.softmax import log_softmax
from flaxbridge.ops.table import aten, lowering

NONE, MEAN, SUM = range(3)


def _reduce(losses: Array, reduction: int) -> Array:
    return losses if reduction == NONE else losses.mean() if reduction == MEAN else losses.sum()


def _pull_back(loss: Callable[[Array], Array], x: Array, grad: Array) -> Array:
    y, pull_back = jax.vjp(loss, widen(x))
    return pull_back(cast(grad, y.dtype).reshape(y.shape))[0]


def _like_input(grad: torch.Tensor, x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty(x.shape)


# Losses over classes


def _pick(x: Array, target: Array, axis: int) -> Array:
    """The entries of `x` at `target` along `axis`, or NaN where there is none.

    A gather's gradient is scattered into an array the size of `x`. That of a masked sum fuses into its reader.
    """
    places = jnp.expand_dims(target, axis)
    picked = jnp.where(lax.broadcasted_iota(target.dtype, x.shape, axis) == places, x, 0).sum(axis)
    if 0 not in x.shape:
        picked = with_tangent_of(picked, jnp.take_along_axis(x, places, axis, mode="clip").squeeze(axis))
    valid = (target >= 0) & (target < x.shape[axis])
    return picked * jnp.where(valid, 1, jnp.nan).astype(x.dtype)


def _check_nll(x: Array, target: Array, weight: Any, reduction: int, ignore_index: int) -> Checks:
    bad = outside(target, 0, x.shape[min(1, x.ndim - 1)]) & outside(target, ignore_index, ignore_index + 1)
    yield Check(bad, "Target {} is out of bounds.", (target,), IndexError)


def _nll_meta(op: Any) -> Callable[..., Any]:
    def meta(x: torch.Tensor, target: torch.Tensor, weight: Any, reduction: int, ignore_index: int) -> Any:
        if target.dtype not in (torch.int64, torch.uint8):
            raise RuntimeError(f"expected target dtype to be Long or Byte, but got {target.dtype}")
        if not x.is_floating_point():
            raise NotImplementedError(f"nll_loss is not implemented for {x.dtype}")
        if weight is not None and weight.dtype != x.dtype:
            raise RuntimeError(f"expected scalar type {x.dtype} but found {weight.dtype}")
        if x.ndim == 1 and target.shape == (1,):
            target = target[0]
        return op(x, target.long(), weight, reduction, ignore_index)

    return meta


def _shares(target: Array, weight: Array | None, ignore_index: int, dtype: Any) -> tuple[Array, Array, Array]:
    """Each sample's class, whether it counts, and its weight."""
    target = target.astype(jnp.promote_types(target.dtype, jnp.int32))
    limits = jnp.iinfo(target.dtype)
    counted = target != ignore_index if limits.min <= ignore_index <= limits.max else target == target
    target = jnp.where(counted, target, 0)
    weights = (
        jnp.ones_like(target, dtype) if weight is None else lax.stop_gradient(widen(weight)).ravel()[target]
    )
    return target, counted, jnp.where(counted, weights, 0)


def _weighted_nll(x: Array, target: Array, weight: Array | None, ignore_index: int) -> tuple[Array, Array]:
    """Each sample's loss and weight."""
    target, counted, weights = _shares(
        target.reshape(()) if x.ndim == 1 else target, weight, ignore_index, math_dtype(x.dtype)
    )
    return jnp.where(counted, -_pick(widen(x), target, min(1, x.ndim - 1)) * weights, 0), weights


def projected_nll(
    x: Array,
    matrix: Array,
    bias: Array | None,
    target: Array,
    weight: Any,
    reduction: int,
    ignore_index: int,
    options: Any,
) -> tuple[Array, Array]:
    """`nll_loss` of the log-softmax of `x @ matrix.T + bias`, for a sum or a mean, without all the logits."""
    target, _, weights = _shares(target, weight, ignore_index, math_dtype(x.dtype))
    total = cross_entropy.weighted_sum(x, matrix, bias, target, weights, options)
    return total / (weights.sum() if reduction == MEAN else 1), weights.sum()


@lowering(aten.nll_loss_forward, check=_check_nll, meta=_nll_meta(aten.nll_loss_forward))
@lowering(aten.nll_loss2d_forward, check=_check_nll, meta=_nll_meta(aten.nll_loss2d_forward))
def nll_loss(x: Array, target: Array, weight: Any, reduction: int, ignore_index: int) -> tuple[Array, Array]:
    losses, weights = _weighted_nll(x, target, weight, ignore_index)
    if reduction == NONE and x.ndim > 1:
        return losses, jnp.zeros((), x.dtype)
    return losses.sum() / (weights.sum() if reduction == MEAN else 1), weights.sum()


@lowering(aten.nll_loss_backward, aten.nll_loss2d_backward, meta=_like_input)
def nll_loss_backward(grad: Array, x: Array, *args: Any) -> Array:
    return _pull_back(lambda x: nll_loss(x, *args[:4])[0], x, grad)


def linear_cross_entropy(
    x: Array,
    matrix: Array,
    target: Array,
    bias: Array,
    weight: Array,
    *,
    reduction: int,
    ignore_index: int,
    rows: int | None,
    precision: str,
) -> Array:
    """Holds the logits of only so many rows at a time, in both passes. By default they are as large as `x`."""
    # Widened outside the loop, so that their gradients are summed in float32.
    matrix, bias, dtype = widen(matrix), widen(bias), biased_product_dtype(x.dtype)

    @jax.checkpoint
    def of_chunk(chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        with jax.default_matmul_precision(precision if dtype == jnp.float32 else None):
            logits = widen(matmul(chunk[0].astype(dtype), matrix.astype(dtype).T, dtype)) + bias
        return _weighted_nll(log_softmax(logits, 1), chunk[1], weight, ignore_index)

    batch, rows = (jnp.atleast_2d(x), target.ravel()), rows or max(1, x.size // max(1, len(matrix)))
    count = target.size // rows
    looped = lax.map(of_chunk, tuple(a[: count * rows].reshape(count, rows, *a.shape[1:]) for a in batch))
    rest = of_chunk(tuple(a[count * rows :] for a in batch))
    losses, weights = (jnp.append(*parts) for parts in zip(looped, rest, strict=True))
    if reduction == NONE:
        return losses.reshape(x.shape[:-1]).astype(x.dtype)
    return (losses.sum() / (weights.sum() if reduction == MEAN else 1)).astype(x.dtype)


def _check_margin(x: Array, target: Array, *_: Any) -> Checks:
    yield Check(outside(target, 0, x.shape[-1] if x.ndim else 1), "target out of range")


@lowering(aten.multi_margin_loss, check=_check_margin)
def multi_margin_loss(x: Array, target: Array, p: Any, margin: Any, weight: Any, reduction: int) -> Array:
    scores, labels = jnp.atleast_2d(widen(x)), target.ravel()
    gaps = margin - _pick(scores, labels, 1)[:, None] + scores
    gaps = jnp.where((gaps <= 0) | (jnp.arange(scores.shape[1]) == labels[:, None]), 0, gaps)
    losses = (gaps if p == 1 else jnp.square(gaps)).mean(1)
    if weight is not None:
        losses = losses * lax.stop_gradient(widen(weight))[labels]
    return _reduce(losses.reshape(target.shape if x.ndim == 2 else ()), reduction)


@lowering(aten.multi_margin_loss_backward, meta=_like_input)
def multi_margin_loss_backward(grad: Array, x: Array, *args: Any) -> Array:
    return _pull_back(lambda x: multi_margin_loss(x, *args), x, grad)


def _check_multilabel(x: Array, target: Array, reduction: int) -> Checks:
    yield Check(outside(target, -1, x.shape[-1] if x.ndim else 1), "argument #2 'target' is out of range")


def _multilabel_meta(x: torch.Tensor, target: torch.Tensor, reduction: int) -> tuple[torch.Tensor, ...]:
    # Torch's meta kernel gives a lone sample's loss a batch dimension.
    loss, is_target = aten.multilabel_margin_loss_forward(x, target, reduction)
    return loss if x.ndim > 1 else loss.new_empty(()), is_target


@lowering(aten.multilabel_margin_loss_forward, check=_check_multilabel, meta=_multilabel_meta)
def multilabel_margin_loss(x: Array, target: Array, reduction: int) -> tuple[Array, Array]:
    scores, labels = jnp.atleast_2d(widen(x)), jnp.atleast_2d(target)
    listed = jnp.cumsum(labels < 0, 1) == 0
    labels = jnp.where(listed, labels, 0)
    is_target = (listed[..., None] & (labels[..., None] == jnp.arange(scores.shape[1]))).any(1)
    gaps = 1 - jnp.take_along_axis(scores, labels, 1)[..., None] + scores[:, None]
    gaps = jnp.where(listed[..., None] & ~is_target[:, None] & ~(gaps <= 0), gaps, 0)
    losses = gaps.sum(1).mean(1).reshape(x.shape[:-1])
    return _reduce(losses, reduction), is_target.reshape(target.shape)


@lowering(aten.multilabel_margin_loss_backward, meta=_like_input)
def multilabel_margin_loss_backward(grad: Array, x: Array, target: Array, reduction: int, _: Array) -> Array:
    return _pull_back(lambda x: multilabel_margin_loss(x, target, reduction)[0], x, grad)


# Losses between entries


def _difference(x: Array, target: Array, out: Any) -> Array:
    if not jnp.issubdtype(out.dtype, jnp.floating):
        raise NotImplementedError(f"This loss is not implemented for {out.dtype}")
    return cast(x, math_dtype(out.dtype)) - cast(target, math_dtype(out.dtype))


def _smooth_distance(difference: Array, beta: float) -> Array:
    distance = difference * jnp.sign(difference)
    if beta == 0:
        return distance
    near = distance < beta
    return jnp.where(near, 0.5 * jnp.square(jnp.where(near, difference, 0)) / beta, distance - 0.5 * beta)


@lowering(aten.mse_loss)
def mse_loss(x: Array, target: Array, reduction: int, *, out: Any) -> Array:
    return _reduce(jnp.square(_difference(x, target, out)), reduction)


@lowering(aten.smooth_l1_loss)
def smooth_l1_loss(x: Array, target: Array, reduction: int, beta: float, *, out: Any) -> Array:
    if beta < 0:
        raise RuntimeError("smooth_l1_loss does not support negative values for beta.")
    return _reduce(_smooth_distance(_difference(x, target, out), beta), reduction)


@lowering(aten.huber_loss)
def huber_loss(x: Array, target: Array, reduction: int, delta: float, *, out: Any) -> Array:
    if delta <= 0:
        raise RuntimeError("huber_loss does not support non-positive values for delta.")
    return _reduce(delta * _smooth_distance(_difference(x, target, out), delta), reduction)


@lowering(aten.soft_margin_loss)
def soft_margin_loss(x: Array, target: Array, reduction: int) -> Array:
    return _reduce(jax.nn.softplus(-widen(x) * cast(target, math_dtype(x.dtype))), reduction)


@jax.custom_jvp
def _binary_entropy(x: Array, target: Array) -> Array:
    return (target - 1) * jnp.maximum(jnp.log1p(-x), -100) - target * jnp.maximum(jnp.log(x), -100)


# Torch bounds the slope at 0 and 1 in another way than it bounds the value.
_binary_entropy.defjvps(
    lambda dx, _, x, target: dx * ((x - target) / jnp.maximum((1 - x) * x, 1e-12)),
    lambda dt, _, x, target: dt * (jnp.log1p(-x) - jnp.log(x)),
)


def _check_probabilities(x: Array, target: Array, *_: Any) -> Checks:
    for name, values in (("input", x), ("target", target)):
        yield Check(~((values >= 0) & (values <= 1)), f"all elements of {name} should be between 0 and 1")


def _binary_entropy_meta(x: torch.Tensor, target: torch.Tensor, weight: Any, reduction: int) -> torch.Tensor:
    if x.dtype != target.dtype:
        raise RuntimeError(f"Found dtype {target.dtype} but expected {x.dtype}")
    return aten.binary_cross_entropy(x, target, weight, reduction).to(x.dtype)


@lowering(aten.binary_cross_entropy, check=_check_probabilities, meta=_binary_entropy_meta)
def binary_cross_entropy(x: Array, target: Array, weight: Array | None, reduction: int) -> Array:
    losses = _binary_entropy(*jnp.broadcast_arrays(widen(x), widen(target)))
    return _reduce(losses if weight is None else losses * lax.stop_gradient(widen(weight)), reduction)


@lowering(aten.binary_cross_entropy_with_logits)
def binary_cross_entropy_with_logits(
    x: Array, target: Array, weight: Array | None, positive_weight: Array | None, reduction: int
) -> Array:
    x, target = widen(x), widen(target)
    surprise = jax.nn.softplus(-x)
    if positive_weight is not None:
        surprise = surprise * ((lax.stop_gradient(widen(positive_weight)) - 1) * target + 1)
    losses = (1 - target) * x + surprise
    return _reduce(losses if weight is None else losses * lax.stop_gradient(widen(weight)), reduction)
