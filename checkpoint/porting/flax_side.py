"""What users hold of a Flax model, as named arrays and, as far as they can be known, named layers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import linen, nnx

from flaxbridge.checkpoint.porting.names import Index, join, parents
from flaxbridge.nn.flax_models import LinenModel, Settings, keys_of

# Hears of each call of a layer: its name, the layer, its arguments and its result.
Listener = Callable[[str, Any, Any, Any], None]

_KINDS = {
    **dict.fromkeys(("Linear", "LinearGeneral", "Dense", "DenseGeneral"), "Linear"),
    **dict.fromkeys(("LSTMCell", "OptimizedLSTMCell"), "LSTMCell"),
    **dict.fromkeys(("MultiHeadAttention", "MultiHeadDotProductAttention"), "MultiHeadAttention"),
    **{name: name for name in ("Conv", "ConvTranspose", "Embed", "GRUCell", "SimpleCell")},
    **{name: name for name in ("BatchNorm", "InstanceNorm", "LayerNorm", "GroupNorm", "RMSNorm")},
}
_SCRATCH_COLLECTIONS = ("cache", "intermediates", "perturbations")
_SCRATCH_VARIABLES = (nnx.RngState, nnx.Cache, nnx.Intermediate)


def kind_of(layer: Any) -> str | None:
    """Which standard layer this is. None for any other, and for one that is not known."""
    names = (cls.__name__ for cls in type(layer).__mro__ if cls.__module__.startswith("flax."))
    return next((_KINDS[name] for name in names if name in _KINDS), None)


class FlaxSide:
    def __init__(self) -> None:
        self.arrays: dict[str, Any] = {}
        self.layers: dict[str, Any] = {}

    def names(self) -> set[str]:
        return {*self.arrays, *self.layers, *(parent for name in self.arrays for parent in parents(name))}

    def index(self) -> Index:
        return Index(self.names())

    def identity(self, name: str) -> Any:
        """Equal for the names of one shared variable."""
        return name

    def filled(self, values: Mapping[str, np.ndarray]) -> Any:
        """The NNX module, or new variables, with these values in the place of the old ones."""
        raise NotImplementedError

    def run(self, args: Any, kwargs: Any, listener: Listener) -> Any:
        """Calls the model in eval mode, and leaves it as it was."""
        raise NotImplementedError


def flax_side(model: Any, sample_args: Any = None) -> FlaxSide:
    if isinstance(model, nnx.Module):
        return _Nnx(model)
    if isinstance(model, linen.Module):
        if model.scope is None:
            raise TypeError(
                f"{type(model).__name__} holds no weights. Pass (module, variables) or module.bind(variables), "
                "with the variables from module.init."
            )
        return _Variables(*model.unbind(), sample_args)
    if isinstance(model, tuple | list) and len(model) == 2 and isinstance(model[0], linen.Module):
        return _Variables(model[0], model[1], sample_args)
    if isinstance(model, Mapping):
        return _Variables(None, model, sample_args)
    raise TypeError(
        "Expected an NNX module, Linen variables, a bound Linen module or (module, variables), "
        f"not a {type(model).__name__}."
    )


def _placed(value: np.ndarray, old: Any) -> Any:
    # A copy, because JAX adopts host memory, and this may be a torch tensor's.
    value = np.array(value, order="C")
    if isinstance(old, np.ndarray):
        return value
    sharding: Any = old.sharding if getattr(old, "committed", True) else None
    is_abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
    return jax.device_put(value, sharding.spec if is_abstract else sharding)


def _walk(node: Any, name: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Unlike `nnx.iter_graph`, gives a shared layer or variable under each of its names."""
    yield name, node
    if isinstance(node, nnx.Module):
        children: Any = vars(node).items()
    else:
        children = (
            node.items()
            if isinstance(node, Mapping)
            else enumerate(node)
            if isinstance(node, list | tuple)
            else ()
        )
    for key, child in children:
        if id(child) not in above:
            yield from _walk(child, join(name, str(key)), (*above, id(node)))


def _is_weight(node: Any) -> bool:
    is_kept = isinstance(node, nnx.Variable) and not isinstance(node, _SCRATCH_VARIABLES)
    return is_kept and hasattr(node.get_value(), "shape")


