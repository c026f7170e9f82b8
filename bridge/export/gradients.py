"""`torch.export` keeps only the forward pass. Where the module defines its own gradient, that is traced apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch.overrides import TorchFunctionMode

from flaxbridge.base.compat import torch_autograd, torch_compiler, torch_flex, torch_modules
from flaxbridge.export import python_state
from flaxbridge.export.program import Program


class _Watch(TorchFunctionMode):
    found = False

    def note(self) -> None:
        self.found = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            self.found |= func is torch.Tensor.register_hook or torch_autograd.in_custom_forward()
        return func(*args, **(kwargs or {}))


def export(module: torch.nn.Module, *args: Any, **kwargs: Any) -> tuple[Program, Callable[..., Any]]:
    """What `torch.export.export` gives, and that as a function of weights and inputs with torch's gradient."""
    # Dynamo traces the branches of `torch.cond` and its kin, where the mode sees nothing.
    with (
        _Watch() as watch,
        torch_compiler.noting_custom_functions(watch.note),
        torch_flex.CAPTURED_WITH_GRADIENTS,
    ):
        exported = python_state.checked(module, lambda: torch.export.export(module, *args, **kwargs))
    program = Program(exported)

    def with_grad_mode(weights: Any, inputs: Any) -> Any:
        with torch.inference_mode(False), torch.enable_grad():
            return export(module, *args, **kwargs)[1](weights, inputs)

    def own_code(weights: Any, inputs: Any) -> Any:
        with torch_compiler.said_to_be_compiling():
            return program.run(weights, inputs, module=module)

    if not torch.is_grad_enabled():  # Export has recorded none of the module's own `no_grad` blocks.
        return program, _with_gradient_of(with_grad_mode, program)
    hooks = torch_modules.global_hooks(), *map(torch_modules.hook_slots, module.modules())
    is_lost = watch.found or any(any(slots[2:]) for slots in hooks)
    return program, _with_gradient_of(own_code, program) if is_lost else program


def _with_gradient_of(fn: Callable[..., Any], program: Program) -> Callable[..., Any]:
    def backward(given: Sequence[Any], cotangents: Any) -> Any:
        with program.env.override_property(use_flash_attention=False):
            return jax.vjp(fn, *given)[1](cotangents)

    call = jax.custom_vjp(lambda weights, inputs: program(weights, inputs))
    call.defvjp(lambda *given: (program(*given), given), backward)
    return call
