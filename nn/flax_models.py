"""Linen and NNX modules behind one interface: a flat list of named arrays, and a pure call."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import re
import zlib
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import flax
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx, traverse_util
from flax.core import scope

from flaxbridge.base import dtypes, errors, trees
from flaxbridge.base.compat import flax_modules, jax_core
from flaxbridge.nn import flax_modes
from flaxbridge.nn.flax_modes import Method, Path, Settings

_NOT_FIELDS = {"name", "parent", "training"}
_NO_COLLECTION = flax.errors.ScopeCollectionNotFound, flax.errors.ModifyScopeVariableError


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
    lists: dict[Path, tuple[Any, ...]]
    """The places of those that stand for a list or a dict, with its positions or keys."""
    fields: set[str]
    """The names of the module's own plain attributes."""

    def layer_at(self, path: Path, types: Iterable[Any]) -> Any:
        """The layer without its weights, or None if it is not known. `types` describe the model's arrays."""

    def function(self, layer: Any, settings: Settings) -> Callable[..., Any]:
        """What the call runs, as a function that takes the layer first."""

    def members(self, layer: Any) -> dict[str, Any]:
        """A layer's own attributes, with `METHOD` or `PROPERTY` for those that are code."""

    def likeness(self) -> Any:
        """Equal for two models of the same code and settings."""

    def build(self, arrays: Sequence[Any], settings: Settings) -> Any:
        """What Flax users hold, filled with `arrays`: Linen variables, or an NNX module."""

    def hollow(self) -> tuple[Any, ...]:
        """The constructor's arguments, with a placeholder for each array that torch holds."""

    def attributes(self) -> list[Any]:
        """What the module and its layers hold besides variables."""

    def code(self) -> list[Any]:
        """The classes and functions from which a call's code is reached."""

    def call(
        self, arrays: Sequence[Any], key: jax.Array, settings: Settings, args: Any, kwargs: Any
    ) -> tuple[Any, list[Any], FlaxModel]:
        """The method's result, the arrays after it, and their model: another one if it has added variables."""


METHOD, PROPERTY = object(), object()


def methods_of(layer: Any) -> dict[str, Any]:
    """Those that the libraries' base classes don't have."""
    shared = {*dir(linen.Module), *dir(nnx.Module)}
    names = [name for name in dir(type(layer)) if name not in shared and not name.startswith("_")]
    methods = {name: METHOD for name in names if inspect.isroutine(getattr(type(layer), name, None))}
    return methods | {name: PROPERTY for name in names if _is_property(layer, name)}


def _is_property(layer: Any, name: str) -> bool:
    found = inspect.getattr_static(type(layer), name, None)
    return isinstance(getattr(found, "wrapped", found), property)  # Linen wraps it.


def is_layer(x: Any) -> bool:
    return isinstance(x, linen.Module | nnx.Pytree | nnx.Variable)


def is_held_by_torch(leaf: Any) -> bool:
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


def names_of(path: Sequence[Any]) -> tuple[str, ...]:
    return tuple(piece for key in keys_of(path) for piece in key.split("."))


class Leaves:
    """A pytree, split into the arrays that torch holds and the rest."""

    def __init__(self, tree: Any, is_held: Callable[[Any], bool] = is_held_by_torch) -> None:
        found, self.structure = jax.tree.flatten_with_path(tree)
        self.is_held, self.held = is_held, [i for i, (_, leaf) in enumerate(found) if is_held(leaf)]
        self.paths = [found[i][0] for i in self.held]
        self.rest = [None if is_held(leaf) else leaf for _, leaf in found]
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
        found = {path: leaf for path, leaf in jax.tree.flatten_with_path(tree)[0] if self.is_held(leaf)}
        if changed := sorted(".".join(names_of(path)) for path in found.keys() ^ set(self.paths)):
            raise ValueError(
                f"The call adds or removes Flax variables: {', '.join(changed)}. Only a method other than "
                "__call__ may. Create them in one or at initialisation, or ask for sown ones with mutable=."
            )
        return [_as_stored(found[path]) for path in self.paths]


