"""Repeats a compiled module's call without taking its state apart again.

Describing hundreds of parameters one by one costs twenty times what running a small program does. So the state
is described once, and later calls only prove that it has not changed.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from flaxbridge.base.compat import torch_autograd, torch_modes, torch_modules
from flaxbridge.dispatch.state.snapshots import Snapshot, identical, signature, watch_tensors
from flaxbridge.program import cache, compiled, trace
from flaxbridge.program.calls import Call, PythonCall
from flaxbridge.program.functionalize import ModuleState
from flaxbridge.program.program import Program


def _slots_of(state: ModuleState) -> list[dict[str, Any]]:
    return [slots for module in state.modules.values() for slots in torch_modules.module_slots(module)]


class _Held:
    """The tensors that a module holds."""

    def __init__(self, state: ModuleState) -> None:
        self.state, self.named = state, state.tensors()
        self.tensors: list[Any] = list(self.named.values())
        self.ids = frozenset(map(id, self.tensors))
        # One for each device, which is all that choosing the call's device needs.
        self.examples = list({(type(t), t.device, not t.dim()): t for t in self.tensors}.values())
        self.devices: dict[Hashable, torch.device | None] = {}
        self.slot_dicts = _slots_of(state)
        self.slots = Snapshot(self.slot_dicts)

    def is_of(self, state: ModuleState) -> bool:
        same = list(state.modules) == list(self.state.modules) and identical(
            _slots_of(state), self.slot_dicts
        )
        return same and self.slots.holds()


class _Known(NamedTuple):
    program: Program | PythonCall
    operands: Any


class Repeats:
    """A short cut to the cached programs that a module's present tensors have run, by their other arguments."""

    def __init__(self) -> None:
        self._state: tuple[_Held | None, dict[Hashable, list[_Known]]] = None, {}

    def _key(self, held: _Held, call: Any) -> tuple[Hashable, list[Any], torch.device | None]:
        """The key is None if one of the module's tensors is also an argument, or if they are on several devices."""
        method, args, kwargs = call
        if (
            len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor)
        ):  # The usual call needs no walk.
            inputs, spec, pattern = list(args), None, method
        else:
            inputs, spec, pattern = compiled.take_apart(call)
        if not held.ids.isdisjoint(map(id, inputs)):
            return None, inputs, None
        if (kinds := tuple(map(signature, inputs))) not in held.devices:
            if len(held.devices) >= cache.MAX_KEYS:
                held.devices.clear()
            try:
                held.devices[kinds] = trace.device_for([*held.examples, *inputs])
            except trace.SeveralDevices:
                return None, inputs, None
        device = held.devices[kinds]
        return (spec, pattern, kinds, cache.settings(device, is_torch_code=True)), inputs, device

    def find(self, call: Any) -> tuple[Call | PythonCall, ModuleState, dict[str, torch.Tensor]] | None:
        """The call ready to run, with the module's state and tensors, if all is as for an earlier one."""
        held, programs = self._state
        if held is None or torch_autograd.needs_transformable_function() or not held.slots.holds():
            return None
        if torch_modes.other_modes():
            return None
        with torch_modes.no_torch_functions():
            key, inputs, device = self._key(held, call)
            for program, operands in programs.get(key, ()):
                if (guard := program.guard) and guard.change() is None and (known := operands()) is not None:
                    if isinstance(program, PythonCall):
                        return program, held.state, held.named
                    guard.served = True
                    ready = Call(program, held.tensors + inputs + guard.lifted + guard.numbers, device, known)
                    return ready, held.state, held.named
        return None

    def remember(self, call: Any, state: ModuleState, program: Program | PythonCall) -> None:
        # Until the program has run, an object among the arguments may hold the trace's tensors.
        if getattr(program, "changes_arguments", False) or torch_autograd.needs_transformable_function():
            return
        with torch_modes.no_torch_functions():
            guard, (held, programs) = program.guard, self._state
            # A scripted module keeps its tensors in C++, where no snapshot reaches.
            scripted = any(isinstance(module, torch.jit.ScriptModule) for module in state.modules.values())
            if scripted or not guard or guard.side_effect is not None:
                return
            if held is None or not held.is_of(state) or len(programs) >= cache.MAX_KEYS:
                held, programs = self._state = _Held(state), {}
            if (key := self._key(held, call)[0]) is not None:
                others = [known for known in programs.get(key, ()) if known.program is not program]
                programs[key] = [
                    _Known(program, watch_tensors(held.tensors)),
                    *others[: cache.MAX_VARIANTS - 1],
                ]
