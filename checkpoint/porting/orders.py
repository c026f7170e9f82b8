"""Where a Flax layer has its features in another order than the torch layer: after a flatten, or before a cut."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from flaxbridge.checkpoint.porting import cuts, flattening, layouts, probes, torch_side
from flaxbridge.checkpoint.porting.flax_side import FlaxSide
from flaxbridge.checkpoint.porting.links import Link
from flaxbridge.checkpoint.porting.matching import Matching
from flaxbridge.checkpoint.porting.names import join
from flaxbridge.checkpoint.porting.torch_side import Layer

Flattened = dict[str, flattening.Order | None]


@dataclasses.dataclass
class Orders:
    """By torch's name of a layer: for each of Flax's features, which of torch's it is."""

    inputs: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    outputs: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def applied(self, layer: Layer, link: Link) -> Link:
        inputs, outputs = self.inputs.get(layer.name), self.outputs.get(layer.name)
        if inputs is None and outputs is None:
            return link

        def moved(x: np.ndarray, way: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
            orders = [outputs, inputs][: x.ndim][
                :: -1 if torch_side.is_conv1d_of_transformers(layer.module) else 1
            ]
            for axis, order in enumerate(orders):
                x = x if order is None else x.take(way(order), axis)
            return x

        return dataclasses.replace(
            link,
            to_flax=lambda *xs: link.to_flax(*(moved(x, np.asarray) for x in xs)),
            to_torch=lambda *xs: [moved(x, np.argsort) for x in link.to_torch(*xs)],
        )


def explore(layers: Sequence[Layer], flax: FlaxSide) -> Flattened:
    """Shows the Flax model the inputs that the torch model suggests. Gives where that one flattens an image."""
    seen, shape = flattening.in_torch(layers, flax.sample_shape())
    flax.explore([*([jax.ShapeDtypeStruct(shape, np.float32)] if shape else []), *probes.guesses(layers)])
    return seen


def find(
    matching: Matching, layers: Sequence[Layer], seen: Flattened, is_checked: Callable[[str], bool]
) -> Orders:
    """What is in doubt is added to the matching."""
    orders, flax, modules = Orders(), matching.flax, {layer.name: layer.module for layer in layers}
    _flattened(orders, matching, seen, is_checked)
    for layer, places in matching.pairs:
        if layer.kind == "Linear" and all(join(place, "kernel") in flax.arrays for place in places):
            _cut(orders, layer, places, flax, modules)
    return orders


def _cut(orders: Orders, layer: Layer, places: list[str], flax: FlaxSide, modules: dict[str, Any]) -> None:
    (inputs, outputs), owners = layer.widths, cuts.owners_of(layer, modules)
    if not owners or not (
        places[1:] or outputs == 3 * inputs or "qkv" in layer.name.rpartition(".")[2].lower()
    ):
        return
    shapes = [columns for _, columns, _ in layouts.axes_of(layer.widths, places, flax)]
    theirs = np.split(np.arange(outputs), np.cumsum(list(map(math.prod, shapes)))[:-1])
    if len(places) == 1:
        seen = cuts.in_flax(flax, places[0], shapes[0])
        options = (
            [a, (outputs - a) // 2, (outputs - a) // 2]
            for a in {len(x) for x in seen}
            if 3 * a >= outputs > a
        )
        theirs = next(filter(None, (cuts.parts_among(seen, widths) for widths in options)), [])
    if theirs:
        pieces = cuts.in_torch(layer, owners if places[1:] else owners[:1])
        if (ours := cuts.parts_among(pieces, list(map(len, theirs)))) is not None:
            orders.outputs[layer.name] = np.concatenate(ours)[np.argsort(np.concatenate(theirs))]


def _flattened(
    orders: Orders, matching: Matching, seen: Flattened, is_checked: Callable[[str], bool]
) -> None:
    for layer, places in (pair for pair in matching.pairs if pair[0].name in seen):
        ours, theirs = seen[layer.name], flattening.in_flax(matching.flax, places[0])
        if ours and theirs and sorted(ours) == sorted(theirs):
            order = flattening.permutation(ours, theirs)
            (orders.inputs if layer.kind == "Linear" else orders.outputs)[layer.name] = order
        elif (ours is not None or theirs) and is_checked(layer.name):
            matching.misfits.append(
                f"{layer}: it gets a flattened image, whose order was not seen in both models. Pass (module, "
                f"variables) and sample_args. If both flatten alike, pass unchecked={[layer.name]}"
            )
