"""Linen and NNX modules behind one interface: a flat list of named arrays, and a pure call."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from flaxbridge import dtypes
from flaxbridge.runtime import errors

Method = str | Callable[..., Any] | None

# The names that Flax code gives its mode switch, with the value that means training.
_MODE_FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


@dataclasses.dataclass(frozen=True)
class Slot:
    """One array of the model that torch holds."""

    path: tuple[str, ...]
    trainable: bool


class FlaxModel(Protocol):
    slots: list[Slot]
    starts_training: bool

    def build(self, arrays: Sequence[Any], training: bool | None) -> Any:
        """What Flax users hold, filled with `arrays`: Linen variables, or an NNX module."""

    def call(
        self,
        arrays: Sequence[Any],
        key: jax.Array,
        training: bool | None,
        method: Method,
        args: Any,
        kwargs: Any,
    ) -> tuple[Any, list[Any]]:
        """The method's result, and the arrays after it."""


def _is_held_by_torch(leaf: Any) -> bool:
    # A Python number in a variable is state like any other, as it is under nnx.jit.
    if isinstance(leaf, int | float | np.number):
        return True
    return isinstance(leaf, jax.Array | np.ndarray) and dtypes.has_torch_dtype(leaf)


def _names(path: Sequence[Any]) -> tuple[str, ...]:
    # A variable or a partitioning box keeps its array in `.value`, which is no part of the name.
    parts = (jax.tree_util.keystr((k,), simple=True) for k in path if getattr(k, "name", None) != "value")
    return tuple(piece for part in parts for piece in part.split("."))


class _Leaves:
    """A pytree, split into the arrays that torch holds and the rest."""

    def __init__(self, tree: Any) -> None:
        found, self.structure = jax.tree.flatten_with_path(tree)
        self.held = [i for i, (_, leaf) in enumerate(found) if _is_held_by_torch(leaf)]
        self.paths = [found[i][0] for i in self.held]
        self.rest = [None if _is_held_by_torch(leaf) else leaf for _, leaf in found]

    def fill(self, arrays: Sequence[Any]) -> Any:
        given = dict(zip(self.held, arrays, strict=True))
        return jax.tree.unflatten(self.structure, [given.get(i, leaf) for i, leaf in enumerate(self.rest)])

    def take(self, tree: Any) -> list[Any]:
        found = {path: leaf for path, leaf in jax.tree.flatten_with_path(tree)[0] if _is_held_by_torch(leaf)}
        if changed := sorted(".".join(_names(path)) for path in found.keys() ^ set(self.paths)):
            raise ValueError(
                f"The call adds or removes Flax variables: {', '.join(changed)}. A torch module's buffers are "
                "fixed. Create them when the Flax module is initialised, or return the values instead."
            )
        return [
            x if isinstance(x := found[path], jax.Array | np.ndarray) else jnp.asarray(x)
            for path in self.paths
        ]


def _unbound(module: Any, method: Method) -> Callable[..., Any]:
    if callable(method):
        return getattr(method, "__func__", method)
    if not callable(fn := getattr(type(module), method or "__call__", None)):
        raise AttributeError(f"{type(module).__name__} has no method {method or '__call__'!r}.")
    return fn


def _not_given(fn: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> set[str]:
    """The parameters of a method that the call leaves out."""
    parameters = list(inspect.signature(fn).parameters.values())[1:]
    positional = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY][: len(args)]
    return {p.name for p in parameters} - {*positional, *kwargs}


class LinenModel:
    starts_training = True

    def __init__(self, module: linen.Module, variables: Mapping[str, Any]) -> None:
        self.module = module
        self.leaves = _Leaves(variables)
        self.mutable = [collection for collection in variables if collection != "params"]
        names = map(_names, self.leaves.paths)
        self.slots = [Slot(path[1:], True) if path[0] == "params" else Slot(path, False) for path in names]

    @staticmethod
    def initialise(module: linen.Module, key: jax.Array, args: Any, kwargs: dict[str, Any]) -> Any:
        kwargs = dict(kwargs)
        fn = _unbound(module, kwargs.pop("method", None))
        rngs = _linen_rngs(key, kwargs)
        variables = module.init(rngs, *args, method=fn, **_with_mode(module, fn, True, args, kwargs))
        return {name: tree for name, tree in variables.items() if name == "params" or not _is_sown(tree)}

    def build(self, arrays: Sequence[Any], training: bool | None) -> Any:
        return self.leaves.fill(arrays)

    def call(
        self,
        arrays: Sequence[Any],
        key: jax.Array,
        training: bool | None,
        method: Method,
        args: Any,
        kwargs: Any,
    ) -> tuple[Any, list[Any]]:
        fn, variables, kwargs = _unbound(self.module, method), self.leaves.fill(arrays), dict(kwargs)
        rngs = _linen_rngs(key, kwargs)
        kwargs = _with_mode(self.module, fn, training is not False, args, kwargs)
        result, updated = self.module.apply(
            variables, *args, rngs=rngs, mutable=self.mutable, method=fn, **kwargs
        )
        return result, self.leaves.take({**variables, **updated})