class _Nnx(FlaxSide):
    def __init__(self, module: nnx.Module) -> None:
        super().__init__()
        self.module, self.variables = module, {}
        for name, node in _walk(module):
            if isinstance(node, nnx.Module):
                self.layers[name] = node
            elif _is_weight(node):
                self.variables[name], self.arrays[name] = node, node.get_value()

    def identity(self, name: str) -> Any:
        return id(self.variables[name])

    def filled(self, values: Mapping[str, np.ndarray]) -> Any:
        placed = {name: _placed(value, self.arrays[name]) for name, value in values.items()}
        for name, array in placed.items():
            self.variables[name].set_value(array)
        return self.module

    def run(self, args: Any, kwargs: Any, listener: Listener) -> Any:
        model: Any = nnx.clone(self.module)
        model.eval()
        for name, layer in list(_walk(model)):
            if isinstance(layer, nnx.Module) and callable(layer):
                _listen(layer, name, listener)
        return model(*args, **kwargs)


def _listen(layer: Any, name: str, listener: Listener) -> None:
    """NNX has no hooks, so the layer gets a subclass of its own."""
    base: Any = type(layer)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = base.__call__(self, *args, **kwargs)
        listener(name, self, (args, kwargs), result)
        return result

    object.__setattr__(layer, "__class__", type(base)(base.__name__, (base,), {"__call__": call}))


class _Variables(FlaxSide):
    """Linen's collections, its bare parameters, or an NNX state."""

    def __init__(self, module: linen.Module | None, variables: Mapping[str, Any], sample_args: Any) -> None:
        super().__init__()
        self.module, self.variables = module, variables
        self.has_collections = "params" in variables or "batch_stats" in variables or not variables
        for path, leaf in jax.tree.flatten_with_path(variables)[0]:
            if hasattr(leaf, "shape") and (name := self._name(path)):
                self.arrays[name] = leaf
        if sample_args is not None:
            self._trace(tuple(sample_args) if isinstance(sample_args, tuple | list) else (sample_args,))
        elif module is not None:
            self._find_declared(module.bind(self._collections(variables)))

    def _collections(self, variables: Any) -> Any:
        return variables if self.has_collections else {"params": variables}

    def _name(self, path: Any) -> str | None:
        parts = keys_of(path)
        if "rngs" in parts or (self.has_collections and parts[0] in _SCRATCH_COLLECTIONS):
            return None
        return join(*parts[self.has_collections :])

    def _find_declared(self, root: linen.Module) -> None:
        """The layers that are fields or come from `setup`. Those of a compact method exist only in a call."""
        self.layers[""] = root
        for name in sorted(self.names() - {"", *self.arrays}):
            above, _, key = name.rpartition(".")
            group, _, position = key.rpartition("_")
            owner = self.layers.get(above)
            found = jax.tree.leaves(
                [getattr(owner, key, None), getattr(owner, group, None) if position else None]
            )
            for layer in found:
                if isinstance(layer, linen.Module) and layer.name == key:
                    self.layers[name] = layer

    def _trace(self, args: tuple[Any, ...]) -> None:
        def call(variables: Any) -> None:
            with self._listening(lambda name, layer, *_: self.layers.setdefault(name, layer)):
                self._apply(variables, args, {})

        jax.eval_shape(call, self.variables)

    def _apply(self, variables: Any, args: Any, kwargs: Any) -> Any:
        if self.module is None:
            raise TypeError(
                "Variables alone can't be run. Pass (module, variables) or module.bind(variables)."
            )
        variables = self._collections(variables)
        model, settings = LinenModel(self.module, variables), Settings(False, None, None)
        return model.call(model.leaves.take(variables), jax.random.key(0), settings, args, kwargs)[0]

    @staticmethod
    def _listening(listener: Listener) -> contextlib.AbstractContextManager[Any]:
        def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
            result = method(*args, **kwargs)
            if context.method_name == "__call__" and context.module.scope is not None:
                listener(join(*context.module.path), context.module, (args, kwargs), result)
            return result

        return linen.intercept_methods(intercept)

    def filled(self, values: Mapping[str, np.ndarray]) -> Any:
        def fill(path: Any, old: Any) -> Any:
            name = self._name(path)
            return _placed(values[name], old) if name and name in values else old

        return jax.tree.map_with_path(fill, self.variables)

    def run(self, args: Any, kwargs: Any, listener: Listener) -> Any:
        with self._listening(listener):
            return self._apply(self.variables, args, kwargs)