_Leaves = Leaves  # Its name in pickles of release 0.1.0.


def function_of(module: Any, method: Method) -> Callable[..., Any]:
    if callable(method):
        return getattr(method, "__func__", method)
    if _is_property(module, name := method or "__call__"):
        return lambda module: getattr(module, name)
    if not callable(found := getattr(module, name, None)):
        raise AttributeError(f"{type(module).__name__} has no method {name!r}.")
    if inspect.ismethod(found):
        return found.__func__
    return lambda module, /, *args, **kwargs: getattr(module, name)(*args, **kwargs)  # A submodule, say.


def places_of(paths: Iterable[Path]) -> list[Path]:
    return list(dict.fromkeys(path[:n] for path in paths for n in range(1, len(path) + 1)))


def lists_among(nodes: Mapping[Path, Any], places: Iterable[Path]) -> dict[Path, tuple[Any, ...]]:
    found = {place: nodes[place] for place in places if isinstance(nodes.get(place), Sequence | Mapping)}
    return {place: tuple(x if isinstance(x, Mapping) else range(len(x))) for place, x in found.items()}


def _norms(slots: list[Slot]) -> set[Path]:
    paths = {slot.path for slot in slots if slot.is_statistic}
    return {path[:-1] for path in paths if path[-1] == "mean" and (*path[:-1], "var") in paths}


