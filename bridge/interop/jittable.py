"""A torch module as a compiled torch module, and as a pure JAX function."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import torch

from flaxbridge.base import arrays, errors, trees
from flaxbridge.base.compat import torch_modules
from flaxbridge.dispatch import calls
from flaxbridge.dispatch.environment import Environment
from flaxbridge.dispatch.state import jit_cache, namespaces, refusal
from flaxbridge.interop import passing, transforms
from flaxbridge.interop.pure import Arrays, call_purely, takes
from flaxbridge.program import weight_aliases
from flaxbridge.program.compiled import Input
from flaxbridge.program.functionalize import Method, ModuleState, bound
from flaxbridge.program.methods import CompiledMethods
from flaxbridge.tensor import checks, values
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, copy_kind, copy_to_array, for_jax, is_traced


class _Buffers(dict[str, torch.Tensor]):
    """A dict that can also be called, as torch and its users call `module.buffers()`."""

    module: torch.nn.Module

    def __call__(self, recurse: bool = True) -> Iterator[torch.Tensor]:
        return torch.nn.Module.buffers(self.module, recurse)


@functools.cache
def _register_buffers_as_pytree() -> None:
    def flatten(buffers: Any) -> Any:
        return [(jax.tree_util.DictKey(name), tensor) for name, tensor in buffers.items()], tuple(buffers)

    def unflatten(names: Any, leaves: Any) -> Any:
        return dict(zip(names, leaves, strict=True))

    jax.tree_util.register_pytree_with_keys(_Buffers, flatten, unflatten)


@dataclasses.dataclass
class Link:
    """What a `JittableModule` has besides its model's attributes."""

    model: torch.nn.Module
    calls: Callable[..., Any]
    maker: Callable[..., Any]
    options: Any
    """`maker(model, options)`, a public call, makes the object again."""
    methods: list[str] = dataclasses.field(default_factory=list)
    """The compiled ones besides `forward`."""
    assigned: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What was set in place of a compiled method."""


class JittableModule(torch.nn.Module):
    """A torch module, compiled by JAX, that also offers its forward pass as a pure JAX function.

    The module may be on the CPU, on CUDA or on "jax". The result is an instance of the module's class too, and
    the two share all attributes, so what is set on one is set on the other.

    Args:
        m: the module.
        extra_jit_args: options for `jax.jit`, such as `compiler_options`.
        dedup_parameters: must be True; tied weights always stay tied.

    Example:
        jm = JittableModule(model)
        jm(x).sum().backward()                      # compiled, with .grad on the model's parameters
        params, buffers = jm.jax_state()
        out, buffers = jm.jax_call(params, buffers, x_array, rng=key)
    """

    __module__ = "flaxbridge.interop"  # For pickles.
    _flaxbridge_compiled: Link

    def __init_subclass__(cls) -> None:
        """Keeps the model's class from taking ours for a new model, which it might register or check."""

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        if cls is not JittableModule or not (args or kwargs):
            return super().__new__(cls)
        link = _link(*args, **kwargs)
        return passing.instance(cls, link, namespaces.shared_namespace(link.model))

    def __init__(
        self, m: torch.nn.Module, extra_jit_args: dict[str, Any] | None = None, dedup_parameters: bool = True
    ) -> None:
        """Only a subclass gets here. It may have layers of its own, so it holds the module as a child."""
        super().__init__()
        self._flaxbridge_compiled = _link(m, extra_jit_args, dedup_parameters)
        self._model: torch.nn.Module = self._flaxbridge_compiled.model
        self.training = m.training

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._flaxbridge_compiled.calls("__call__", *args, **kwargs)

    def make_jitted(self, key: str) -> None:
        """Compiles the module's method `key` like `forward`, for calls through this object."""
        link = self._flaxbridge_compiled
        getattr(link.model, key)
        link.methods += [key] * (key not in ("forward", *link.methods))
        if passing.is_instance(self):
            passing.compile_method(self, key)

    def jittable_call(self, method_name: str, /, *args: Any, **kwargs: Any) -> Any:
        """A compiled call of any of the module's methods."""
        return self._flaxbridge_compiled.calls(method_name, *args, **kwargs)

    def _assign_state(self, tensors: Mapping[str, Any]) -> None:
        state = ModuleState(self._flaxbridge_compiled.model)
        with context.environment:
            for key, tensor in state.checked(tensors).items():
                state.entries[key].tensor.data = tensor

    # These are for a wrapper: a subclass, or what an old pickle holds.

    def _delegates(self, name: str) -> bool:
        link = vars(self).get("_flaxbridge_compiled")
        own = name.startswith("_") or hasattr(type(self), name) or name in vars(self)
        return link is not None and not own and hasattr(link.model, name)

    def __getattr__(self, name: str) -> Any:
        if not self._delegates(name):
            return super().__getattr__(name)
        link = self._flaxbridge_compiled
        return functools.partial(link.calls, name) if name in link.methods else getattr(link.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("params", "buffers"):
            self._assign_state(value)
        elif self._delegates(name):
            setattr(self._flaxbridge_compiled.model, name, value)
        else:
            super().__setattr__(name, value)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """With the module's own names, so that it loads with and without compiling."""
        saved = self._model.state_dict(*args, **kwargs)
        for name, child in self.named_children():
            if child is not self._model:
                options: dict[str, Any] = kwargs | {
                    "destination": saved,
                    "prefix": f"{kwargs.get('prefix', '')}{name}.",
                }
                child.state_dict(**options)
        self._save_to_state_dict(saved, kwargs.get("prefix", ""), kwargs.get("keep_vars", False))
        return saved

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        own = {*dict(self.named_children()), *itertools.chain(*torch_modules.module_slots(self))}
        for name in [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]:
            if name.partition(".")[0] not in own:
                state_dict[f"{prefix}_model.{name}"] = state_dict.pop(prefix + name)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        link = self._flaxbridge_compiled
        return super().__getstate__() | {"_flaxbridge_compiled": (link.maker, link.options, link.methods)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_flaxbridge_compiled" not in state:
            state = state.pop("_calls").upgraded(
                state
            )  # `base.moved` has read the old object as an upgrader.
        super().__setstate__(state)
        maker, options, methods = state["_flaxbridge_compiled"]
        self._flaxbridge_compiled = maker(self._model, options)._flaxbridge_compiled
        self._flaxbridge_compiled.methods = list(methods)

    @property
    def params(self) -> dict[str, torch.Tensor]:
        """A new dict of the trainable parameters under torch's names, a tied weight once."""
        return ModuleState(self._flaxbridge_compiled.model).tensors(trainable=True)

    @property
    def buffers(self) -> _Buffers:  # type: ignore[override]
        """A new dict of the buffers and the frozen parameters. Called, it is `nn.Module.buffers`."""
        _register_buffers_as_pytree()
        found = _Buffers(ModuleState(self._flaxbridge_compiled.model).tensors(trainable=False))
        found.module = self
        return found

    def functional_call(
        self, method_or_name: Method, params: Any, buffers: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Calls a method with these tensors in place of the module's own; missing ones come from the module.

        The method is a name, or a function that takes the module first.
        A lone tuple is taken as the argument list. Buffers are updated in place, and in the `buffers` dict
        if the module assigns new ones.
        """
        if len(args) == 1 and type(args[0]) is tuple:
            args = args[0]
        state = ModuleState(self._flaxbridge_compiled.model)
        given = state.checked(params, buffers, shapes=False)
        given = trees.map_leaves(calls.wrap_argument, given, calls.is_argument)
        # Under JAX they are the module's own tensors, of which a training step has only the values.
        is_for_jax = context.scope is not None and context.call_device() is None
        traced = {name: x for name, x in given.items() if is_for_jax and is_traced(x)}
        for name, tensor in traced.items():
            copy_kind(state.entries[name].tensor, tensor)
        watching = jit_cache.watching(state.module) if context.scope is None else contextlib.nullcontext()

        def run() -> tuple[Any, Any]:
            inputs = {name: Input(x) for name, x in traced.items()}
            with state.replaced(given) as changes, weight_aliases.followed(state.tensors(), traced):
                result = bound(state.module, method_or_name)(*args, **kwargs)
            changing = [name for name, x in inputs.items() if x.tensor.requires_grad or x.was_written()]
            weight_aliases.refuse_shared(state.tensors(), changing)
            return result, changes

        with context.environment, watching:
            result, changes = refusal.without_effects(
                run, state.module, method_or_name, arguments=(args, kwargs)
            )
        changes.check_pure()
        for name, tensor in changes.tensors.items():
            if name in given:
                (params if name in params else buffers)[name] = tensor
                for scope in context.scopes():
                    scope.assigned.add(name)
            elif context.tracing():
                raise errors.outside_write()
            else:
                state.assign(name, tensor)
        return result

    def jax_state(self) -> tuple[Arrays, Arrays]:
        """Copies of `params` and `buffers` as dicts of arrays, which may be donated to a jitted step."""
        state = ModuleState(self._flaxbridge_compiled.model)
        return _copies(state.tensors(trainable=True)), _copies(state.tensors(trainable=False))

    def jax_call(
        self,
        params: Mapping[str, Any],
        buffers: Mapping[str, Any],
        *args: Any,
        rng: Any = None,
        training: bool | None = None,
        method: Method = "forward",
        **kwargs: Any,
    ) -> tuple[Any, Arrays]:
        """The module as a pure JAX function: gives its output, and the buffers after the call.

        Args:
            params, buffers: dicts of arrays, as from `jax_state`. Missing entries come from the module.
            rng: the key for dropout and other draws. Under `jax.jit`, a draw without one raises.
            training: a static flag; None follows the module's own modes.
        """
        if "deterministic" in kwargs and not takes(self._flaxbridge_compiled.model, method, "deterministic"):
            raise TypeError(
                f"{type(self._flaxbridge_compiled.model).__name__} has no use for deterministic=. Set its mode "
                "with training=."
            )
        with calls.torch_scope(key=rng):
            result, written = call_purely(
                self._flaxbridge_compiled.model, (params, buffers), method, training, args, kwargs
            )
            if lost := [name for name in written if name in params]:
                raise errors.StateError(
                    f"The module writes to {', '.join(lost)}, but jax_call returns only buffers. "
                    "Pass what it writes among the buffers."
                )
            result, written = checks.leaving((result, written))
            return result, {**for_jax(dict(buffers)), **written}

    def load_jax_state(self, params: Mapping[str, Any], buffers: Mapping[str, Any] | None = None) -> None:
        """Copies arrays into the module's tensors, in place. If any doesn't fit, nothing changes."""
        state = ModuleState(self._flaxbridge_compiled.model)
        given = state.checked(params, buffers or {})
        sources = {name: _as_source(value, state.entries[name].tensor) for name, value in given.items()}
        with torch.no_grad():
            for name, source in sources.items():
                state.entries[name].tensor.copy_(source)


def unwrapped(module: Any) -> Any:
    """The model that a `JittableModule` stands for. A subclass is a model of its own, so it stays as it is."""
    stands_for_one = type(module) is JittableModule or passing.is_instance(module)
    return module._flaxbridge_compiled.model if stands_for_one else module


def _link(m: Any, extra_jit_args: dict[str, Any] | None = None, dedup_parameters: bool = True) -> Link:
    if not isinstance(m, torch.nn.Module):
        raise TypeError(
            f"JittableModule takes a torch.nn.Module, not {type(m).__name__}. For a function, use jax_jit, "
            "and for a Flax module, FlaxNNModule."
        )
    _check_ties_kept(dedup_parameters)
    model = unwrapped(m)
    return Link(
        model,
        CompiledMethods(model, transforms.compiler_options(extra_jit_args)),
        JittableModule,
        extra_jit_args,
    )


def _check_ties_kept(dedup_parameters: bool) -> None:
    if not dedup_parameters:
        raise ValueError(
            "dedup_parameters=False would untie shared weights. Untie them in the model instead."
        )


def _copies(tensors: Mapping[str, torch.Tensor]) -> Arrays:
    return {name: copy_to_array(t) for name, t in tensors.items()}


def _as_source(value: Any, target: torch.Tensor) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if not isinstance(value, jax.Array):
        return arrays.from_numpy(value)
    array = values.concrete(value)
    if array.is_deleted():
        raise ValueError(
            "An array was donated to a jitted function. Load the arrays that the function returned."
        )
    if isinstance(target, Tensor):
        return Tensor.wrap(array)
    return arrays.array_near(array, target.device)


def extract_jax(
    mod: torch.nn.Module, env: Environment | None = None, *, dedup_parameters: bool = True
) -> tuple[Arrays, Callable[..., Any]]:
    """A module's parameters and buffers as one dict of arrays, and its forward pass as a pure JAX function.

    The function is `fn(states, args, kwargs=None, *, rng=None)`. It raises if the module writes a buffer.

    Example:
        states, fn = extract_jax(model.eval())
        out = jax.jit(fn)(states, (x,))
    """
    _check_ties_kept(dedup_parameters)
    module = unwrapped(mod)
    with env or context.environment:
        states = _copies(ModuleState(module).tensors())

    def fn(
        states: Mapping[str, Any], args: Any, kwargs: Mapping[str, Any] | None = None, *, rng: Any = None
    ) -> Any:
        args = args if isinstance(args, tuple | list) else (args,)
        with calls.torch_scope(env, rng):
            result, written = call_purely(module, (states,), "forward", None, args, dict(kwargs or {}))
            result = checks.leaving(result)
        if written:
            raise errors.StateError(
                f"The module writes to {', '.join(written)}, which extract_jax's function can't return. Call "
                "module.eval() first, or use JittableModule(module).jax_call, which returns the buffers."
            )
        return result

    return states, fn
