"""The errors that torch itself has no counterpart for."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import jax
import torch

from flaxbridge.base import eager


class MissingOperatorError(NotImplementedError):
    """An operator has no lowering to JAX, and no decomposition into operators that have one."""

    def __init__(self, op: Any) -> None:
        super().__init__(
            f"flaxbridge has no JAX lowering for {op}. Give it one of your own:\n\n"
            "    def implementation(*args, **kwargs):  # takes and returns tensors\n"
            "        return flaxbridge.interop.call_jax(my_jax_function, *args, **kwargs)\n\n"
            f"    flaxbridge.default_env().override_op_definition(torch.ops.{op}, implementation)"
        )
        self.op = op

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self.op),)


class TracedValueError(RuntimeError):
    """Python needs a value that is not known while JAX traces."""


class Break(NamedTuple):
    """A place where Python needed a tensor's value, or an operator that only torch has."""

    file: str
    line: int
    reason: str


class AddressError(RuntimeError):
    """A kernel of another library asks where a tensor lies in memory."""


class NotTraced(UserWarning):
    """A compiled call ran as Python, since its trace raised the error that is this warning's cause."""


class StateError(RuntimeError):
    """Traced code changes something whose new value could not leave the trace."""


class OperatorMismatchError(AssertionError):
    """`debug_accuracy_for_each_op` found an operator whose result is not torch's."""

    op: Any = None


def traced_value(error: Exception | None = None) -> TracedValueError:
    return TracedValueError(
        f"The value of a traced tensor is needed{users_line(error)}\n"
        "Under jax.jit and with fullgraph=True only shapes and dtypes are known, so Python can't branch on a "
        "value or read it, and no shape can depend on one (x[mask], nonzero, unique). Use torch.where or "
        "masked_fill, pass the value as a Python number, or use flaxbridge.compile, which takes such code."
    )


def outside_write() -> StateError:
    error = StateError(
        f"Traced code writes to a tensor that was made outside the trace{users_line()}\n"
        "The write would happen once, or be lost. Pass the tensor as an argument and return it, or register "
        "it as a buffer and call the module through JittableModule: jm(x) writes buffers back, and "
        "jm.jax_call returns them."
    )
    return eager.would_run(error, "writes to a tensor that is neither an argument nor a buffer")


def escaped() -> StateError:
    return StateError(
        f"A tensor from a finished trace is used{users_line()}\n"
        "It has no value: a hook or a global kept it while the code was traced. Return it from the compiled "
        "function instead."
    )


def _users_frame(
    error: Exception | FrameType | None, libraries: Sequence[str] = ()
) -> traceback.FrameSummary | None:
    """The innermost frame outside torch, JAX, this package and `libraries`. By default of the running code."""
    # In a clone, `nn` is a folder beside the package's own.
    own = [
        path
        for name in ("flaxbridge", "flaxbridge.nn")
        for path in getattr(sys.modules.get(name), "__path__", ())
    ]
    folders = tuple(folder + os.sep for folder in (*own, *torch.__path__, *jax.__path__, *libraries))
    frames = (
        traceback.extract_tb(error.__traceback__)
        if isinstance(error, Exception)
        else traceback.extract_stack(error)
    )
    return next((frame for frame in reversed(frames) if not frame.filename.startswith(folders)), None)


def users_line(error: Exception | FrameType | None = None, libraries: Sequence[str] = ()) -> str:
    """` at file:line: source`, to end a sentence with."""
    frame = _users_frame(error, libraries)
    return "." if frame is None else f" at {frame.filename}:{frame.lineno}:\n    {frame.line}"


def break_at(reason: str, error: Exception | None = None) -> Break:
    """At the user's line of `error`, or else of the running code."""
    frame = _users_frame(error)
    return (
        Break(frame.filename, frame.lineno or 0, f"{reason}: {frame.line}") if frame else Break("", 0, reason)
    )
