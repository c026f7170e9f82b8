"""Convolutions, plain and transposed, and the patch operators `im2col` and `col2im`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from flaxbridge.base.compat import jax_core
from flaxbridge.kernels import depthwise
from flaxbridge.ops import sizes
from flaxbridge.ops.linalg.matmul import biased_product_dtype
from flaxbridge.ops.nn.transposed_convolution import by_matmuls
from flaxbridge.ops.pointwise.elementwise import with_tangents
from flaxbridge.ops.promotion import cast, widen
from flaxbridge.ops.shape.positions import broadcast
from flaxbridge.ops.table import aten, decomposition, lowering

Ints = Sequence[int]


def per_axis(values: Ints, rank: int) -> tuple[int, ...]:
    """One value for each spatial axis, where torch lets a single one stand for all."""
    if len(values) not in (1, rank):
        raise RuntimeError(f"expected a single integer or a list of {rank} values, but got {list(values)}")
    return tuple(values) * (rank // len(values))


def _check_operands(x: Any, weight: Any, bias: Any, transposed: bool, groups: int) -> None:
    given = f"Given groups={groups}, weight of size {list(weight.shape)}"
    if weight.ndim < 3:
        raise RuntimeError("weight should have at least three dimensions")
    if groups <= 0:
        raise RuntimeError("non-positive groups is not supported")
    if x.ndim != weight.ndim:
        raise RuntimeError(f"{given}, expected {weight.ndim}-dimensional input, but got {list(x.shape)}")
    if weight.shape[0] < groups or weight.shape[0] % groups:
        raise RuntimeError(f"{given}, expected weight to be divisible by {groups} at dimension 0")
    if 0 in weight.shape[2:]:
        raise RuntimeError(f"{given}, expected the kernel size to be greater than zero")
    inputs, outputs = weight.shape[1] * groups, weight.shape[0]
    if transposed:
        inputs, outputs = outputs, inputs
    if x.shape[1] != inputs:
        raise RuntimeError(
            f"{given}, expected input{list(x.shape)} to have {inputs} channels, "
            f"but got {x.shape[1]} channels instead"
        )
    if bias is not None and bias.shape != (outputs,):
        raise RuntimeError(
            f"{given}, expected bias to be 1-dimensional with {outputs} elements, "
            f"but got bias of size {list(bias.shape)} instead"
        )
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and other.dtype != x.dtype:
            raise RuntimeError(f"Input type ({x.dtype}) and {name} type ({other.dtype}) should be the same")


def _convolution_meta(x: Any, weight: Any, bias: Any, *options: Any) -> torch.Tensor:
    # Torch's meta kernel checks few of the arguments, and forgets the channels-last layout.
    transposed, groups = options[3], options[5]
    _check_operands(x, weight, bias, transposed, groups)
    stride, padding, dilation, extra = (per_axis(options[i], x.ndim - 2) for i in (0, 1, 2, 4))
    if min(padding + extra) < 0:
        raise RuntimeError("negative padding is not supported")
    if min(stride) <= 0:
        raise RuntimeError("non-positive stride is not supported")
    if min(dilation) <= 0:
        raise RuntimeError("dilation should be greater than zero")
    if transposed and any(e >= max(s, d) for e, s, d in zip(extra, stride, dilation, strict=True)):
        raise RuntimeError("output padding must be smaller than either stride or dilation")
    y = aten.convolution(x, weight, bias, stride, padding, dilation, transposed, extra, groups)
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim)
    if layout and any(t.is_contiguous(memory_format=layout) and not t.is_contiguous() for t in (x, weight)):
        return torch.empty_like(y, memory_format=layout)
    return y


# cuDNN gives a weight's gradient with channels last. Unless it is put back in order, XLA runs the optimizer that way
# too, and transposes the weight and its state there and back.
_with_gradient_in_order = with_tangents(
    lambda weight: weight, lambda t, *_: lax.optimization_barrier(t.ravel()).reshape(t.shape)
)


def _convolve(x: Array, weight: Array, options: Sequence[Any], dtype: Any) -> Array:
    transposed, groups, rank = options[3], options[5], x.ndim - 2
    stride, padding, dilation, extra = (per_axis(options[i], rank) for i in (0, 1, 2, 4))
    x, weight = cast(x, dtype), cast(weight, dtype)
    if not transposed:
        pads = [(p, p) for p in padding]
        if max(stride) > 1 and sizes.symbolic(*x.shape[2:]):
            # JAX can derive the gradient only if the last window ends where the padded input does.
            reaches = (
                d * (k - 1) + 1 - 2 * p for d, k, p in zip(dilation, weight.shape[2:], padding, strict=True)
            )
            unused = [
                (n - r) - (n - r) // s * s for n, r, s in zip(x.shape[2:], reaches, stride, strict=True)
            ]
            ends = [(0, 0, 0)] * 2 + [(p, p - rest, 0) for p, rest in zip(padding, unused, strict=True)]
            x, pads = lax.pad(x, jnp.zeros((), dtype), ends), [(0, 0)] * rank
        if rank == 2 and groups == weight.shape[0] == x.shape[1] and stride == dilation == (1, 1):
            image, window = jnp.moveaxis(x, 1, 3), jnp.moveaxis(weight[:, 0], 0, 2)
            if jax_core.default_platform() == "gpu" and depthwise.is_faster(image, window, padding):
                return jnp.moveaxis(depthwise.depthwise_convolution(image, window, padding), 3, 1)
        if jax_core.default_platform() == "gpu":
            weight = _with_gradient_in_order(weight)
        return lax.conv_general_dilated(x, weight, stride, pads, None, dilation, None, groups)
    transpose: Callable[..., Array] = _transposed
    if jax_core.default_platform() == "cpu" and not sizes.symbolic(*x.shape, *weight.shape):
        y = by_matmuls(x, weight, groups, stride, padding, dilation, extra)
        if y is not None:
            return y
        transpose = _by_planes if rank == 3 and x.size else _transposed
    return transpose(x, weight, groups, stride, padding, dilation, extra)


def _transposed(
    x: Array, weight: Array, groups: int, stride: Ints, padding: Ints, dilation: Ints, extra: Ints
) -> Array:
    inputs, outputs, *kernel = weight.shape
    weight = weight.reshape(groups, inputs // groups, outputs, *kernel).swapaxes(1, 2)
    weight = lax.rev(weight.reshape(groups * outputs, inputs // groups, *kernel), range(2, x.ndim))
    pads = [
        (d * (k - 1) - p, d * (k - 1) - p + e)
        for k, p, d, e in zip(kernel, padding, dilation, extra, strict=True)
    ]
    return lax.conv_general_dilated(x, weight, (1,) * len(kernel), pads, stride, dilation, None, groups)


def _by_planes(x: Array, weight: Array, groups: int, *options: Ints) -> Array:
    """On the CPU, XLA's kernel for images is several times as fast as that for volumes. It takes all planes at once."""
    (batch, _, depth, *_), (inputs, outputs, taps, *kernel) = x.shape, weight.shape
    planes, (stride, padding, dilation, extra) = x.swapaxes(1, 2), (option[0] for option in options)
    y = _transposed(
        planes.reshape(batch * depth, *planes.shape[2:]),
        weight.reshape(inputs, outputs * taps, *kernel),
        groups,
        *(option[1:] for option in options),
    )
    y, terms = y.reshape(batch, depth, groups * outputs, taps, *y.shape[2:]), []
    for tap in range(taps):
        ends = tap * dilation - padding, (taps - 1 - tap) * dilation - padding + extra, stride - 1
        terms.append(lax.pad(y[:, :, :, tap], jnp.zeros((), y.dtype), [(0, 0, 0), ends, *[(0, 0, 0)] * 3]))
    return functools.reduce(jnp.add, terms).swapaxes(1, 2)


