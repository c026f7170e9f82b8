"""The losses of all rows and the gradients of their sum, from one chunk of logits at a time."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from flaxbridge.kernels import partitioning, primitives
from flaxbridge.kernels.attention.call import pad_to
from flaxbridge.kernels.primitives import Target

# For the CPU and for accelerators: the fewest rows that hide the cost of adding to the weight's gradient, and the
# most logits in a chunk that has more rows than that.
_LIMITS = {True: (32, 2**23), False: (2048, 2**28)}
_LEAST_CHUNKS = 4
# A GPU's matrix units load rows of other lengths at half the speed.
_ALIGNMENT, _TILE = 8, 64
# Most probabilities are too small for float16, so the logits' gradient is kept this much larger.
_HEADROOM = 2.0**10


@dataclasses.dataclass(frozen=True)
class Options:
    """The logits become `scale * logits`, or with a softcap `softcap * tanh(scale * logits)`."""

    precision: Any
    scale: float = 1.0
    softcap: float | None = None
    backend: str | None = None


def types(labels: Any, shares: Any, *operands: Any, options: Options, wanted: tuple[int, ...]) -> list[Any]:
    """The losses, and the gradients of the `wanted` ones of hidden, weight and bias."""
    hidden = operands[0].dtype if operands[0].dtype == jnp.bfloat16 else shares.dtype
    return [
        (shares.shape, shares.dtype),
        *((operands[i].shape, shares.dtype if i else hidden) for i in wanted),
    ]


def run(target: Target, *arrays: Array, options: Options, wanted: tuple[int, ...]) -> list[Array]:
    one_part = functools.partial(_one_part, target, options, wanted)
    if not target.is_split:
        return one_part({"v": ()}, *arrays)
    operands = ["md", "vd", "v"][: len(arrays) - 2]
    rule = f"m,m,{','.join(operands)}->{','.join(['m', *(operands[i] for i in wanted)])}"
    return list(partitioning.partitioned(one_part, rule, "mv", *arrays, summed="mv"))


def _one_part(
    target: Target,
    options: Options,
    wanted: tuple[int, ...],
    axes: Any,
    labels: Array,
    shares: Array,
    *operands: Array,
) -> list[Array]:
    hidden, weight, *bias = operands
    rows, vocabulary, wide = hidden.shape[0], weight.shape[0], shares.dtype
    kinds = [
        dtype
        for _, dtype in types(labels, shares, *operands, options=options, wanted=(0, 1, 2)[: len(operands)])
    ]
    gain = _HEADROOM if hidden.dtype == jnp.float16 else 1.0
    softmax, dtype = functools.partial(_softmax, axes=axes["v"]), wide
    may_launch = target.capability and options.backend in (None, "triton") and not axes["v"]
    if may_launch and primitives.fits_triton(hidden, weight):
        from flaxbridge.kernels.cross_entropy import program

        softmax, dtype = functools.partial(program.softmax, target.capability, vocabulary), hidden.dtype
        extra = -vocabulary % _TILE if vocabulary % _ALIGNMENT else 0
        weight, *bias = (pad_to(x, {0: vocabulary + extra}) for x in (weight, *bias))
    dot = functools.partial(jnp.matmul, precision=options.precision)

    def of_chunk(sums: dict[int, Array], chunk: tuple[Array, ...]) -> tuple[Any, Any]:
        hidden, labels, shares = chunk
        logits = dot(hidden, weight.T, preferred_element_type=dtype)
        logits = logits + bias[0].astype(dtype) if bias else logits
        losses, gradient = softmax(logits, labels, shares * gain if wanted else None, options)
        losses = jnp.where(shares == 0, 0, losses * shares)
        if not wanted:
            return sums, [losses]
        gradient = gradient.astype(hidden.dtype)
        terms = {
            1: lambda: dot(gradient.T, hidden, preferred_element_type=wide),
            2: lambda: gradient.sum(0, wide),
        }
        sums = {i: total + terms[i]() for i, total in sums.items()}
        return sums, [
            losses,
            *([dot(gradient, weight, preferred_element_type=kinds[1])] if 0 in wanted else []),
        ]

    sums = {i: jnp.zeros_like(shares, shape=x.shape) for i, x in enumerate((weight, *bias), 1) if i in wanted}
    count, size = _chunks(target, options, hidden, weight)
    if count == 1:
        sums, by_row = of_chunk(sums, (hidden, labels, shares))
    else:
        stacked = [
            pad_to(x, {0: count * size}).reshape(count, size, *x.shape[1:]) for x in (hidden, labels, shares)
        ]
        sums, by_row = lax.scan(of_chunk, sums, tuple(stacked))
        by_row = [x.reshape(count * size, *x.shape[2:])[:rows] for x in by_row]
    gradients = [*by_row[1:], *(total[:vocabulary] for total in sums.values())]
    return [by_row[0], *(x / gain for x in gradients)]


def _chunks(target: Target, options: Options, hidden: Array, weight: Array) -> tuple[int, int]:
    """How many there are, and the rows of each."""
    if options.backend == "reference" or primitives.is_symbolic(hidden, weight):
        return 1, hidden.shape[0]
    least, most = _LIMITS[target.platform == "cpu"]
    rows = len(hidden)
    count = max(1, min(rows // least, max(_LEAST_CHUNKS, -(-rows * len(weight) // most))))
    return count, -(-rows // (count * _ALIGNMENT)) * _ALIGNMENT


def _softmax(
    logits: Array, labels: Array, shares: Array | None, options: Options, axes: tuple[str, ...]
) -> tuple[Array, Any]:
    """Each row's loss, and the gradient of the logits. If `axes` split the vocabulary, this device's terms of them."""
    logits, slope = logits * options.scale, jnp.asarray(options.scale, logits.dtype)
    if options.softcap is not None:
        bent = jnp.tanh(logits)
        logits, slope = options.softcap * bent, slope * options.softcap * (1 - bent * bent)
    peak = lax.stop_gradient(logits).max(1, keepdims=True)
    shifted = logits - (lax.pmax(peak, axes) if axes else peak)
    terms = jnp.exp(shifted)
    total = lax.psum(terms.sum(1, keepdims=True), axes)
    places = partitioning.start_of_part(axes, logits.shape[1]) + lax.broadcasted_iota(
        jnp.int32, logits.shape, 1
    )
    is_label = places == labels[:, None]
    losses = jnp.where(is_label, jnp.log(total) - shifted, 0).sum(1)
    return losses, None if shares is None else (terms / total - is_label) * (shares[:, None] * slope)
