"""Notices key and value heads that a model has repeated for grouped-query attention, so that a trace need not.

`repeat_interleave` and Hugging Face's `repeat_kv` both copy an expanded tensor. Attention then reads the first of
each head's copies, and XLA drops the others.
"""

from __future__ import annotations

import math
from typing import Any

import jax

from flaxbridge.base import wide
from flaxbridge.tensor import meshes, symbols
from flaxbridge.tensor.storage import Step
from flaxbridge.tensor.tensor import Tensor, layout_of


def note_copy(source: Any, copy: Any) -> None:
    if not symbols.active():
        sizes = zip(layout_of(source).strides, copy._layout.strides, copy._layout.shape, strict=True)
        copy._view.storage.repeats = tuple((new, size) for old, new, size in sizes if old == 0 and size > 1)


def count(query: Any, keys: Any, value: Any) -> int:
    """How many neighbouring heads are equal, in the keys and in the values."""
    copies = math.gcd(_copies(keys), _copies(value))
    return (
        copies if copies > 1 and query.ndim == 4 and query.shape[1] == keys.shape[1] == value.shape[1] else 1
    )


def distinct(x: jax.Array, copies: int) -> jax.Array:
    def first(x: jax.Array) -> jax.Array:
        return x.reshape(len(x), x.shape[1] // copies, copies, *x.shape[2:])[:, :, 0]

    return wide.keeping(lambda x: meshes.call(first, x), x)


def _copies(x: Any) -> int:
    if not isinstance(x, Tensor) or not x._view.storage.repeats or x._view.storage.version or x.ndim != 4:
        return 1
    view, (shape, strides, offset, dtype) = x._view, x._layout
    while view.parent is not None:
        # A hook or a detached alias would see the gradient of each copy.
        if not isinstance(view.step, Step):
            return 1
        view = view.parent
    for stride, size in view.storage.repeats:
        # The other dimensions must stay within one copy, or step over all of them.
        period, others = stride * size, [(shape[i], strides[i]) for i in (0, 2, 3)]
        within = offset % period + sum((n - 1) * (step % period) for n, step in others) < stride
        if strides[1] == stride and shape[1] % size == 0 and within and dtype == view.storage.layout.dtype:
            return size
    return 1
