"""Linen and NNX modules behind one interface: a flat list of named arrays, and a pure call."""

from __future__ import annotations

import dataclasses
import inspect
import re
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import flax
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx, traverse_util
from flax.core import scope

from flaxbridge.base import dtypes, errors, trees
from flaxbridge.base.compat import flax_modules
from flaxbridge.nn import flax_modes
from flaxbridge.nn.flax_modes import Method, Path, Settings

_NOT_FIELDS = {"name", "parent", "training"}


@dataclasses.dataclass(frozen=True)
class Slot:
    """One array of the model that torch holds."""

    path: tuple[str, ...]
    trainable: bool
    is_statistic: bool = False
    is_key: bool = False


class FlaxModel(Protocol):
    name: str
    slots: list[Slot]
    starts_training: bool
    layers: list[tuple[Path, Path | None, bool]]
    """The torch children, parents first: each one's place, the path of its Flax layer, and its first mode."""
    norms: set[Path]
    """The places of those that stand for a batch norm's statistics."""
    fields: set[str]
    """The names of the module's own plain attributes."""

    def function(self, method: Method) -> Callable[..., Any]:
        """The method as a function that takes the module first."""

    def build(self, arrays: Sequence[Any], settings: Settings) -> Any:
        """What Flax users hold, filled with `arrays`: Linen variables, or an NNX module."""

    def hollow(self) -> tuple[Any, ...]:
        """The constructor's arguments, with a placeholder for each array that torch holds."""

    def attributes(self) -> list[Any]:
        """What the module and its layers hold besides variables."""

    def call(
        self, arrays: Sequence[Any], key: jax.Array, settings: Settings, args: Any, kwargs: Any
    ) -> tuple[Any, list[Any]]:
        """The method's result, and the arrays after it."""


def _is_held_by_torch(leaf: Any) -> bool:
    # A Python number in a variable is state like any other, as it is under nnx.jit.
    if isinstance(leaf, int | float | np.number):
        return True
    return isinstance(leaf, jax.Array | np.ndarray) and (dtypes.has_torch_dtype(leaf) or dtypes.is_key(leaf))


def _as_stored(leaf: Any) -> Any:
    # Torch holds a key as its words, signed since few of its operators take uint32.
    if dtypes.is_key(leaf):
        return jax.random.key_data(leaf).view(jnp.int32)
    return leaf if isinstance(leaf, jax.Array | np.ndarray) else jnp.asarray(leaf)


def keys_of(path: Sequence[Any]) -> list[str]:
    # A variable or a partitioning box keeps its array in `.value`, which is no part of the name.
    return [jax.tree_util.keystr((k,), simple=True) for k in path if getattr(k, "name", None) != "value"]


def _names(path: Sequence[Any]) -> tuple[str, ...]:
    return tuple(piece for key in keys_of(path) for piece in key.split("."))


class _Leaves:
    """A pytree, split into the arrays that torch holds and the rest."""

    def __init__(self, tree: Any) -> None:
        found, self.structure = jax.tree.flatten_with_path(tree)
        self.held = [i for i, (_, leaf) in enumerate(found) if _is_held_by_torch(leaf)]
        self.paths = [found[i][0] for i in self.held]
        self.rest = [None if _is_held_by_torch(leaf) else leaf for _, leaf in found]
        self.keys = {i: jax.random.key_impl(leaf) for i, (_, leaf) in enumerate(found) if dtypes.is_key(leaf)}

    def are_keys(self) -> list[bool]:
        return [i in self.keys for i in self.held]

    def fill(self, arrays: Sequence[Any]) -> Any:
        given = dict(zip(self.held, arrays, strict=True))
        for i, impl in self.keys.items():
            given[i] = jax.random.wrap_key_data(given[i].view(jnp.uint32), impl=impl)
        return jax.tree.unflatten(self.structure, [given.get(i, leaf) for i, leaf in enumerate(self.rest)])

    def hollow(self) -> Any:
        held = set(self.held)
        leaves = [np.zeros((), np.float32) if i in held else leaf for i, leaf in enumerate(self.rest)]
        for i, impl in self.keys.items():
            leaves[i] = jax.random.key(0, impl=impl)
        return jax.tree.unflatten(self.structure, leaves)

    def take(self, tree: Any) -> list[Any]:
        found = {path: leaf for path, leaf in jax.tree.flatten_with_path(tree)[0] if _is_held_by_torch(leaf)}
        if changed := sorted(".".join(_names(path)) for path in found.keys() ^ set(self.paths)):
            raise ValueError(
                f"The call adds or removes Flax variables: {', '.join(changed)}. A torch module's buffers are "
                "fixed. Create them when the Flax module is initialised, or return the values instead."
            )
        return [_as_stored(found[path]) for path in self.paths]


