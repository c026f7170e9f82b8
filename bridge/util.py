"""torchax's two functions for taking a list of arguments apart and putting it together again."""

from collections.abc import Callable, Iterable
from typing import Any

__all__ = ["merge", "partition"]


def partition(original: Iterable[Any], func: Callable[[Any], Any]) -> tuple[list[Any], list[Any]]:
    """The items that `func` accepts and the others, each in its own place and with None in the gaps.

    Example:
        tensors, others = partition([x, 2], torch.is_tensor)  # [x, None] and [None, 2]
    """
    judged = [(item, bool(func(item))) for item in original]
    return [x if kept else None for x, kept in judged], [None if kept else x for x, kept in judged]


def merge(list1: list[Any], list2: list[Any]) -> list[Any]:
    """Undoes `partition`: the first list, with each None filled from the second."""
    if len(list1) != len(list2):
        # The type that torchax programs catch.
        raise AssertionError(f"merge needs lists of one length, but got {len(list1)} and {len(list2)} items.")
    return [list2[i] if item is None else item for i, item in enumerate(list1)]
