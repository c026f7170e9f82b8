"""Non-maximum suppression."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from flaxbridge.ops.pointwise.arithmetic import divide
from flaxbridge.ops.promotion import widen
from flaxbridge.ops.table import decomposition, lowering

# How many boxes are compared with all others at a time.
_BLOCK = 128

# A decomposition reaches JAX only through an operator, and none of torch's has this loop.
torch.library.define(
    "flaxbridge::padded_nms", "(Tensor boxes, Tensor scores, float limit) -> (Tensor, Tensor)"
)


@decomposition("torchvision::nms")
def nms(boxes: torch.Tensor, scores: torch.Tensor, limit: float) -> torch.Tensor:
    if boxes.shape[1:] != (4,) or scores.shape != boxes.shape[:1]:
        raise RuntimeError(
            "boxes should have shape [N, 4] and scores shape [N], "
            f"but got {list(boxes.shape)} and {list(scores.shape)}"
        )
    if not boxes.is_floating_point():
        raise RuntimeError(f"nms is not implemented for boxes of {boxes.dtype}. Use a float dtype.")
    if not boxes.shape[0]:
        return boxes.new_zeros(0, dtype=torch.int64)
    kept, count = torch.ops.flaxbridge.padded_nms(boxes, scores, limit)
    return kept[: int(count.item())].long()


def _overlap(a: Array, b: Array) -> Array:
    """Intersection over union. Each has the four coordinates and the area along its first axis."""
    width, height = (
        jnp.maximum(jnp.minimum(a[i + 2], b[i + 2]) - jnp.maximum(a[i], b[i]), 0) for i in (0, 1)
    )
    shared = width * height
    return divide(shared, a[4] + b[4] - shared)


@lowering(
    "flaxbridge::padded_nms",
    meta=lambda boxes, scores, _: tuple(boxes.new_empty(s, dtype=torch.int32) for s in (scores.shape, ())),
)
def padded_nms(boxes: Array, scores: Array, limit: float) -> tuple[Array, Array]:
    """The positions of all boxes, with those that are kept first, and how many those are."""
    order = jnp.argsort(lax.stop_gradient(scores), descending=True)
    left, top, right, bottom = widen(lax.stop_gradient(boxes))[order].T
    table = jnp.stack([left, top, right, bottom, (right - left) * (bottom - top)])
    table = jnp.pad(table, ((0, 0), (0, -order.size % _BLOCK)))
    places = jnp.arange(table.shape[1])
    # Torchvision compares in float64, where an overlap of float32(0.3) is more than 0.3.
    bound = table.dtype.type(limit)
    bound = np.nextafter(bound, -np.inf, dtype=table.dtype) if float(bound) > limit else bound

    def settle_block(number: Array, alive: Array) -> Array:
        def block(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, number * _BLOCK, _BLOCK, -1)

        beats = (_overlap(block(table)[..., None], table) > bound) & (block(places)[:, None] < places)
        candidates, within = block(alive), block(beats)
        # A box depends only on better ones, so each round settles at least one more.
        kept, _ = lax.while_loop(
            lambda state: (state[0] != state[1]).any(),
            lambda state: (candidates & ~(within & state[0][:, None]).any(0), state[0]),
            (candidates, jnp.zeros_like(candidates)),
        )
        return alive & ~(beats & kept[:, None]).any(0)

    alive = lax.fori_loop(0, places.size // _BLOCK, settle_block, places < order.size)[: order.size]
    return order[jnp.argsort(~alive)], alive.sum()
