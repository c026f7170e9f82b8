"""Fits a saved state to `like`, and lists everything that does not fit before any array is read."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
import torch

from flaxbridge.checkpoint import containers, element_types, leaves, placement, structure, values
from flaxbridge.checkpoint.errors import KeyPath, entry_name, naming
from flaxbridge.checkpoint.manifest import MAX_DEPTH
from flaxbridge.checkpoint.placement import Placer
from flaxbridge.checkpoint.records import Record
from flaxbridge.checkpoint.structure import SavedArray, SavedContainer

# Makes one entry of the result, once the arrays have been read.
Plan = Callable[[Placer], Any]

# With x64 off, JAX holds torch's 64-bit counters in 32 bits, so the same state is met in both widths.
_SAME_INTEGERS = ({"int32", "int64"}, {"uint32", "uint64"})
_NUMBERS = (bool, int, float, complex, np.number, np.bool_)


def as_saved(saved: Any, framework: str) -> Plan:
    return lambda placer: structure.build(
        saved, lambda array: placer.make(array, placement.default_target(array, framework))
    )


def _is_array(like: Any) -> bool:
    return leaves.is_array(like) or isinstance(like, jax.ShapeDtypeStruct)


def _describe_saved(saved: Any) -> str:
    if isinstance(saved, SavedArray):
        return f"{saved.dtype} of shape {saved.shape}"
    return (
        f"a container of type {saved.kind}"
        if isinstance(saved, SavedContainer)
        else f"a value of type {type(saved).__name__}"
    )


def _describe_like(like: Any) -> str:
    if _is_array(like):
        return f"{str(like.dtype).removeprefix('torch.')} of shape {tuple(like.shape)}"
    return f"a value of type {type(like).__name__}"


def _by_key(keys: list[Any] | None, children: list[Any]) -> dict[Any, Any]:
    return dict(enumerate(children) if keys is None else zip(keys, children, strict=True))


def _is_value(saved: Any) -> bool:
    return not isinstance(saved, SavedArray | SavedContainer)


class Matcher:
    """`match` gives the plan for the result, which may be run only if `problems` is still empty."""

    def __init__(self, records: list[Record], framework: str) -> None:
        self.problems: list[str] = []
        self._records = records
        self._framework = framework

    def match(self, saved: Any, like: Any, path: KeyPath = ()) -> Plan:
        if len(path) > MAX_DEPTH:
            raise ValueError(f"The nesting of `like` is past the limit of {MAX_DEPTH} levels.")
        if containers.has_state_dict(like) and not isinstance(like, torch.nn.Module):
            # A new optimizer has no state yet to compare with, and its load_state_dict does the checking.
            return as_saved(saved, "torch")
        parts = None if _is_array(like) or values.is_value(like) else containers.take_apart(like)
        while isinstance(saved, SavedContainer) and saved.kind in containers.BOXES:
            (saved,) = saved.children
        if parts is None or parts.kind in containers.SETS:
            return (
                self._match_array(saved, like, path)
                if _is_array(like)
                else self._match_value(saved, like, path)
            )
        if parts.kind in containers.BOXES:
            held = self.match(saved, parts.children[0], path)
            return lambda placer: parts.refill([held(placer)])
        if not isinstance(saved, SavedContainer):
            return self._differs(saved, like, path)
        if isinstance(like, torch.nn.Module):
            self._check_ties(saved, parts, path)
        return self._match_container(saved, parts, path)

    def _match_container(self, saved: SavedContainer, like: containers.Parts, path: KeyPath) -> Plan:
        are_sequences = saved.keys is None and like.keys is None
        if are_sequences and all(map(_is_value, saved.children)) and all(map(values.is_value, like.children)):
            # A list of plain values, such as a history of losses, is itself a value and may have grown.
            return lambda placer: like.refill(saved.children)
        found, wanted = _by_key(saved.keys, saved.children), _by_key(like.keys, like.children)
        plans = []
        for key, child in wanted.items():
            if key in found:
                plans.append(self.match(found[key], child, (*path, key)))
            else:
                self._list_missing(child, (*path, key))
        for key, child in found.items():
            if key not in wanted:
                self._list_extra(child, (*path, key))
        if saved.kind == like.kind == "ordered_dict" and "metadata" in saved.attributes:
            # Layer versions describe the saved values, so they come from the checkpoint.
            return lambda placer: containers.build(
                like.kind, like.keys, [p(placer) for p in plans], saved.attributes
            )
        return lambda placer: like.refill([plan(placer) for plan in plans])

    def _match_array(self, saved: Any, like: Any, path: KeyPath) -> Plan:
        with naming(path):
            target = placement.target_like(like, self._framework)
        if isinstance(saved, SavedArray):
            same_type = saved.dtype == target.dtype or {saved.dtype, target.dtype} in _SAME_INTEGERS
            if same_type and saved.shape == tuple(like.shape):
                return lambda placer: placer.make(saved, target)
        elif isinstance(saved, _NUMBERS) and not like.shape and target.dtype in element_types.ORBAX_TYPES:
            # A step count starts as a Python number and becomes an array in the first jitted step.
            number = np.asarray(saved)
            if number.dtype.kind == np.dtype(element_types.numpy_type(target.dtype)).kind:
                cast = number.astype(element_types.numpy_type(target.dtype))
                if np.array_equal(cast, number, equal_nan=True):
                    return lambda placer: placement.with_autograd(placement.place(cast, target), target)
        return self._differs(saved, like, path)

    def _match_value(self, saved: Any, like: Any, path: KeyPath) -> Plan:
        is_number = isinstance(saved, SavedArray) and not saved.shape and isinstance(like, _NUMBERS)
        if is_number or _is_value(saved) or (like is None and not any(structure.arrays_in(saved))):
            return as_saved(saved, self._framework)
        return self._differs(saved, like, path)

    def _check_ties(self, saved: SavedContainer, module: containers.Parts, path: KeyPath) -> None:
        """`load_state_dict` would let the last of two different values for a tied weight win in silence."""
        found = _by_key(saved.keys, saved.children)
        tied: dict[Hashable, list[Any]] = collections.defaultdict(list)
        for key, child in _by_key(module.keys, module.children).items():
            if isinstance(child, torch.Tensor) and isinstance(found.get(key), SavedArray):
                tied[leaves.tie_key(child)].append(key)
        for first, *others in tied.values():
            for other in others:
                a, b = (dataclasses.replace(self._records[found[k].index], path=None) for k in (first, other))
                if a != b:
                    self.problems.append(
                        f"tied in like, but saved with different values: {entry_name((*path, first))} and "
                        f"{entry_name((*path, other))}"
                    )

    def _differs(self, saved: Any, like: Any, path: KeyPath) -> Plan:
        self.problems.append(
            f"different: {entry_name(path)} was saved as {_describe_saved(saved)}, "
            f"and like has {_describe_like(like)}"
        )
        return as_saved(saved, self._framework)

    def _list_missing(self, like: Any, path: KeyPath) -> None:
        parts = None if _is_array(like) or len(path) > MAX_DEPTH else containers.take_apart(like)
        if parts is None or not parts.children or parts.kind in containers.SETS:
            self.problems.append(f"missing from the checkpoint: {entry_name(path)}, {_describe_like(like)}")
            return
        paths = containers.child_paths(path, parts.kind, parts.keys, len(parts.children))
        for child, child_path in zip(parts.children, paths, strict=True):
            self._list_missing(child, child_path)

    def _list_extra(self, saved: Any, path: KeyPath) -> None:
        for entry_path, entry in [(a.path, a) for a in structure.arrays_in(saved)] or [(path, saved)]:
            self.problems.append(
                f"extra in the checkpoint: {entry_name(entry_path)}, {_describe_saved(entry)}"
            )
