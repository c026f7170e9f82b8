"""A key-value cache of fixed size that JAX's loop can carry, and that XLA updates in place."""

from __future__ import annotations

import functools
from typing import Any

import jax
import torch
from transformers import cache_utils

from flaxbridge.base import wide
from flaxbridge.tensor.tensor import Tensor, array_of


class _Layer(cache_utils.StaticLayer):
    """Holds every position. A sliding window is left to the model's mask, so no state lives in Python."""

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not self.is_initialized:
            self.keys, self.values = (
                new.new_zeros((*new.shape[:2], self.max_cache_len, new.shape[3]))
                for new in (key_states, value_states)
            )
            self.is_initialized = True
        self.keys, self.values = self._write(self.keys, key_states), self._write(self.values, value_states)
        self.cumulative_length = self.cumulative_length + key_states.shape[2]
        return self.keys, self.values

    def _write(self, old: Any, new: torch.Tensor) -> torch.Tensor:
        if not isinstance(old, Tensor):
            slots = self.cumulative_length + torch.arange(new.shape[2], device=self.cumulative_length.device)
            return old.index_copy_(2, slots.to(old.device), new.to(old.dtype))
        array, update, start = map(array_of, (old, new.to(old.dtype), self.cumulative_length.int()))
        write = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=2)
        return Tensor.wrap(wide.keeping(write, array, update, start))


def empty(config: Any, capacity: int) -> Any:
    """A cache with room for `capacity` positions of the decoder."""
    cache = cache_utils.StaticCache(config, capacity)
    for i, layer in enumerate(cache.layers):
        if type(layer) in (cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer):
            cache.layers[i] = _Layer(capacity)
        elif type(layer) is not getattr(cache_utils, "DummyLayer", None):
            raise NotImplementedError(
                f"flaxbridge.generate caches keys and values, but a {config.model_type} model needs a "
                f'{type(layer).__name__}. Use model.generate, which also works on the "jax" device.'
            )
    if config.is_encoder_decoder:
        return cache_utils.EncoderDecoderCache(cache, cache_utils.DynamicCache())
    return cache


def windows(config: Any, capacity: int) -> set[int]:
    """How many positions the layers of transformers' own cache hold."""
    layers = cache_utils.StaticCache(config, capacity).layers
    return {layer.max_cache_len for layer in layers if isinstance(layer, cache_utils.StaticLayer)}


def seek(cache: Any, position: torch.Tensor | None) -> None:
    """Sets where the next token is written. None takes the count out, for the loop to carry just one."""
    for layer in getattr(cache, "self_attention_cache", cache).layers:
        if isinstance(layer, _Layer):
            layer.cumulative_length = position  # type: ignore[assignment]
