"""A traced tensor and a NumPy array that the code has made of one another, and that in torch share their memory."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from flaxbridge.base import eager, errors, trees
from flaxbridge.base.compat import torch_modes
from flaxbridge.dispatch.state import bytecode, lines
from flaxbridge.tensor.storage import Storage
from flaxbridge.tensor.tensor import Tensor, from_plain

_alive: weakref.WeakSet[Mirror] = weakref.WeakSet()


@dataclasses.dataclass(eq=False)
class Mirror:
    array: np.ndarray
    source: torch.Tensor | None = None
    """The plain tensor over the array, if the traced one is a copy of that."""

    def __post_init__(self) -> None:
        self.contents = None if self.source is None else self.array.tobytes()
        _alive.add(self)

    def before_read(self, storage: Storage) -> None:
        if self.source is not None and (now := self.array.tobytes()) != self.contents:
            self.contents, storage.value = now, from_plain(self.source)._view.storage.value
            storage.version += 1

    def before_write(self) -> None:
        twins = (x.array for x in _alive if x is not self)
        if any(np.may_share_memory(self.array, x) for x in itertools.chain(twins, _arrays_in_reach())):
            error = errors.StateError(
                f"Traced code writes to a tensor that shares memory with a NumPy array{errors.users_line()}\n"
                "The array would keep its old values. Write to a clone() of the tensor, or copy() the array."
            )
            raise eager.would_run(error, "writes to a tensor that shares memory with a NumPy array")


def _is_array(x: Any) -> bool:
    return issubclass(type(x), np.ndarray)


def _arrays_in_reach() -> Iterator[np.ndarray]:
    """The older ones, the arguments, and those that the running functions have yet to use."""
    for reads in lines.listeners():
        yield from filter(_is_array, list(reads.seen.values()))
    stack = ((frame, str(frame.f_globals.get("__name__"))) for frame, _ in traceback.walk_stack(None))
    traced = itertools.takewhile(lambda x: not x[1].startswith("jax."), stack)
    frames = [frame for frame, home in traced if not lines.is_library(home)]
    for frame in frames:
        names = bytecode.loaded_later(frame.f_code, frame.f_lasti)
        if frame is frames[-1]:
            given = inspect.getargvalues(frame)
            names |= {*given.args, given.varargs or "", given.keywords or ""}
        yield from trees.flatten(list(map(frame.f_locals.get, names)), _is_array)[0]


def is_borrowed(plain: torch.Tensor) -> bool:
    """Whether a tensor that torch has just made of Python data lies in that data's memory."""
    with torch_modes.plain_torch():
        return not plain.untyped_storage().resizable()


def lifted(plain: torch.Tensor) -> Tensor:
    """A copy of a tensor that torch has just made of Python data."""
    tensor = from_plain(plain)
    if (storage := tensor._view.storage).trace is not None and is_borrowed(plain):
        with torch_modes.plain_torch():
            storage.mirrors = (Mirror(plain.numpy(), plain),)
    return tensor


def note_copy(tensor: Tensor, array: np.ndarray) -> None:
    if (storage := tensor._view.storage).trace is not None:
        storage.mirrors += (Mirror(array),)
