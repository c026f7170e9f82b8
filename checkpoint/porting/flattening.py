"""Sees in which order each model flattens a convolution's output: torch has the channels first, and Flax last.

An order lists the axes that became a layer's features, each with its size. The channels are axis 1, and the positions
follow, whatever the layout.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from flaxbridge.checkpoint.porting import probes, torch_side
from flaxbridge.checkpoint.porting.flax_side import FlaxSide
from flaxbridge.checkpoint.porting.links import Shape
from flaxbridge.checkpoint.porting.torch_side import Layer
from flaxbridge.program.graph import Graph

Order = tuple[tuple[int, int], ...]
_TRANSPOSITIONS = {"permute", "transpose", "movedim", "moveaxis", "swapaxes", "swapdims"}
_SIZES = tuple(dict.fromkeys((32, 28, 224, 64, 84, 96, 128, 256, *range(1, 128))))


def _merged(before: Shape, axes: Sequence[int], features: int) -> Order | None:
    """The last axes of `before` that make `features`, if they are the channels and at least one more."""
    start = next((i for i in range(len(before)) if math.prod(before[i:]) == features), len(before))
    order = tuple((axis, size) for axis, size in zip(axes[start:], before[start:], strict=True) if size > 1)
    return order if len(order) > 1 and 1 in dict(order) else None


def _suspects(layers: Sequence[Layer]) -> list[Layer]:
    """The linear layers that are wide enough to take a whole image from the convolution before them."""
    found, channels = [], None
    for layer in layers:
        if layer.kind == "Linear" and channels and not torch.nn.parameter.is_lazy(layer.module.weight):
            found += [layer] * (layer.widths[0] > channels > 1 and not layer.widths[0] % channels)
        if layer.kind in ("Conv", "Linear"):
            channels = getattr(layer.module, "out_channels", None)
    return found


class _Axes(torch.overrides.TorchFunctionMode):
    """Follows the axes of each convolution's output, and then the order that they are flattened in."""

    def __init__(self) -> None:
        super().__init__()
        self.is_off = False
        """An image was not of the size that a `view(-1, features)` is meant for."""
        self.known: dict[int, tuple[torch.Tensor, Sequence[int] | None, Order | None]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_reshaped = (
            func.__name__ in ("view", "reshape") and self.known.get(id(args[0]), (0, None))[1] is not None
        )
        was_off, self.is_off = self.is_off, self.is_off or is_reshaped
        result = func(*args, **kwargs or {})
        self.is_off = was_off or (is_reshaped and result.ndim == 2 and len(result) != len(args[0]))
        y = result[0] if isinstance(result, tuple) and result else result
        if not isinstance(y, torch.Tensor):
            return result
        name, given = func.__name__.rstrip("_"), args[0] if args and type(args[0]) in (list, tuple) else args
        x, axes, order = next((self.known[id(x)] for x in given if id(x) in self.known), (y, None, None))
        if name in ("conv1d", "conv2d", "conv3d"):
            self.known[id(y)] = y, range(y.ndim), None
        elif axes is not None and name in _TRANSPOSITIONS:
            probe = torch.empty(tuple(range(2, 2 + len(axes))), device="meta")
            self.known[id(y)] = (
                y,
                [axes[size - 2] for size in func(probe, *args[1:], **kwargs or {}).shape],
                None,
            )
        elif (
            axes is not None
            and y.ndim == len(axes)
            and (name not in ("view", "reshape") or x.shape == y.shape)
        ):
            self.known[id(y)] = y, axes, None
        elif axes is not None and y.ndim and y.numel() == x.numel():
            self.known[id(y)] = y, None, _merged(tuple(x.shape), axes, y.shape[-1])
        elif order is not None and name != "linear" and y.shape[-1:] == x.shape[-1:]:
            self.known[id(y)] = y, None, order
        return result


def in_torch(layers: Sequence[Layer], sample: Shape | None) -> tuple[dict[str, Order | None], Shape | None]:
    """The layers that get a flattened image, and the shape of an input that the model takes, channels last.

    Without such an input, a layer's order may have other sizes or be empty. It is None if nothing is known.
    """
    if not (suspects := _suspects(layers)):
        return {}, None
    twins: dict[int, Any] = {}
    twin = torch_side.stand_in(
        layers[0].module, lambda x: torch.empty_like(x, device="meta"), twins, hooks=False
    )
    first = next(layer.module for layer in layers if layer.kind == "Conv")
    found, unsure = (
        dict[str, Order | None](),
        dict[str, Order | None].fromkeys(layer.name for layer in suspects),
    )

    def note(name: str, _: Any, args: Any) -> None:
        if args and (order := mode.known.get(id(args[0]), (None, None, None))[2]):
            found[name] = unsure[name] = order

    for layer in (layer for layer in layers if layer.kind):
        twins[id(layer.module)].register_forward_pre_hook(functools.partial(note, layer.name))
    for shape, is_guess in _shapes(first.in_channels, len(first.kernel_size), sample):
        mode = _Axes()
        found.clear()
        # The size may be a guess, and so is that the model takes nothing but an image.
        with contextlib.suppress(Exception), probes.undisturbed(), torch.device("meta"), mode:
            twin.forward(torch.empty(shape, dtype=torch.float32).movedim(-1, 1).contiguous())
            if not (mode.is_off and is_guess):
                return found, shape
        unsure |= {name: () for name, order in unsure.items() if order is None and mode.is_off}
        if is_guess and shape[1] > 200 and all(order is None for order in unsure.values()):
            break
    return unsure, None


def _shapes(channels: int, rank: int, sample: Shape | None) -> Iterator[tuple[Shape, bool]]:
    """Each with whether it is a guess."""
    if sample is not None and len(sample) == rank + 2:
        yield sample if sample[-1] == channels else (sample[0], *sample[2:], sample[1]), False
    yield from (((2, *[size] * rank, channels), True) for size in _SIZES)


def in_flax(flax: FlaxSide, place: str) -> Order | None:
    found = flow.find("input", flax.origin(place)) if (flow := flax.flow()) else None
    if found is None:
        return None
    graph, value = found
    makers, features = {i: step for step in graph.steps for i in step.outputs}, graph.types[value].shape[-1]
    for step in _steps_behind(graph, makers, value):
        if step.name == "reshape" and (axes := _axes_of(graph, makers, step.inputs[0])) is not None:
            return _merged(graph.types[step.inputs[0]].shape, axes, features)
    return None


def _steps_behind(graph: Graph, makers: dict[int, Any], value: int) -> Iterator[Any]:
    """Those on the ways back that keep the rank, nearest first. A way ends at a step that moves or mixes axes."""
    pending, seen = [value], set()
    while pending:
        if (index := pending.pop(0)) in seen or (step := makers.get(index)) is None:
            continue
        seen.add(index)
        yield step
        operands = [
            i for i in step.inputs if getattr(graph.types[i], "ndim", None) == graph.types[index].ndim
        ]
        is_idle = step.name == "reshape" and graph.types[step.inputs[0]].shape == graph.types[index].shape
        if is_idle or step.name not in ("reshape", "transpose", "dot_general", "conv_general_dilated"):
            pending += operands


def _axes_of(graph: Graph, makers: dict[int, Any], value: int) -> list[int] | None:
    for step in _steps_behind(graph, makers, value):
        params = step.equation.params
        if step.name == "conv_general_dilated":
            return np.argsort(params["dimension_numbers"].out_spec).tolist()
        if step.name == "transpose" and (axes := _axes_of(graph, makers, step.inputs[0])) is not None:
            return [axes[i] for i in params["permutation"]]
    return None


def permutation(ours: Order, theirs: Order) -> np.ndarray:
    """For each of Flax's features, which of torch's it is."""
    axes, sizes = zip(*ours, strict=True)
    return (
        np.arange(math.prod(sizes)).reshape(sizes).transpose([axes.index(axis) for axis, _ in theirs]).ravel()
    )