def _is_sown(collection: Any) -> bool:
    """`sow` appends to a tuple at each call. Such a collection is output, not state."""
    entries = jax.tree.leaves(collection, is_leaf=lambda x: isinstance(x, tuple))
    return all(type(entry) is tuple and len(entry) == 1 for entry in entries)


def _linen_rngs(key: jax.Array, kwargs: dict[str, Any]) -> dict[str, jax.Array]:
    # Linen serves any stream that it is not given from "params".
    given = kwargs.pop("rngs", None)
    given = (
        {} if given is None else given if isinstance(given, Mapping) else {"params": given, "dropout": given}
    )
    return {"params": jax.random.fold_in(key, 0), "dropout": jax.random.fold_in(key, 1), **given}


def _with_mode(
    module: linen.Module, fn: Any, training: bool, args: Any, kwargs: dict[str, Any]
) -> dict[str, Any]:
    # Linen refuses a flag that is given both as a field and as an argument.
    fields = {field.name for field in dataclasses.fields(module) if getattr(module, field.name) is not None}
    open_flags = (_not_given(fn, args, kwargs) - fields) & _MODE_FLAGS.keys()
    return kwargs | {name: training == _MODE_FLAGS[name] for name in open_flags}


class NnxModel:
    def __init__(self, module: nnx.Module) -> None:
        self.graph, params, others, self.streams = self._split(module)
        self.leaves = _Leaves((params, others))
        self.slots = [Slot(_names(path[1:]), path[0].idx == 0) for path in self.leaves.paths]
        flags = [
            getattr(node, name, None)
            for _, node in nnx.iter_graph(module)
            for name in ("deterministic", "use_running_average")
            if isinstance(node, nnx.Module)
        ]
        self.starts_training = not any(flags) or False in flags
        self.mode_is_open = not any(flags)

    @staticmethod
    def _split(module: nnx.Module) -> Any:
        parts: Any = nnx.split(module, nnx.Param, nnx.RngState, ...)
        graph, params, streams, others = parts
        return graph, params, others, streams

    def arrays_of(self, module: nnx.Module) -> list[Any]:
        return self.leaves.take(self._split(module)[1:3])

    def build(self, arrays: Sequence[Any], training: bool | None, key: jax.Array | None = None) -> Any:
        found, structure = jax.tree.flatten(self.streams)
        if key is not None:
            found = [
                x if dtypes.has_torch_dtype(x) else _keys_like(x, jax.random.fold_in(key, i))
                for i, x in enumerate(found)
            ]
        module = nnx.merge(self.graph, *self.leaves.fill(arrays), jax.tree.unflatten(structure, found))
        # Until the user sets a mode, layers keep theirs: some may be frozen on purpose.
        if training is not None or self.mode_is_open:
            module.eval() if training is False else module.train()
        return module

    def call(
        self,
        arrays: Sequence[Any],
        key: jax.Array,
        training: bool | None,
        method: Method,
        args: Any,
        kwargs: Any,
    ) -> tuple[Any, list[Any]]:
        own, passed = jax.random.split(key)
        module = self.build(arrays, training, own)
        fn = _unbound(module, method)
        if "rngs" in _not_given(fn, args, kwargs):
            kwargs = kwargs | {"rngs": nnx.Rngs(passed)}
        before = _plain_attributes(module)
        result = fn(module, *args, **kwargs)
        if changed := sorted({name for name, _ in before ^ _plain_attributes(module)}):
            raise errors.StateError(
                f"The call changes the attribute {', '.join(changed)}, which a compiled call would do only once. "
                "Keep it in an nnx.Variable."
            )
        params, others = self._split(module)[1:3]
        known = {path for path, _ in nnx.to_flat_state(self.leaves.fill(arrays)[1])}
        kept = [
            (p, v) for p, v in nnx.to_flat_state(others) if p in known or not isinstance(v, nnx.Intermediate)
        ]
        return result, self.leaves.take((params, nnx.from_flat_state(kept)))


def _plain_attributes(module: nnx.Module) -> set[tuple[str, str]]:
    return {
        (".".join(map(str, (*path, name))), repr(value))
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Module)
        for name, value in vars(node).items()
        if isinstance(value, int | float | str)
    }


def _keys_like(keys: jax.Array, key: jax.Array) -> jax.Array:
    return jax.random.split(key, keys.shape) if keys.shape else key