def function_of(module: Any, method: Method) -> Callable[..., Any]:
    if callable(method):
        return getattr(method, "__func__", method)
    if not callable(found := getattr(module, name := method or "__call__", None)):
        raise AttributeError(f"{type(module).__name__} has no method {name!r}.")
    if inspect.ismethod(found):
        return found.__func__
    return lambda module, /, *args, **kwargs: getattr(module, name)(*args, **kwargs)  # A submodule, say.


def _places(paths: Iterable[Path]) -> list[Path]:
    return list(dict.fromkeys(path[:n] for path in paths for n in range(1, len(path) + 1)))


def _norms(slots: list[Slot]) -> set[Path]:
    paths = {slot.path for slot in slots if slot.is_statistic}
    return {path[:-1] for path in paths if path[-1] == "mean" and (*path[:-1], "var") in paths}


class LinenModel:
    starts_training = True

    def __init__(self, module: linen.Module, variables: Mapping[str, Any]) -> None:
        self.module, self.name = module, type(module).__name__
        self.leaves = _Leaves(variables)
        self.mutable = [collection for collection in variables if collection != "params"]
        self.slots = [
            Slot(
                path[1:] if path[0] == "params" else path,
                path[0] == "params",
                path[0] == "batch_stats",
                is_key,
            )
            for path, is_key in zip(map(_names, self.leaves.paths), self.leaves.are_keys(), strict=True)
        ]
        self.norms, self.fields = (
            _norms(self.slots),
            {x.name for x in dataclasses.fields(module)} - _NOT_FIELDS,
        )
        own = set(_places(slot.path[:-1] for slot in self.slots if slot.trainable))
        self.layers = [
            (place, place if place in own else place[1:] if place in self.norms or place[1:] else None, True)
            for place in _places(slot.path[:-1] for slot in self.slots)
        ]

    @staticmethod
    def initialise(
        module: linen.Module, start: jax.Array, key: jax.Array, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """The parameters come from `start`, and the other streams from `key`."""
        kwargs = dict(kwargs)
        fn, given = function_of(module, kwargs.pop("method", None)), kwargs.pop("rngs", None)
        if given is None or isinstance(given, Mapping):
            given = {"params": start, **(given or {})}
        with flax_modes.in_linen(module, fn, Settings(None, None, None), args, kwargs) as kwargs:
            return _with_streams(
                lambda rngs: module.init(rngs, *args, method=fn, **kwargs), key, given, ("params", "dropout")
            )

    def function(self, method: Method) -> Callable[..., Any]:
        return function_of(self.module, method)

    def build(self, arrays: Sequence[Any], settings: Settings) -> Any:
        return self.leaves.fill(arrays)

    def hollow(self) -> tuple[Any, ...]:
        return self.module, self.leaves.hollow()

    def attributes(self) -> list[Any]:
        return list(_fields(self.module))

    def call(
        self, arrays: Sequence[Any], key: jax.Array, settings: Settings, args: Any, kwargs: Any
    ) -> tuple[Any, list[Any]]:
        fn, variables, kwargs = self.function(settings.method), self.leaves.fill(arrays), dict(kwargs)
        given, asked = kwargs.pop("rngs", None), kwargs.pop("mutable", False)
        mutable = scope.union_filters(self.mutable, asked)

        def apply(rngs: dict[str, jax.Array]) -> Any:
            return self.module.apply(variables, *args, rngs=rngs, mutable=mutable, method=fn, **kwargs)

        with flax_modes.in_linen(self.module, fn, settings, args, kwargs) as kwargs:
            result, updated = _with_streams(apply, key, given, ("dropout",))
        if asked is not False:
            result = result, {name: tree for name, tree in updated.items() if scope.in_filter(asked, name)}
        return result, self.leaves.take({name: updated.get(name, tree) for name, tree in variables.items()})


def _fields(module: linen.Module) -> Iterator[Any]:
    own = [getattr(module, x.name, None) for x in dataclasses.fields(module) if x.name != "parent"]
    yield from own
    for layer in trees.flatten(own, lambda x: isinstance(x, linen.Module))[0]:
        yield from _fields(layer)


def without_sown(variables: Mapping[str, Any]) -> Mapping[str, Any]:
    """`sow` appends to a tuple at each call. Such a collection is output, not state."""

    def is_sown(collection: Any) -> bool:
        entries = jax.tree.leaves(collection, is_leaf=lambda x: isinstance(x, tuple))
        return bool(entries) and all(type(entry) is tuple and len(entry) == 1 for entry in entries)

    kept = {name: tree for name, tree in variables.items() if name == "params" or not is_sown(tree)}
    return variables if len(kept) == len(variables) else kept


def _with_streams(run: Callable[[Any], Any], key: jax.Array, given: Any, names: tuple[str, ...]) -> Any:
    """`run(rngs)` with a key for each stream that it asks for.

    Linen would serve them all from "params", but a lifted `scan` or `vmap` splits streams by name.
    """
    if not isinstance(given, Mapping):
        given = {} if given is None else {"params": given, "dropout": given}
    numbers = {"params": 0, "dropout": 1}
    while True:
        rngs = {name: jax.random.fold_in(key, numbers.get(name, zlib.crc32(name.encode()))) for name in names}
        try:
            return run(rngs | dict(given))
        except flax.errors.InvalidRngError as error:
            asked = [*re.findall('needs PRNG for "(.+?)"', str(error)), "params"]
            if not (new := [name for name in asked if name not in names]):
                raise
            names += (new[0],)


def _is_sown(variable: Any) -> bool:
    # `sow` appends to a tuple at each call. Such a variable is output, not state.
    value = variable.get_value() if isinstance(variable, nnx.Variable) else None
    return type(value) is tuple and not isinstance(variable, nnx.Param)


def without_sown_variables(module: nnx.Module, known: Container[Path] | None = None) -> nnx.Module:
    """A tuple of several values may be state too, if it is one of those `known` or if none are."""

    def is_output(path: Any, x: Any) -> bool:
        if not _is_sown(x):
            return False
        is_new = known is not None and tuple(map(str, path)) not in known
        return is_new or isinstance(x, nnx.Intermediate) or len(x.get_value()) == 1

    if any(is_output(*found) for found in nnx.iter_graph(module)):
        nnx.pop(module := nnx.clone(module), is_output)
    return module


class NnxModel:
    def __init__(self, module: nnx.Module) -> None:
        self.name = type(module).__name__
        self.graph, params, others, self.streams = self._split(module)
        self.leaves = _Leaves((params, others))
        statistics = {_names(path) for path, _ in jax.tree.leaves_with_path(nnx.state(module, nnx.BatchStat))}
        places = [(_names(path[1:]), path[0].idx == 0) for path in self.leaves.paths]
        self.slots = [
            Slot(name, trainable, name in statistics, is_key)
            for (name, trainable), is_key in zip(places, self.leaves.are_keys(), strict=True)
        ]
        flags = {
            path: [*flax_modes.nnx_flags(x).values()] for path, x in flax_modes.nnx_nodes(module).items()
        }
        every = [flag for found in flags.values() for flag in found]
        self.starts_training = not any(every) or False in every
        self.norms, self.fields = (
            _norms(self.slots),
            {name for name in vars(module) if name[0] != "_"} - _NOT_FIELDS,
        )
        starts: dict[Path, bool] = {(): self.starts_training}
        for place in _places([*(slot.path[:-1] for slot in self.slots), *(p for p in flags if flags[p])]):
            starts[place] = not any(flags[place]) if flags.get(place) else starts[place[:-1]]
        self.layers: list[tuple[Path, Path | None, bool]] = [
            (place, place, start) for place, start in starts.items() if place
        ]
        if () in self.norms:
            self.layers.append((("statistics",), (), self.starts_training))
            self.norms.add(("statistics",))

    @staticmethod
    def _split(module: nnx.Module) -> Any:
        parts: Any = nnx.split(module, nnx.Param, nnx.RngState, ...)
        graph, params, streams, others = parts
        return graph, params, others, streams

    def function(self, method: Method) -> Callable[..., Any]:
        return function_of(self.hollow()[0], method)

    def hollow(self) -> tuple[Any, ...]:
        return (nnx.merge(self.graph, *self.leaves.hollow(), self.streams),)

    def attributes(self) -> list[Any]:
        layers = [node for _, node in nnx.iter_graph(self.hollow()[0]) if isinstance(node, nnx.Module)]
        found = [x for layer in layers for name, x in vars(layer).items() if not name.startswith("_pytree")]
        return [x for x in found if not isinstance(x, nnx.Variable | nnx.Pytree)]

    def arrays_of(self, module: nnx.Module) -> list[Any]:
        return self.leaves.take(self._split(module)[1:3])

    def build(self, arrays: Sequence[Any], settings: Settings, key: jax.Array | None = None) -> Any:
        found, structure = jax.tree.flatten(self.streams)
        if key is not None:
            found = [
                x if dtypes.has_torch_dtype(x) else _keys_like(x, jax.random.fold_in(key, i))
                for i, x in enumerate(found)
            ]
        module = nnx.merge(self.graph, *self.leaves.fill(arrays), jax.tree.unflatten(structure, found))
        flax_modes.set_in_nnx(module, settings)
        return module

    def call(
        self, arrays: Sequence[Any], key: jax.Array, settings: Settings, args: Any, kwargs: Any
    ) -> tuple[Any, list[Any]]:
        own, passed = jax.random.split(key)
        module = self.build(arrays, settings, own)
        fn = function_of(module, settings.method)
        kwargs, left_out = (
            flax_modes.prepare_nnx_call(module, fn, settings, args, kwargs),
            flax_modes.not_given(fn, args, {}),
        )
        asked = False if "mutable" in left_out else kwargs.pop("mutable", False)
        if "rngs" in left_out and "rngs" not in kwargs:
            kwargs = kwargs | {"rngs": nnx.Rngs(passed)}
        module.set_attributes(_may_grow=False, raise_if_not_found=False)
        before = _plain_attributes(module)
        result = fn(module, *args, **kwargs)
        if changed := sorted({name for name, _ in before ^ _plain_attributes(module)}):
            raise errors.StateError(
                f"The call changes the attribute {', '.join(changed)}, which a compiled call would do only once. "
                "Keep it in an nnx.Variable."
            )
        params, others = self._split(module)[1:3]
        known = {path for path, _ in nnx.to_flat_state(self.leaves.fill(arrays)[1])}
        variables = list(nnx.to_flat_state(others))
        returned = {} if asked is False else _collections(variables, asked)
        outputs = {path for found in returned.values() for path in found}
        kept = [
            (p, v)
            for p, v in variables
            if p in known or not (p in outputs or _is_sown(v) or isinstance(v, nnx.Intermediate))
        ]
        if asked is not False:
            result = result, {name: traverse_util.unflatten_dict(found) for name, found in returned.items()}
        return result, self.leaves.take((params, nnx.from_flat_state(kept)))


def _collections(variables: list[Any], asked: Any) -> dict[str, dict[Any, Any]]:
    """The values that `mutable=` asks for, under Linen's name for their type or else under the type's own."""
    wanted = asked if isinstance(asked, list | tuple | set) else [asked]
    found: dict[str, dict[Any, Any]] = {}
    for path, variable in variables:
        if isinstance(variable, nnx.Variable):
            name = flax_modules.collection_of(type(variable))
            if any(
                x is True or x == name or (isinstance(x, type) and isinstance(variable, x)) for x in wanted
            ):
                found.setdefault(name, {})[path] = variable.get_value()
    return found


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
