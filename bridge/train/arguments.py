"""A training step's arguments on their way to the program and back: checked, placed and safe to donate."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from flaxbridge.base import arrays, dtypes, trees, wide
from flaxbridge.base.compat import jax_core, torch_modes
from flaxbridge.dispatch import writes
from flaxbridge.program import argument_changes
from flaxbridge.program.program import check_unshared
from flaxbridge.tensor import meshes, subclasses
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor
from flaxbridge.train import placement


class Arguments:
    """The leaves stand in the constructor's order. The weights and the optimizer state are the carried ones."""

    def __init__(self, weights: Any, opt_state: Any, buffers: Any, args: Any, label: Any) -> None:
        self.weights, self.opt_state, self.buffers = weights, opt_state, buffers
        self._batch = args, label
        self.structure: Any
        self.leaves, self.structure = jax.tree.flatten((weights, opt_state))
        self.weight_count, self.carried_count = self.structure.children()[0].num_leaves, len(self.leaves)
        self._specs, self._owners = [], []
        for owner, tree in (("buffers", buffers), ("args", args), ("label", label)):
            leaves, spec = trees.flatten(tree, placement.is_data)
            self._specs.append(spec)
            self._owners += [owner] * len(leaves)
            self.leaves += leaves
        self._check_weights()
        self.arrays = [x if isinstance(x, jax.Array) else self._source(i) for i, x in enumerate(self.leaves)]
        self.mesh: Mesh | None = None
        self.traced = jax_core.current_trace() is not None
        if not self.traced:
            self._place()
        self._separate()

    @functools.cached_property
    def _paths(self) -> list[Any]:
        return [path for path, _ in jax.tree.leaves_with_path((self.weights, self.opt_state))]

    def _name(self, i: int) -> str:
        if i >= self.carried_count:
            return f"`{self._owners[i - self.carried_count]}` (shape {tuple(self.leaves[i].shape)})"
        return ("weights" if i < self.weight_count else "opt_state") + jax.tree_util.keystr(
            self._paths[i][1:]
        )

    def _check_weights(self) -> None:
        if not self.weight_count:
            raise ValueError(
                "`weights` is empty. Pass the trainable parameters, such as JittableModule.params."
            )
        first: dict[Any, int] = {}
        for i, x in enumerate(self.leaves[: self.weight_count]):
            if not placement.is_data(x):
                raise TypeError(
                    f"{self._name(i)} is a {type(x).__name__}. Pass a dict of tensors or arrays, such as "
                    "JittableModule.params."
                )
            if not dtypes.is_inexact(x.dtype if trees.is_tensor(x) else dtypes.torch_dtype(x.dtype)):
                raise TypeError(f"{self._name(i)} is {x.dtype}, which has no gradient. Move it to `buffers`.")
            if isinstance(x, torch.Tensor):
                memory = x.alias_key() if isinstance(x, Tensor) else (x.data_ptr() or id(x), x.shape)
                if first.setdefault(memory, i) != i:
                    raise ValueError(
                        f"{self._name(first[memory])} and {self._name(i)} are tied, and would drift apart. "
                        "Pass a tied weight once, as JittableModule.params does."
                    )

    def _source(self, i: int) -> Any:
        leaf = self.leaves[i]
        if type(leaf) in (int, float, bool):
            return jnp.asarray(leaf, jnp.result_type(leaf))
        if isinstance(leaf, torch.Tensor) and leaf.is_meta:
            raise ValueError(f"{self._name(i)} is on the meta device. Give it values with shard_module.")
        if isinstance(leaf, torch.Tensor):
            subclasses.refuse_foreign(type(leaf))
        return placement.source(leaf)

    def _place(self) -> None:
        homes: dict[Any, int] = {}
        for i, x in enumerate(self.arrays):
            if not isinstance(x, jax.Array):
                continue
            if x.is_deleted():
                raise ValueError(
                    f"{self._name(i)} was donated to an earlier step. Pass on what that step returned."
                )
            if x.committed:
                homes.setdefault(getattr(x.sharding, "mesh", x.sharding), i)
        found = [home for home in homes if isinstance(home, Mesh)]
        rivals: list[Any] = (
            [home for home in found if homes[home] < self.weight_count] if found else list(homes)
        )
        if len(rivals) > 1 and (found or len({frozenset(home.device_set) for home in rivals}) > 1):
            places = " and ".join(f"{self._name(homes[home])} is on {home}" for home in rivals)
            raise ValueError(f"{places}. Move them together with jax.device_put or shard_module.")
        if not found:
            with context.environment.placing():
                self.arrays = [x if isinstance(x, jax.Array) else wide.put(x) for x in self.arrays]
            return
        self.mesh = mesh = found[0]
        strays = [i for i, x in enumerate(self.arrays) if _mesh_of(x) is not mesh and _mesh_of(x) != mesh]
        if (odd := placement.first_disagreement([self.arrays[i] for i in strays], mesh)) is not None:
            raise ValueError(
                f"{self._name(strays[odd])} differs between the processes. Join their parts of a batch with "
                "flaxbridge.train.prefetch(loader, mesh), and place weights with shard_module."
            )
        for i in strays:
            self.arrays[i] = placement.put(self.arrays[i], self._sharding(i, mesh))

    def _sharding(self, i: int, mesh: Mesh) -> Any:
        """Optimizer state follows its weight, a batch is split, and the rest is on every device."""
        shape = self.arrays[i].shape
        if i >= self.carried_count and self._owners[i - self.carried_count] != "buffers":
            return placement.batch_sharding(mesh, shape)
        if self.weight_count <= i < self.carried_count:
            for j in range(self.weight_count):
                name = self._paths[j][1:]
                if self.arrays[j].shape == shape and (not name or self._paths[i][-len(name) :] == name):
                    return self.arrays[j].sharding
        return NamedSharding(mesh, P())

    def _separate(self) -> None:
        """A donated array must occur once, though an optimizer's state may start out as the weights themselves."""
        if not self.traced and len(set(map(id, self.arrays))) == len(self.arrays):
            return
        seen = {id(x) for x in self.arrays[self.carried_count :]}
        for i, x in enumerate(self.arrays[: self.carried_count]):
            if id(x) in seen and not self.traced:
                self.arrays[i] = jnp.copy(x)
            elif not isinstance(x, jax.Array):
                self.arrays[i] = wide.put(x)
            seen.add(id(x))

    def as_arrays(self) -> list[Any]:
        """The weights and the optimizer state as flat lists, which are quick to take apart, and then the rest."""
        others = (x if isinstance(x, jax.Array) else wide.put(x) for x in self.arrays[self.carried_count :])
        carried = self.arrays[: self.weight_count], self.arrays[self.weight_count : self.carried_count]
        return [*carried, *(trees.unflatten(spec, others) for spec in self._specs)]

    def carried_arrays(self) -> tuple[Any, Any]:
        return self.structure.unflatten(self.arrays[: self.carried_count])

    def with_own_leaves(self, opt_state: Any) -> Any:
        """A state made from `carried_arrays`, with the caller's tensors in place of their arrays."""
        own = dict(zip(map(id, self.arrays), self.leaves, strict=True))
        return jax.tree.map(lambda x: own.get(id(x), x), opt_state)

    def batch(self) -> tuple[int, Any]:
        """The size and the sharding of the first array in `args` or `label` that is split over the mesh."""
        inputs = self.arrays[self.carried_count + self._owners.count("buffers") :] if self.mesh else ()
        return next(((len(x), x.sharding) for x in inputs if not x.is_fully_replicated), (0, None))

    def _buffer_leaves(self) -> list[Any]:
        return self.leaves[self.carried_count :][: self._owners.count("buffers")]

    def fixed_buffers(self) -> frozenset[int]:
        if type(self.buffers) in (dict, collections.OrderedDict, list):
            return frozenset()
        return frozenset(i for i, x in enumerate(self._buffer_leaves()) if not trees.is_tensor(x))

    def repeats(self) -> tuple[int, ...]:
        first: dict[int, int] = {}
        others = enumerate(self.leaves[self.carried_count :])
        return tuple(first.setdefault(id(x), i) if trees.is_tensor(x) else i for i, x in others)

    def takes_writes(self, i: int) -> bool:
        """Of a leaf of the buffers or the batch. An array in a batch is a value, as for any JAX function."""
        return self._owners[i] == "buffers" or trees.is_tensor(self.leaves[self.carried_count + i])

    def check_unshared(self, written: Collection[int]) -> None:
        batch = [
            (i, x) for i, x in enumerate(self.leaves[self.carried_count :]) if self._owners[i] != "buffers"
        ]
        distinct = list({id(x): (i, x) for i, x in batch}.values())
        with torch_modes.no_torch_functions():
            check_unshared({n for n, (i, _) in enumerate(distinct) if i in written}, [x for _, x in distinct])

    def write(self, written: dict[int, jax.Array], batch: Any) -> None:
        """What the code wrote to the buffers and the batch. `batch` has the containers, if it changed them."""
        leaves, replaced = self.leaves[self.carried_count :], False
        for i, array in written.items():
            if not trees.is_tensor(leaves[i]):
                leaves[i], replaced = meshes.kept_split(leaves[i], array), True
            else:
                overwrite(leaves[i], array)
        if replaced:
            trees.update_in_place(self.buffers, trees.unflatten(self._specs[0], leaves))
        if batch is not None:
            like = next(iter(leaves[self._owners.count("buffers") :]), self.leaves[0])
            batch = trees.map_leaves(lambda x: in_kind(x, like, None), batch, trees.is_array)
            argument_changes.apply(self._batch, argument_changes.filled(batch, leaves))

    def carried(self, new: list[jax.Array], structure: Any) -> tuple[Any, Any]:
        """The new weights and optimizer state, each leaf of the kind that was given."""
        weights, opt_state = structure.unflatten(map(self._successor, new, self.leaves, self.arrays))
        if type(weights) is dict:  # JAX has sorted the names.
            weights = {name: weights[name] for name in self.weights}
        return weights, opt_state

    def _successor(self, array: jax.Array, leaf: Any, before: jax.Array) -> Any:
        if self.mesh is not None and array.sharding != before.sharding:
            array = jax.device_put(array, before.sharding)  # The same layout, which JAX spells differently.
        if leaf is before or not isinstance(leaf, torch.Tensor):
            return array
        if (
            leaf.is_leaf
            and writes.can_adopt(leaf)
            and array.dtype == before.dtype
            and array.shape == before.shape
        ):
            writes.adopt(leaf, array)
            return leaf
        return in_kind(array, leaf, leaf.dtype)


