"""`prefetch`: a torch `DataLoader`'s batches as JAX arrays, sent to their devices ahead of time."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from flaxbridge.base import arrays, dtypes, trees, wide
from flaxbridge.base.compat import torch_modes
from flaxbridge.tensor import checks
from flaxbridge.tensor.context import context
from flaxbridge.train import placement


def prefetch(loader: Iterable[Any], sharding: Mesh | Sharding | None = None, size: int = 2) -> Iterable[Any]:
    """The loader's batches with arrays for their tensors. It can be iterated again if the loader can.

    Args:
        loader: a `DataLoader`, or any iterable of nested tensors and NumPy arrays.
        sharding: a mesh, to split the first dimension over its batch axes, or one sharding for every array.
            Over several processes, each one's loader gives that process's part of the batch.
        size: how many batches are on their way to the devices besides the one in use.

    Example:
        for images, labels in prefetch(DataLoader(dataset, batch_size=64), mesh):
            loss, weights, opt_state = step(weights, buffers, opt_state, images, labels)
    """
    if not isinstance(sharding, Mesh | Sharding | None):
        raise TypeError(
            f"`sharding` is a Mesh, a Sharding such as jax.NamedSharding(mesh, spec), or None, not {sharding!r}."
        )
    if not isinstance(size, int) or size < 0:
        raise ValueError(f"`size` is a number of batches, 0 or more, not {size!r}.")
    return _Prefetched(loader, sharding, size)


@dataclasses.dataclass
class _Prefetched:
    loader: Any
    sharding: Any
    size: int

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        # No thread: transfers are asynchronous anyway, and a loader draws from torch's one global generator.
        ready: collections.deque[Any] = collections.deque()
        try:
            for batch in self.loader:
                leaves, spec = trees.flatten(batch, placement.is_data)
                trees.expose_to_jax(spec)
                ready.append(trees.unflatten(spec, trees.map_once(self._send, leaves)))
                if len(ready) > self.size:
                    yield ready.popleft()
        except Exception:
            yield from ready  # The error belongs to a later batch than these.
            raise
        yield from ready

    def _send(self, leaf: Any) -> jax.Array:
        value, sharding = placement.source(leaf), self.sharding
        if isinstance(value, jax.Array):
            value = checks.narrowed(value)
        elif wide.is_wide(value):
            with torch_modes.plain_torch():
                value = arrays.to_numpy(dtypes.narrow(arrays.from_numpy(value)))
        if sharding is None:
            with context.environment.placing():
                return jax.device_put(value)
        if isinstance(sharding, Mesh) and not sharding.is_multi_process:
            sharding = placement.batch_sharding(sharding, value.shape)
        elif isinstance(sharding, Mesh):
            sharding = NamedSharding(sharding, P(placement.batch_axes(sharding)))
        if isinstance(sharding, NamedSharding):
            sharding = sharding.update(spec=P(*sharding.spec[: value.ndim]))
        try:
            if sharding.is_fully_addressable:
                return jax.device_put(value, sharding)
            return jax.make_array_from_process_local_data(sharding, np.asarray(value))
        except ValueError as error:
            raise ValueError(
                f"A batch has a tensor of shape {value.shape}, which can't be split as `sharding` says: "
                f"{sharding}. Choose a batch size that the devices divide, and pass drop_last=True to the "
                "DataLoader."
            ) from error
