"""A state's structure to the manifest's `tree` and back, with the arrays set aside."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np

from flaxbridge.checkpoint import containers, leaves, orbax_store, values
from flaxbridge.checkpoint.errors import KeyPath, entry_name, naming
from flaxbridge.checkpoint.layout import Layout, Position
from flaxbridge.checkpoint.manifest import MAX_DEPTH
from flaxbridge.checkpoint.records import Record


class Snapshot:
    """A state taken apart for saving. With `private`, it shares no memory that the caller can change."""

    def __init__(self, state: Any, *, private: bool) -> None:
        self.arrays: list[tuple[Record, np.ndarray]] = []
        self.links: list[tuple[orbax_store.Place, orbax_store.Place]] = []
        self.layout = Layout()
        self._private = private
        # The leaf is held too, or a temporary one's address could be given to the next and look like a tie.
        self._seen: dict[Hashable, tuple[int, Any]] = {}
        self.tree = self._encode(state, (), 0, allow_arrays=True)
        self._seen.clear()

    def _encode(self, value: Any, path: KeyPath, depth: int, *, allow_arrays: bool) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(
                f"The nesting under {entry_name(path[:5])} is past the limit of {MAX_DEPTH} levels. "
                "Flatten it, and check that no container holds itself."
            )
        if values.is_value(value):
            if isinstance(value, np.generic | np.dtype):
                with naming(path):
                    return values.encode(value)
            return values.encode(value)
        if leaves.is_array(value):
            with naming(path):
                if not allow_arrays:
                    raise TypeError("An array can't be saved as a key or in a set. Use a list.")
                return self._encode_array(value, path)
        parts = containers.take_apart(value)
        if parts is None or (parts.kind == "object" and not allow_arrays):
            raise TypeError(
                f"{entry_name(path)} holds a {type(value).__qualname__}, which can't be saved without code "
                "to load it. Leave it out, or convert it to arrays, numbers, strings, lists and dicts."
            )
        return self._encode_parts(parts, path, depth + 1, allow_arrays and parts.kind not in containers.SETS)

    def _encode_parts(self, parts: containers.Parts, path: KeyPath, depth: int, allow_arrays: bool) -> Any:
        node: dict[str, Any] = {"type": parts.kind}
        if parts.attributes:
            node["attributes"] = {
                name: self._encode(value, path, depth, allow_arrays=False)
                for name, value in parts.attributes.items()
            }
        if parts.keys is not None:
            node["keys"] = [self._encode(key, path, depth, allow_arrays=False) for key in parts.keys]
        count = len(parts.children)
        keys = list(map(Position, range(count))) if parts.keys is None else parts.keys
        paths = containers.child_paths(path, parts.kind, keys, count)
        node["items"] = [
            self._encode(child, child_path, depth, allow_arrays=allow_arrays)
            for child, child_path in zip(parts.children, paths, strict=True)
        ]
        return node

    def _encode_array(self, leaf: Any, path: KeyPath) -> dict[str, Any]:
        leaves.check_savable(leaf)
        key = leaves.tie_key(leaf)
        if key in self._seen:
            index = self._seen[key][0]
            if (original := self.arrays[index][0].path) is not None:
                self.links.append((original, self.layout.place(path, orbax_store.PLACEHOLDER)))
        else:
            index = len(self.arrays)
            self._seen[key] = index, leaf
            record, stored = leaves.to_host(leaf, private=self._private)
            place = self.layout.place(path, stored) if stored.size else None
            self.arrays.append((dataclasses.replace(record, path=place), stored))
        traits = dataclasses.asdict(leaves.traits_of(leaf))
        return {"type": "array", "index": index} | {name: value for name, value in traits.items() if value}


@dataclasses.dataclass(frozen=True)
class SavedArray:
    """One mention of a stored array. Tied leaves share an `index`. Shape and dtype are the leaf's own."""

    index: int
    traits: leaves.Traits
    path: KeyPath
    shape: tuple[int, ...]
    dtype: str


@dataclasses.dataclass(frozen=True)
class SavedContainer:
    """Each child is a `SavedContainer`, a `SavedArray` or a finished Python value."""

    kind: str
    keys: list[Any] | None
    children: list[Any]
    attributes: dict[str, Any]
    path: KeyPath


def parse(node: Any, records: list[Record], path: KeyPath = (), depth: int = 0) -> Any:
    """The manifest's `tree`, checked. What makes no sense raises here, before any array is read."""
    if depth > MAX_DEPTH:
        raise ValueError(f"its nesting is past the limit of {MAX_DEPTH} levels")
    if values.is_encoded(node):
        return values.decode(node)
    if node["type"] == "array":
        return _parse_array(node, records, path)

    def plain(child: Any) -> Any:
        return build(parse(child, [], path, depth + 1), _no_array)

    kind, items = node["type"], node["items"]
    if kind in containers.SETS:
        return containers.build(kind, None, [plain(item) for item in items], {})
    keys = [plain(key) for key in node["keys"]] if "keys" in node else None
    attributes = {name: plain(value) for name, value in node.get("attributes", {}).items()}
    containers.build(kind, keys, [None] * len(items), attributes)
    paths = containers.child_paths(path, kind, keys, len(items))
    children = [parse(item, records, p, depth + 1) for item, p in zip(items, paths, strict=True)]
    return SavedContainer(kind, keys, children, attributes, path)


def _no_array(saved: SavedArray) -> Any:
    raise ValueError(f"a key of {entry_name(saved.path)} is an array")


def _parse_array(node: dict[str, Any], records: list[Record], path: KeyPath) -> SavedArray:
    index = node["index"]
    traits = leaves.Traits(
        **{f.name: node[f.name] for f in dataclasses.fields(leaves.Traits) if f.name in node}
    )
    if (
        type(index) is not int
        or not 0 <= index < len(records)
        or traits.origin not in ("torch", "jax", "numpy")
    ):
        raise ValueError(f"{entry_name(path)} refers to no array")
    record = records[index]
    if traits.key_impl is None:
        return SavedArray(index, traits, path, record.shape, record.dtype)
    data = jax.ShapeDtypeStruct(record.shape, record.stored_dtype)
    key = jax.eval_shape(lambda bits: jax.random.wrap_key_data(bits, impl=traits.key_impl), data)
    return SavedArray(index, traits, path, key.shape, str(key.dtype))


def arrays_in(saved: Any) -> Iterator[SavedArray]:
    if isinstance(saved, SavedArray):
        yield saved
    elif isinstance(saved, SavedContainer):
        for child in saved.children:
            yield from arrays_in(child)


def build(saved: Any, make_array: Callable[[SavedArray], Any]) -> Any:
    """The state as it was saved."""
    if isinstance(saved, SavedArray):
        return make_array(saved)
    if not isinstance(saved, SavedContainer):
        return saved
    if omitted := saved.attributes.get("omitted"):
        # One text for all variables, so that Python's default filter shows it once.
        warnings.warn(
            f"Flax variables are restored without their {omitted}, which a checkpoint can't hold. "
            "Pass like= to take them from your model.",
            stacklevel=1,
        )
    children = [build(child, make_array) for child in saved.children]
    return containers.build(saved.kind, saved.keys, children, saved.attributes)