def hand_back(given: Any, results: Any) -> None:
    """Puts a step's results into the objects that it was given, for a caller whom an exception keeps from them."""
    # Backwards, so that an array that is both a weight and the state's first value of it ends as the weight.
    for old, new in zip(jax.tree.leaves(given)[::-1], jax.tree.leaves(results)[::-1], strict=True):
        if old is new or context.tracing():
            continue
        if isinstance(old, jax.Array):
            jax_core.replace_buffer(old, new)
        elif isinstance(old, torch.Tensor):
            old.data = new


def _mesh_of(value: Any) -> Any:
    return getattr(value.sharding, "mesh", None) if isinstance(value, jax.Array) else None


def in_kind(array: jax.Array, like: Any, dtype: torch.dtype | None) -> Any:
    """The array as it is, or as a tensor on the device of `like`. It reports `dtype` if it is stored so."""
    if not isinstance(like, torch.Tensor):
        return array
    tensor = Tensor.wrap(array, dtype)
    if isinstance(like, Tensor) or context.tracing():
        return tensor
    return arrays.array_near(array, like.device).to(like.device, tensor.dtype)


def overwrite(tensor: torch.Tensor, array: jax.Array) -> None:
    """Gives a tensor new values, as `copy_` does under `no_grad`. On the "jax" device nothing is copied."""
    if writes.can_adopt(tensor):
        writes.adopt(tensor, array)
    else:
        with torch.no_grad():
            tensor.copy_(in_kind(array, tensor, tensor.dtype))
