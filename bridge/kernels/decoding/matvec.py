"""Matrices times one vector, in one kernel with the arithmetic that makes the vector and that uses the products.

At one token a small kernel takes as long as reading megabytes of weights. So each program computes the whole vector
for itself, a norm's sum included, while its rows of the matrices are on their way. The kernel's source is written
from two formulas.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import linecache
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import triton
import triton.language as tl
from jax import Array

from flaxbridge.kernels import launch as launcher
from flaxbridge.kernels.decoding import DTYPES

LONGEST = 2**15
"""A program holds the whole vector in registers."""
_TILE, _WARPS = 2**14, 8

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SAME = "reshape", "squeeze", "broadcast_in_dim", "transpose", "stop_gradient"
# By the names of JAX's primitives, the source and the dtypes for which that is right.
OPERATIONS: dict[str, tuple[str, tuple[str, ...]]] = {
    **dict.fromkeys(_SAME, ("{0}", (*DTYPES, "int32", "bool"))),
    **{name: (f"{{0}} {sign} {{1}}", (*DTYPES, "bool")) for name, sign in _COMPARISONS.items()},
    **dict.fromkeys(("square", "integer_pow"), ("{0} * {0}", DTYPES)),
    "convert_element_type": ("{0}", DTYPES),
    "add": ("{0} + {1}", DTYPES),
    "sub": ("{0} - {1}", DTYPES),
    "mul": ("{0} * {1}", DTYPES),
    "div": ("{0} / {1}", DTYPES),
    "rsqrt": ("tl.rsqrt({0})", DTYPES),
    "logistic": ("1 / (1 + tl.exp(-{0}))", DTYPES),
    "select_n": ("tl.where({0}, {2}, {1})", (*DTYPES, "bool")),
    "reduce_sum": ("tl.sum(tl.where(inside, {0}, 0.0), 1, keep_dims=True)", DTYPES),
    # A GPU's division, and so a mean, is rounded with these three.
    "is_finite": ("tl.abs({0}) < float('inf')", (*DTYPES, "bool")),
    "bitcast_convert_type": ("{0}.to(tl.{dtype}, bitcast=True)", ("float32", "int32")),
    "and": ("{0} & {1}", ("int32", "bool")),
}


class Line(NamedTuple):
    """One value of a formula: a vector, or one number. The last line is the formula's result."""

    name: str
    """One of `OPERATIONS`, or "number", "operand" or "product"."""
    arguments: tuple[Any, ...]
    """Earlier lines by position. For the other three: the number as text, or the operand's or matrix's position."""
    dtype: str


@dataclasses.dataclass(frozen=True)
class _NoSpec:
    """All that the kernel needs to know is in its source."""


def multiply(
    matrices: Sequence[Array],
    operands: Sequence[Array],
    before: Sequence[Line],
    after: Sequence[Line],
    dtype: Any,
    capability: tuple[int, ...],
) -> Array:
    """`after` of each `matrix @ before`, for matrices of one height. Without `after`, the products end to end."""
    heights, size = [len(x) for x in matrices], matrices[0].shape[1]
    width, sizes = triton.next_power_of_2(size), [x.size for x in operands]
    rows = max(1, _TILE // width // triton.next_power_of_2(len(matrices) if after else 1))
    counts = [triton.cdiv(height, rows) for height in (heights[:1] if after else heights)]

    def source() -> Iterator[str]:
        yield f"lanes = tl.arange(0, {width})[None, :]"
        yield f"inside = lanes < {size}" if size < width else f"inside = tl.full([1, {width}], 1, tl.int1)"
        yield f"first, start, height = tl.program_id(0) * {rows}, 0, {heights[0]}"
        for i in range(1, len(counts)):
            yield f"if tl.program_id(0) >= {sum(counts[:i])}:"
            yield f"    first = (tl.program_id(0) - {sum(counts[:i])}) * {rows}"
            yield f"    m0, start, height = m{i}, {sum(heights[:i])}, {heights[i]}"
        yield f"wanted = first + tl.arange(0, {rows})[:, None]"
        yield "rows = tl.minimum(wanted, height - 1)"
        yield f"places = rows.to(tl.int64) * {size} + lanes"
        for i in range(len(matrices) if after else 1):
            yield f"tile{i} = tl.load(m{i} + places, inside, 0.0, eviction_policy='evict_first')"
        yield from _written(before, "lanes, inside, 0", sizes)
        yield f"vector = tl.where(inside, v{len(before) - 1}, 0.0)"
        yield from _written(last := after or [Line("product", (0,), "float32")], "rows", sizes)
        yield f"tl.store(out + start + wanted, v{len(last) - 1}.to(out.dtype.element_ty), wanted < height)"

    names = [*(f"m{i}" for i in range(len(matrices))), *(f"x{i}" for i in range(len(operands))), "out"]
    name = f"matvec_{sum(heights)}x{size}"
    program = _program(
        name, "\n    ".join([f"def {name}({', '.join(names)}, spec: tl.constexpr):", *source()])
    )
    out = jax.ShapeDtypeStruct((heights[0] if after else sum(heights),), dtype)
    schedule = max(_WARPS, width // 2048), 1
    return launcher.launch(
        program, _NoSpec(), schedule, sum(counts), capability, [*matrices, *operands], [out]
    )[0]


def _written(formula: Sequence[Line], places: str, sizes: Sequence[int]) -> Iterator[str]:
    """Floats are held in float32, and rounded to their own dtype after each line."""
    for i, (name, arguments, dtype) in enumerate(formula):
        held = "tl.float32" if dtype in DTYPES else "tl.int32"
        if name == "number":
            number = f"float('{arguments[0]}')" if dtype in DTYPES else int(float(arguments[0]))
            text = f"tl.full([1, 1], {number}, {held})"
        elif name == "operand":
            at = places if sizes[arguments[0]] > 1 else "tl.full([1, 1], 0, tl.int32)"
            text = f"tl.load(x{arguments[0]} + {at})"
        elif name == "product":
            text = f"tl.sum(tile{arguments[0]}.to(tl.float32) * vector, 1, keep_dims=True)"
        else:
            text = OPERATIONS[name][0].format(*(f"v{j}" for j in arguments), dtype=dtype)
        yield f"v{i} = ({text}) != 0" if dtype == "bool" else f"v{i} = ({text}).to(tl.{dtype}).to({held})"


@functools.lru_cache(maxsize=256)
def _program(name: str, source: str) -> Any:
    """Triton reads a function's source, which Python looks up by the name of its file."""
    file, namespace = (
        f"<matvec {hashlib.sha256(source.encode()).hexdigest()}>",
        {"tl": tl, "__name__": __name__},
    )
    linecache.cache[file] = len(source), None, f"{source}\n".splitlines(keepends=True), file
    exec(compile(source, file, "exec"), namespace)
    return triton.jit(namespace[name])
