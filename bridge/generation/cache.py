"""Gives the layers of one of transformers' growing caches a fixed size, in place, and takes it away again."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import jax
import torch
from transformers import cache_utils

from flaxbridge.base import trees, wide
from flaxbridge.tensor import meshes
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, array_of

NAMES = ("cache", "past_key_values", "cache_params")
"""What releases of transformers call the argument."""
_GROWING = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer


class _Ring:
    """Stands for the position of a layer's first slot, which transformers adds to the numbers of the slots.

    The sum is the position that each slot holds, when a new token has overwritten the oldest one.
    """

    def __init__(self, size: int, newest: Any) -> None:
        self.size, self.newest = size, newest

    def __radd__(self, slots: Any) -> Any:
        if isinstance(slots, int):
            return slots
        return slots + self.size * ((self.newest - slots) // self.size).clamp(min=0)


class _Fixed(cache_utils.DynamicLayer):
    """Mixed into a layer's own class. `cumulative_length` is a tensor during a step, and a number between two."""

    keys: Any
    values: Any
    cumulative_length: Any
    is_ring: bool

    @property
    def is_compileable(self) -> bool:  # type: ignore[override]
        """Between steps it is not, or transformers would build masks for the next one in plain torch."""
        return isinstance(self.cumulative_length, torch.Tensor)

    def get_seq_length(self) -> Any:
        return self.cumulative_length

    def get_max_length(self) -> int:
        return self.keys.shape[2]

    get_max_cache_shape = get_max_length

    def get_mask_sizes(self, query_length: int) -> tuple[int, Any]:
        size = self.keys.shape[2]
        return size, _Ring(size, self.cumulative_length) if self.is_ring else 0

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        slot = self.cumulative_length % self.keys.shape[2] if self.is_ring else self.cumulative_length
        self.keys, self.values = _write(self.keys, key_states, slot), _write(self.values, value_states, slot)
        self.cumulative_length = self.cumulative_length + key_states.shape[2]
        return self.keys, self.values


def _write(old: Any, new: Any, slot: Any) -> torch.Tensor:
    if not context.tracing():
        return old.index_copy(2, (slot + torch.arange(new.shape[2], device=slot.device)).to(old.device), new)
    write = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=2, allow_negative_indices=False)
    operands = map(array_of, (old, new.to(old.dtype), slot.int()))
    return Tensor.wrap(wide.keeping(functools.partial(meshes.call, write), *operands))


@functools.cache
def _fixed_class(kind: type) -> type:
    # With a `_layer_type`, transformers would use the new class for all such layers.
    return type(f"Fixed{kind.__name__}", (_Fixed, kind), {"_layer_type": None, "growing_class": kind})


def layers(cache: Any) -> list[Any]:
    """Those of self-attention."""
    return getattr(getattr(cache, "self_attention_cache", cache), "layers", [])


def cross_layers(cache: Any) -> list[Any]:
    return [x for x in layers(getattr(cache, "cross_attention_cache", None)) if x.keys is not None]


def _growing(cache: Any) -> Iterator[Any]:
    updates = [kind.update for kind in _GROWING]
    return (x for x in layers(cache) if getattr(type(x), "update", None) in updates and x.keys is not None)


def _fixed(cache: Any) -> Iterator[Any]:
    return (layer for layer in layers(cache) if isinstance(layer, _Fixed))


def empty(config: Any) -> Any:
    """The cache that `model.generate` starts with."""
    make = functools.partial(cache_utils.DynamicCache, config=config.get_text_config(decoder=True))
    return cache_utils.EncoderDecoderCache(make(), make()) if config.is_encoder_decoder else make()


def is_switched_off(model: Any) -> bool:
    """A model that trains with checkpoints ignores its cache."""
    kind = "activation" if hasattr(type(model), "is_activation_checkpointing") else "gradient"
    return model.training and getattr(model, f"is_{kind}_checkpointing", False)


def holds_only_keys(cache: Any) -> bool:
    return all(type(x) in (*_GROWING, getattr(cache_utils, "DummyLayer", None)) for x in layers(cache))


def windows(cache: Any) -> set[int]:
    return {layer.sliding_window for layer in layers(cache) if hasattr(layer, "sliding_window")}


def length(cache: Any) -> int | None:
    """How many tokens it has seen, if it has layers that grow or that did."""
    return next((x.get_seq_length() for x in (*_fixed(cache), *_growing(cache))), None)


def fix(cache: Any, capacity: int, filled: Any) -> None:
    """Makes room for `capacity` tokens, or for a layer's window. Only the first `filled` of those seen count."""
    for layer in _growing(cache):
        size, held = min(getattr(layer, "sliding_window", capacity), capacity), layer.keys.shape[2]
        layer.is_ring = size < capacity
        if layer.is_ring:
            positions = torch.arange(size, device=layer.keys.device) + _Ring(size, filled - 1)
            order = (positions - (layer.get_seq_length() - held)).clamp(0, held - 1)
            layer.keys, layer.values = (x.index_select(2, order) for x in (layer.keys, layer.values))
        else:
            layer.keys, layer.values = (pad(x, 2, size) for x in (layer.keys, layer.values))
        layer.__class__, layer.cumulative_length = _fixed_class(layer.__class__), filled


def release(cache: Any) -> None:
    """Leaves the cache as `model.generate` would have it now."""
    for layer in _fixed(cache):
        filled, window = layer.cumulative_length, getattr(layer, "sliding_window", None)
        first = 0 if window is None else max(filled - window + 1, 0)
        order = torch.arange(first, filled, device=layer.keys.device) % layer.keys.shape[2]
        layer.keys, layer.values = (x.index_select(2, order) for x in (layer.keys, layer.values))
        layer.__class__ = layer.growing_class
        del layer.is_ring
        if window is None:
            del layer.cumulative_length


def seek(cache: Any, position: Any) -> None:
    """Sets where the next token is written. None takes the count out, for a program to get just one."""
    for layer in _fixed(cache):
        layer.cumulative_length = position


def places(cache: Any) -> Iterator[tuple[Any, Any]]:
    """The list or dict that holds each tensor, with its key, in the order of `trees.flatten`."""
    if (parts := trees.split(cache)) is not None:
        holder = cache if isinstance(cache, dict | list | tuple) else vars(cache)
        keys = holder if isinstance(holder, dict) else range(len(holder))
        for key, part in zip(keys, parts[1], strict=True):
            yield from [(holder, key)] if trees.is_tensor(part) else places(part)


def pad(x: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    """With zeros at the end."""
    return torch.nn.functional.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, size - x.shape[dim]))
