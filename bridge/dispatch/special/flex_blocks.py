"""What the lists of blocks in a `BlockMask` add to its mask_mod.

Uncompiled, torch ignores them. Compiled, it skips the blocks that are not listed, and applies the mask_mod only in
the partial ones. That is the same for a mask from `create_block_mask`, whose lists are best left unread.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.weak import WeakIdKeyDictionary

from flaxbridge.base.compat.torch_flex import BY_HAND, IGNORES_LISTS, Blocks
from flaxbridge.dispatch.devices import involves_jax
from flaxbridge.dispatch.special import flex_mods
from flaxbridge.ops.table import aten
from flaxbridge.tensor import values
from flaxbridge.tensor.layout import MARKER
from flaxbridge.tensor.tensor import value_of

# By its counts of partial blocks, the mask_mod from which a mask was made on the jax device, or None if by hand.
_SOURCES = WeakIdKeyDictionary()
_DISAGREES = (
    "The blocks that a BlockMask lists disagree with its mask_mod. If the mask_mod's tensors have changed, call "
    "create_block_mask again. If the lists are meant to hide more, give BlockMask.from_kv_blocks no full blocks."
)


def noting_source(make: Callable[..., Any], by_hand: bool) -> Callable[..., Any]:
    def noting(*args: Any, **kwargs: Any) -> Any:
        mask = make(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling() and involves_jax((mask.kv_num_blocks,), {}):
            _SOURCES[mask.kv_num_blocks] = None if by_hand else mask.mask_mod
        return mask

    return noting


def source_options(blocks: Blocks) -> dict[str, bool]:
    """The kernel options that say how the mask was made, if that was seen."""
    source = _SOURCES.get(blocks.partial[0], ...)
    return {IGNORES_LISTS: True} if source is blocks.mask_mod else {BY_HAND: True} if source is None else {}


def whole_mask(blocks: Blocks, mask: Any, positions: Sequence[torch.Tensor], options: dict[str, Any]) -> Any:
    """The expression of what torch lets a query see, given that of the mask_mod."""
    options = options | source_options(blocks)
    if blocks.is_placeholder or IGNORES_LISTS in options:
        return mask
    shape = [-(-x.shape[0] // size) for x, size in zip(positions[2:], blocks.size, strict=True)]
    partial, full = (pair and _listed(*pair, shape) for pair in (blocks.partial, blocks.full))
    agrees = _agree(partial, full, flex_mods.evaluate(mask, positions), blocks.size, positions)
    if not isinstance(value_of(agrees), values.Tracer):
        if agrees:
            return mask
    elif BY_HAND not in options and full is not None and flex_mods.reads(mask):
        # It looks like the work of `create_block_mask`, for which the lists would cost a dense mask.
        aten._assert_async(agrees, _DISAGREES)
        return mask

    def listed(b: Any, h: Any, q: Any, k: Any) -> Any:
        def at(table: Any) -> Any:
            first = (i if size != 1 else 0 for i, size in zip((b, h), table.shape, strict=False))
            return table[(*first, q // blocks.size[0], k // blocks.size[1])]

        seen = at(partial) & blocks.mask_mod(b, h, q, k)
        return seen if full is None else seen | at(full)

    return flex_mods.record(listed)


def _listed(counts: torch.Tensor, indices: torch.Tensor, shape: list[int]) -> torch.Tensor:
    """Whether each block is listed, as (batch or 1, heads or 1, rows, columns)."""
    counts, indices = counts.to(MARKER), indices.to(MARKER)
    is_used = torch.arange(indices.shape[-1], device=MARKER) < counts[..., None]
    table = is_used.new_zeros((*indices.shape[:-1], shape[1] + 1))
    table = table.scatter(-1, torch.where(is_used, indices, shape[1]).clamp(max=shape[1]).long(), True)
    return table[(None,) * (4 - table.ndim)][:, :, : shape[0], :-1]


def _agree(
    partial: Any, full: Any, seen: torch.Tensor, size: tuple[int, int], positions: Any
) -> torch.Tensor:
    def anywhere(x: torch.Tensor) -> torch.Tensor:
        x = x.expand(-1, -1, positions[2].shape[0], positions[3].shape[0])
        x = F.pad(x, (0, -x.shape[3] % size[1], 0, -x.shape[2] % size[0]))
        return x.unflatten(3, (-1, size[1])).unflatten(2, (-1, size[0])).any((3, 5))

    missed = anywhere(seen) & ~partial
    return ~(missed if full is None else torch.where(full, anywhere(~seen), missed)).any()
