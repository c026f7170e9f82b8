"""Carries the containers among a function's arguments out of a trace, as the function has left them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from flaxbridge.base import trees
from flaxbridge.program.capture import Input
from flaxbridge.tensor.tensor import Tensor


@dataclasses.dataclass(frozen=True)
class _Place:
    index: int


def with_places(arguments: Any, given: Sequence[Any]) -> Any:
    """The tree with only its new tensors. Each of the `given` ones is replaced by its place among those."""
    places = {id(x): _Place(i) for i, x in enumerate(given)}
    return trees.map_leaves(lambda x: places.get(id(x), x), arguments, trees.is_tensor)


def filled(tree: Any, originals: Sequence[Any]) -> Any:
    return trees.map_leaves(lambda x: originals[x.index], tree, lambda x: type(x) is _Place)


def _outline(arguments: Any) -> tuple[list[Any], Any]:
    tensors, spec = trees.flatten(arguments, trees.is_tensor)
    return tensors, (spec, list(map(id, tensors)))


def apply(arguments: Any, after: Any) -> None:
    if _outline(arguments)[1] != _outline(after)[1]:
        trees.update_in_place(arguments, after)


def watched(run: Callable[[], Any], arguments: Any) -> tuple[Any, bool]:
    """`run()`, and whether it has written to a traced tensor or changed a container among the `arguments`."""
    tensors, before = _outline(arguments)
    inputs, result = [Input(x) for x in tensors if isinstance(x, Tensor)], run()
    return result, any(x.was_written() for x in inputs) or _outline(arguments)[1] != before
