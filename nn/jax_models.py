"""A JAX function and its pytree, behind the interface of a Flax model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from flaxbridge.nn import flax_models, flax_modes, pauses
from flaxbridge.nn.flax_models import FlaxModel, Leaves, Slot
from flaxbridge.nn.flax_modes import MODE_FLAGS, Path, Settings

# Equinox's layers keep their mode in a leaf named "inference".
_FLAGS = MODE_FLAGS | {"inference": False}
_KEYS = "key", "rng"


def _is_held(leaf: Any) -> bool:
    """A Python number among the leaves is a setting, such as a dropout rate."""
    return isinstance(leaf, jax.Array | np.ndarray) and flax_models.is_held_by_torch(leaf)


def _name(key: Any) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True).split("."))


def _children(node: Any) -> tuple[list[tuple[Path, Any]], Any]:
    found, structure = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    return [(_name(path[0]), x) for path, x in found if path], structure


def _nodes(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    yield path, node
    for name, child in _children(node)[0]:
        yield from _nodes(child, path + name)


class _Paused:
    """Stands for a node of the tree whose torch child has hooks or was replaced."""

    def __init__(self, node: Any, children: Any) -> None:
        self._node, self._children = node, children

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)

    __class__ = property(lambda self: type(self._node))  # type: ignore[assignment]

    def __getitem__(self, key: Any) -> Any:
        return self._node[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._node)

    def __len__(self) -> int:
        return len(self._node)

    def __bool__(self) -> bool:
        return bool(self._node)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return pauses.through(list(self._children), type(self._node).__call__, self._node, *args, **kwargs)


jax.tree_util.register_pytree_node(
    _Paused, lambda x: ([x._node], x._children), lambda children, nodes: _Paused(nodes[0], children)
)


class FunctionModel:
    def __init__(
        self, held: list[Callable[..., Any]], tree: Any, trainable: list[bool] | None = None
    ) -> None:
        """`held` has the function. `trainable` is for a tree whose arrays are placeholders."""
        (self.fn,), self.leaves = held, Leaves(tree, _is_held)
        self.name = getattr(self.fn, "__name__", type(self.fn).__name__).strip("<>")
        if trainable is None:
            trainable = [jnp.issubdtype(x.dtype, jnp.inexact) for x in self.leaves.take(tree)]
        paths = [sum(map(_name, path), Path()) or ("params",) for path in self.leaves.paths]
        self.slots = [
            Slot(path, own, is_key=key)
            for path, own, key in zip(paths, trainable, self.leaves.are_keys(), strict=True)
        ]
        self._nodes = dict(_nodes(self.leaves.hollow()))
        flags = {
            path[:-1]: x for path, x in self._nodes.items() if path[-1:] == ("inference",) and type(x) is bool
        }
        self.starts_training, self._has_modes = not flags or not all(flags.values()), bool(flags)
        modules = [
            path for path, x in self._nodes.items() if callable(x) and jax.tree_util.is_tree_node(type(x))
        ]
        starts: dict[Path, bool] = {(): self.starts_training}
        for place in flax_models.places_of([*(path[:-1] for path in paths), *modules]):
            starts[place] = not flags[place] if place in flags else starts[place[:-1]]
        self.layers: list[tuple[Path, Path | None, bool]] = [(p, p, x) for p, x in starts.items() if p]
        self.lists = flax_models.lists_among(self._nodes, starts)
        self.norms, self.fields = set[Path](), set(self.members(self._nodes[()])) - {"training"}

    def layer_at(self, path: Path, types: Iterable[Any]) -> Any:
        return self._nodes.get(path)

    def function(self, layer: Any, settings: Settings) -> Callable[..., Any]:
        return flax_models.function_of(layer, settings.method) if settings.top or settings.method else self.fn

    def members(self, layer: Any) -> dict[str, Any]:
        if isinstance(layer, Mapping | list | np.ndarray) or type(layer) is tuple:
            return {}
        own = {name: x for name, x in getattr(layer, "__dict__", {}).items() if not name.startswith("_")}
        return flax_models.methods_of(layer) | {
            name: x for name, x in own.items() if not isinstance(x, np.ndarray)
        }

    def likeness(self) -> Any:
        return self.fn, self.leaves.structure

    def hollow(self) -> tuple[Any, ...]:
        return [self.fn], self.leaves.hollow(), [slot.trainable for slot in self.slots]

    def attributes(self) -> list[Any]:
        return self.leaves.rest

    def code(self) -> list[Any]:
        return [self.fn, *map(type, self._nodes.values()), *self.leaves.rest]

    def build(self, arrays: Sequence[Any], settings: Settings) -> Any:
        def rebuilt(node: Any, path: Path) -> Any:
            children, structure = _children(node)
            mode = settings.training if (own := settings.mode_at(path)) is None else own
            changes = settings.assigned_at(path, node) if hasattr(node, "__dict__") else {}
            if fixed := changes.keys() - {name[0] for name, _ in children}:
                raise TypeError(
                    f"{'.'.join((*path, min(fixed)))} is a static field of the pytree, so it can't be set."
                )
            if mode is not None and type(dict(children).get(("inference",))) is bool:
                changes = {"inference": not mode} | changes
            if children:
                node = structure.unflatten(
                    [
                        changes[name[0]] if name[0] in changes else rebuilt(x, path + name)
                        for name, x in children
                    ]
                )
            found = settings.children_at(path)
            return _Paused(node, tuple(found)) if found and callable(node) else node

        return rebuilt(self.leaves.fill(arrays), ())

    def call(
        self, arrays: Sequence[Any], key: jax.Array, settings: Settings, args: Any, kwargs: Any
    ) -> tuple[Any, list[Any], FlaxModel]:
        layer = self.build(arrays, settings)
        # Of all leaves, only NNX's variables are meant to be changed in place.
        variables = [x for _, x in _nodes(layer) if isinstance(x, nnx.Variable)]
        before = jax.tree.leaves(variables)
        for path in flax_models.places_of([settings.top]):
            layer = dict(_children(layer)[0])[path[-1:]]
        fn = self.function(layer, settings)
        owner = getattr(fn, "__self__", None)
        is_apply = isinstance(owner, linen.Module) and fn == owner.apply  # It passes its keywords on.
        taker = flax_models.function_of(owner, kwargs.get("method")) if is_apply else fn
        names = flax_modes.flags_to_set(
            taker, args, kwargs, settings.training is not None, self._has_modes, _FLAGS
        )
        flags = {name: (settings.training is not False) == _FLAGS[name] for name in names}
        keys = {name: key for name in _KEYS if name in flax_modes.not_given(fn, args, kwargs)}
        result = fn(layer, *args, **kwargs, **flags, **keys)
        new = dict(zip(map(id, before), jax.tree.leaves(variables), strict=True))
        return result, [jnp.asarray(new[id(x)]) if id(x) in new else x for x in arrays], self
