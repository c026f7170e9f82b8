"""`flex_attention` in mode "export".

Torch has Dynamo find the tensors that a mod captures, and Dynamo can follow neither a traced module nor its tensors.
So here a first run of the mod finds them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from flaxbridge.base.compat import torch_flex, torch_modes
from flaxbridge.dispatch import signatures
from flaxbridge.dispatch.signatures import Args, Kwargs
from flaxbridge.dispatch.special import flex_blocks
from flaxbridge.tensor.tensor import layout_of


class _Swapping(TorchFunctionMode):
    """Gives torch's functions `swap(tensor)` for each tensor that was not made under this mode."""

    def __init__(self, swap: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.swap, self.made = swap, dict[int, Any]()

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        args, kwargs = torch.fx.node.map_aggregate((args, kwargs or {}), self._swapped)
        result = func(*args, **kwargs)
        self.made |= {id(x): x for x in signatures.tensors_in((result,), {})}
        return result

    def _swapped(self, x: Any) -> Any:
        return self.swap(x) if isinstance(x, torch.Tensor) and id(x) not in self.made else x


def _lifted(mod: Callable[..., Any], dtypes: list[torch.dtype]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The mod with what it captures as further arguments, and those."""
    captured: dict[int, torch.Tensor] = {}

    def note(x: torch.Tensor) -> torch.Tensor:
        if x.is_meta:
            return x
        captured[id(x)] = x
        return layout_of(x).meta()

    with torch_modes.modes_removed(*torch_modes.function_modes()), torch_modes.no_dispatch_modes():
        inputs = [torch.empty((), dtype=dtype, device="meta") for dtype in dtypes]
        with torch_flex.indexing_by_tensors(), _Swapping(note):
            mod(*inputs)

    def lifted(*args: Any) -> Any:
        given = dict(zip(captured, args[len(dtypes) :], strict=True))
        with _Swapping(lambda x: given.get(id(x), x)):
            return mod(*args[: len(dtypes)])

    return lifted, tuple(captured.values())


def operator(
    q: Any, k: Any, v: Any, score_mod: Any, blocks: Any, scale: float, options: dict[str, Any]
) -> Any:
    positions = [torch.int64] * 4
    score_mod, of_scores = _lifted(score_mod, [q.dtype, *positions])
    mask_mod, of_mask = _lifted(blocks[-1], positions)
    options = options | flex_blocks.source_options(torch_flex.Blocks.of(blocks))
    options |= {"BACKEND": "AUTO"}  # So that the statistics are in base 2.
    return torch_flex.OPERATOR(
        q, k, v, score_mod, (*blocks[:-1], mask_mod), scale, options, of_scores, of_mask
    )
