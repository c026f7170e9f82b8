"""`ScannedModule`: a stack of like layers that is traced and compiled once, whatever its depth."""

from __future__ import annotations

import contextlib
import copy
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import torch

from flaxbridge.base import eager, errors, trees
from flaxbridge.base.compat import torch_compiler, torch_modules
from flaxbridge.dispatch import calls, randomness
from flaxbridge.dispatch.gradients import closed_over
from flaxbridge.dispatch.state import namespaces
from flaxbridge.dispatch.state.snapshots import tensor_attributes
from flaxbridge.interop.pure import call_purely
from flaxbridge.program import argument_changes
from flaxbridge.program.functionalize import ModuleState
from flaxbridge.tensor import checks, meshes
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, copy_kind

Tensors = dict[str, Any]
_BOOKKEEPING = torch_modules.MODULE_INTERNALS | torch_modules.DERIVED_ATTRIBUTES


class ScannedModule(torch.nn.Module):
    """Applies layers of one structure in turn: as `jax.lax.scan` when traced, and as a loop otherwise.

    `layer` has the structure of one layer, and its parameters and buffers have a new first dimension that
    counts the layers. They are copies. A tensor that all the layers share stays as it is.

    Args:
        module_list: the layers. Each takes the previous one's result first, and then the other arguments.
        checkpoint_policy: what each layer keeps for the backward pass, from `jax.checkpoint_policies`. By
            default only its input; `everything_saveable` recomputes nothing.

    Example:
        model.blocks = ScannedModule(model.blocks)
        hidden = model.blocks(hidden, mask=mask)
    """

    def __init__(
        self, module_list: Iterable[torch.nn.Module], checkpoint_policy: Callable[..., Any] | None = None
    ) -> None:
        super().__init__()
        layers = list(module_list)
        if not layers or not all(isinstance(layer, torch.nn.Module) for layer in layers):
            raise ValueError("`module_list` must hold one torch module or more, and nothing else.")
        states = [ModuleState(layer) for layer in layers]
        _check_alike(states)
        _check_same_extras(states)
        self.length, self.checkpoint_policy, self.training = (
            len(layers),
            checkpoint_policy,
            layers[0].training,
        )
        self._varying = _varying_attributes(states)
        tensors = {name: _stacked(name, states) for name in states[0].entries}
        self._stacked = tuple(name for name, t in tensors.items() if t is not states[0].entries[name].tensor)
        self.layer = _copy_with(states[0], tensors)

    def __len__(self) -> int:
        return self.length

    def extra_repr(self) -> str:
        return f"length={self.length}"

    def _stacked_tensors(self) -> Tensors:
        tensors = ModuleState(self.layer).tensors()
        return {name: tensors[name] for name in self._stacked}

    def unstack(self) -> torch.nn.ModuleList:
        """The separate layers again. Their parameters and buffers are views of the stacked ones."""
        state, layers = ModuleState(self.layer), torch.nn.ModuleList()
        for i in range(self.length):
            tensors = state.tensors()
            tensors |= {name: _like(tensors[name], tensors[name].detach()[i]) for name in self._stacked}
            layers.append(_copy_with(state, tensors))
            for prefix, attributes in self._varying.items():
                vars(layers[i].get_submodule(prefix)).update({k: v[i] for k, v in attributes.items()})
        return layers

    @torch_compiler.hidden_from_dynamo
    def forward(self, hidden: Any, /, *args: Any, **kwargs: Any) -> Any:
        state = ModuleState(self.layer)
        with self._without_varying_attributes(state):
            if context.tracing():
                with context.environment:
                    return self._scan(state, hidden, args, kwargs)
            return self._loop(state, hidden, args, kwargs)

    def _loop(self, state: ModuleState, hidden: Any, args: Any, kwargs: Any) -> Any:
        stacked = self._stacked_tensors()
        # Views of a buffer would share its version counter, and one layer's update spoil another's backward.
        slices = {
            name: t.unbind() if isinstance(t, torch.nn.Parameter) else [part.clone() for part in t]
            for name, t in stacked.items()
        }
        for i in range(self.length):
            own = {name: parts[i] for name, parts in slices.items()}
            for name, part in own.items():
                copy_kind(stacked[name], part)
            with state.replaced(own) as changes:
                hidden = self.layer(hidden, *args, **kwargs)
            for name, tensor in (own | changes.tensors).items():
                if name not in stacked:
                    raise _shared_write(name)
                if name in changes.tensors or not isinstance(stacked[name], torch.nn.Parameter):
                    stacked[name].data[i] = tensor.detach()
        return hidden

    def _scan(self, state: ModuleState, hidden: Any, args: Any, kwargs: Any) -> Any:
        carried, spec = trees.flatten(hidden, trees.is_tensor)
        constants, constant_spec = trees.flatten((args, kwargs), trees.is_tensor)
        keys = None if (key := randomness.spare_key()) is None else jax.random.split(key, self.length)

        def one_layer(shared: Tensors, constants: Any, carry: Any, own: Any) -> tuple[Any, Any]:
            (key, tensors), others = own, list(map(Tensor.wrap, constants))

            def call(module: torch.nn.Module) -> list[torch.Tensor]:
                args, kwargs = trees.unflatten(constant_spec, others)
                run = functools.partial(
                    module, trees.unflatten(spec, map(Tensor.wrap, carry)), *args, **kwargs
                )
                result, has_changed = argument_changes.watched(run, (args, kwargs))
                if has_changed:
                    error = errors.StateError(
                        "A scanned layer changes an argument that all the layers share, which the next would not "
                        "see. Pass it on in the first argument and the result."
                    )
                    raise eager.would_run(error, "scans layers that change a shared argument")
                closed_over.note(result)
                return _checked(result, spec, carry)

            given = shared | tensors
            with checks.collecting() as ledger, calls.torch_scope(key=key):
                results, written = call_purely(self.layer, (given,), call, None, (), {})
                outcome = ledger.take()
            for name in written.keys() & shared.keys():
                raise _shared_write(name)
            return list(map(meshes.split_like, carry, results)), (written, outcome)

        def all_layers(tensors: Tensors, constants: Any, carry: Any) -> tuple[Any, Tensors]:
            shared = {name: x for name, x in tensors.items() if name not in self._stacked}
            body = jax.checkpoint(
                functools.partial(one_layer, shared, constants),
                policy=self.checkpoint_policy,
                prevent_cse=False,
            )
            own = keys, {name: tensors[name] for name in self._stacked}
            carry, (written, outcome) = _scan(body, carry, own, self.length)
            return checks.report(outcome and outcome.of_rows(), carry), written

        carried, written = calls.call_ours(all_layers, state.tensors(), constants, carried)
        with torch.no_grad():
            for name, tensor in written.items():
                state.entries[name].tensor.copy_(tensor)
        return trees.unflatten(spec, carried)

    @contextlib.contextmanager
    def _without_varying_attributes(self, state: ModuleState) -> Iterator[None]:
        """One body stands for every layer, so reading what differs between them must fail."""
        hidden = [(state.modules[prefix], name) for prefix, names in self._varying.items() for name in names]
        with namespaces.private(state.modules.values()), contextlib.ExitStack() as stack:
            for module, name in hidden:
                stack.callback(vars(module).update, {name: vars(module)[name]})
                vars(module)[name] = namespaces.Hidden(
                    f"{type(module).__name__}.{name} differs between the layers of a ScannedModule, which share "
                    "one body. Make it a buffer, or scan only layers that agree on it."
                )
            yield


