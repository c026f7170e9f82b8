"""`torch.export` builds Python's state into its program. A module whose results move with that state is refused."""

from __future__ import annotations

from collections.abc import Callable

import torch

from flaxbridge.dispatch.state.effects import Effects
from flaxbridge.dispatch.state.reads import Reads
from flaxbridge.export.interpreter import ExportError


def checked(
    module: torch.nn.Module, export: Callable[[], torch.export.ExportedProgram]
) -> torch.export.ExportedProgram:
    """`export()`. Code may count its calls or draw a number, as long as its program does not show that."""
    reads, effects = Reads(handles_effects=False), list[Effects]()
    # When it ends, torch puts the module's attributes back.
    with module.register_forward_hook(lambda *_: effects.append(Effects(reads))), reads.watching(module):
        first = export()
    changes = [x for found in effects[-1:] for x in found.changes if x.counts_or_draws(reads)]
    if not changes:
        return first
    for change in changes:
        change.apply(change.value)
    try:
        second = export()
    finally:
        for change in changes:
            change.undo()
    if _outline(first) != _outline(second):
        raise ExportError(
            f"The module changes {changes[0].label} and depends on it, so an exported program would keep one value "
            "for ever. Keep state in a buffer, or pass the value as an input."
        )
    return first


def _outline(program: torch.export.ExportedProgram) -> tuple[str, str]:
    constants = [x.tolist() for x in program.constants.values() if isinstance(x, torch.Tensor)]
    return program.graph_module.code, repr(constants)
