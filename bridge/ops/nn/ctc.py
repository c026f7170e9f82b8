"""The connectionist temporal classification loss."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from flaxbridge.base.failures import Check, Checks, raise_first
from flaxbridge.ops.nn.losses import MEAN, SUM
from flaxbridge.ops.table import above_autograd, aten, decomposition, lowering


def _longest(log_probs: Any, targets: Any, target_lengths: Any) -> int:
    """A static bound on the targets' lengths. One longer than the input can't be aligned at all."""
    if isinstance(target_lengths, list | tuple):
        return max(target_lengths, default=0)
    return min(targets.shape[-1], log_probs.shape[0])


def _check_lengths(steps: int, targets: Any, input_lengths: Any, target_lengths: Any) -> Checks:
    inputs, lengths = (
        np.asarray(x) if isinstance(x, Sequence) else x for x in (input_lengths, target_lengths)
    )
    for given in (inputs, lengths):
        yield Check(given < 0, "Expected input_lengths and target_lengths to have values of at least 0")
    yield Check(
        inputs > steps, f"Expected input_lengths to have value at most {steps}, but got {{}}", (inputs,)
    )
    yield Check(
        lengths.sum() != targets.shape[0] if targets.ndim == 1 else lengths > targets.shape[1],
        f"target_lengths don't fit targets of size {list(targets.shape)}",
    )


def _check(log_probs: Array, targets: Array, input_lengths: Any, target_lengths: Any, *_: Any) -> Checks:
    return _check_lengths(log_probs.shape[0], targets, input_lengths, target_lengths)


def _meta(log_probs: Any, targets: Any, input_lengths: Any, target_lengths: Any, blank: int, _: bool) -> Any:
    if log_probs.ndim != 3 or log_probs.numel() == 0 or targets.ndim not in (1, 2):
        raise RuntimeError("ctc_loss expects non-empty 3D log_probs, and 1D or 2D targets")
    if log_probs.dtype not in (torch.float32, torch.float64):
        raise NotImplementedError(f"ctc_loss is not implemented for {log_probs.dtype}")
    steps, batch, classes = log_probs.shape
    if not 0 <= blank < classes:
        raise RuntimeError("blank must be in label range")
    for name, lengths in (("input_lengths", input_lengths), ("target_lengths", target_lengths)):
        if (lengths.numel() if isinstance(lengths, torch.Tensor) else len(lengths)) != batch:
            raise RuntimeError(f"{name} must be of size batch_size")
    if not isinstance(input_lengths, torch.Tensor):
        raise_first(_check_lengths(steps, targets, input_lengths, target_lengths))
    states = 2 * _longest(log_probs, targets, target_lengths) + 1
    return log_probs.new_empty(batch), log_probs.new_empty((batch, steps, states))


def _log_sum(terms: Array) -> Array:
    """Log-sum-exp over the first axis, with a zero gradient where every term is impossible."""
    impossible = (terms == -jnp.inf).all(0)
    return jnp.where(impossible, -jnp.inf, jax.nn.logsumexp(jnp.where(impossible, 0, terms), 0))


def _states(targets: Array, lengths: Array, longest: int, blank: int) -> Array:
    """Each target with a blank around every label, as `(batch, 2 * longest + 1)`."""
    states = jnp.full((lengths.shape[0], 2 * longest + 1), blank, jnp.int32)
    if longest == 0:
        return states
    if targets.ndim == 1:
        targets = targets.at[(lengths.cumsum() - lengths)[:, None] + jnp.arange(longest)].get(mode="clip")
    labels = jnp.where(jnp.arange(longest) < lengths[:, None], targets[:, :longest], blank)
    return states.at[:, 1::2].set(labels.astype(jnp.int32))


def _align(log_probs: Array, states: Array, input_lengths: Array, lengths: Array) -> tuple[Array, Array]:
    """The forward recursion: each sample's loss, and the log-probability of each state at each step."""
    place = jnp.arange(states.shape[1])
    # A negative label is out of range too, and reads as NaN.
    emitted = jnp.take_along_axis(log_probs, jnp.where(states < 0, log_probs.shape[2], states)[None], 2)
    may_skip = (place >= 2) & (states != jnp.roll(states, 2, 1))

    def step(alpha: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        time, emission = inputs
        advanced = jnp.where(place >= 1, jnp.roll(alpha, 1, 1), -jnp.inf)
        skipped = jnp.where(may_skip, jnp.roll(alpha, 2, 1), -jnp.inf)
        running = (time < input_lengths)[:, None]
        new = _log_sum(jnp.stack([alpha, advanced, skipped])) + emission
        return jnp.where(running, new, alpha), jnp.where(running, new, -jnp.inf)

    start = jnp.where(place == 0, jnp.zeros_like(emitted[0]), -jnp.inf)
    alpha, history = lax.scan(step, start, (jnp.arange(log_probs.shape[0]), emitted))
    final = (place == 2 * lengths[:, None]) | (place == 2 * lengths[:, None] - 1)
    return -_log_sum(jnp.where(final, alpha, -jnp.inf).T), history.swapaxes(0, 1)


def _gradient(
    log_probs: Array, states: Array, input_lengths: Array, lengths: Array, zero_infinity: bool
) -> Array:
    losses, pull_back = jax.vjp(lambda x: _align(x, states, input_lengths, lengths)[0], log_probs)
    # Torch adds the probabilities: its gradient is already that of the logits behind a log-softmax.
    gradient = pull_back(jnp.ones_like(losses))[0] + jnp.exp(log_probs)
    gradient = jnp.where((losses == jnp.inf)[:, None], 0 if zero_infinity else jnp.nan, gradient)
    return jnp.where((jnp.arange(log_probs.shape[0])[:, None] < input_lengths)[..., None], gradient, 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(4,))
def _loss(log_probs: Array, states: Array, input_lengths: Array, lengths: Array, zero_infinity: bool) -> Any:
    return _align(log_probs, states, input_lengths, lengths)


@_loss.defjvp
def _loss_jvp(zero_infinity: bool, primals: Any, tangents: Any) -> Any:
    losses, history = _align(*primals)
    gradient = _gradient(primals[0], primals[1], primals[2], primals[3], zero_infinity)
    return (losses, history), ((gradient * tangents[0]).sum((0, 2)), jnp.zeros_like(history))


def _prepare(
    log_probs: Array, targets: Array, input_lengths: Any, target_lengths: Any, blank: int
) -> tuple[Array, Array, Array]:
    longest = _longest(log_probs, targets, target_lengths)
    lengths = jnp.asarray(target_lengths).ravel()
    return _states(targets, lengths, longest, blank), jnp.asarray(input_lengths).ravel(), lengths


@lowering(aten._ctc_loss, check=_check, meta=_meta)
def sample_losses(
    log_probs: Array, targets: Array, input_lengths: Any, target_lengths: Any, blank: int, zero_infinity: bool
) -> tuple[Array, Array]:
    return _loss(
        log_probs, *_prepare(log_probs, targets, input_lengths, target_lengths, blank), zero_infinity
    )


@lowering(aten._ctc_loss_backward, meta=lambda grad, log_probs, *_: log_probs.new_empty(log_probs.shape))
def sample_losses_backward(grad: Array, log_probs: Array, *args: Any) -> Array:
    targets, input_lengths, target_lengths, _, _, blank, zero_infinity = args
    prepared = _prepare(log_probs, targets, input_lengths, target_lengths, blank)
    return grad[:, None] * _gradient(log_probs, *prepared, zero_infinity)


# Torch's own composition writes lengths given as lists straight to memory, so this one runs in its place.
above_autograd(aten.ctc_loss)


@decomposition(aten.ctc_loss)
def ctc_loss(
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> torch.Tensor:
    inputs, lengths = (torch.as_tensor(v, device=log_probs.device) for v in (input_lengths, target_lengths))
    if inputs.is_floating_point() or lengths.is_floating_point():
        raise RuntimeError("input_lengths and target_lengths must be integral")
    if torch.is_autocast_enabled("cpu") and log_probs.dtype != torch.float64:
        log_probs = log_probs.float()
    batch = log_probs.unsqueeze(1) if log_probs.ndim == 2 else log_probs
    losses, _ = aten._ctc_loss.Tensor(batch, targets, inputs, lengths, blank, zero_infinity)
    if zero_infinity:
        losses = losses.masked_fill(losses == torch.inf, 0)
    if reduction == MEAN:
        return (losses / lengths.flatten().clamp(min=1)).mean()
    return losses.sum() if reduction == SUM else losses.reshape(log_probs.shape[1:-1])
