"""`FlaxNNModule`: a Linen or NNX module as an ordinary torch module."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import cloudpickle
import jax.numpy as jnp
import numpy as np
import torch
from flax import linen, nnx

from flaxbridge.base import arrays, dtypes, errors, gpu_memory, trees
from flaxbridge.base.compat import torch_compiler, torch_modes, torch_modules
from flaxbridge.dispatch import autocast, randomness
from flaxbridge.dispatch.environment import Environment
from flaxbridge.nn import arguments, flax_arguments, flax_layers, flax_models, flax_modes, programs, ties
from flaxbridge.nn.autocast import Policy
from flaxbridge.nn.flax_models import FlaxModel, LinenModel, Method, NnxModel, Settings
from flaxbridge.program import cache, trace
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, copy_to_array


class FlaxNNModule(torch.nn.Module):
    """A Flax module as a torch module, for `torch.optim`, `state_dict` and the rest of torch.

    Flax's parameters become `nn.Parameter`s named by their path (`Dense_0.kernel`), and its other variables
    become buffers that calls update. On plain CPU or CUDA tensors a call runs one jitted forward and one
    jitted backward; inside a traced torch model it becomes part of that program. Random keys come from
    torch's generator, or from the `rng` of the surrounding `jax_call`.

    Args:
        env: the environment, usually `flaxbridge.default_env()`.
        flax_module: a Linen module, or an NNX module, whose weights are copied.
        sample_args, sample_kwargs: inputs to initialise a Linen module with. The parameters are those of
            `module.init(env.prng_key, ...)`, on the device of the sample's tensors, or else on the CPU.
        variables: a Linen module's variables, instead of initialising it.

    Example:
        head = FlaxNNModule(env, linen.Dense(10), (torch.zeros(1, 64),))
        head(features).sum().backward()
    """

    __module__ = "flaxbridge.nn"  # For pickles.
    _flaxbridge_compiled = True
    _Statistics = flax_layers.Statistics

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
        if torch.cuda.is_available():
            gpu_memory.start_jax()
        model, initial, fitting = _take_apart(env, flax_module, sample_args, sample_kwargs, variables)
        self._programs = _Programs(model, fitting)
        self._mode_was_set = False
        self.training = model.starts_training
        self._grow(
            original := flax_layers.Original(flax_module) if isinstance(flax_module, nnx.Module) else None
        )
        for slot, array in zip(model.slots, initial, strict=True):
            tensor = _tensor_near(array, samples, slot.trainable)
            if original is not None and slot.trainable:
                tensor = ties.share_in_torch(
                    flax_module, flax_layers.identity(original.nodes, slot.path), array, tensor
                )
            self._hold(slot.path, tensor, slot.trainable)

    def _grow(self, original: flax_layers.Original | None) -> None:
        """Makes the children that the model needs."""
        model = self._programs.model
        configs = [x for x in model.attributes() if type(x) is not tuple and trees.split(x) is not None]
        self._watched = flax_layers.Probe(original, configs)
        for place, path, start in model.layers:
            # Written into torch's dicts directly, as a Flax name may be one that torch uses: "apply", "training".
            parent = self._owner(place[:-1])
            mode = parent.training if self._mode_was_set else start
            layer = torch_modules.child_slots(parent).setdefault(place[-1], torch.nn.Module().train(mode))
            layer.__class__ = flax_layers.Statistics if place in model.norms else torch.nn.Module
            if path == () and () in model.norms:
                vars(layer)["_holder"] = self

    def _owner(self, place: tuple[str, ...]) -> torch.nn.Module:
        owner: torch.nn.Module = self
        for name in place:
            owner = torch_modules.child_slots(owner)[name]
        return owner

    def _follow(self) -> None:
        """Takes over what was changed in the NNX module since it was wrapped, apart from its variables' values."""
        original, old = self._watched.original, self._programs.model
        if original is None:
            return
        if original.poll() == original.followed:
            if original.owner is not None and original.owner() is None and not context.tracing():
                original.let_go(old.hollow()[0])
            return
        assert isinstance(old, NnxModel)
        module = flax_models.without_sown_variables(original.module, original.nodes)
        model, nodes, tensors = NnxModel(module), original.present_nodes(), self._tensors()
        before = [flax_layers.identity(original.nodes, slot.path) for slot in old.slots]
        now = [flax_layers.identity(nodes, slot.path) for slot in model.slots]
        if (now, model.slots) != (before, old.slots):
            if context.tracing():
                raise errors.StateError(
                    f"{model.name} has other variables than when it was wrapped. Call its FlaxNNModule once "
                    "outside the traced code, which makes tensors for them."
                )
            kept = dict(zip(before, tensors, strict=True))
            for place, name, trainable in self._programs.places:
                torch_modules.module_slots(self._owner(place))[not trainable].pop(name, None)
            for place in sorted({x[0] for x in old.layers} - {x[0] for x in model.layers}, reverse=True):
                del torch_modules.child_slots(self._owner(place[:-1]))[place[-1]]
            self._programs.replace(model)
            self._grow(original)
            for slot, source, array in zip(model.slots, now, model.arrays_of(module), strict=True):
                self._hold(
                    slot.path,
                    kept[source] if source in kept else _tensor_near(array, tensors, slot.trainable),
                    slot.trainable,
                )
        elif model.graph != old.graph:
            self._programs.replace(model)
            self._grow(original)
        if not self._mode_was_set:
            starts = [
                {(): x.starts_training} | {place: start for place, _, start in x.layers} for x in (old, model)
            ]
            for place, start in starts[1].items() - starts[0].items():
                self._owner(place).training = start
        # Sown variables stay unknown, so that they are never taken for state.
        known = flax_modes.nnx_nodes(module, nnx.Pytree | nnx.Variable)
        original.nodes, original.followed = {path: nodes[path] for path in known}, original.version

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            self._follow()  # So that `parameters()` has those of a layer that was just swapped in.
        return super().named_modules(*args, **kwargs)

    def _save_to_state_dict(self, *args: Any) -> None:
        self._follow()
        super()._save_to_state_dict(*args)

    def _hold(self, path: tuple[str, ...], tensor: torch.Tensor, trainable: bool) -> None:
        owner = self._owner(path[:-1])
        parameters, buffers = torch_modules.module_slots(owner)
        if path[-1] in parameters or path[-1] in buffers:
            raise ValueError(f"Two Flax variables would both be named {'.'.join(path)}. Rename one.")
        (parameters if trainable else buffers)[path[-1]] = tensor

    def _tensors(self) -> list[torch.Tensor]:
        found = []
        for place, name, trainable in self._programs.places:
            owner = self._owner(place)
            own = torch_modules.module_slots(owner)[not trainable]
            found.append(own[name] if name in own else getattr(owner, name))
        return found

    def _settings(self, method: Method) -> tuple[Settings, list[flax_layers.Statistics]]:
        """Also gives the norms that average over all batches."""
        self._follow()
        model = self._programs.model
        is_set = self._mode_was_set or self.training != model.starts_training
        modes, assigned, averaging = flax_layers.settings_of(self, model, is_set)
        return Settings(self.training if is_set else None, method, None, modes, assigned), averaging

    def train(self, mode: bool = True) -> FlaxNNModule:
        self._mode_was_set = True
        return super().train(mode)

    def __getstate__(self) -> dict[str, Any]:
        # As Flax's own objects, without weights. Its initializers are closures, which pickle itself refuses.
        self._follow()
        return super().__getstate__() | {"_programs": self._programs.description(), "_watched": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {name: value for name, value in state.items() if name != "_aliases"}
        super().__setstate__(state | {"_programs": _Programs.described(state["_programs"])})
        self._grow(None)
        if (
            "_watched" not in state and not self._mode_was_set
        ):  # In older pickles, children's modes mean nothing.
            for place, _, start in self._programs.model.layers:
                self._owner(place).training = start

    def extra_repr(self) -> str:
        return self._programs.model.name

    def forward(self, /, *args: Any, method: Method = None, **kwargs: Any) -> Any:
        """Calls the Flax module, or its `method`. Tensors and arrays are traced; other arguments are static."""
        if torch.compiler.is_dynamo_compiling() or torch_compiler.compile_is_watching():
            return torch.compiler.disable(self._call)(method, args, kwargs)
        if torch.jit.is_tracing():
            raise RuntimeError("torch.jit.trace can't record a Flax module's call. Use torch.compile.")
        return self._call(method, args, kwargs)

    def _call(self, method: Method, args: Any, kwargs: Any) -> Any:
        settings, averaging = self._settings(method)
        before = [[tensor.clone() for tensor in norm.tensors()] for norm in averaging]
        result = self._programs(self._tensors(), settings, args, kwargs)
        for norm, old in zip(averaging, before, strict=True):
            norm.average(old)
        return result

    def to_flax(self) -> Any:
        """The Linen variables, or a new NNX module, with copies of today's weights."""
        settings = self._settings(None)[0]
        return self._programs.model.build([copy_to_array(t) for t in self._tensors()], settings)


def statistics_of(module: FlaxNNModule) -> list[str]:
    """The names of the buffers that are running statistics."""
    return [".".join(slot.path) for slot in module._programs.model.slots if slot.is_statistic]


def _tensor_near(array: Any, others: list[torch.Tensor], trainable: bool) -> Any:
    if others and isinstance(others[0], Tensor):
        tensor: torch.Tensor = Tensor.wrap(jnp.array(array))
    else:
        tensor = arrays.from_numpy(np.asarray(array)).to(others[0].device if others else "cpu")
    return torch.nn.Parameter(tensor, dtypes.is_inexact(tensor.dtype)) if trainable else tensor


def _take_apart(
    env: Environment,
    module: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    variables: Mapping[str, Any] | None,
) -> tuple[FlaxModel, list[Any], str]:
    """The model, its arrays, and the sample in words."""
    if isinstance(module, nnx.Module):
        if variables is not None:
            raise TypeError("variables= is for Linen modules. An NNX module already holds its weights.")
        graph = NnxModel(module := flax_models.without_sown_variables(module))
        return graph, graph.arrays_of(module), ""
    if not isinstance(module, linen.Module):
        raise TypeError(f"FlaxNNModule wraps an instance of a Linen or NNX module, but got {module!r}.")
    fitting = ""
    if variables is None and module.scope is not None:
        module, variables = module.unbind()
    elif variables is None:
        if args is None and kwargs is None:
            raise TypeError(
                f"{type(module).__name__} is a Linen module, which needs sample_args to be initialised, or "
                "variables=: FlaxNNModule(env, module, (torch.zeros(1, 8),))."
            )
        args = () if args is None else tuple(args) if isinstance(args, tuple | list) else (args,)
        args, kwargs = env.t2j_copy((args, dict(kwargs or {})))
        named = arguments.named_inputs(flax_models.function_of(module, kwargs.get("method")), args, kwargs)
        fitting = "" if "method" in kwargs else arguments.shapes_of(named)
        with arguments.explained(type(module).__name__, (), named, ""):
            start = env.prng_key
            variables = LinenModel.initialise(module, start, randomness.next_key(), args, kwargs)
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
    variables = env.t2j_copy(flax_models.without_sown(variables))
    model = LinenModel(module, variables)
    return model, model.leaves.take(variables), fitting


def _as_operand(leaf: Any) -> Any:
    return jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf


class _Programs:
    """A Flax model's compiled calls, one for each kind of call."""

    def __init__(self, model: FlaxModel, fitting: str) -> None:
        self.replace(model)
        self._fitting = fitting  # Inputs that `__call__` is known to take, in words.

    def replace(self, model: FlaxModel) -> None:
        self.model, self._fitting = model, ""
        self.places = [(slot.path[:-1], slot.path[-1], slot.trainable) for slot in model.slots]
        self._cache = cache.Cache()

    def description(self) -> bytes:
        return cloudpickle.dumps((*self.model.hollow(), self._fitting))

    @classmethod
    def described(cls, description: bytes) -> _Programs:
        *parts, fitting = cloudpickle.loads(description)
        if isinstance(parts[0], LinenModel | NnxModel):  # Pickles of release 0.1.0 hold the model itself.
            parts = list(parts[0].hollow())
        return cls((LinenModel if isinstance(parts[0], linen.Module) else NnxModel)(*parts), fitting)

    def __call__(self, state: list[torch.Tensor], settings: Settings, args: Any, kwargs: Any) -> Any:
        method, objects, parts = settings.method, list[Any](), None
        if not kwargs and all(map(trees.is_tensor, args)):  # The usual call needs no walk.
            inputs, spec, marked = [*state, *args], None, (args, kwargs)
        else:
            marked, objects = flax_arguments.take_out((args, kwargs))
            parts = flax_arguments.split(objects)
            leaves, spec = trees.flatten((marked, parts), arguments.is_input)
            inputs = [*state, *map(_as_operand, leaves)]

        def names() -> tuple[list[str], list[tuple[str, Any]]]:
            named = arguments.named_inputs(self.model.function(method), *marked)
            named += [("an NNX object", x) for x in trees.flatten(parts, arguments.is_input)[0]]
            return [".".join(slot.path) for slot in self.model.slots], named

        def by_id() -> dict[int, str]:
            own, named = names()
            return dict(zip(map(id, state), own, strict=True)) | {
                id(x): f"the argument {n}" for n, x in named
            }

        with torch_modes.no_torch_functions():
            device = trace.device_for(inputs, by_id)
            key = cache.key_for((spec, settings), inputs, device)
        if (program := self._cache.find(key)) is None:
            own, named = names()
            # As in torch, autocast leaves double precision alone.
            half = None if any(x.dtype is torch.float64 for x in inputs) else autocast.dtype_on(device)
            settings = settings._replace(autocast=None if half is None else Policy(dtypes.jax_dtype(half)))
            fitting = self._fitting if method is None else ""
            spec = trees.flatten((marked, parts), arguments.is_input)[1]
            with arguments.explained(self.model.name, own, named, fitting):
                program = programs.trace(self.model, inputs, spec, settings, device)
            if method is None:
                self._fitting = fitting or arguments.shapes_of(named)
            self._cache.add(key, program, {f"argument {name!r}": x for name, x in named})
        result, changed = program.run(inputs, device)
        if changed is not None:
            flax_arguments.write_back(objects, parts, changed[1])
            flax_arguments.update((args, kwargs), flax_arguments.with_objects(objects, changed[0]))
        return flax_arguments.with_objects(objects, result)
