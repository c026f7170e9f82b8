"""`FlaxNNModule`: a Linen or NNX module as an ordinary torch module."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from flax import linen, nnx

from flaxbridge.base import dtypes, errors, gpu_memory, trees
from flaxbridge.dispatch import randomness
from flaxbridge.dispatch.environment import Environment
from flaxbridge.nn import arguments, flax_calls, flax_layers, flax_models, flax_modes, mode_calls, ties
from flaxbridge.nn.flax_layers import tensor_near
from flaxbridge.nn.flax_models import FlaxModel, LinenModel, Method, NnxModel
from flaxbridge.nn.flax_original import Original, Probe, identity
from flaxbridge.tensor.context import context


class FlaxNNModule(flax_layers.Layer):
    """A Flax module as a torch module, for `torch.optim`, `state_dict` and the rest of torch.

    Flax's parameters become `nn.Parameter`s named by their path (`Dense_0.kernel`), and its other variables
    become buffers that calls update. On plain CPU or CUDA tensors a call runs one jitted forward and one
    jitted backward; inside a traced torch model it becomes part of that program. Random keys come from
    torch's generator, or from the `rng` of the surrounding `jax_call`. Flax's layers are its children, and
    Flax's other methods its attributes.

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
    _Layer, _Layers, _Statistics = flax_layers.Layer, flax_layers.Layers, flax_layers.Statistics
    _described = staticmethod(flax_calls.described)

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
        original, tensors = Original(flax_module) if isinstance(flax_module, nnx.Module) else None, {}
        for slot, array in zip(model.slots, initial, strict=True):
            tensors[slot.path] = tensor = tensor_near(array, samples)
            if original is not None:
                own = (
                    torch.nn.Parameter(tensor, dtypes.is_inexact(tensor.dtype)) if slot.trainable else tensor
                )
                tensors[slot.path] = ties.share_in_torch(
                    flax_module, identity(original.nodes, slot.path), array, own
                )
        self._mode_was_set, self.training = False, model.starts_training
        self._start(
            flax_calls.Calls(model, [flax_calls.type_of(tensors[x.path]) for x in model.slots], fitting)
        )
        self._hold(tensors)
        self._watch(original)
        if original is not None:
            mode_calls.listen(self, nnx.Module)

    def _hear(self, layers: Iterable[nnx.Module], filters: Any, attributes: Mapping[str, Any]) -> None:
        """Flax's `train()` or `eval()` overrules torch's, even if it leaves Flax's own flags as they were."""
        flags = {name: x for name, x in attributes.items() if name in flax_modes.NNX_FLAGS and x is not None}
        if filters or not flags or (original := self._watched.original) is None or context.tracing():
            return
        reached = {id(vars(x)) for x in layers}
        if reached.isdisjoint(id(vars(x)) for x in original.nodes.values() if isinstance(x, nnx.Module)):
            return
        self._follow()
        for place, path, _ in _starts(self._programs.model):
            node, layer = original.nodes.get(path), self._owner(place)
            if isinstance(node, nnx.Module) and id(vars(node)) in reached and layer is not None:
                modes = {flags.get(name) for name in flax_modes.nnx_flags(node) or flax_modes.NNX_FLAGS}
                if layer._mode_was_set and len(modes) == 1 and None not in modes:
                    layer.training = not modes.pop()
                    for child in layer.children():
                        if not isinstance(child, flax_layers.Layer) or child._programs is not self._programs:
                            child.train(layer.training)

    def _watch(self, original: Original | None) -> None:
        attributes = self._programs.model.attributes()
        self._watched = Probe(original, [x for x in attributes if type(x) is not tuple and trees.split(x)])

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
        nodes = original.present_nodes()
        module = flax_models.without_sown_variables(original.module, original.nodes)
        # Sown variables stay unknown, so that they are never taken for state.
        known = flax_modes.nnx_nodes(module, nnx.Pytree | nnx.Variable)
        if added := [
            (path, name) for path, name in old.added if nodes.get(path) is original.nodes.get(path, old)
        ]:
            layers = flax_modes.nnx_nodes(module := nnx.clone(module))
            for path, name in added:
                flax_models.assign(layers[path], name, nnx.clone(vars(old.layer_at(path, ()))[name]))
        model, tensors = NnxModel(module, added), self._tensors()
        before = [identity(original.nodes, slot.path) for slot in old.slots]
        now = [identity(nodes, slot.path) for slot in model.slots]
        if (now, model.slots) != (before, old.slots) and context.tracing():
            raise errors.StateError(
                f"{model.name} has other variables than when it was wrapped. Call its FlaxNNModule once "
                "outside the traced code, which makes tensors for them."
            )
        if (now, model.slots, model.graph) != (before, old.slots, old.graph):
            kept, stay = dict(zip(before, tensors, strict=True)), set(zip(before, old.slots, strict=True))
            new = {
                slot.path: tensor_near(array, tensors) if kept.get(source) is None else kept[source]
                for slot, source, array in zip(model.slots, now, model.arrays_of(module), strict=True)
                if (source, slot) not in stay
            }
            self._refill(model, new)
            self._watch(original)
        for place, path, start in {*_starts(model)} - {*_starts(old)}:
            # Once torch has set the mode, only a change to a layer's own flag overrules that.
            is_own = (
                path in nodes
                and nodes[path] is original.nodes.get(path)
                and flax_modes.nnx_flags(nodes[path])
            )
            if (is_own or not self._mode_was_set) and (layer := self._owner(place)) is not None:
                layer.training = start
        for place, layer in self._holders().items():
            for name in layer._given:
                pair = old.layer_at(place, ()), model.layer_at(place, ())
                first, last = (trees.flatten(getattr(x, name, None), flax_models.is_layer)[1] for x in pair)
                if first != last:  # Flax's new value replaces the one that was set here.
                    vars(layer).pop(name, None)
        original.nodes, original.followed = {path: nodes[path] for path in known}, original.version

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            self._follow()  # So that `parameters()` has those of a layer that was just swapped in.
        return super().named_modules(*args, **kwargs)

    def _save_to_state_dict(self, *args: Any) -> None:
        self._follow()
        super()._save_to_state_dict(*args)

    def __getstate__(self) -> dict[str, Any]:
        self._follow()
        return super().__getstate__() | {"_watched": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "_aliases"})
        is_old = isinstance(calls := state["_programs"], bytes)
        self._start(flax_calls.described(calls, []) if is_old else calls)
        self._watch(None)
        if is_old:  # There, children's modes mean nothing.
            self._programs.types = list(map(flax_calls.type_of, self._tensors()))
            for place, _, start in self._programs.model.layers:
                self._owner(place).training = self.training if self._mode_was_set else start

    def forward(self, /, *args: Any, method: Method = None, **kwargs: Any) -> Any:
        """Calls the Flax module, or its `method`. Tensors and arrays are traced; other arguments are static."""
        return self._method(method, *args, **kwargs)

    def to_flax(self) -> Any:
        """The Linen variables, or a new NNX module, with copies of today's weights."""
        settings = self._settings(None)[0]
        return self._programs.model.build(self._arrays(), settings)


def _starts(model: FlaxModel) -> list[tuple[Any, Any, bool]]:
    return [((), (), model.starts_training), *model.layers]


def statistics_of(module: FlaxNNModule) -> list[str]:
    """The names of the buffers that are running statistics."""
    return [".".join(slot.path) for slot in module._programs.model.slots if slot.is_statistic]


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
    fitting, seen, sown = "", dict[Any, Any](), set[tuple[str, ...]]()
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
            variables = LinenModel.initialise(module, start, randomness.next_key(), args, kwargs, seen, sown)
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
    model = LinenModel(module, variables, sown, seen)
    return model, model.leaves.take(variables), fitting
