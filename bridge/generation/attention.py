"""Attention over the cache, without the copies of its heads and, on a GPU, without its unfilled part."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from flaxbridge.kernels.decoding import DTYPES
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, array_of


def _repeats_heads(x: Any, reshaped: Any) -> bool:
    if not isinstance(reshaped, Tensor) or x.dim() != 5:
        return False
    return x.stride(2) == 0 and reshaped.shape == (x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:])


class Shortcuts(TorchFunctionMode):
    """For a trace. Given a mask, transformers repeats each key head for the queries that share it."""

    def __init__(self, capability: tuple[int, ...]) -> None:
        super().__init__()
        self.capability = capability
        self.repeats: dict[int, tuple[Tensor, int, torch.Tensor]] = {}
        """By id, a tensor of repeated heads, its version, and a copy of the heads."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention and len(args) == 3:
            return self._attend(*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if func is torch.Tensor.reshape and _repeats_heads(args[0], result):
            self.repeats[id(result)] = result, result._view.storage.version, args[0][:, :, 0].clone()
        return result

    def _heads(self, x: torch.Tensor) -> torch.Tensor:
        repeated, version, heads = self.repeats.get(id(x), (None, 0, x))
        return heads if repeated is not None and repeated._view.storage.version == version else x

    def _attend(self, q: Any, k: Any, v: Any, **options: Any) -> torch.Tensor:
        if k.shape[:-1] == v.shape[:-1] == (*q.shape[:2], k.shape[-2]) and self._heads(k) is not k:
            k, v, options = self._heads(k), self._heads(v), options | {"enable_gqa": True}
        if not self._fits_kernel(q, k, v, **options):
            return F.scaled_dot_product_attention(q, k, v, **options)
        from flaxbridge.kernels.decoding.attention import attend

        (batch, heads, length, size), scale = k.shape, options.get("scale")
        queries, mask = array_of(q).reshape(batch, heads, -1, size), options.get("attn_mask")
        shown = jnp.broadcast_to(True if mask is None else array_of(mask[:, 0, 0]), (batch, length))
        scale = size**-0.5 if scale is None else float(scale)
        return Tensor.wrap(
            attend(queries, array_of(k), array_of(v), shown, scale, self.capability).reshape(q.shape)
        )

    def _fits_kernel(self, q: Any, k: Any, v: Any, attn_mask: Any = None, **options: Any) -> bool:
        if not self.capability or context.environment.use_flash_attention is False:
            return False
        from flaxbridge.kernels.decoding.attention import LARGEST_HEAD, MOST_QUERIES

        return (
            all(isinstance(x, Tensor) and x.dim() == 4 and x.numel() for x in (q, k, v))
            and q.dtype == k.dtype == v.dtype
            and str(q.dtype).removeprefix("torch.") in DTYPES
            and k.shape == v.shape
            and q.shape[::3] == k.shape[::3]
            and (q.shape[1] % k.shape[1] == 0 if options.get("enable_gqa") else q.shape[1] == k.shape[1])
            and q.shape[1] // k.shape[1] * q.shape[2] <= MOST_QUERIES
            and q.shape[3] <= LARGEST_HEAD
            and not (options.get("dropout_p") or options.get("is_causal"))
            and not any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
            and (
                attn_mask is None
                or (
                    isinstance(attn_mask, Tensor)
                    and attn_mask.dtype == torch.bool
                    and attn_mask.shape in ((1, 1, 1, k.shape[2]), (len(k), 1, 1, k.shape[2]))
                )
            )
        )