class LinenModel:
    starts_training = True
    _has_looked = False
    sown: Collection[Path] = ()

    def __init__(
        self, module: linen.Module, variables: Mapping[str, Any], sown: Iterable[Path] = (), seen: Any = None
    ) -> None:
        """`sown` are the variables that `sow` has made, each with its collection first."""
        self.module, self.name, self.sown = module, type(module).__name__, set(sown)
        self.leaves, self.seen = Leaves(variables), dict(seen or {})
        """The layers by path, without variables. Those of a compact method show only in a call."""
        self.mutable = [collection for collection in variables if collection != "params"]
        self.slots = [
            Slot(
                path[1:] if path[0] == "params" else path,
                path[0] == "params",
                path[0] == "batch_stats",
                is_key,
            )
            for path, is_key in zip(map(names_of, self.leaves.paths), self.leaves.are_keys(), strict=True)
        ]
        self.norms, self.fields = (
            _norms(self.slots),
            {x.name for x in dataclasses.fields(module)} - _NOT_FIELDS,
        )
        self.lists: dict[Path, tuple[Any, ...]] = {}
        own = set(places_of(slot.path[:-1] for slot in self.slots if slot.trainable))
        self.layers = [
            (place, place if place in own else place[1:] if place in self.norms or place[1:] else None, True)
            for place in places_of(slot.path[:-1] for slot in self.slots)
        ]

    @staticmethod
    def initialise(
        module: linen.Module,
        start: jax.Array,
        key: jax.Array,
        args: Any,
        kwargs: dict[str, Any],
        seen: Any,
        sown: set[Path],
    ) -> Any:
        """The parameters come from `start`, and the other streams from `key`."""
        kwargs = dict(kwargs)
        fn, given = function_of(module, kwargs.pop("method", None)), kwargs.pop("rngs", None)
        if given is None or isinstance(given, Mapping):
            given = {"params": start, **(given or {})}
        with (
            _noting(seen),
            _noting_sown(sown),
            flax_modes.in_linen(module, fn, Settings(None, None, None), args, kwargs) as kwargs,
        ):
            return _with_streams(
                lambda rngs: module.init(rngs, *args, method=fn, **kwargs), key, given, ("params", "dropout")
            )

    def _bound(self, root: linen.Module, path: Path) -> linen.Module | None:
        layer: Any = root
        for end in range(1, len(path) + 1):
            getattr(layer, "setup_has_run", None)  # A missing attribute makes Linen call `setup`.
            held = [x for name, x in vars(layer or root).items() if name not in ("parent", "_parent_ref")]
            declared = trees.flatten(held, lambda x: isinstance(x, linen.Module))[0]
            layer = next((x for x in declared if x.scope is not None and x.path == path[:end]), None)
        if layer is not None or path not in self.seen:
            return layer
        place: Any = root.scope
        for name in path:
            place = place.push(name, reuse=True)
        return self.seen[path].clone(parent=place)

    def layer_at(self, path: Path, types: Iterable[Any]) -> Any:
        def look(root: linen.Module) -> None:
            for own in {own for _, own, _ in self.layers if own} - self.seen.keys():
                # The `setup` of a scanned layer can't run outside its scan.
                with contextlib.suppress(flax.errors.FlaxError):
                    if (layer := self._bound(root, own)) is not None:
                        self.seen[own] = layer.unbind()[0]

        if path and path not in self.seen and not self._has_looked:
            self._has_looked, settings = True, Settings(None, look, None)
            jax.eval_shape(lambda x: self.call(x, jax.random.key(0), settings, (), {})[1], list(types))
        return self.seen.get(path) if path else self.module

    def function(self, layer: Any, settings: Settings) -> Callable[..., Any]:
        return function_of(layer, settings.method)

    def members(self, layer: Any) -> dict[str, Any]:
        fields = {x.name for x in dataclasses.fields(layer)} - _NOT_FIELDS
        return methods_of(layer) | {name: getattr(layer, name) for name in fields}

    def likeness(self) -> Any:
        return self.module, self.leaves.structure, self.sown

    def build(self, arrays: Sequence[Any], settings: Settings) -> Any:
        return self.leaves.fill(arrays)

    def hollow(self) -> tuple[Any, ...]:
        return self.module, self.leaves.hollow(), self.sown

    def attributes(self) -> list[Any]:
        return list(_fields(self.module))

    def code(self) -> list[Any]:
        held = trees.flatten([self.module, *self.attributes()], callable)[0]
        return [type(self.module), *held, *map(type, held)]

    def call(
        self, arrays: Sequence[Any], key: jax.Array, settings: Settings, args: Any, kwargs: Any
    ) -> tuple[Any, list[Any], FlaxModel]:
        variables, kwargs = self.leaves.fill(arrays), dict(kwargs)
        is_frozen = kwargs.get("mutable") is False
        given, asked = kwargs.pop("rngs", None), kwargs.pop("mutable", False)
        may_grow = settings.method not in (None, "__call__") and not is_frozen
        kept = [] if is_frozen else list(self.mutable)

        # A sum that the caller asks for is that of this call, without the earlier ones.
        fresh = {path for path in self.sown if path[0] in variables and scope.in_filter(asked, path[0])}
        start = _without(variables, fresh)

        def method(root: linen.Module) -> Any:
            if (layer := self._bound(root, settings.top)) is None:
                raise TypeError(
                    f"{'.'.join(settings.top)} is made by a compact method, so it exists only in a call. "
                    f"Call {self.name} once first."
                )
            fn = function_of(layer, settings.method)
            with flax_modes.in_linen(layer, fn, settings, args, kwargs) as given:
                return fn(layer, *args, **given)

        def apply(rngs: dict[str, jax.Array]) -> Any:
            try:
                return self.module.apply(
                    start, rngs=rngs, mutable=scope.union_filters(kept, asked), method=method
                )
            except _NO_COLLECTION as error:
                named = re.findall(r'(?<=collection ")[^"]+', str(error))
                new = set(named) - {"params", *kept}
                if not (may_grow and new):
                    raise
            kept.extend(new)
            return apply(rngs)

        with _noting(self.seen):
            result, updated = _with_streams(apply, key, given, ("dropout",))
        if asked is not False:
            result = result, {name: tree for name, tree in updated.items() if scope.in_filter(asked, name)}
        after = {name: updated.get(name, tree) for name, tree in variables.items()}
        after |= {name: updated[name] for name in kept if name in updated}
        after |= {name: _overlaid(variables[name], after[name]) for name in {path[0] for path in fresh}}
        has_grown = may_grow and set(Leaves(after).paths) != set(self.leaves.paths)
        model = LinenModel(self.module, after, self.sown, self.seen) if has_grown else self
        return result, model.leaves.take(after), model


