"""Watches a trace: leads the search from each line that runs, and notes how the code uses what it names."""

from __future__ import annotations

import collections
import contextlib
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any

import jax
import torch

from flaxbridge.base.compat import jax_core, torch_modules
from flaxbridge.dispatch.state import bytecode, lines, lru_caches, outside, places
from flaxbridge.dispatch.state.identities import Identities
from flaxbridge.dispatch.state.places import Place
from flaxbridge.dispatch.state.search import Search
from flaxbridge.tensor.context import context, next_serial

_WITH_RULES = jax.custom_vjp, jax.custom_jvp
_SEEDING = {"manual_seed", "manual_seed_all", "seed_all"}


class NeedsPython(BaseException):
    """Ends a trace before a line does what only Python can, and what could not be undone."""


class Reads(Search):
    def __init__(self, *, stops: bool = False, exact: bool = False, handles_effects: bool = True) -> None:
        """With `stops`, `NeedsPython` is raised. With `exact`, `note` is told what is read of modules."""
        super().__init__(exact=exact)
        self.handles_effects = handles_effects
        """Whoever watches also repeats or refuses what torch code changes."""
        self.stops, self.seeds, self.serial = stops, False, next_serial()
        self.uses: dict[str, set[bytecode.Use]] = collections.defaultdict(set)
        self.assigned: set[tuple[Place, str]] = set()
        """The attributes of modules that were assigned before they were read."""
        self.restored: set[tuple[Place, str]] = set()
        """Those that got traced tensors, and have their old values back."""
        self.dropped: list[tuple[torch.nn.Module, str, Any]] = []
        """Those of them whose tensors no result of the call has."""
        self.reflected = False
        """It may have assigned attributes that it does not name."""
        self.recomputed: set[Any] = set()
        """The storages that were made or written inside a checkpoint."""
        self.traces: list[Any] = list(jax_core.staging_traces())
        """Those whose code runs once in a call, unlike a loop's body, a branch or a backward pass."""
        self.inner: set[bytecode.Line] = set()
        """The lines that ran in any other."""
        self.identities = Identities()
        self._ran: set[tuple[bytecode.Line, int]] = set()
        self._whole: set[int] = set()
        self._made: dict[int, Any] = {}
        self._line = bytecode.Line()

    @contextlib.contextmanager
    def watching(self, *roots: Any) -> Iterator[None]:
        for outer in lines.listeners():
            outer.traces += self.traces[:1]
        for root in (*roots, torch.Tensor):
            self.visit(root)
        for hooks in torch_modules.global_hooks():
            self.visit(hooks, label="a global hook")
        if self.stops and self.reason is not None:
            raise NeedsPython
        with lru_caches.left_clean(self.caches), lines.reported_to(self):
            yield

    @property
    def reason(self) -> str | None:
        return self.act and self.act.what

    def meets(self, act: outside.Act, frame: types.FrameType | None = None) -> None:
        super().meets(act, frame)
        self.seeds |= act is outside.SEEDS
        if self.stops and self in lines.listeners():
            raise NeedsPython

    def before_line(self, line: bytecode.Line, frame: types.FrameType) -> None:
        self._line, region = line, None if self.stops else context.region
        if any(
            x not in self.traces and not (region and x is region.trace) for x in jax_core.staging_traces()
        ):
            self.inner.add(line)
        self._use_running(frame.f_code)
        self._use_line(line, frame.f_globals)
        self.identities.before_line(line, frame)
        if line.names & {"cond", "while_loop"} and torch.compiler.is_exporting():
            self._use_unrun(frame)
        if line.reflective:
            self.reflected |= bool(
                (line.globals | line.names) & {"setattr", "__dict__", "__setattr__", "vars"}
            )
            keys = set(map(id, frame.f_locals.values())) & self.seen.keys()
            for name in (*frame.f_code.co_names, *frame.f_code.co_freevars):
                keys |= self.by_name.get(name, set())
            for key in keys - self._whole:
                self._whole.add(key)
                self._reflect_on(key)

    def _use_line(self, line: bytecode.Line, table: dict[str, Any]) -> None:
        if (key := (line, id(table))) not in self._ran:
            self._ran.add(key)
            for name, use in line.uses:
                self.uses[name].add(use)
            if line.names & _SEEDING:
                self.meets(outside.SEEDS)
            if "retain_grad" in line.names or ("set_rng_state" in line.names and self.stops):
                self.meets(outside.Act("calls retain_grad or set_rng_state", "traced"))
            self._use_globals(table, line.globals)
            for name in line.imports:
                self.visit(sys.modules.get(name))
            self._add_names(line.names)

    def _use_unrun(self, frame: types.FrameType) -> None:
        """Dynamo reads the bodies of control flow without running them, so any function in reach may count."""
        pending, done = [(frame.f_code, frame.f_globals)], set[int]()
        while pending:
            code, table = pending.pop()
            for line in bytecode.all_lines(code):
                self._use_line(line, table)
            found: Any = (self.seen.get(key) for key in self.places.keys() - done)
            pending += [(x.__code__, x.__globals__) for x in found if type(x) is types.FunctionType]
            done |= self.places.keys()

    def _look_inside(self, x: Any, cls: type, label: str) -> None:
        """JAX runs a custom derivative's rules after the trace, so all their lines count."""
        super()._look_inside(x, cls, label)
        rules = [vars(x).get(name) for name in ("fwd", "bwd", "jvp")] if cls in _WITH_RULES else []
        for rule in (x for x in rules if type(x) is types.FunctionType and not lines.is_installed(x)):
            for line in bytecode.all_lines(rule.__code__):
                self._use_globals(rule.__globals__, line.globals - {"print"})
                self._add_names(line.names)
                for name, use in line.uses:
                    self.uses[name].add(use)

    def only_uses(self, place: Place, use: str, inner: tuple[Place, ...] = ()) -> bool:
        """Whether the code reached the container only by names that it used in no other way."""

        def is_only_use(holder: Place | None, key: Any) -> bool:
            if holder is None or holder in inner:
                return False
            if holder.kind is places.ITEMS and use == "append":
                return self.only_uses(holder, "append to item")
            if holder.kind is places.ITEMS and use == "item":
                return self.uses.get(key, set()) <= {use} and self.only_uses(holder, use, (*inner, place))
            is_name = holder.kind.fill is None and holder.names is not None
            return is_name and self.uses[key] - {"store"} == {use}

        edges = self.edges[id(place.owner)].values()
        is_plain = type(place.owner) in (list, dict, collections.OrderedDict, collections.defaultdict)
        return is_plain and bool(edges) and all(itertools.starmap(is_only_use, edges))

    def note(self, module: torch.nn.Module, name: str, assigns: bool = False) -> None:
        """Called before an attribute of a module is read or assigned."""
        if id(module) not in self.seen:  # A compiled module has its model's attributes.
            module = self.modules.get(id(places.namespace(module)), module)
        if id(module) not in self.seen:
            if id(module) in self._made or "_modules" not in places.namespace(module):
                self._made[id(module)] = module  # The code is constructing it, as it would at each call.
                return
            self.visit(module)
        if not self.places[id(module)]:  # The search that has found it was ended early.
            return
        place: Any = self.places[id(module)][0]
        # The library's code, and `getattr`, use attributes that the user's line does not name.
        if not any(used == name and use != "load" for used, use in self._line.uses):
            self.uses[name].add("store" if assigns else "load")
        keys = place.before.keys() if name in ("__dict__", "__getstate__") else {name}
        for key in keys - place.names - torch_modules.NOT_ATTRIBUTES:
            if not key.startswith("__"):
                place.names.add(key)
                self._add_names(set() if key in place.before else {key})
                self.assigned.add((place, key)) if assigns else self.visit(place.before.get(key), place, key)
