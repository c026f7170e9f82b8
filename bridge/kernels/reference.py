"""Attention as its formula reads. It holds the whole score matrix, and JAX derives it to any order."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from flaxbridge.kernels import scores
from flaxbridge.kernels.call import Call


def attend(call: Call, device: Any) -> Array:
    logits = scores.logits(call, scores.visible(call, *scores.positions(call)))
    peak = lax.stop_gradient(logits).max(-1, keepdims=True, initial=-jnp.inf)
    weights = scores.exp_below(logits, peak)
    weights /= scores.divisor(weights.sum(-1, keepdims=True))
    weights = scores.drop_out(call, weights)
    return scores.sum_over_keys(call, weights, call.v).astype(call.q.dtype)
