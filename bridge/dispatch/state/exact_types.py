"""Has a line such as `if type(x) is torch.Tensor:` take torch's branch, though a traced tensor has a class of ours."""

from __future__ import annotations

import contextlib
import inspect
from types import FrameType
from typing import Any

import torch

from flaxbridge.base import eager, errors
from flaxbridge.dispatch.state.bytecode import Line
from flaxbridge.tensor import subclasses


def _type(*args: Any) -> Any:
    cls = type(*args)
    if not (
        issubclass(cls, torch.Tensor) and cls.__module__.startswith(("flaxbridge.", "torch._subclasses."))
    ):
        return cls
    is_parameter = isinstance(args[0], torch.nn.Parameter)
    return subclasses.origin_of(cls) or (torch.nn.Parameter if is_parameter else torch.Tensor)


def _is_ours(x: Any) -> bool:
    """Whether it is a class or a module of this package, for a line that means our `Tensor`."""
    home = x.__name__ if inspect.ismodule(x) else x.__module__ if inspect.isclass(x) else ""
    return home.partition(".")[0] == "flaxbridge"


def as_in_torch(frame: FrameType, line: Line, undo: contextlib.ExitStack) -> None:
    """For the line about to run. Python has no hook for `type`, so a global shadows it."""
    visible = {**frame.f_globals, **frame.f_locals}
    if visible.get("type", _type) is not _type or any(
        _is_ours(visible.get(name)) for name in line.globals | line.names
    ):
        return
    if line.compares_class == "__class__":
        error = errors.StateError(
            f"The traced code compares __class__ with torch's{errors.users_line(frame)}\nA traced tensor has a "
            "subclass of it. Use isinstance."
        )
        raise eager.would_run(error, "compares a tensor's __class__")
    frame.f_globals["type"] = _type
    undo.callback(frame.f_globals.pop, "type", None)
