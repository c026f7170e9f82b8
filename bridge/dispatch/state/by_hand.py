"""Watches the modules that a jitted function calls by itself, on tensors that it has made of its arrays.

No call of ours surrounds that code, so its operators are the first sign of it.
"""

from __future__ import annotations

import inspect
import itertools
import traceback
from collections.abc import Iterator

import torch
from torch.utils.weak import WeakIdKeyDictionary

from flaxbridge.base.compat import jax_core, torch_modules
from flaxbridge.dispatch.state import bytecode, jit_cache
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import is_traced

_watched = WeakIdKeyDictionary()


def _running_modules() -> Iterator[torch.nn.Module]:
    """Innermost first, as far as the transformation around them."""
    for frame, _ in traceback.walk_stack(None):
        if str(frame.f_globals.get("__name__")).startswith("jax."):
            return
        if frame.f_code is torch_modules.CALL_CODE:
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


def watch_callers() -> None:
    """To be called by an operator in a trace."""
    if context.scope is not None or context.baked is not None or (trace := jax_core.staging_trace()) is None:
        return
    seen = _watched.setdefault(trace, set())
    for root in [x for x in _running_modules() if id(x) not in seen][-1:]:
        seen.update(map(id, root.modules()))
        tensors = itertools.chain(root.parameters(), root.buffers())
        baked = {id(x): x for x in tensors if not is_traced(x)}
        jit_cache.watch_modules([(x, _settings_of(x)) for x in root.modules()], baked)
