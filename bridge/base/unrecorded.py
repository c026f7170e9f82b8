"""What `torch.no_grad` does to a value: reverse mode doesn't see it, and forward mode does. Imports no torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from flaxbridge.base.compat import jax_core

# Of `(value, *carrier)`. Its value and its tangent are the first's, and a cotangent goes to the carrier, if any.
primitive = Primitive("unrecorded")


def _jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """JAX may go on to transpose this, as it does for a checkpoint."""
    return primitive.bind(*primals), primitive.bind(*map(ad.instantiate_zeros, tangents))


def _jvp_for_reverse_mode(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """With the value's tangent left out, nothing is saved for it."""
    zero = ad.Zero(jax.typeof(primals[0]).to_tangent_aval())
    return primitive.bind(*primals), tangents[1] if tangents[1:] else zero


def _transpose(cotangent: Any, value: Any, *carrier: Any) -> list[Any]:
    return [None, *(cotangent if ad.is_undefined_primal(x) else None for x in carrier)]


def _batch(operands: Sequence[Any], axes: Sequence[Any]) -> tuple[Any, int]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    return primitive.bind(*map(batching.bdim_at_front, operands, axes, [size] * len(axes))), 0


primitive.def_impl(lambda value, *carrier: value)
primitive.def_abstract_eval(lambda value, *carrier: value)
mlir.register_lowering(primitive, lambda context, value, *carrier: [value])
batching.primitive_batchers[primitive] = _batch
ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
jax_core.linearize_by(primitive, _jvp_for_reverse_mode)
