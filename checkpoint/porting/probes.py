"""Small inputs for each kind of layer, and how each library's layer is called on them.

An input here has the batch first and the features last, whatever the layers take.
"""

from __future__ import annotations

import contextlib
import functools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch.nn.parameter import is_lazy

from flaxbridge.checkpoint.porting import recurrent
from flaxbridge.checkpoint.porting.equations import Equation
from flaxbridge.checkpoint.porting.flax_side import FlaxSide, class_of
from flaxbridge.checkpoint.porting.links import Shape
from flaxbridge.checkpoint.porting.names import join
from flaxbridge.checkpoint.porting.torch_side import CHANNELS_FIRST, Layer
from flaxbridge.dispatch.environment import disable_temporarily

# Takes a layer as a function and the inputs, and gives the output with its features last.
Way = Callable[..., Any]


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Full precision on the CPU, whatever the caller has set, and the random generators put back afterwards."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
            stack.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
        for context in (
            disable_temporarily(),
            torch.random.fork_rng(devices=[]),
            torch.device("cpu"),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.backends.mkldnn.flags(False, None, None, None),
            jax.default_matmul_precision("highest"),
            jax.numpy_rank_promotion("allow"),
            jax.transfer_guard("allow"),
        ):
            stack.enter_context(context)
        yield


def noise(shape: Shape, scale: float = 1.0, low: float = -1.0, seed: int = 0) -> np.ndarray:
    """Uniform between `low` and 1. It repeats after a prime count, as large weights take long to draw."""
    block = np.random.default_rng(seed).uniform(low, 1, min(math.prod(shape), 65521))
    return np.resize((block * scale).astype(np.float32), shape)


