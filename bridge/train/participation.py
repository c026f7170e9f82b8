"""Which weights get a gradient in a training step: those that the loss reaches, and that are not frozen."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import torch
from jax.custom_derivatives import SymbolicZero

from flaxbridge.base import dtypes, errors, trees
from flaxbridge.base.compat import torch_modes, torch_modules, torch_tensor
from flaxbridge.dispatch.gradients.grad_attribute import upstream
from flaxbridge.dispatch.state import namespaces
from flaxbridge.program.compiled import Input
from flaxbridge.tensor import meshes
from flaxbridge.tensor.tensor import Tensor, array_of
from flaxbridge.train import states
from flaxbridge.train.states import Path

Hooks = tuple[tuple[int, tuple[Any, ...]], ...]


def noting_gradients(fn: Callable[..., Any], reached: set[Path]) -> Callable[..., Any]:
    """`fn(weights, ...)`, whose backward pass adds to `reached` each weight that a gradient arrives at."""

    def watched(path: Path, weight: Tensor) -> Tensor:
        def backward(_: None, gradient: Any) -> Any:
            if not isinstance(gradient, SymbolicZero):
                reached.add(path)
            return (gradient,)

        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x.value, None), backward, symbolic_zeros=True)
        return Tensor.wrap(meshes.gathered_if_vector(identity(array_of(weight))))

    def wrapper(weights: Any, *rest: Any) -> Any:
        twins = jax.tree.map_with_path(watched, weights)
        inputs = list(map(Input, jax.tree.leaves(twins)))
        result = fn(twins, *rest)
        with torch.no_grad():
            for weight, x, now in zip(jax.tree.leaves(weights), inputs, jax.tree.leaves(twins), strict=True):
                if x.was_written() or now is not x.tensor:
                    weight.copy_(now)
        return result

    return wrapper


class Freezing:
    """Follows `requires_grad`. An array has none, so a trace finds the module's parameter that it stands for."""

    def __init__(self) -> None:
        self._parameters: dict[Path, Callable[[], Any]] = {}
        self._left_out: dict[str, Callable[[], Any]] = {}
        self._thawed = False
        self.buffer_dtypes: dict[Any, torch.dtype] = {}
        """By their keys, the module's dtypes of the buffers whose 32-bit arrays would be taken for another."""

    def frozen(self, weights: Any, leaves: list[Any]) -> frozenset[int]:
        """Their positions. If arrays stand for a module that was never trainable, it is used as a function."""
        owners = leaves
        if not isinstance(leaves[0], torch.nn.Parameter):
            if all(getattr(ref(), "requires_grad", True) for ref in self._parameters.values()):
                return frozenset()
            owners = [self._parameters.get(path, lambda: None)() for path in states.paths_of(weights)]
        idle = [i for i, x in enumerate(owners) if not getattr(x, "requires_grad", True)]
        found = frozenset(i for i in idle if isinstance(owners[i], torch.nn.Parameter))
        if self._thawed or len(found) < len(leaves):
            return found
        if owners is leaves:
            raise errors.StateError(
                "None of `weights` requires grad. Call requires_grad_() on those to train."
            )
        return frozenset()

    def hooks(self, weights: Any, leaves: list[Any]) -> Hooks:
        """Those from `register_hook`, by their weight's position. Torch functions must be switched off."""
        is_own = isinstance(leaves[0], torch.nn.Parameter)
        owners = leaves if is_own else [ref() for ref in self._parameters.values()]
        tables: Any = [
            torch_tensor.hook_tables(x) if isinstance(x, torch.Tensor) else ({}, {}) for x in owners
        ]
        if not any(map(any, tables)):
            return ()
        found, paths = dict[int, tuple[Any, ...]](), states.paths_of(weights)
        for path, (hooks, later) in zip(paths if is_own else self._parameters, tables, strict=True):
            if later:
                raise errors.StateError(
                    f"The weight {jax.tree_util.keystr(path)} has a hook for its .grad, which the step never sets. "
                    "Use register_hook, which is given the gradient."
                )
            if hooks and path in paths:
                found[paths.index(path)] = tuple(hooks.values())
        return tuple(found.items())

    def mark(self, traced: Any, weights: Any, leaves: list[Any]) -> None:
        """Has the traced weights that train require grad, for the model's code that asks."""
        with torch_modes.no_torch_functions():
            frozen = self.frozen(weights, leaves)
            for i, weight in enumerate(jax.tree.leaves(traced)):
                weight.requires_grad_(i not in frozen and dtypes.is_inexact(weight.dtype))

    def is_reached_by(self, loss: torch.Tensor, read: Collection[int]) -> bool:
        """Whether torch's backward pass would come to a parameter that an array stands for, and whose id was `read`."""
        own = {id(ref()) for ref in self._parameters.values()}.intersection(read)
        nodes = upstream([loss.grad_fn] if own and loss.grad_fn else [], ())
        return any(id(node.variable) in own for node in nodes if hasattr(node, "variable"))

    def note_step(self, leaves: list[Any]) -> None:
        if not self._thawed:
            owners = [*leaves, *(ref() for ref in self._parameters.values())]
            self._thawed = any(getattr(x, "requires_grad", False) for x in owners)

    def check_none_left_out(self, weights: Any) -> None:
        for name, ref in self._left_out.items():
            if getattr(ref(), "requires_grad", False) and name not in weights:
                raise errors.StateError(
                    f"{name} was unfrozen, but is not among `weights`, so it would not train. Move it there "
                    "from `buffers`, as taking `jm.params` and `jm.buffers` again does. Keep `opt_state`."
                )

    @contextlib.contextmanager
    def watching(self, weights: Any, buffers: Any) -> Iterator[None]:
        """Sees the modules that the block calls on these traced weights."""
        calls, seen = [], set[int]()

        def note(module: torch.nn.Module, name: str) -> None:
            if (
                name == torch_modules.COMPILED_CALL and id(module) not in seen
            ):  # Each call starts by reading it.
                seen.update(map(id, module.modules()))
                held = (*module.named_parameters(remove_duplicate=False), *module.named_buffers())
                calls.append((module, dict(held)))

        with namespaces.noting(note):
            yield
        paths = {id(x): path for path, x in jax.tree.leaves_with_path(weights)}
        names = weights if isinstance(weights, dict) else {}
        fixed = set(map(id, trees.flatten(buffers)[0]))
        keys = {id(x): key for key, x in buffers.items()} if isinstance(buffers, dict) else {}
        for module, held in calls:
            # Arrays of float64 weights have 32 bits, and their buffers must match them.
            is_double = any(dtypes.is_double(p.dtype) for p in module.parameters())
            for name, own in module.named_buffers():
                is_lost = own.dtype == torch.int32 or (dtypes.is_double(own.dtype) and not is_double)
                if is_lost and id(held.get(name)) in keys and held[name].dtype != own.dtype:
                    self.buffer_dtypes[keys[id(held[name])]] = own.dtype
            found, left_out = {}, {}
            for name, own in module.named_parameters():
                if (path := paths.get(id(stand_in := held.get(name)))) is not None:
                    found[path] = weakref.ref(own)
                elif name in names and stand_in is not own and id(stand_in) not in fixed:  # Such as a cast.
                    found[(jax.tree_util.DictKey(name),)] = weakref.ref(own)
                elif not own.requires_grad:
                    left_out[name] = weakref.ref(own)
            self._parameters |= found
            if found and names and all(path[0].key in held for path in found):
                self._left_out |= left_out
