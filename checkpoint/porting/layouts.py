"""Where Flax keeps the numbers of each kind of torch layer, and in what order."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from flaxbridge.checkpoint.porting import recurrent
from flaxbridge.checkpoint.porting.equations import Equation
from flaxbridge.checkpoint.porting.flax_side import FlaxSide, class_of
from flaxbridge.checkpoint.porting.links import Link, PortingError, Shape, split_link
from flaxbridge.checkpoint.porting.names import join
from flaxbridge.checkpoint.porting.torch_side import Layer, is_conv1d_of_transformers

_NORM_NAMES = {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "var"}


def links_of(layer: Layer, places: list[str], flax: FlaxSide) -> list[Link]:
    """The links of a standard layer to the Flax layers at `places`. Some may name what a side doesn't have."""
    if layer.kind in recurrent.GATES:
        return recurrent.links_of(layer, places, flax)
    if layer.kind == "Linear":
        return _linear(layer, places, flax)
    if len(places) > 1:
        raise PortingError("only a linear or a recurrent layer can be spread over several Flax layers")
    return _LAYOUTS.get(str(layer.kind), _norm)(layer, places[0], flax)


def _linear(layer: Layer, places: list[str], flax: FlaxSide) -> list[Link]:
    rows, columns, orders = zip(*axes_of(layer.widths, places, flax), strict=True)
    widths = [math.prod(shape) for shape in columns]
    kernels, biases = ([join(place, leaf) for place in places] for leaf in ("kernel", "bias"))
    shapes = [(*before, *after) for before, after in zip(rows, columns, strict=True)]
    plain = split_link("weight", kernels, shapes, widths, not is_conv1d_of_transformers(layer.module))
    weight = dataclasses.replace(
        plain,
        to_flax=lambda w: list(map(np.transpose, plain.to_flax(w), map(np.argsort, orders))),
        to_torch=lambda *parts: plain.to_torch(*map(np.transpose, parts, orders)),
    )
    # NNX's Einsum takes a bias of any shape with the right size.
    found = [getattr(flax.arrays.get(name), "shape", (0,)) for name in biases]
    shapes = [
        own if math.prod(own) == math.prod(due) else due for own, due in zip(found, columns, strict=True)
    ]
    return [weight, split_link("bias", biases, shapes, widths, False)]