@lowering(aten.convolution, aten._convolution.default, meta=_convolution_meta, precision="convolution")
def convolution(x: Array, weight: Array, bias: Array | None, *options: Any, out: Any) -> Array:
    """`options` are stride, padding, dilation, transposed, output padding and groups."""
    if 0 in out.shape:
        return jnp.zeros(out.shape, out.dtype)
    y = _convolve(x, weight, options, biased_product_dtype(x.dtype))
    if bias is None:
        return y
    return y + broadcast(cast(bias, y.dtype).reshape(-1, *(1,) * (x.ndim - 2)), y.shape)


def _backward_meta(grad: Any, x: Any, weight: Any, *rest: Any) -> Any:
    results = torch.empty_like(x), torch.empty_like(weight), grad.new_empty(grad.shape[1])
    return tuple(result if wanted else None for result, wanted in zip(results, rest[-1], strict=True))


@lowering(aten.convolution_backward, meta=_backward_meta, precision="convolution")
def convolution_backward(
    grad: Array, x: Array, weight: Array, bias_sizes: Any, *options: Any
) -> tuple[Array, ...]:
    grad_bias = widen(grad).sum((0, *range(2, grad.ndim)))
    if 0 in grad.shape:
        return jnp.zeros_like(x), jnp.zeros_like(weight), grad_bias
    dtype = biased_product_dtype(x.dtype)
    _, pull_back = jax.vjp(lambda x, weight: _convolve(x, weight, options, dtype), x, weight)
    return *pull_back(cast(grad, dtype)), grad_bias


@decomposition(aten.conv_tbc.default)
def conv_tbc(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, pad: int) -> torch.Tensor:
    y = aten.convolution(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, [1], [pad], [1], False, [0], 1)
    return y.permute(2, 0, 1).contiguous()


def _windows(x: Array, axis: int, size: int, dilation: int, stride: int) -> Array:
    """Splits `axis` in two: the place within a window, then the window."""
    span = x.shape[axis] - dilation * (size - 1)
    taps = [lax.slice_in_dim(x, i * dilation, i * dilation + span, stride, axis) for i in range(size)]
    return jnp.stack(taps, axis)


@lowering(aten.im2col)
def im2col(x: Array, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Array:
    *batch, channels, _, _ = x.shape
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(p, p) for p in padding])
    x = _windows(x, x.ndim - 2, kernel[0], dilation[0], stride[0])
    x = _windows(x, x.ndim - 1, kernel[1], dilation[1], stride[1]).swapaxes(-3, -2)
    return x.reshape(*batch, channels * math.prod(kernel), math.prod(x.shape[-2:]))


@lowering(aten.col2im)
def col2im(columns: Array, size: Ints, *options: Ints, out: Any) -> Array:
    columns = columns.astype(jnp.float32) if columns.dtype == jnp.bool_ else widen(columns)
    image = jax.ShapeDtypeStruct(out.shape, columns.dtype)
    return jax.linear_transpose(lambda x: im2col(x, *options), image)(columns)[0]
