"""Compiled calls of a module's methods, with its state passed in and written back."""

from __future__ import annotations

import functools
from typing import Any

import torch

from flaxbridge.base import trees
from flaxbridge.base.compat import torch_compiler, torch_modules
from flaxbridge.dispatch.state import refusal
from flaxbridge.program import cache
from flaxbridge.program.breaks import Miss
from flaxbridge.program.calls import Call, PythonCall
from flaxbridge.program.children import Children
from flaxbridge.program.compiled import Compiled
from flaxbridge.program.functionalize import ModuleState
from flaxbridge.program.guards import Guard
from flaxbridge.program.program import Program
from flaxbridge.program.repeats import Repeats
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor


def children_of(parent: torch.nn.Module | None, jit_options: dict[str, Any], capture: Any = None) -> Children:
    return Children(parent, functools.partial(CompiledMethods, jit_options=jit_options, capture=capture))


class CompiledMethods:
    """The module's own hooks are not among what is compiled. They run around `forward`, at each call."""

    def __init__(
        self,
        module: torch.nn.Module,
        jit_options: dict[str, Any],
        capture: Any = None,
        *,
        fullgraph: bool = False,
        children: Children | None = None,
        share: float | None = None,
    ) -> None:
        """`capture` turns the function that would be traced into the one that is. The last two are a child's."""
        self.module, self.original = module, {name: id(x) for name, x in vars(module).items()}
        self.carried: set[str] = set()
        self.repeats = Repeats()
        self.children = children or children_of(module, jit_options, capture)
        self.compiled = Compiled(
            self.forward if capture is None else capture(self.forward),
            jit_options=jit_options,
            guard=lambda: Guard(module),
            name_arguments=self._name_arguments,
            fullgraph=fullgraph,
            children=self.children,
            share=share,
        )

    def _name_arguments(self, call: Any, _: Any) -> dict[str, Any]:
        method, tensors, carried, args, kwargs = call
        state = {"a parameter or buffer": tensors, "a tensor attribute": carried}
        return state | cache.by_name(
            self.module if method == "__call__" else getattr(self.module, method), args, kwargs
        )

    @torch_compiler.hidden_from_dynamo
    def __call__(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if context.tracing():
            return self._inline(method, args, kwargs)
        missed: list[Program] = []
        while True:
            try:
                return self._attempt(method, args, kwargs, missed)
            except Miss as miss:
                missed.append(miss.program)

    def _attempt(self, method: str, args: Any, kwargs: Any, missed: list[Program]) -> Any:
        carried: dict[str, Any] = {}
        call: Call | PythonCall
        if not (self.carried or missed or context.observer) and (
            found := self.repeats.find((method, args, kwargs))
        ):
            call, state, given = found
        else:
            if method == "forward" and any(torch_modules.hook_slots(self.module)):
                if torch_modules.has_legacy_backward_hook(self.module) and torch.is_grad_enabled():
                    reason = "a hook from register_backward_hook needs the module's last operator"
                    on_jax = any(isinstance(x, Tensor) for x in trees.flatten((args, kwargs))[0])
                    return PythonCall(reason, self.module.forward, on_jax).run(args, kwargs)
                self._allow_for_hooks()
            state = ModuleState(self.module)
            given = state.tensors()
            carried = {name: getattr(*state.owner_of(name), None) for name in sorted(self.carried)}
            call = self.compiled.prepare((method, given, carried, args, kwargs), {}, missed)
            if missed and isinstance(call, PythonCall):
                self.repeats = Repeats()
            if not self.carried:
                self.repeats.remember(
                    (method, args, kwargs), state, call.program if isinstance(call, Call) else call
                )
        if isinstance(call, PythonCall):
            return call._replace(fn=getattr(self.module, method)).run(args, kwargs)
        result, tensors, attributes = call.run((method, given, carried, args, kwargs), {})
        for name, tensor in tensors.items():
            state.assign(name, tensor)
        for name, value in attributes.items():
            owner, key = state.owner_of(name)
            vars(owner)[key] = value
        return result

    def _allow_for_hooks(self) -> None:
        # A hook may compute a weight anew for each call, as pruning does.
        later = [(name, x) for name, x in vars(self.module).items() if self.original.get(name) != id(x)]
        self.carried |= {name for name, x in later if trees.is_tensor(x) and x.is_floating_point()}

    def _inline(self, method: str, args: Any, kwargs: Any) -> Any:
        try:
            with context.environment:
                run = functools.partial(getattr(self.module, method), *args, **kwargs)
                return refusal.without_effects(run, self.module, arguments=(args, kwargs))
        except (TypeError, AttributeError) as error:
            if trees.flatten((args, kwargs), trees.is_array)[0]:
                error.add_note(
                    "The module was called on JAX arrays. Under JAX's transformations, use its pure form: "
                    "`params, buffers = jm.jax_state()`, then `out, buffers = jm.jax_call(params, buffers, x)`."
                )
            raise

    def forward(self, method: str, tensors: Any, carried: dict[str, Any], args: Any, kwargs: Any) -> Any:
        state = ModuleState(self.module)
        with state.replaced(tensors) as changes:
            for name, value in carried.items():
                owner, key = state.owner_of(name)
                vars(owner)[key] = value
            result = getattr(self.module, method)(*args, **kwargs)
        changes.check_ties()
        self.carried |= changes.carried  # From the next call on, they are inputs like the buffers.
        return result, changes.tensors, changes.attributes