def shapes(layer: Layer, other: Any, rank: int | None) -> list[list[Shape]]:
    """The shapes of a call's inputs. Later entries are for a layer that can't take the first."""
    module, kind = layer.module, str(layer.kind)
    if kind == "Embed":
        return [[(2, 8)]]
    if kind in recurrent.GATES:
        return [[(2, 3, module.input_size)]]
    if kind == "MultiHeadAttention":
        widths = module.embed_dim, module.kdim, module.vdim
        return [[(2, _apart(3, width), width) for width in widths], [(2, 3, module.embed_dim)]]
    if kind.startswith("Conv"):
        # Multiples of the stride, at which Flax's "SAME" pads unevenly, and wide enough for the whole kernel.
        pads = [0] * len(module.stride) if isinstance(module.padding, str) else module.padding
        sides = zip(module.kernel_size, module.dilation, pads, module.stride, strict=True)
        sizes = [step * (max((k - 1) * gap - pad, pad) // step + 3) for k, gap, pad, step in sides]
        return [[(2, *sizes, module.in_channels)]]
    features = _features(layer)
    # Axes that are counted from the front tell the rank, as do the names of torch's classes.
    axes = np.ravel(getattr(other, "reduction_axes", None) or getattr(other, "axis", None) or 0).tolist()
    named = [n + 2 for n in (1, 2, 3) for cls in type(module).__mro__ if cls.__name__.endswith(f"Norm{n}d")]
    rank = named[0] if named else rank or max(3, len(features) + 1, len(axes) + 1, max(axes) + 1)
    if kind == "Linear":
        rank -= len(axes) - 1
    leading = [_apart(size, features[-1]) for size in (2, 3, 5, 7, 2, 2, 2)]
    return [[(*leading[: n - len(features)], *features)] for n in (rank, 4, 5, 2) if n >= len(features)]


def guesses(layers: Sequence[Layer]) -> Iterator[jax.ShapeDtypeStruct]:
    """Inputs that a Flax model may take, to judge by the torch model's first layers."""
    for layer in [layer for layer in layers if layer.kind and not any(map(is_lazy, layer.tensors.values()))][
        :2
    ]:
        shape = shapes(layer, None, None)[0][0]
        if layer.kind in CHANNELS_FIRST:
            options = [(1, *[size] * (len(shape) - 2), shape[-1]) for size in (32, 224)]
        else:
            options = [shape, shape[::2]]
        yield from (
            jax.ShapeDtypeStruct(x, np.int32 if layer.kind == "Embed" else np.float32) for x in options
        )


def _apart(size: int, width: int) -> int:
    """With no other axis as long as the features, a layer that works on the wrong one can't agree by chance."""
    return size + 4 * (size == width)


def _features(layer: Layer) -> Shape:
    if layer.kind == "Linear":
        return (layer.widths[0],)
    for name in "normalized_shape", "num_features", "num_channels":
        if layer.kind and (size := getattr(layer.module, name, None)):
            return tuple(np.ravel(size).tolist())
    return (max(next(iter(layer.tensors.values())).shape[-1:], default=4),)


def torch_ways(layer: Layer, is_plain: bool) -> list[Way]:
    """A subclass may take its channels on the other side, or one input in the place of three."""
    if layer.kind in recurrent.GATES:
        return [_torch_recurrent]
    if layer.kind == "MultiHeadAttention":
        return [functools.partial(_torch_attention, copies) for copies in (3, 1)[: 2 - is_plain]]
    ways: list[Way] = [
        lambda module, x: _first(module(x)),
        lambda module, x: _first(module(x.movedim(-1, 1).contiguous())).movedim(1, -1),
    ]
    return ways[:: -1 if layer.kind in CHANNELS_FIRST else 1][: 1 if is_plain or layer.kind == "Embed" else 2]


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) else result


def _torch_attention(copies: int, module: Any, *inputs: torch.Tensor) -> torch.Tensor:
    batch = 0 if module.batch_first else 1
    given = [x.transpose(0, batch) for x in inputs]
    return _first(module(*(given if len(given) > 1 else given * copies))).transpose(0, batch)


def _torch_recurrent(module: Any, x: torch.Tensor) -> torch.Tensor:
    if isinstance(module, torch.nn.RNNBase):
        return _torch_attention(1, module, x)
    states: list[Any] = [None]
    for step in x.unbind(1):
        states.append(module(step, states[-1]))
    return torch.stack([_first(state) for state in states[1:]], 1)


def flax_ways(layer: Layer, places: list[str], flax: FlaxSide, rank: int, is_plain: bool) -> list[Way]:
    """Each way takes a list of functions, one for the Flax layer at each place."""
    others = [flax.layers[place] for place in places]
    if class_of(others[0]) in ("RNN", "Bidirectional"):
        return [lambda calls, x: calls[0](x, time_major=False, return_carry=False)]
    if layer.kind in recurrent.GATES:
        return [functools.partial(_flax_cells, layer)]
    if layer.kind == "Linear":
        parts = [functools.partial(flax_linear, flax, place) for place in places]
        return [lambda calls, x: np.concatenate([f(c, x) for f, c in zip(parts, calls, strict=True)], -1)]
    ways: list[Way] = [
        _flax_as_given,
        lambda calls, x: np.moveaxis(_first(calls[0](np.moveaxis(x, -1, 1))), 1, -1),
    ]
    if layer.kind not in CHANNELS_FIRST:
        return ways[:1]
    axis = getattr(others[0], "axis", getattr(others[0], "feature_axes", -1))
    is_first = np.ravel(axis).tolist() in ([1], [1 - rank])
    return ways[:: -1 if is_first else 1][: 2 - is_plain]


def _flax_as_given(calls: list[Any], *inputs: np.ndarray) -> Any:
    return _first(calls[0](*inputs))


def flax_linear(flax: FlaxSide, place: str, call: Any, x: np.ndarray) -> np.ndarray:
    kernel = getattr(flax.arrays.get(join(place, "kernel")), "shape", ())
    if not flax.equation(place):
        rows = kernel[: np.size(getattr(flax.layers[place], "axis", -1))] if len(kernel) > 2 else x.shape[-1:]
        if math.prod(rows) != x.shape[-1]:  # A layer of the user's own need not say which axes it sums.
            rows = next(
                (kernel[:n] for n in range(len(kernel)) if math.prod(kernel[:n]) == x.shape[-1]), rows
            )
        y = np.asarray(_first(call(x.reshape(*x.shape[:-1], *rows))))
        return y.reshape(*y.shape[: x.ndim - 1], -1)
    eq = Equation.read(flax.equation(place))
    if not (eq.input.endswith(eq.rows[-1]) and eq.output.endswith(eq.columns[-1])):
        raise ValueError(f"{flax.equation(place)!r} does not work on the last axis, as torch's layer does")
    # The axes of the heads may stand anywhere, as in "btd,dhk->bhtk".
    before, after = ("".join(a for a in side if a not in eq.kernel) for side in (eq.input, eq.output))
    if not before and x.ndim > 1:
        return np.stack([flax_linear(flax, place, call, row) for row in x])
    count = len(before.replace("...", ".."))
    leading = (-1, *x.shape[1:-1], *[1] * count)[:count]
    given = x.reshape(*leading, *(kernel[eq.kernel.index(axis)] for axis in eq.rows))
    y = np.asarray(call(np.einsum(f"{before}{eq.rows}->{eq.input}", given)))
    return np.einsum(f"{eq.output}->{after}{eq.columns}", y).reshape(*x.shape[:-1], -1)


def _flax_cells(layer: Layer, cells: list[Any], x: np.ndarray) -> np.ndarray:
    def scan(cell: Any, x: np.ndarray) -> np.ndarray:
        zeros = np.zeros((len(x), layer.module.hidden_size), x.dtype)
        carry, outputs = (zeros, zeros) if layer.kind == "LSTMCell" else zeros, []
        for step in x.swapaxes(0, 1):
            carry, y = cell(carry, step)
            outputs.append(y)
        return np.stack(outputs, 1)

    directions = (1, -1) if getattr(layer.module, "bidirectional", False) else (1,)
    for start in range(0, len(cells), len(directions)):
        level = zip(cells[start:], directions, strict=False)
        x = np.concatenate([scan(cell, x[:, ::way])[:, ::way] for cell, way in level], -1)
    return x
