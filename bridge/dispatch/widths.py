"""Which operators are computed with 64-bit types.

Torch's indices are int64, but a position in a tensor of fewer than 2**31 elements fits in 32 bits. So an operator
that only takes or finds positions is lowered as plain JAX code, which the partition and the rewrites can see into.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from flaxbridge.base import dtypes, failures, wide
from flaxbridge.base.compat import torch_ops
from flaxbridge.dispatch import signatures
from flaxbridge.dispatch.signatures import Args, Kwargs
from flaxbridge.ops.table import aten
from flaxbridge.tensor import symbols
from flaxbridge.tensor.layout import Layout
from flaxbridge.tensor.tensor import layout_of

_POSITIONS = ("index", "indices")
_FIND_POSITIONS = frozenset(
    {aten.argmax, aten.argmin, aten.max, aten.min, aten.sort, aten.topk, aten.kthvalue, aten.median}
    | {aten.max_pool2d_with_indices, aten.max_pool3d_with_indices}
    | {aten.adaptive_max_pool2d, aten.adaptive_max_pool3d}
)

Layouts = Sequence[Layout | None]


def choose(op: Any, args: Args, kwargs: Kwargs, results: Layouts) -> tuple[Callable[..., Any], Layouts]:
    """How to call the lowering on its operands, and the results that it computes. The arguments are bound."""
    schema, given = torch_ops.schema(op), [layout for layout in results if layout is not None]
    named = dict(zip((a.name for a in schema.positional), args, strict=True)) | kwargs
    positions = (*_POSITIONS, "target") if schema.name.startswith("nll_loss") else _POSITIONS
    operands = [(n, layout_of(t)) for n, x in named.items() for t in signatures.tensors_in((x,), {})]
    wide_operands = [(name, x.dtype) for name, x in operands if dtypes.is_narrowed(x.dtype)]
    wide_results = [x.dtype for x in given if dtypes.is_narrowed(x.dtype)]
    if not wide_operands and not wide_results:
        return lambda fn, *arrays: fn(*arrays), results
    sizes = (math.prod(x.shape) for x in (*given, *(layout for _, layout in operands)))
    if (
        any(name not in positions or dtype is not torch.int64 for name, dtype in wide_operands)
        or any(op.overloadpacket not in _FIND_POSITIONS or dtype is not torch.int64 for dtype in wide_results)
        or (not symbols.active() and max(sizes) >= 2**31 - 1)
    ):
        return wide.call, results

    def call(fn: Callable[..., Any], *arrays: Any) -> list[Any]:
        pairs = zip(fn(*(failures.clipped(x) if wide.is_wide(x) else x for x in arrays)), given, strict=True)
        return [wide.astype(x, np.int64) if like.dtype is torch.int64 else x for x, like in pairs]

    return call, [x._replace(dtype=torch.int32) if x and x.dtype is torch.int64 else x for x in results]