def _noting(seen: dict[Path, linen.Module]) -> contextlib.AbstractContextManager[Any]:
    def note(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if (layer := context.module).scope is not None and layer.path and layer.path not in seen:
            seen[layer.path] = layer.unbind()[0]
        return method(*args, **kwargs)

    return linen.intercept_methods(note)


def _noting_sown(sown: set[Path]) -> contextlib.AbstractContextManager[Any]:
    def note(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        def sow(col: str, name: str, *args: Any, **kwargs: Any) -> bool:
            if not layer.has_variable(col, name):
                sown.add((col, *layer.path, name))
            return type(layer).sow(layer, col, name, *args, **kwargs)

        if (layer := context.module).scope is not None:  # Linen lets no one intercept `sow` itself.
            vars(layer)["sow"] = sow
        return method(*args, **kwargs)

    return linen.intercept_methods(note)


def _without(tree: Any, paths: set[Path]) -> Any:
    if not paths:
        return tree
    kept = {key: x for key, x in tree.items() if (key,) not in paths}
    return {key: _without(x, {p[1:] for p in paths if p[0] == key}) for key, x in kept.items()}


def _overlaid(old: Any, new: Any) -> Any:
    """`old`, with the values of `new` that fit in its places."""
    found: Any = dict(jax.tree.leaves_with_path(new))
    return jax.tree.map_with_path(
        lambda p, x: found[p] if p in found and jnp.shape(found[p]) == x.shape else x, old
    )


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
    def __init__(self, module: nnx.Module, added: Sequence[tuple[Path, str]] = ()) -> None:
        """`added` are the attributes that methods have set, each with its layer."""
        self.name, self.added = type(module).__name__, list(dict.fromkeys(added))
        self.graph, params, others, self.streams = self._split(module)
        self.leaves = Leaves((params, others))
        statistics = {
            names_of(path) for path, _ in jax.tree.leaves_with_path(nnx.state(module, nnx.BatchStat))
        }
        places = [(names_of(path[1:]), path[0].idx == 0) for path in self.leaves.paths]
        self.slots = [
            Slot(name, trainable, name in statistics, is_key)
            for (name, trainable), is_key in zip(places, self.leaves.are_keys(), strict=True)
        ]
        nodes = flax_modes.nnx_nodes(module)
        flags = {path: [*flax_modes.nnx_flags(x).values()] for path, x in nodes.items()}
        every = [flag for found in flags.values() for flag in found]
        self.starts_training = not any(every) or False in every
        self.norms, self.fields = (
            _norms(self.slots),
            {name for name in vars(module) if name[0] != "_"} - _NOT_FIELDS,
        )
        starts: dict[Path, bool] = {(): self.starts_training}
        for place in places_of(
            [*(slot.path[:-1] for slot in self.slots), *(p for p in flags if "." not in "".join(p))]
        ):
            starts[place] = not any(flags[place]) if flags.get(place) else starts[place[:-1]]
        self.layers: list[tuple[Path, Path | None, bool]] = [
            (place, place, start) for place, start in starts.items() if place
        ]
        self.lists = lists_among(flax_modes.nnx_nodes(module, Sequence | Mapping), starts)
        if () in self.norms:
            self.layers.append((("statistics",), (), self.starts_training))
            self.norms.add(("statistics",))

    @staticmethod
    def _split(module: nnx.Module) -> Any:
        parts: Any = nnx.split(module, nnx.Param, nnx.RngState, ...)
        graph, params, streams, others = parts
        return graph, params, others, streams

    @functools.cached_property
    def _hollow_layers(self) -> dict[Path, Any]:
        with jax_core.eagerly():
            return flax_modes.nnx_nodes(self.hollow()[0])

    def layer_at(self, path: Path, types: Iterable[Any]) -> Any:
        return self._hollow_layers.get(path)

    def function(self, layer: Any, settings: Settings) -> Callable[..., Any]:
        return function_of(layer, settings.method)

    def members(self, layer: Any) -> dict[str, Any]:
        return methods_of(layer) | {name: x for name, x in vars(layer).items() if not name.startswith("_")}

    def likeness(self) -> Any:
        return self.graph, self.leaves.structure

    def hollow(self) -> tuple[Any, ...]:
        return (nnx.merge(self.graph, *self.leaves.hollow(), self.streams),)

    def attributes(self) -> list[Any]:
        layers = [node for _, node in nnx.iter_graph(self.hollow()[0]) if isinstance(node, nnx.Module)]
        found = [x for layer in layers for name, x in vars(layer).items() if not name.startswith("_pytree")]
        return [x for x in found if not isinstance(x, nnx.Variable | nnx.Pytree)]

    def code(self) -> list[Any]:
        return [*map(type, self._hollow_layers.values()), *filter(callable, self.attributes())]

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
    ) -> tuple[Any, list[Any], FlaxModel]:
        own, passed = jax.random.split(key)
        module = self.build(arrays, settings, own)
        layers = flax_modes.nnx_nodes(module)
        fn = function_of(top := layers.get(settings.top, ()), settings.method)
        kwargs, left_out = (
            flax_modes.prepare_nnx_call(module, fn, settings, args, kwargs),
            flax_modes.not_given(fn, args, {}),
        )
        asked = False if "mutable" in left_out else kwargs.pop("mutable", False)
        if "rngs" in left_out and "rngs" not in kwargs:
            kwargs = kwargs | {"rngs": nnx.Rngs(passed)}
        module.set_attributes(_may_grow=False, raise_if_not_found=False)
        before, held = _plain_attributes(module), {path: dict(vars(x)) for path, x in layers.items()}
        result, model = fn(top, *args, **kwargs), self
        if settings.method not in (None, "__call__"):
            model = self._grown(layers, held)
        after = _plain_attributes(module)
        # None may have given way to a sown variable.
        changed = sorted(
            x for x in before.keys() | after.keys() if before.get(x, "None") != after.get(x, "None")
        )
        if model is self and changed:
            raise errors.StateError(
                f"The call changes the attribute {', '.join(changed)}, which a compiled call would do only once. "
                "Keep it in an nnx.Variable."
            )
        params, others = self._split(module)[1:3]
        known = {path for path, _ in nnx.to_flat_state(model.leaves.hollow()[1])}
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
        return result, model.leaves.take((params, nnx.from_flat_state(kept))), model

    def _grown(self, layers: dict[Path, Any], before: dict[Path, dict[str, Any]]) -> NnxModel:
        """The model with the attributes that a method has set, if it has put variables in any."""
        changes = {
            (path, name): x
            for path, layer in layers.items()
            for name, x in vars(layer).items()
            if not name.startswith("_pytree") and x is not before[path].get(name, vars)
            if not (_is_sown(x) or isinstance(x, nnx.Intermediate))
        }
        if not trees.flatten(list(changes.values()), is_layer)[0]:
            return self
        own = flax_modes.nnx_nodes(module := self.hollow()[0])
        for (path, name), x in changes.items():
            assign(own[path], name, x)
        grown = NnxModel(module, [*self.added, *changes])
        return self if (grown.graph, grown.slots) == (self.graph, self.slots) else grown


def assign(layer: nnx.Module, name: str, value: Any) -> None:
    setattr(layer, name, nnx.data(value) if trees.flatten(value, is_layer)[0] else value)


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


def _plain_attributes(module: nnx.Module) -> dict[str, str]:
    return {
        ".".join(map(str, (*path, name))): repr(value)
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Module)
        for name, value in vars(node).items()
        if not name.startswith("_pytree") and _is_plain(value)
    }


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str | None)


def _keys_like(keys: jax.Array, key: jax.Array) -> jax.Array:
    return jax.random.split(key, keys.shape) if keys.shape else key
