"""A call that is ready to be made: by a program, or as Python."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import torch

from flaxbridge.base import trees
from flaxbridge.base.errors import Break
from flaxbridge.dispatch import torch_kernels
from flaxbridge.dispatch.state import late_reads
from flaxbridge.dispatch.state.snapshots import identical
from flaxbridge.program import retained
from flaxbridge.program.capture import as_tensor
from flaxbridge.program.children import Children, none_compiled
from flaxbridge.program.guards import Guard
from flaxbridge.program.program import Program
from flaxbridge.tensor.context import context


class Call(NamedTuple):
    program: Program
    inputs: list[Any]
    device: torch.device | None
    operands: Sequence[jax.Array] = ()
    """The arrays of the first inputs, if they are at hand."""

    def run(self, args: Any, kwargs: Any) -> Any:
        guard: Any = self.program.guard
        if not self.program.assumptions:  # A warning that raises must not cost the caller a donated argument.
            self.warn()
        result, changed, kept, tracked = self.program.run(self.inputs, self.device, self.operands)
        if self.program.assumptions:
            self.warn()
        if tracked is not None and not context.tracing():
            retained.watch(tracked, guard.feeds)
        if changed is not None:
            trees.update_in_place((args, kwargs), changed)
        if kept is not None:
            guard.effects.replay(kept)
        if guard.late_reads:
            late_reads.watch_until_backward(guard.late_reads, self.inputs, (result, changed, kept))
        return result

    def warn(self) -> None:
        for warning in self.program.guard.warnings:  # type: ignore[union-attr]
            warning.give()


class PythonCall(NamedTuple):
    """A call that runs operator by operator, as it would without compiling."""

    reason: str
    fn: Callable[..., Any]
    on_jax: bool
    breaks: Sequence[Break] = ()
    children: Children | None = None
    """What keeps the modules that it calls compiled."""
    after: Callable[[], None] | None = None
    """To be called if the code has run through."""
    guard: Guard | None = None
    """While it holds, each call like this one runs as Python."""
    has_rare_shapes: bool = False

    def run(self, args: Any, kwargs: Any) -> Any:
        watching = context.observer and context.observer(self)
        with (
            _with_tensors((args, kwargs)) as given,
            context.environment if self.on_jax else contextlib.nullcontext(),
            torch_kernels.for_rare_shapes() if self.has_rare_shapes else contextlib.nullcontext(),
            watching or contextlib.nullcontext(),
            self.children.compiled(wary=self.has_rare_shapes) if self.children else none_compiled(),
        ):
            result = self.fn(*given[0], **given[1])
        if self.after is not None:
            self.after()
        return result


@contextlib.contextmanager
def _with_tensors(arguments: Any) -> Iterator[Any]:
    """The arguments with tensors for their arrays. What the block does to their containers reaches the caller's."""
    if not any(map(trees.is_torch_compatible_array, trees.flatten(arguments)[0])):
        yield arguments
        return

    def is_leaf(x: Any) -> bool:
        return trees.is_array(x) or trees.is_tensor(x) or trees.is_nnx_object(x)

    given = trees.map_leaves(lambda x: as_tensor(x) if trees.is_array(x) else x, arguments, is_leaf)
    leaves, spec = trees.flatten(given, is_leaf)
    yield given
    now, now_spec = trees.flatten(given, is_leaf)
    if now_spec != spec or not identical(now, leaves):
        trees.update_in_place(arguments, given)
