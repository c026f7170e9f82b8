"""Aliasing on immutable arrays: a view is a storage cell plus steps that replay from it and back to it."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flaxbridge.base import eager, errors
from flaxbridge.base.compat import torch_autograd
from flaxbridge.ops.shape import views
from flaxbridge.tensor import meshes, symbols, values
from flaxbridge.tensor.context import context, next_serial
from flaxbridge.tensor.layout import Layout
from flaxbridge.tensor.values import Value


class Storage:
    """The cell that a tensor shares with its views."""

    __slots__ = (
        "has_rare_shape",
        "host_memory",
        "layout",
        "mirrors",
        "read_only",
        "repeats",
        "trace",
        "value",
        "version",
    )

    def __init__(self, value: Value, layout: Layout) -> None:
        self.value = value
        self.layout = layout
        self.version = 0
        self.read_only = False
        self.has_rare_shape = False
        """Operators that read it are not worth compiling, and take torch's kernels."""
        self.host_memory: weakref.ref[Any] | None = None
        self.mirrors: tuple[Any, ...] = ()
        """The NumPy arrays that would share a traced tensor's memory in torch."""
        self.repeats: tuple[tuple[int, int], ...] = ()
        """The stride and size of each dimension along which the first value only repeats itself."""
        self.trace = None
        if (trace := context.owning_trace()) is not None:
            self.trace = weakref.ref(trace)
            context.will_write(self, "value")

    def note_data_write(self) -> None:
        if context.scope is not None:
            context.scope.data_writes.append((self, torch_autograd.next_node_number()))

    def check_writable(self) -> None:
        trace = context.owning_trace()
        if self.read_only or (trace is not None and (self.trace is None or self.trace() is not trace)):
            raise errors.outside_write()
        context.will_write(self, "value")


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    get: Callable[[jax.Array], jax.Array]
    put: Callable[[jax.Array, jax.Array], jax.Array] | None = None
    changes_values: bool = False
    """It conjugates or negates, so a position in storage does not tell its value."""
    in_torch: Callable[[Any], Any] | None = None
    """Takes the same view of a tensor, whatever its strides."""

    def read(self, base: Value, version: int) -> Value:
        return values.compute(functools.partial(meshes.call, self.get), base)

    def write(self, base: Value, new: Value, version: int) -> Value:
        return values.compute(functools.partial(meshes.call, self.put or self._scatter), base, new)

    def _scatter(self, base: jax.Array, new: jax.Array) -> jax.Array:
        return views.scatter_back(self.get, base, new)


@dataclasses.dataclass(eq=False)
class Detach:
    """Shares its base's values but not its gradient; `carrier` has the gradient that it acquired itself."""

    carrier: Value = None
    carrier_version: int = -1
    freezes: bool = False
    """It stands for `requires_grad_(False)` on a leaf, which can be undone."""
    by_no_grad: bool = False
    is_data: bool = False
    """It stands for `.data`, whose writes torch's graph does not notice."""
    changes_values = False

    def __post_init__(self) -> None:
        context.will_write(self, "carrier")

    def read(self, base: Value, version: int) -> Value:
        if version == self.carrier_version:
            return self.carrier
        return self._joined(self.carrier, base)

    def write(self, base: Value, new: Value, version: int) -> Value:
        context.will_write(self, "carrier")
        self.carrier, self.carrier_version = (new, version) if values.carries_gradient(new) else (None, -1)
        return self._joined(base, new)

    def _joined(self, carrier: Value, value: Value) -> Value:
        if self.by_no_grad:
            return values.under_no_grad(value, carrier)
        return values.with_gradient_of(carrier, value)


@dataclasses.dataclass(eq=False)
class Overreach:
    """Torch's `as_strided` gives no gradient to what it reads outside its input, until the storage is written."""

    inside: np.ndarray
    version: int
    was_read: bool = False
    changes_values = False

    @classmethod
    def of(cls, view: View, source: Layout, layout: Layout) -> Overreach | None:
        if (
            source.memory_order() is not None
            and source.offset <= layout.offset
            and layout.end() <= source.end()
        ):
            return None
        held = np.zeros(max(source.end(), layout.end()), bool)
        own, read = (
            np.lib.stride_tricks.as_strided(held[x.offset :], x.shape, x.strides) for x in (source, layout)
        )
        own[...] = True
        return None if read.all() else cls(read, view.storage.version)

    def read(self, base: Value, version: int) -> Value:
        if version != self.version or not values.carries_gradient(base):
            return base
        self.was_read = True
        return values.compute(lambda x, y: jnp.where(self.inside, x, y), base, values.stop_gradient(base))

    def write(self, base: Value, new: Value, version: int) -> Value:
        if self.was_read and version == self.version + 1:
            raise NotImplementedError(
                "A traced as_strided view that reaches outside its input can't be updated in place. Take the "
                "view from the whole base tensor."
            )
        return new


