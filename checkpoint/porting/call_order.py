"""Pairs the layers of two models that share no names by the order in which they run."""

from __future__ import annotations

import collections
import copy
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from flax import nnx

from flaxbridge.base import arrays
from flaxbridge.checkpoint.porting import comparison, torch_side
from flaxbridge.checkpoint.porting.flax_side import FlaxSide, flax_side, kind_of
from flaxbridge.checkpoint.porting.links import PortingError, PortingWarning
from flaxbridge.checkpoint.porting.names import is_under
from flaxbridge.checkpoint.porting.torch_side import Layer


def _for_torch(layers: Sequence[Layer], sample: Sequence[Any]) -> list[torch.Tensor]:
    """Flax's flags are left out, and an image gets its channels first."""
    given = [arrays.from_numpy(np.asarray(x)) for x in sample if hasattr(x, "shape")]
    given = [x.long() if x.dtype == torch.int32 else x for x in given]
    first = next((layer.module for layer in layers if layer.kind), None)
    if given and given[0].shape[2:][-1:] == (getattr(first, "in_channels", None),):
        given[0] = given[0].movedim(-1, 1).contiguous()
    return given


def _pairs(ours: Sequence[Layer], flax: FlaxSide) -> dict[str, str]:
    """Each torch layer gets the first free Flax layer of its kind whose weight has the size of its own."""
    names = [name for name in flax.inputs if any(x.rpartition(".")[0] == name for x in flax.arrays)]
    wholes = [name for name in flax.inputs if kind_of(flax.layers[name]) == "MultiHeadAttention"]
    free = collections.defaultdict(list)
    for name in (
        x for x in flax.inputs if x in wholes or (x in names and not any(is_under(x, y) for y in wholes))
    ):
        sizes = [math.prod(x.shape) for own, x in flax.arrays.items() if is_under(own, name)]
        free[0 if name in wholes else max(sizes)].append(name)
    found = {}
    for layer in (layer for layer in ours if layer.tensors):
        size = 0 if layer.kind == "MultiHeadAttention" else max(x.numel() for x in layer.tensors.values())
        place = next((x for x in free[size] if kind_of(flax.layers[x]) in (layer.kind, None)), None)
        if place is not None and layer.name not in found:
            free[size].remove(place)
            found[layer.name] = place
    return found


def rename_for(
    torch_module: torch.nn.Module, flax_model: Any, sample: Any, port: Callable[..., Any], *, to_flax: bool
) -> Callable[[str], str] | None:
    """A `rename` with which a port into a copy gives the same outputs on the sample. None if layers are left over.

    `port(source, target, rename=)` makes that port.
    """
    sample = tuple(sample) if isinstance(sample, tuple | list) else (sample,)
    flax, layers = flax_side(flax_model, sample), list(torch_side.layers_of(torch_module))
    args = _for_torch(layers, sample)
    try:
        pairs = _pairs([call.layer for call in comparison.run_torch(torch_module, args, {})[:-1]], flax)
    except Exception:  # noqa: BLE001  # The torch model takes other inputs, and the leftovers are reported.
        return None
    if not pairs or not all(any(is_under(name, place) for place in pairs.values()) for name in flax.arrays):
        return None

    def rename(name: str) -> str:
        above, _, leaf = name.rpartition(".")
        return pairs[name] if name in pairs else f"{pairs[above]}.{leaf}" if above in pairs else name

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PortingWarning)  # The real port gives them.
            if not to_flax:
                port(flax_model, torch_module := copy.deepcopy(torch_module), rename=rename)
            elif isinstance(flax_model, nnx.Module):
                port(torch_module, flax_model := nnx.clone(flax_model), rename=rename)
            else:
                flax_model = flax.layers[""].clone(parent=None), port(torch_module, flax_model, rename=rename)
        if not (
            result := comparison.compare_layers(
                torch_module, flax_model, *args, rename=rename, flax_args=sample
            )
        ):
            raise PortingError(f"Nothing was ported:\n  {result}")
    except PortingError as error:
        raise PortingError(
            f"{error}\nThe names differ, so the layers were paired in the order of their calls: rename={pairs}"
        ) from None
    return rename
