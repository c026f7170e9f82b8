"""The settings that weights don't carry, and that make two layers compute different things."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch

from flaxbridge.checkpoint.porting.torch_side import Layer, epsilon_of

# What it is called, its value in torch, and its value in Flax.
Setting = tuple[str, Any, Any]


def differences(layer: Layer, other: Any) -> Iterator[str]:
    """How a torch layer differs from a Flax layer of the same kind."""
    for name, ours, theirs in _settings(str(layer.kind), layer.module, other):
        numbers = isinstance(ours, float) and isinstance(theirs, float)
        if not (math.isclose(ours, theirs, rel_tol=1e-6) if numbers else ours == theirs):
            yield f"{layer}: {name} is {ours} in torch and {theirs} in Flax"


def _settings(kind: str, ours: Any, theirs: Any) -> Iterator[Setting]:
    if kind.startswith("Conv"):
        yield from _convolution(ours, theirs)
    elif kind.endswith("Norm"):
        yield from _norm(kind, ours, theirs)
    elif kind.endswith("Cell"):
        activation = getattr(ours, "nonlinearity", "tanh")
        yield "activation_fn", activation, _function_name(theirs.activation_fn)
        yield "gate_fn", "sigmoid", _function_name(getattr(theirs, "gate_fn", jax.nn.sigmoid))
        yield "residual", False, getattr(theirs, "residual", False)
    elif kind == "MultiHeadAttention":
        yield "dropout", float(ours.dropout), float(theirs.dropout_rate)
        yield "add_zero_attn", ours.add_zero_attn, False
    elif kind == "Embed":
        yield "max_norm", ours.max_norm, None


def _function_name(function: Any) -> str:
    return getattr(function, "__name__", repr(function))


def _norm(kind: str, ours: Any, theirs: Any) -> Iterator[Setting]:
    epsilon = epsilon_of(ours)
    if epsilon is None and isinstance(ours, torch.nn.RMSNorm):
        epsilon = torch.finfo(torch.float32 if ours.weight is None else ours.weight.dtype).eps
    if epsilon is not None:
        yield "epsilon", float(epsilon), float(theirs.epsilon)
    if kind == "BatchNorm":
        kept = None if ours.momentum is None else round(1.0 - ours.momentum, 12)
        yield "momentum, as the share of the old statistics that is kept,", kept, float(theirs.momentum)
    elif kind == "GroupNorm":
        yield "num_groups", ours.num_groups, theirs.num_groups or ours.num_channels // theirs.group_size
    elif kind != "InstanceNorm":
        axes = np.size(getattr(ours, "normalized_shape", 0))
        yield "the number of normalized axes", axes, np.size(theirs.reduction_axes)


def _convolution(ours: Any, theirs: Any) -> Iterator[Setting]:
    def each_axis(value: Any) -> tuple[Any, ...]:
        return tuple(value) if isinstance(value, tuple | list) else (value,) * len(ours.kernel_size)

    yield "stride", ours.stride, each_axis(theirs.strides or 1)
    yield "dilation", ours.dilation, each_axis(theirs.kernel_dilation or 1)
    yield "input_dilation", each_axis(1), each_axis(getattr(theirs, "input_dilation", 1) or 1)
    yield "groups", ours.groups, getattr(theirs, "feature_group_count", 1)
    yield "having a mask", False, theirs.mask is not None
    named = theirs.padding.upper() if isinstance(theirs.padding, str) else None
    yield "padding_mode", ours.padding_mode, named.lower() if named in ("CIRCULAR", "REFLECT") else "zeros"
    # A reach is how far a kernel extends beyond one element. Paddings are compared as Flax would be given them.
    reaches = [(size - 1) * gap for size, gap in zip(ours.kernel_size, ours.dilation, strict=True)]
    wanted: list[Any]
    if ours.transposed:
        sides = zip(reaches, ours.padding, ours.output_padding, strict=True)
        wanted = [(reach - cut, reach - cut + extra) for reach, cut, extra in sides]
    else:
        sides = zip(reaches, each_axis(ours.padding), ours.stride, strict=True)
        wanted = [_padding(p.upper(), reach, 1) if isinstance(p, str) else (p, p) for reach, p, _ in sides]
    if named:
        explicit = _transposed_padding if ours.transposed else _padding
        given = [explicit(named, reach, stride) for reach, stride in zip(reaches, ours.stride, strict=True)]
    else:
        given = [tuple(p) if isinstance(p, tuple | list) else (p, p) for p in each_axis(theirs.padding)]
    if wanted != given:
        yield "padding, written as Flax takes it,", wanted, repr(theirs.padding)


def _padding(name: str, reach: int, stride: int) -> tuple[int, int] | None:
    if name == "SAME" and stride > 1 and reach:
        return None  # It depends on the input's size.
    return {"VALID": (0, 0), "CAUSAL": (reach, 0)}.get(name, (reach // 2, reach - reach // 2))


def _transposed_padding(name: str, reach: int, stride: int) -> tuple[int, int]:
    if name != "SAME":
        return reach, max(reach, stride - 1)
    total = reach + stride - 1
    before = reach if stride > reach else math.ceil(total / 2)
    return before, total - before
