"""`FlaxNNModule`: a Linen or NNX module as an ordinary torch module."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import linen, nnx

from flaxbridge import arrays, compat_jax, compat_torch, dtypes, trees
from flaxbridge.interop import staging
from flaxbridge.nn.flax_models import FlaxModel, LinenModel, Method, NnxModel
from flaxbridge.runtime import autograd, errors, randomness
from flaxbridge.runtime.environment import Environment
from flaxbridge.runtime.jax_function import JaxFunction
from flaxbridge.runtime.tensor import Tensor, copy_to_array

_MAX_PROGRAMS = 128


class FlaxNNModule(torch.nn.Module):
    """A Flax module as a torch module, for `torch.optim`, `state_dict` and the rest of torch.

    Flax's parameters become `nn.Parameter`s named by their path (`Dense_0.kernel`), and its other variables
    become buffers that calls update. On plain CPU or CUDA tensors a call runs one jitted forward and one
    jitted backward; inside a traced torch model it becomes part of that program. Random keys come from
    torch's generator, or from the `rng` of the surrounding `jax_call`.

    Args:
        env: the environment, usually `flaxbridge.default_env()`.
        flax_module: a Linen module, or an NNX module, whose weights are copied.
        sample_args, sample_kwargs: inputs to initialise a Linen module with. The parameters start on the
            device of the sample's tensors, or else on the CPU.
        variables: a Linen module's variables, instead of initialising it.

    Example:
        head = FlaxNNModule(env, linen.Dense(10), (torch.zeros(1, 64),))
        head(features).sum().backward()
    """

    def __init__(
        self,
        env: Environment,
        flax_module: linen.Module | nnx.Module,
        sample_args: Any = None,
        sample_kwargs: Mapping[str, Any] | None = None,
        *,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(env, Environment):
            raise TypeError(
                f"FlaxNNModule's first argument is the environment, not a {type(env).__name__}: "
                "FlaxNNModule(flaxbridge.default_env(), flax_module, sample_args)."
            )
        samples = trees.flatten((sample_args, sample_kwargs), trees.is_tensor)[0]
        model, initial = _take_apart(env, flax_module, sample_args, sample_kwargs, variables)
        self._programs = _Programs(model, type(flax_module).__name__)
        self._mode_was_set = False
        self.training = model.starts_training
        for slot, array in zip(model.slots, initial, strict=True):
            if samples and isinstance(samples[0], Tensor):
                tensor: torch.Tensor = Tensor.wrap(jnp.array(array))
            else:
                tensor = arrays.from_numpy(np.asarray(array)).to(samples[0].device if samples else "cpu")
            self._hold(slot.path, tensor, slot.trainable)

    def _hold(self, path: tuple[str, ...], tensor: torch.Tensor, trainable: bool) -> None:
        # Written into torch's dicts directly, as a Flax name may be one that torch uses: "apply", "training".
        owner: torch.nn.Module = self
        for name in path[:-1]:
            owner = compat_torch.child_slots(owner).setdefault(name, torch.nn.Module())
        parameters, buffers = compat_torch.module_slots(owner)
        if path[-1] in parameters or path[-1] in buffers:
            raise ValueError(f"Two Flax variables would both be named {'.'.join(path)}. Rename one.")
        if trainable:
            parameters[path[-1]] = torch.nn.Parameter(tensor, dtypes.is_inexact(tensor.dtype))
        else:
            buffers[path[-1]] = tensor

    def _tensors(self) -> list[torch.Tensor]:
        found = []
        for slot in self._programs.model.slots:
            owner: torch.nn.Module = self
            for name in slot.path[:-1]:
                owner = compat_torch.child_slots(owner)[name]
            own = compat_torch.module_slots(owner)[0 if slot.trainable else 1]
            found.append(own[slot.path[-1]] if slot.path[-1] in own else getattr(owner, slot.path[-1]))
        return found

    def _mode(self) -> bool | None:
        untouched = not self._mode_was_set and self.training == self._programs.model.starts_training
        return None if untouched else self.training

    def train(self, mode: bool = True) -> FlaxNNModule:
        self._mode_was_set = True
        return super().train(mode)

    def extra_repr(self) -> str:
        return self._programs.name

    def forward(self, /, *args: Any, method: Method = None, **kwargs: Any) -> Any:
        """Calls the Flax module, or its `method`. Tensors and arrays are traced; other arguments are static."""
        # The caller's streams must advance, as they would in Flax.
        args = tuple(map(_forked, args))
        kwargs = {name: _forked(value) for name, value in kwargs.items()}
        return self._programs(self._tensors(), self._mode(), method, args, kwargs)

    def to_flax(self) -> Any:
        """The Linen variables, or a new NNX module, with copies of today's weights."""
        held = [copy_to_array(t) for t in self._tensors()]
        return self._programs.model.build(held, self._mode())


