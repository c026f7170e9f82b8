"""Runs another library's operator on tensors of the "jax" device: by its own kernel, on the same hardware."""

from __future__ import annotations

from typing import Any

import torch

from flaxbridge.base import arrays, errors, trees
from flaxbridge.base.compat import torch_modes
from flaxbridge.dispatch import signatures
from flaxbridge.dispatch.signatures import Args, Kwargs
from flaxbridge.tensor import values
from flaxbridge.tensor.layout import MARKER, Layout
from flaxbridge.tensor.tensor import Tensor, exact_array, from_value


def run(op: Any, args: Args, kwargs: Kwargs, written: list[torch.Tensor]) -> Any:
    """The kernel gets copies, and what it writes is copied back."""
    given = {id(x): x for x in signatures.tensors_in(args, kwargs) if isinstance(x, Tensor)}
    held = {key: values.concrete(exact_array(x)) for key, x in given.items()}
    places = {device for array in held.values() for device in array.devices()}
    if op.is_view or len(places) != 1 or next(iter(places)).platform not in ("cpu", "gpu"):
        raise errors.MissingOperatorError(op)
    with torch_modes.plain_torch():
        plain = {key: arrays.array_to_tensor(array) for key, array in held.items()}
        device = next(iter(plain.values())).device
        args, kwargs = signatures.substitute(args, kwargs, Tensor, lambda x: plain[id(x)])
        result = op(*args, **kwargs | ({"device": device} if kwargs.get("device") == MARKER else {}))
        originals = {id(copy): given[key] for key, copy in plain.items()}

        def bring_back(x: torch.Tensor) -> Tensor:
            return from_value(arrays.tensor_to_array(x), Layout.of(x).of_copy())

        result = trees.map_leaves(
            lambda x: originals[id(x)] if id(x) in originals else bring_back(x), result, trees.is_tensor
        )
        updates = [(x, bring_back(plain[id(x)])) for x in written if isinstance(x, Tensor)]
    for target, new in updates:
        target._view.write(exact_array(new))
    return result
