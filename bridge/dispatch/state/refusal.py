"""Under the user's own `jax.jit`, Python runs once for all calls. Code that needs it at each call is refused."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

from flaxbridge.base import dtypes, errors, trees
from flaxbridge.base.compat import jax_core
from flaxbridge.dispatch import randomness
from flaxbridge.dispatch.state import jit_cache, lines
from flaxbridge.dispatch.state.effects import Change, Effects, depends_on_inputs
from flaxbridge.dispatch.state.outside import Act
from flaxbridge.dispatch.state.reads import Reads
from flaxbridge.tensor.tensor import Tensor, array_of

T = TypeVar("T")


def frozen(what: str, where: str = "Under your own jax.jit, scan or remat") -> errors.StateError:
    return errors.StateError(
        f"The traced code {what.removesuffix('.')}\n{where}, its Python code does not run at each call, so that "
        "would be frozen or lost. Keep state in buffers, return what you collect, and draw with torch's functions "
        "and no seed. Or compile with flaxbridge.compile, which runs such code as torch does."
    )


def _arrays(tree: Any) -> list[Any]:
    return [x._view.storage.value if isinstance(x, Tensor) else x for x in trees.flatten(tree)[0]]


def _watched(run: Callable[[], T], roots: tuple[Any, ...], arguments: Any) -> tuple[T, Effects, Act | None]:
    """The last result is something that the code did, and that a second run must vouch for."""
    reads = Reads()
    reads.visit_arguments(trees.flatten(arguments)[1])
    with reads.watching(*roots), jit_cache.reading() as used:
        result = run()
    effects = Effects(reads)
    # An attribute that the call assigns and reads back is its own business.
    local = (x for x in effects.changes if x.undone and reads.uses[x.key] != {"store"})
    for change in [x for x in local if depends_on_inputs(x.value)]:
        module = reads.modules.get(id(change.place.owner))
        # Unless the next call would find there what this one was given.
        was_read = id(module) in used and change.key in used[id(module)][1]
        if not (was_read and jax_core.is_computed_from(_arrays(change.value), _arrays(arguments))):
            effects.changes.remove(change)
    kept = [x.label for x in effects.changes if depends_on_inputs(x.value)]
    act = Act(f"keeps a tensor in {kept[0]}") if kept else reads.act
    if act is not None and act.under_jit == "raises":
        effects.undo()
        raise frozen(act.what)
    jit_cache.watch_surroundings(reads, [(x.place, x.key) for x in effects.changes])
    return result, effects, act if act and act.under_jit != "traced" else None


def _is_note(change: Change) -> bool:
    """Like a print, a note in a list that the code doesn't read is how JAX's users look at a trace."""
    return change.how == "extend" and not trees.flatten(change.value)[0]


def _steps_of(x: Any, known: dict[int, Hashable]) -> Hashable:
    """Of a jaxpr or a parameter. A jaxpr's own text also shows which inner ones JAX's caches have shared."""
    if isinstance(x, tuple | list):
        return tuple(_steps_of(part, known) for part in x)
    if not hasattr(x, "eqns"):
        return re.sub(r"0x\w+", "", str(x))
    if id(x) not in known:
        jaxpr = getattr(x, "jaxpr", x)
        made = itertools.chain(jaxpr.constvars, jaxpr.invars, *(step.outvars for step in jaxpr.eqns))
        names = {id(var): f"{i}: {var.aval}" for i, var in enumerate(made)}
        rows = [(step.primitive.name, step.invars, [*step.params.items()]) for step in jaxpr.eqns]
        known[id(x)] = tuple(
            (name, *[names.get(id(var)) or repr(var.val) for var in given], _steps_of(params, known))
            for name, given, params in (*rows, ("", jaxpr.outvars, ()))
        )
    return known[id(x)]


def outline(closed: Any) -> Hashable:
    """Equal for two traces that compute the same."""
    jaxpr, is_used = jax_core.without_unused_inputs(closed.jaxpr)
    used = [
        x
        for x in itertools.compress(closed.consts, is_used)
        if not (isinstance(x, jax.core.Tracer) or dtypes.is_key(x))
    ]
    return _steps_of(jaxpr, {}), tuple(np.asarray(x).tobytes() for x in used)


def without_effects(run: Callable[[], T], *roots: Any, arguments: Any = ()) -> T:
    """`run()`, which calls the `roots`. It may set things up once, if its program doesn't show that."""
    if any(x.handles_effects for x in lines.listeners()) or jax_core.staging_trace() is None:
        return run()
    jit_cache.start()
    result, effects, doubt = _watched(run, roots, arguments)
    if doubt is None and all(map(_is_note, effects.changes)):
        return result
    found: list[Effects] = []
    doubts: list[Act | None] = []

    def again() -> list[Any]:
        with randomness.rewound(), randomness.continued():
            result, effects, doubt = _watched(run, roots, arguments)
        found.append(effects)
        doubts.append(doubt)
        return [array_of(x) if trees.is_tensor(x) else x for x in trees.flatten(result)[0]]

    def program() -> Hashable:
        return outline(jax.make_jaxpr(lambda: again())())

    # Two more runs tell set-up from what every call does.
    effects.undo()
    try:
        first = program()
        for change in (x for x in found[0].changes if x.undone):
            change.undone = False
            change.apply(change.value)
        try:
            differs, doubt = program() != first, doubts[1]
        except errors.StateError:
            raise
        except Exception as error:
            raise frozen("changes what it reads, and fails when it runs again") from error
        if doubt is not None and (differs or doubt.under_jit == "once"):
            raise frozen(doubt.what)
        if differs or found[1].moving() or any(x.how != "put" and not _is_note(x) for x in found[1].changes):
            raise frozen(
                next(
                    (f"changes {x.label}" for x in found[1].changes + effects.changes), "differs between runs"
                )
            )
        # Set-up that holds tensors of this trace can't stay.
        if not any(trees.flatten(x.value)[0] for x in effects.changes):
            found.clear()
    finally:
        for trial in reversed(found):
            trial.undo()
    return result