def _scan(body: Any, carry: list[jax.Array], inputs: Any, length: int) -> tuple[Any, Any]:
    """`lax.scan`, where the first step may change the carry's dtype, as it does under autocast."""
    struct = jax.eval_shape(body, carry, jax.tree.map(lambda x: x[0], inputs))[0]
    if [x.dtype for x in struct] == [x.dtype for x in carry]:
        return jax.lax.scan(body, carry, inputs, length)
    carry, first = body(carry, jax.tree.map(lambda x: x[0], inputs))
    carry, rest = jax.lax.scan(body, carry, jax.tree.map(lambda x: x[1:], inputs), length - 1)
    return carry, jax.tree.map(lambda a, b: jax.numpy.concatenate([a[None], b]), first, rest)


def _checked(result: Any, spec: trees.Spec, carry: list[jax.Array]) -> list[torch.Tensor]:
    tensors, found = trees.flatten(result, trees.is_tensor)
    shapes, expected = [tuple(x.shape) for x in tensors], [x.shape for x in carry]
    if found != spec or shapes != expected:
        raise TypeError(
            f"A scanned layer must return what it takes as its first argument, with shapes {expected}, but it "
            f"returned a {type(result).__name__} with shapes {shapes}. Wrap the layer to drop the rest."
        )
    return tensors


def _shared_write(name: str) -> Exception:
    return errors.StateError(f"The scanned layers write to {name}, which they share. Give each its own.")


