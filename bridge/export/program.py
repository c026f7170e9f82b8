"""An exported program as a pure function of its weights and inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind

from flaxbridge.base import dtypes, trees, wide
from flaxbridge.base.compat import torch_compiler
from flaxbridge.dispatch import calls
from flaxbridge.export import inputs as given_inputs
from flaxbridge.export.dimensions import Dimensions, Sizes
from flaxbridge.export.interpreter import ExportError, Interpreter, layout_like
from flaxbridge.interop import pure
from flaxbridge.interop.weight_hooks import with_hooks_of
from flaxbridge.program.functionalize import ModuleState
from flaxbridge.tensor import checks, symbols
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, array_of, from_value

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
Slot = tuple[bool, str]


class Program:
    def __init__(self, exported: torch.export.ExportedProgram) -> None:
        if not isinstance(exported, torch.export.ExportedProgram):
            raise TypeError(
                f"Expected what torch.export.export(module, args) gives, not a {type(exported).__name__}."
            )
        self.exported, self.env = exported, context.environment
        self.weights: dict[str, torch.Tensor] = {}
        """A tied weight once, under its first name."""
        self.inputs: dict[str, Any] = {}
        """What torch recorded of each: a tensor without values, or a constant."""
        self.slots: list[Slot] = []
        """For each placeholder of the graph, whether it is a weight, and its name among those or the inputs."""
        self.first_names: dict[str, str] = {}
        stored: dict[Any, Any] = {**exported.constants, **exported.state_dict}
        seen: dict[int, Any] = {}
        placeholders = exported.graph.find_nodes(op="placeholder")
        for spec, node in zip(exported.graph_signature.input_specs, placeholders, strict=True):
            if spec.kind in _WEIGHTS:
                tensor = stored[spec.target]
                name = self.first_names[spec.target] = seen.setdefault(id(tensor), spec.target)
                self.weights[name] = tensor
            elif spec.kind == InputKind.USER_INPUT and not isinstance(node.meta.get("val"), symbols.SYMBOLIC):
                name = spec.arg.name
                self.inputs[name] = getattr(spec.arg, "value", node.meta.get("val"))
            else:
                raise ExportError(
                    f"The input {node.name} is a dynamic number, a custom object or the token of an operator with "
                    "side effects. A JAX program takes only arrays."
                )
            self.slots.append((spec.kind in _WEIGHTS, name))
        self.tensors = {name: x for name, x in self.inputs.items() if isinstance(x, torch.Tensor)}
        self.dimensions = Dimensions(self.tensors, exported.range_constraints)
        self.structure = torch_compiler.unflatten_inputs(exported, list(self.inputs))

    def __call__(
        self, weights: Sequence[Any], inputs: Any, kwargs: Mapping[str, Any] | None = None, *, rng: Any = None
    ) -> tuple[Any, ...]:
        if not isinstance(weights, list | tuple) or len(weights) != len(self.weights):
            raise TypeError(f"The first argument is the list of the program's {len(self.weights)} weights.")
        return self.run(weights, (inputs, kwargs or {}), rng)

    def run(
        self, weights: Sequence[Any], inputs: Any, rng: Any = None, module: torch.nn.Module | None = None
    ) -> tuple[Any, ...]:
        """Runs the graph, or else the code of the `module` that it was exported from."""
        flat = given_inputs.flatten(inputs, list(given_inputs.key_orders(self.structure)))
        with calls.torch_scope(self.env, rng):
            given = given_inputs.tensors_among(list(flat), self.inputs)
            arrays = [_checked(*entry, x) for entry, x in zip(self.tensors.items(), given, strict=True)]
            sizes = Sizes(self.dimensions, [array.shape for array in arrays])
            # Of attention's back ends, only the plain one takes sizes that are not known.
            plain = (
                self.env.override_property(use_flash_attention=False)
                if sizes.symbols
                else contextlib.nullcontext()
            )
            with sizes.entered(), plain:
                return self._run(weights, arrays, sizes, module)

    def _run(
        self, weights: Sequence[Any], arrays: Sequence[jax.Array], sizes: Sizes, module: Any
    ) -> tuple[Any, ...]:
        tensors = {
            (False, name): _wrap(array, like, sizes)
            for (name, like), array in zip(self.tensors.items(), arrays, strict=True)
        }
        for (name, like), weight in zip(self.weights.items(), weights, strict=True):
            if (array := _checked(name, like, weight)).shape != like.shape:
                raise ValueError(f"The weight {name} has shape {tuple(like.shape)}, but got {array.shape}.")
            # A call of the module's own code runs the weight's hooks itself.
            tensors[True, name] = _wrap(with_hooks_of(like, array) if module is None else array, like, sizes)
        outputs, results = (
            self._run_graph(tensors, sizes) if module is None else self._run_code(tensors, module)
        )
        sizes.collect_guards()
        # A graph writes in place, unless run_decompositions has turned its writes into results.
        written = {slot: array_of(x) for slot, x in tensors.items() if x._view.storage.version} | results
        updates = {name if is_weight else f"input {name}": x for (is_weight, name), x in written.items()}
        everything = (*outputs, updates) if updates else tuple(outputs)
        return trees.map_leaves(sizes.guarded, checks.leaving(everything), trees.is_array)

    def _run_graph(
        self, tensors: dict[Slot, Tensor], sizes: Sizes
    ) -> tuple[list[Any], dict[Slot, jax.Array]]:
        operands = (tensors[slot] if slot in tensors else self.inputs[slot[1]] for slot in self.slots)
        results = Interpreter(self.exported.graph_module, sizes).run(*operands, enable_io_processing=False)
        outputs, written = [], {}
        for spec, result in zip(self.exported.graph_signature.output_specs, results, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                outputs.append(_for_jax(result))
            elif spec.kind == OutputKind.USER_INPUT_MUTATION:
                written[False, spec.target] = array_of(result)
            else:
                written[True, self.first_names[spec.target]] = array_of(result)
        return outputs, written

    def _run_code(
        self, tensors: dict[Slot, Tensor], module: torch.nn.Module
    ) -> tuple[list[Any], dict[Slot, jax.Array]]:
        own = ModuleState(module).first_name
        state = {name: x for (is_weight, name), x in tensors.items() if is_weight and name in own}
        inputs = [tensors.get((False, name), x) for name, x in self.inputs.items()]

        def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> list[Any]:
            return list(
                map(_for_jax, self.exported.call_spec.out_spec.flatten_up_to(module(*args, **kwargs)))
            )

        arguments = torch_compiler.unflatten_inputs(self.exported, inputs)
        outputs, written = pure.call_purely(module, (state,), call, None, *arguments)
        return outputs, {(True, name): x for name, x in written.items()}


def _checked(name: str, like: torch.Tensor, x: Any) -> jax.Array:
    if isinstance(x, jax.Array):
        array = x
    elif given_inputs.is_data(x):
        array = array_of(x) if isinstance(x, torch.Tensor) else wide.put(np.array(x))
        array = array if dtypes.is_narrowed(like.dtype) else checks.narrowed(array)
    else:
        raise TypeError(f"The program takes an array for {name}, not {x!r}.")
    if array.dtype not in (dtype := dtypes.canonical(like.dtype), dtypes.jax_dtype(like.dtype)):
        raise TypeError(f"The program takes {name} as {dtype}, but got {array.dtype}.")
    return wide.astype(array, dtypes.jax_dtype(like.dtype))  # It also drops a weak type.


def _wrap(array: jax.Array, like: torch.Tensor, sizes: Sizes) -> Tensor:
    layout = layout_like(like, sizes)
    assert layout is not None
    layout.struct()  # From now on its sizes are known on both sides.
    return from_value(array, layout)


def _for_jax(result: Any) -> Any:
    if isinstance(result, symbols.SYMBOLIC):
        return symbols.as_array(result)
    if isinstance(result, torch.Tensor):
        return array_of(result)
    return jnp.asarray(result) if isinstance(result, int | float) else result