def axes_of(
    ends: tuple[int, int], places: list[str], flax: FlaxSide
) -> list[tuple[Shape, Shape, Sequence[int]]]:
    """For each kernel, the sizes of its inputs and of its outputs, and the transposition to that order.

    A general dense layer or an Einsum may have several axes for either, such as (heads, head size).
    """
    inputs, outputs = ends
    kernels = [join(place, "kernel") for place in places]
    found = [flax.arrays[name].shape if name in flax.arrays else () for name in kernels]
    widths = [math.prod(shape) // max(inputs, 1) for shape in found] if len(places) > 1 else [outputs]
    if sum(widths) != outputs:
        raise PortingError(
            f"its {outputs} outputs are not those of {', '.join(kernels)}, which have {widths}"
        )
    axes: list[tuple[Shape, Shape, Sequence[int]]] = []
    for place, shape, width in zip(places, found, widths, strict=True):
        other = flax.layers.get(place)
        if other is None and shape and "einsum" in place.rpartition(".")[2].lower():
            raise PortingError(
                f"the layout of {place} depends on its equation. Pass (module, variables) and sample_args"
            )
        if class_of(other) == "Einsum" or flax.equation(place):
            equation = Equation.read(flax.equation(place))
            sizes, cut = tuple(shape[axis] for axis in equation.order), len(equation.rows)
            if (taken := (math.prod(sizes[:cut]), math.prod(sizes[cut:]))) != (inputs, width):
                raise PortingError(
                    f"its inputs and outputs are {inputs, width}, and those of the Einsum {taken}"
                )
            axes.append((sizes[:cut], sizes[cut:], equation.order))
        else:
            rows, columns = _axes(shape, inputs, width)
            axes.append((rows, columns, range(len(rows + columns))))
    return axes


def _axes(shape: Shape, inputs: int, outputs: int) -> tuple[Shape, Shape]:
    cuts = ((shape[:cut], shape[cut:]) for cut in range(1, len(shape)))
    fitting = (cut for cut in cuts if (math.prod(cut[0]), math.prod(cut[1])) == (inputs, outputs))
    return next(fitting, ((inputs,), (outputs,)))


def _conv(layer: Layer, place: str, flax: FlaxSide) -> list[Link]:
    kernel = Link(
        ["weight"],
        [join(place, "kernel")],
        lambda w: [np.moveaxis(w, (0, 1), (-1, -2))],
        lambda k: [np.moveaxis(k, (-1, -2), (0, 1))],
    )
    return [kernel, Link(["bias"], [join(place, "bias")])]


def _conv_transpose(layer: Layer, place: str, flax: FlaxSide) -> list[Link]:
    conv, name = layer.module, join(place, "kernel")
    if hasattr(flax.layers.get(place), "transpose_kernel"):
        transposed = flax.layers[place].transpose_kernel
    else:
        ends = flax.arrays[name].shape[-2:] if name in flax.arrays else ()
        transposed = ends == (conv.out_channels, conv.in_channels) != ends[::-1]
    # By default Flax slides the kernel over the spread-out input, which mirrors it.
    channels, mirrored = ((-1, -2), ()) if transposed else ((-2, -1), tuple(range(len(conv.kernel_size))))
    rows, columns = conv.in_channels // conv.groups, conv.out_channels // conv.groups
    blocks = [np.s_[g * rows : (g + 1) * rows, g * columns : (g + 1) * columns] for g in range(conv.groups)]

    def ungrouped(weight: np.ndarray) -> np.ndarray:
        dense = np.zeros((conv.in_channels, conv.out_channels, *conv.kernel_size), weight.dtype)
        for block in blocks:
            dense[block] = weight[block[0]]
        return dense

    def to_torch(kernel: np.ndarray) -> list[np.ndarray]:
        dense = np.moveaxis(np.flip(kernel, mirrored), channels, (0, 1))
        weight = np.concatenate([dense[block] for block in blocks])
        if np.count_nonzero(weight) != np.count_nonzero(dense):
            raise PortingError(f"{name} mixes channels of different groups, which has no place in it")
        return [weight]

    kernel = Link(
        ["weight"],
        [name],
        lambda w: [np.flip(np.moveaxis(ungrouped(w), (0, 1), channels), mirrored)],
        to_torch,
    )
    return [kernel, Link(["bias"], [join(place, "bias")])]


def _embed(layer: Layer, place: str, flax: FlaxSide) -> list[Link]:
    return [Link(["weight"], [join(place, "embedding")])]


def _norm(layer: Layer, place: str, flax: FlaxSide) -> list[Link]:
    return [Link([ours], [join(place, theirs)]) for ours, theirs in _NORM_NAMES.items()]


def _attention(layer: Layer, place: str, flax: FlaxSide) -> list[Link]:
    module = layer.module
    width, heads = module.embed_dim, (module.num_heads, module.head_dim)
    kernels, biases = (
        [join(place, p, leaf) for p in ("query", "key", "value")] for leaf in ("kernel", "bias")
    )
    if "in_proj_weight" in layer.tensors:
        links = [split_link("in_proj_weight", kernels, [(width, *heads)] * 3, [width] * 3, True)]
    else:
        links = [
            split_link(f"{part}_proj_weight", [kernel], [(inputs, *heads)], [width], True)
            for part, kernel, inputs in zip("qkv", kernels, (width, module.kdim, module.vdim), strict=True)
        ]
    return [
        *links,
        split_link("in_proj_bias", biases, [heads] * 3, [width] * 3, False),
        split_link("out_proj.weight", [join(place, "out.kernel")], [(*heads, width)], [width], True),
        Link(["out_proj.bias"], [join(place, "out.bias")]),
    ]


_LAYOUTS: dict[str, Callable[[Layer, str, FlaxSide], list[Link]]] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Embed": _embed,
    "MultiHeadAttention": _attention,
}
