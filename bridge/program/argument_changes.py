"""Carries the containers among a function's arguments out of a trace, as the function has left them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from flaxbridge.base import trees


@dataclasses.dataclass(frozen=True)
class _Place:
    index: int


def with_places(arguments: Any, given: Sequence[Any]) -> Any:
    """The tree with only its new tensors. Each of the `given` ones is replaced by its place among those."""
    places = {id(x): _Place(i) for i, x in enumerate(given)}
    return trees.map_leaves(lambda x: places.get(id(x), x), arguments, trees.is_tensor)


def filled(tree: Any, originals: Sequence[Any]) -> Any:
    return trees.map_leaves(lambda x: originals[x.index], tree, lambda x: type(x) is _Place)


def apply(arguments: Any, after: Any) -> None:
    (old, before), (new, now) = (trees.flatten(x, trees.is_tensor) for x in (arguments, after))
    if before != now or list(map(id, old)) != list(map(id, new)):
        trees.update_in_place(arguments, after)
