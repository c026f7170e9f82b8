"""Code that runs while Dynamo traces. Importing this imports Dynamo."""

from __future__ import annotations

import functools
import operator
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import GlobalSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._subclasses.fake_tensor import FakeTensor

_last = threading.local()


def _example(variable: Any) -> Any:
    variable = variable.realize()
    if variable.is_tensor():
        fake = variable.as_proxy().node.meta["example_value"]
        if type(fake) is not FakeTensor or fake.layout != torch.strided or fake.is_meta:
            raise NotImplementedError("Only plain tensors are taken.")
        shape = [operator.index(size) for size in fake.shape]  # This fixes a symbolic size.
        example = torch.empty((), dtype=fake.dtype, device=fake.device).expand(shape)
        return example.requires_grad_(fake.requires_grad)
    if isinstance(variable, variables.SymNodeVariable):
        return variable.evaluate_expr()
    if isinstance(variable, variables.UnspecializedNNModuleVariable):
        _last.modules[id(variable.value)] = variable
        return variable.value
    if isinstance(variable, variables.ListVariable | variables.TupleVariable):
        return (list if isinstance(variable, variables.ListVariable) else tuple)(
            map(_example, variable.items)
        )
    value = variable.as_python_constant()
    if variable.source is not None and isinstance(value, types.FunctionType | functools.partial):
        # Dynamo guards only its code, and not what it closes over.
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
    return value


def _constant(translator: Any, value: Any) -> Any:
    if type(value) is tuple:
        return variables.TupleVariable([_constant(translator, x) for x in value])
    if variables.ConstantVariable.is_literal(value) or any(value is x for x in (tuple, list, dict)):
        return variables.VariableTracker.build(translator, value)
    # Dynamo can use a class or an object only if it knows where to find it.
    name = translator.output.install_global_by_id("__flaxbridge", value)
    return variables.VariableTracker.build(translator, value, GlobalSource(name))


def _evaluate(context: Any) -> None:
    fn, args, results = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
        for name in ("fn", "args", "results")
    )
    _last.modules = {}
    try:
        result = _example(fn)(*_example(args))
    except Exception as error:  # noqa: BLE001  # After the break the code runs as Python, and raises for itself.
        context.graph_break(f"flaxbridge can't put this call in the graph. {type(error).__name__}: {error}")
    finally:
        _last.modules = {}
    results.items.append(_constant(InstructionTranslator.current_tx(), result))


def while_tracing(fn: Callable[..., Any], *args: Any) -> Any:
    """Has Dynamo run `fn` once, and take the result for a constant. An error is a graph break.

    `fn` gets modules and constants as they are, and for a tensor one of its shape, dtype and device without values.
    """
    results: list[Any] = []
    comptime(_evaluate)
    return results[0]


def guard(module: torch.nn.Module, holds: Callable[[Any], bool], text: str) -> None:
    """In such a function, for a module that it got: the graph serves only while `holds` for the module in its place."""

    def install(builder: Any, guard: Any) -> None:
        # At the root, since Dynamo skips a module's own guards while its dicts are unchanged.
        names = _get_closure_vars() | {"___holds": holds}
        builder.add_python_lambda_leaf_guard_to_root([f"___holds({builder.arg_ref(guard)})"], [text], names)

    install_guard(_last.modules[id(module)].source.make_guard(install))


def has_changed(objects: Iterable[Any]) -> bool:
    """Whether the traced code has changed any of these, which happens for real only after the graph has run."""
    effects = InstructionTranslator.current_tx().output.side_effects
    return any(x in effects and effects.is_modified(effects[x]) for x in objects)


def is_faking() -> bool:
    """Whether tensors have no values, as when Dynamo or AOTAutograd runs a graph."""
    return torch._guards.active_fake_mode() is not None