def _check_alike(states: list[ModuleState]) -> None:
    def outline(state: ModuleState) -> dict[str, str]:
        modules = {
            prefix or "the layer": f"{type(m).__name__} with training={m.training} and "
            f"{len(torch_modules.structure_of(m))} children and hooks"
            for prefix, m in state.modules.items()
        }
        tensors = {name: state.entries[first].tensor for name, first in state.first_name.items()}
        return modules | {
            name: f"{state.first_name[name]}: {t.dtype} {tuple(t.shape)} with requires_grad={t.requires_grad}"
            for name, t in tensors.items()
        }

    first = outline(states[0])
    for i, other in enumerate(map(outline, states)):
        for name in (*first, *other):
            if first.get(name) != other.get(name):
                raise ValueError(
                    f"The layers of `module_list` must be alike, but {name} is {first.get(name, 'missing')} in "
                    f"layer 0 and {other.get(name, 'missing')} in layer {i}. Scan each run of like layers."
                )


def _check_same_extras(states: list[ModuleState]) -> None:
    """The stack gets the first layer's hooks, and the classes and attributes of that layer's tensors."""

    def extras(state: ModuleState) -> dict[str, Any]:
        found: dict[str, Any] = {
            f"the hooks of {prefix or 'the layer'}": [
                list(x.values()) for x in torch_modules.hook_slots(module)
            ]
            for prefix, module in state.modules.items()
        }
        for name, x in state.tensors().items():
            found[f"the class or attributes of {name}"] = type(x), tensor_attributes(x)
        places = {id(module): prefix for prefix, module in state.modules.items()}
        return {name: _description(x, places) for name, x in found.items()}

    first = extras(states[0])
    for i, other in enumerate(map(extras, states)):
        for name in (x for x in first if first[x] != other[x]):
            raise ValueError(
                f"The layers of `module_list` must be alike, but {name} differ between layers 0 and {i}. Scan "
                "each run of like layers."
            )


def _varying_attributes(states: list[ModuleState]) -> dict[str, dict[str, list[Any]]]:
    """By submodule, the attributes that differ between the layers, with each layer's value."""
    found: dict[str, dict[str, list[Any]]] = {}
    places = [{id(module): prefix for prefix, module in state.modules.items()} for state in states]
    for prefix in states[0].modules:
        modules = [state.modules[prefix] for state in states]
        for name in sorted({name for module in modules for name in vars(module)} - _BOOKKEEPING):
            each = [vars(module).get(name) for module in modules]
            if any(x is not each[0] for x in each):
                first, *others = map(_description, each, places)
                if any(other != first for other in others):
                    found.setdefault(prefix, {})[name] = each
    return found


def _description(value: Any, places: dict[int, str]) -> Any:
    """Equal for attributes that behave alike. `places` names the modules that need no describing."""

    def describe(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return x.dtype, x.shape, x.is_meta or x.tolist()
        if isinstance(x, torch.nn.Module):
            return (
                places[id(x)] if id(x) in places else _description((type(x), vars(x)), places | {id(x): "."})
            )
        if isinstance(x, functools.partial):
            return _description((x.func, x.args, x.keywords), places)
        if isinstance(x, types.MethodType):
            return x.__func__, _description(x.__self__, places)
        # A copy of the layer keeps its closures, so a module or a tensor in one must be the very same.
        cells = [cell.cell_contents for cell in x.__closure__ or ()]
        return x.__code__, trees.flatten((x.__defaults__, x.__kwdefaults__, cells), lambda _: False)[1]

    kinds = torch.Tensor, torch.nn.Module, types.FunctionType, types.MethodType, functools.partial
    leaves, spec = trees.flatten(value, lambda x: isinstance(x, kinds))
    return spec, list(map(describe, leaves))


def _stacked(name: str, states: list[ModuleState]) -> torch.Tensor:
    tensors = [state.entries[name].tensor for state in states]
    distinct = len(set(map(id, tensors)))
    if distinct == 1 and len(states) > 1:
        return tensors[0]
    if distinct < len(tensors):
        raise ValueError(f"Some layers of `module_list` share {name}. Either all of them must, or none.")
    return _like(tensors[0], torch.stack([tensor.detach() for tensor in tensors]))


def _like(model: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(model, torch.nn.Parameter):
        tensor = torch.nn.Parameter(tensor, model.requires_grad)
    copy_kind(model, tensor)
    return tensor


def _copy_with(state: ModuleState, tensors: Tensors) -> torch.nn.Module:
    """A copy of the module that holds these tensors, and never copies of its own."""
    return copy.deepcopy(state.module, {id(e.tensor): tensors[name] for name, e in state.entries.items()})
