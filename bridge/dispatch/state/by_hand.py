"""Watches the modules that a jitted function calls by itself, on tensors that it has made of its arrays.

No call of ours surrounds that code. So from the first sign of it until its trace ends, calls of modules are wrapped.
If that sign is an operator inside a module, the module is found on the stack.
"""

from __future__ import annotations

import inspect
import itertools
import threading
import traceback
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from flaxbridge.base import patching
from flaxbridge.base.compat import jax_core, torch_modules
from flaxbridge.dispatch.state import bytecode, jit_cache, lines, refusal
from flaxbridge.dispatch.state.effects import Effects
from flaxbridge.dispatch.state.reads import Reads
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import is_traced

_watched = WeakIdKeyDictionary()
_ends: dict[int, list[Any]] = {}
"""By thread, what stops the wrapping for each of its traces."""


def _running_modules() -> Iterator[torch.nn.Module]:
    """Innermost first, as far as the transformation around them."""
    for frame, _ in traceback.walk_stack(None):
        if str(frame.f_globals.get("__name__")).startswith("jax."):
            return
        if frame.f_code is torch_modules.CALL.__code__:
            yield frame.f_locals["self"]


def _settings_of(module: torch.nn.Module) -> set[str]:
    """The attributes that its methods read, and that `forward` does not assign."""
    classes = (cls for cls in reversed(type(module).__mro__) if cls is not torch.nn.Module)
    methods = {
        name: inspect.unwrap(x) for cls in classes for name, x in vars(cls).items() if inspect.isfunction(x)
    }
    codes = {name: x.__code__ for name, x in methods.items() if inspect.isfunction(x)}
    uses, pending = set[tuple[str, str]](), ["forward"]
    for name in pending:
        for line in bytecode.all_lines(codes.pop(name)) if name in codes else ():
            uses |= line.uses
            pending += line.names
    changed = {name for name, use in uses if use not in ("load", "item")}
    return ({name for name, _ in uses} - changed | {"training"}) & (
        vars(module).keys() - torch_modules.MODULE_INTERNALS
    )


def _unwatched_trace() -> Any:
    return jax_core.staging_trace() if context.scope is None and context.baked is None else None


def _call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return torch_modules.CALL(module, *args, **kwargs)
    if not context.tracing():  # A traceback may keep a trace alive long after its end.
        for end in _ends.pop(threading.get_ident(), ()):
            end()
    if lines.listeners() or _unwatched_trace() is None:
        return torch_modules.CALL(module, *args, **kwargs)
    reads = Reads(handles_effects=False)
    with reads.watching(module), jit_cache.watching(module):
        result = torch_modules.CALL(module, *args, **kwargs)
    # The jitted function can use what the call keeps, and may have made the objects that the call changes.
    changes = Effects(reads).changes
    for change in (x for x in changes if x.counts_or_draws(reads)):
        raise refusal.frozen(f"changes {change.label}")
    jit_cache.watch_surroundings(reads, [(x.place, x.key) for x in changes])
    return result


_WRAPPED = patching.Shared(
    lambda undo: undo.enter_context(patching.replaced(torch.nn.Module, torch_modules.CALL.__name__, _call))
)


def start() -> set[int] | None:
    """To be called when a tensor is made of an array. Gives the ids of the modules that were found on the stack."""
    if (trace := _unwatched_trace()) is None:
        return None
    if trace not in _watched:
        _watched[trace] = set()
        _WRAPPED.__enter__()
        ends = [x for x in _ends.get(threading.get_ident(), ()) if x.alive]
        _ends[threading.get_ident()] = [*ends, weakref.finalize(trace, _WRAPPED.__exit__)]
    return _watched[trace]


def watch_callers() -> None:
    """To be called by an operator in a trace."""
    if (seen := start()) is None:
        return
    for root in [x for x in _running_modules() if id(x) not in seen][-1:]:
        seen.update(map(id, root.modules()))
        tensors = itertools.chain(root.parameters(), root.buffers())
        baked = {id(x): x for x in tensors if not is_traced(x)}
        jit_cache.watch_modules([(x, _settings_of(x)) for x in root.modules()], baked)