class View:
    __slots__ = ("_cache", "_cache_version", "parent", "serial", "step", "storage", "was_read")

    def __init__(self, storage: Storage, parent: View | None = None, step: Any = None) -> None:
        self.storage = storage
        self.parent = parent
        self.step: Step | Detach | Overreach = step
        self.serial = next_serial()
        self.was_read = False
        self._cache: Value = None
        self._cache_version = -1

    def then(self, step: Step | Detach | Overreach) -> View:
        return View(self.storage, self, step)

    def detached(self, *, by_no_grad: bool = False, is_data: bool = False) -> View:
        # Only a trace can give the storage a gradient, and the chain would grow with each `p.data = p.data`.
        return (
            self if self.storage.trace is None else self.then(Detach(by_no_grad=by_no_grad, is_data=is_data))
        )

    def read(self) -> Value:
        self.was_read = True
        storage = self.storage
        for mirror in storage.mirrors:
            mirror.before_read(storage)
        if self.parent is None:
            return storage.value
        version = storage.version
        stale, view = [], self
        while view.parent is not None and view._cache_version != version:
            stale.append(view)
            view = view.parent
        view.was_read = True
        value = storage.value if view.parent is None else view._cache
        for view in reversed(stale):
            value = view.step.read(value, version)
            view.was_read = True
            # A tracer might belong to an inner trace that ends before this view does.
            if not isinstance(value, values.Tracer):
                view._cache, view._cache_version = value, version
        return value

    def write(self, new: Value, *, relocate: bool = False) -> None:
        """The storage stays split over devices as it is, unless `relocate` lets it follow `new`."""
        storage = self.storage
        storage.check_writable()
        for mirror in storage.mirrors:
            mirror.before_write()
        storage.mirrors = ()
        if context.blocks_gradient():
            new = values.under_no_grad(new, self.read())
        view = self
        while view.parent is not None:
            if getattr(view.step, "is_data", False):
                storage.note_data_write()
            new = view.step.write(view.parent.read(), new, storage.version + 1)
            view = view.parent
        storage.value = new if relocate else meshes.kept_split(storage.value, new)
        storage.version += 1

    def copied(self, memo: dict[Any, Any]) -> View:
        """The same view of a copy of the storage. Views that share `memo` go on sharing their storage."""
        if self.parent is not None:
            return self.parent.copied(memo).then(copy.copy(self.step))
        if self.storage not in memo:
            # An array of its own, which outlives the original's donation to a training step.
            memo[self.storage] = View(
                Storage(values.compute(jnp.copy, self.storage.value), self.storage.layout)
            )
        return memo[self.storage]

    def take_gradient_from(self, carrier: jax.Array) -> None:
        """From now on this view reads as `carrier`, which has its values and another gradient."""
        if not (isinstance(self.step, Detach) and self.parent is not None):
            self.parent = copy.copy(self)
        self.step = Detach(carrier, self.storage.version)
        self._cache_version = -1

    def grow(self, length: int) -> None:
        """Extends the storage with zeros. Its first view becomes a view of the longer one."""
        storage, root = self.storage, self
        while root.parent is not None:
            root = root.parent
        storage.check_writable()
        old, step = storage.value, _striding(storage.layout)
        storage.layout = Layout.contiguous((length,), storage.layout.dtype)
        storage.value = values.compute(
            lambda x: values.stage(step.write(jnp.zeros(length, x.dtype), x, 0)), old
        )
        storage.version += 1
        root.parent, root.step = View(storage), step

    def as_strided(self, layout: Layout) -> View:
        """The view of the whole storage that `layout` describes."""
        root = self.storage.layout
        order = root.memory_order()
        chain, view = [], self
        while view.parent is not None:
            chain.append(view)
            view = view.parent
        reads_gaps = order is None and (layout.dtype != root.dtype or Overreach.of(view, root, layout))
        if reads_gaps or root.offset or layout.dtype not in (root.dtype, root.dtype.to_real()):
            error = NotImplementedError(
                "as_strided on the jax device needs a storage that is dense and of the tensor's own dtype. "
                "Call clone() first."
            )
            raise eager.would_run(error, "reads the memory around a tensor")
        length = (root.end() if order is None else math.prod(root.shape)) * root.dtype.itemsize
        length //= layout.dtype.itemsize
        if layout.end() > length:
            raise RuntimeError(
                f"setStorage: sizes {list(layout.shape)}, strides {list(layout.strides)} and storage offset "
                f"{layout.offset} are out of bounds for storage of {length} elements"
            )
        if any(isinstance(link.step, Detach) and link.step.carrier is not None for link in chain):
            raise NotImplementedError(
                "as_strided can't follow the gradient of this traced tensor. Call clone() first."
            )
        flat = view.then(_spreading(root) if order is None else _flattening(root.shape, order))
        if layout.dtype != root.dtype:
            flat = flat.then(
                Step(
                    lambda x: views.view_as_real(x).ravel(),
                    lambda x, new: views.view_as_complex(new.reshape(-1, 2)),
                )
            )
        result = flat.then(_striding(layout))
        for link in reversed(chain):
            if link.step.changes_values:
                result = result.then(link.step)
            elif isinstance(link.step, Detach):
                result = result.detached()
        return result


def _flattening(shape: tuple[int, ...], order: list[int]) -> Step:
    in_memory = symbols.for_jax([shape[dim] for dim in order])
    return Step(
        lambda x: x.transpose(order).ravel(),
        lambda x, new: new.reshape(in_memory).transpose(np.argsort(order).tolist()),
    )


def _spreading(layout: Layout) -> Step:
    """From a tensor with gaps or repeats to its memory."""
    read = _striding(layout).get
    return Step(
        lambda x: views.scatter_back(read, jnp.zeros(layout.end(), x.dtype), x), lambda x, new: read(new)
    )


def _striding(layout: Layout) -> Step:
    order = layout.memory_order()
    if order is None:
        return Step(lambda flat: views.read_strided(flat, *symbols.for_jax(layout[:3])))
    flattening: Any = _flattening(layout.shape, order)
    span = slice(*symbols.for_jax((layout.offset, layout.offset + math.prod(layout.shape))))
    return Step(
        lambda flat: flattening.put(None, flat[span]),
        lambda flat, new: flat.at[span].set(flattening.get(new)),
    )
