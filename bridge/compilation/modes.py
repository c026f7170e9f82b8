"""The choice among the three ways to capture torch code."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from flaxbridge.compilation import dynamo
from flaxbridge.compilation.exported import through_export
from flaxbridge.generation import request
from flaxbridge.interop import passing
from flaxbridge.interop.jittable import JittableModule, unwrapped
from flaxbridge.interop.transforms import compile_function, compiler_options
from flaxbridge.program.methods import CompiledMethods

_MODES = ("jax", "dynamo", "export")


@dataclasses.dataclass
class CompileOptions:
    methods_to_compile: list[str] = dataclasses.field(default_factory=lambda: ["forward"])
    """The methods that a compiled module offers. Calling the module is compiled in any case."""
    jax_jit_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Options for `jax.jit`. Donation and shardings apply only to a function, and not in mode "dynamo"."""
    mode: str = "jax"
    """"jax" traces the code, "export" its `torch.export` graph, and "dynamo" each graph that Dynamo finds."""
    fullgraph: bool = False
    """Each call is one program and never runs as Python. A break raises `TracedValueError` at its line."""


def compile(fn: Any, options: CompileOptions | None = None) -> Any:
    """A function or module that runs as XLA programs, with torch's results, gradients and in-place writes.

    A module comes back as a `JittableModule`: an instance of its class that shares all its attributes.

    Example:
        fast = compile(model)
        fast = compile(model, CompileOptions(fullgraph=True))  # refuses to branch on its data
    """
    options = CompileOptions() if options is None else options
    if not isinstance(options, CompileOptions):
        raise TypeError(f"compile's options are a CompileOptions(mode=...), not {options!r}.")
    if options.mode not in _MODES:
        raise ValueError(
            f"CompileOptions.mode is one of {', '.join(map(repr, _MODES))}, not {options.mode!r}."
        )
    if isinstance(fn, torch.nn.Module):
        return _compile_module(unwrapped(fn), options)
    if not callable(fn):
        raise TypeError(f"compile takes a function or a torch.nn.Module, not {type(fn).__name__}.")
    if options.mode == "dynamo" and not options.fullgraph:  # With no breaks, Dynamo has nothing to add.
        return dynamo.compile_function(fn, compiler_options(options.jax_jit_kwargs))
    captured = through_export(fn) if options.mode == "export" else fn
    return compile_function(captured, options.jax_jit_kwargs, fullgraph=options.fullgraph)


def _compile_module(module: torch.nn.Module, options: CompileOptions) -> JittableModule:
    compiled, names = JittableModule(module, options.jax_jit_kwargs), options.methods_to_compile
    jit_options = compiler_options(options.jax_jit_kwargs)
    link = compiled._flaxbridge_compiled
    link.maker, link.options = compile, options
    if options.mode == "dynamo" and not options.fullgraph:
        link.calls = dynamo.DynamoMethods(module, jit_options)
    elif options.mode == "export" or options.fullgraph:
        capture = through_export if options.mode == "export" else None
        link.calls = CompiledMethods(module, jit_options, capture, fullgraph=options.fullgraph)
    if hasattr(module, "params"):  # The module's own methods may read it.
        passing.leave_to_model(compiled, "params")
    if hasattr(type(module), "generate") and request.is_served(module):
        passing.leave_to_model(compiled, "generate", request.compiled_method(module))
    for name in [names] if isinstance(names, str) else names:
        compiled.make_jitted(name)
    return compiled


compile.__module__ = CompileOptions.__module__ = "flaxbridge"  # For pickles.