def _forked(value: Any) -> Any:
    return value.fork() if isinstance(value, nnx.Rngs) else value


def _take_apart(
    env: Environment,
    module: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    variables: Mapping[str, Any] | None,
) -> tuple[FlaxModel, list[Any]]:
    if isinstance(module, nnx.Module):
        if variables is not None:
            raise TypeError("variables= is for Linen modules. An NNX module already holds its weights.")
        graph = NnxModel(module)
        return graph, graph.arrays_of(module)
    if not isinstance(module, linen.Module):
        raise TypeError(f"FlaxNNModule wraps an instance of a Linen or NNX module, but got {module!r}.")
    if variables is None:
        if args is None and kwargs is None:
            raise TypeError(
                f"{type(module).__name__} is a Linen module, which needs sample_args to be initialised, or "
                "variables=: FlaxNNModule(env, module, (torch.zeros(1, 8),))."
            )
        args = () if args is None else tuple(args) if isinstance(args, tuple | list) else (args,)
        args, kwargs = env.t2j_copy((args, dict(kwargs or {})))
        variables = LinenModel.initialise(module, randomness.next_key(), args, dict(kwargs or {}))
    elif (
        not isinstance(variables, Mapping)
        or not all(isinstance(v, Mapping) for v in variables.values())
        or (
            variables
            and "params" not in variables
            and any({"kernel", "embedding"} & v.keys() for v in variables.values())
        )
    ):
        raise TypeError(
            'variables= takes all collections, as module.init returns them: {"params": params, ...}.'
        )
    variables = env.t2j_copy(variables)
    model = LinenModel(module, variables)
    return model, model.leaves.take(variables)


@dataclasses.dataclass
class _Program:
    staged: staging.Staged
    function: JaxFunction
    spec: trees.Spec
    written: list[int]
    """The variables whose new values follow the results."""


def _is_input(x: Any) -> bool:
    return trees.is_data(x) or isinstance(x, np.ndarray)


class _Programs:
    """A Flax model's compiled calls, one for each kind of call."""

    def __init__(self, model: FlaxModel, name: str) -> None:
        self.model, self.name = model, name
        self._cache: dict[Hashable, _Program] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.name)

    def __deepcopy__(self, memo: Any) -> _Programs:
        return self  # It holds no weights.

    def __call__(
        self, state: list[torch.Tensor], mode: bool | None, method: Method, args: Any, kwargs: Any
    ) -> Any:
        leaves, spec = trees.flatten((args, kwargs), _is_input)
        inputs = [*state, *leaves]
        with compat_torch.no_torch_functions():
            device = staging.device_for(inputs, lambda: self._describe(state, leaves))
            key = (
                spec,
                mode,
                method,
                tuple(map(staging.abstract, inputs)),
                compat_jax.trace_settings(),
                staging.key_type(),
            )
        if (program := self._cache.get(key)) is None:
            with autograd.placing(device):
                program = self._trace(inputs, spec, mode, method)
            if len(self._cache) >= _MAX_PROGRAMS:
                self._cache.clear()
            self._cache[key] = program
        outputs = autograd.apply(program.function, program.staged.inputs(inputs), device)
        with torch.no_grad():
            for index, new in zip(
                program.written, outputs[len(outputs) - len(program.written) :], strict=True
            ):
                state[index].copy_(new)
        return trees.unflatten(program.spec, outputs)

    def _describe(self, state: Sequence[Any], leaves: Sequence[Any]) -> dict[int, str]:
        names = {id(t): ".".join(slot.path) for t, slot in zip(state, self.model.slots, strict=True)}
        return names | {id(x): f"input {i}" for i, x in enumerate(leaves)}

    def _trace(self, inputs: list[Any], spec: trees.Spec, mode: bool | None, method: Method) -> _Program:
        count, found = len(self.model.slots), []
        trees.expose_to_jax(spec)

        def flat(key: jax.Array, *operands: jax.Array) -> list[jax.Array]:
            args, kwargs = trees.unflatten(spec, operands[count:])
            result, after = self.model.call(operands[:count], key, mode, method, args, kwargs)
            results, result_spec = trees.flatten(result, trees.is_array)
            written = [i for i in range(count) if after[i] is not operands[i]]
            for i in written:
                if after[i].shape != operands[i].shape:
                    raise errors.StateError(
                        f"The call changes {'.'.join(self.model.slots[i].path)} from shape {operands[i].shape} "
                        f"to {after[i].shape}. Initialise the module with a sample of this call's shape."
                    )
            found.append((result_spec, written, len(results)))
            return [*results, *(jax.lax.stop_gradient(after[i]) for i in written)]

        staged = staging.stage(flat, inputs, self.name)
        result_spec, written, results = found[0]
        dependencies = [frozenset(range(len(inputs)))] * results + [frozenset()] * len(written)
        return _Program(staged, JaxFunction(staged.fn, {}, dependencies=dependencies), result_spec, written)
