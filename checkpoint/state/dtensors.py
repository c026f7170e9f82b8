"""Which box of a `DTensor` this rank holds."""

from __future__ import annotations

import dataclasses
import math
import sys
from typing import Any

import torch

from flaxbridge.checkpoint import boxes
from flaxbridge.checkpoint.boxes import Box


def is_dtensor(value: Any) -> bool:
    # Its module is slow to import, and there can be none before someone has.
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local(tensor: Any) -> torch.Tensor:
    held = tensor.detach().to_local()
    # The result of a collective may still be on its way.
    return held.wait() if hasattr(held, "wait") else held


@dataclasses.dataclass(frozen=True)
class Spread:
    """How a `DTensor` lies on its mesh. `box` is None on a rank outside the mesh."""

    mesh: Any
    placements: tuple[Any, ...]
    box: Box | None

    @classmethod
    def of(cls, tensor: Any) -> Spread:
        mesh, placements = tensor.device_mesh, tuple(tensor.placements)
        if (position := mesh.get_coordinate()) is None:
            return cls(mesh, placements, None)
        sides, cuts = list(boxes.whole(tensor.shape)), [1] * tensor.ndim
        is_box = not any(placement.is_partial() for placement in placements)
        # FSDP2 cuts what tensor parallelism has cut already, and notes into how many parts as `split_factor`.
        shards = [
            (getattr(p, "split_factor", 0), i, p.dim) for i, p in enumerate(placements) if hasattr(p, "dim")
        ]
        for earlier, axis, dim in sorted(shards):
            is_box &= earlier in (0, cuts[dim])
            length = math.ceil(len(sides[dim]) / mesh.size(axis))
            sides[dim] = sides[dim][position[axis] * length :][:length]
            cuts[dim] *= mesh.size(axis)
        if not is_box or boxes.shape_of(tuple(sides)) != local(tensor).shape:
            raise TypeError(
                f"A DTensor with the placements {placements} and a local shape of {tuple(local(tensor).shape)} "
                "holds no plain shard of its values. Redistribute it to Shard or Replicate."
            )
        return cls(mesh, placements, tuple(sides))

    def join(self, held: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        strides = torch.empty(shape, device="meta").stride()
        return torch.distributed.tensor.DTensor.from_local(
            held, self.mesh, self.placements, run_check=False, shape=torch.Size(shape), stride=strides
        )
