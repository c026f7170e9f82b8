"""Batches of a few lengths, so that a few programs serve them all."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

_SHORTEST = 16
# What goes with `input_ids`, token for token.
_PER_TOKEN = {"attention_mask": 0, "token_type_ids": 0, "position_ids": 0, "special_tokens_mask": 1}
_PER_TOKEN |= dict.fromkeys(("completion_mask", "assistant_masks", "global_attention_mask"), 0)
_TARGETS = {"labels": -100, "shift_labels": -100, "decoder_attention_mask": 0}


def pad_to_buckets(
    collate_fn: Callable[..., Any],
    pad_values: Mapping[Any, float] | None = None,
    buckets: Iterable[int] | None = None,
) -> Callable[..., Any]:
    """A `collate_fn` whose batches are padded on the right to one of a few lengths.

    A batch is a mapping, a tuple or a list of tensors `(batch, length, ...)`, or one such tensor. Hugging Face's keys
    are known: `labels` is padded with -100, `attention_mask` with 0, and `input_ids` with the collator's padding
    token, or else 0. A batch of `input_ids` with no mask gets one.

    Args:
        collate_fn: makes a batch.
        pad_values: more entries to pad, by key or position, each with its value. None leaves an entry as it is.
        buckets: the lengths. By default they are the powers of two from 16. A longer batch is an error.

    Example:
        loader = DataLoader(data, batch_size=8, collate_fn=pad_to_buckets(collator, buckets=[128, 256, 512]))
    """
    if not callable(collate_fn):
        raise TypeError(
            f"pad_to_buckets takes the function that makes a batch, not {type(collate_fn).__name__}."
        )
    if not isinstance(pad_values, Mapping | None):
        raise TypeError(
            f"pad_values maps a batch's keys or positions to values, as {{0: {pad_values!r}}} does."
        )
    lengths = None if buckets is None else sorted(buckets)
    if lengths is not None and not (
        lengths and all(isinstance(n, int | np.integer) and n > 0 for n in lengths)
    ):
        raise ValueError(f"buckets are one or more positive lengths, not {lengths}.")
    return _Padding(collate_fn, dict(pad_values or {}), lengths)


@dataclasses.dataclass
class _Padding:
    """An object, so that a `DataLoader` can send it to its workers."""

    collate_fn: Callable[..., Any]
    pad_values: dict[Any, Any]
    buckets: list[int] | None

    def __getattr__(self, name: str) -> Any:
        """`Trainer` saves the collator's tokenizer, for one."""
        if name.startswith("__") or name == "collate_fn":
            raise AttributeError(name)
        return getattr(self.collate_fn, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        batch = self.collate_fn(*args, **kwargs)
        if isinstance(batch, Mapping):
            result = copy.copy(batch) if isinstance(batch, MutableMapping) else dict(batch)
            result.update(self._padded(dict(batch)))
            return result
        parts = list(batch) if isinstance(batch, tuple | list) else [batch]
        for position, padded in self._padded(dict(enumerate(parts))).items():
            parts[position] = padded
        if isinstance(batch, tuple | list):
            return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
        return parts[0]

    def _padded(self, entries: dict[Any, Any]) -> dict[Any, Any]:
        fills = {key: x for key, x in (self._known(entries) | self.pad_values).items() if x is not None}
        if wrong := [key for key in self.pad_values if key in fills and not _has_length(entries.get(key))]:
            raise ValueError(
                f"pad_values names {wrong}, but the batch has tensors (batch, length, ...) only at "
                f"{[key for key, x in entries.items() if _has_length(x)]}."
            )
        if not fills:
            raise ValueError(
                f"pad_to_buckets knows none of the batch's entries {list(entries)} as a tensor (batch, length, ...). "
                "Say what to pad, and with what: pad_values={key or position: value}."
            )
        if "input_ids" in fills and not entries.keys() & {"attention_mask", "position_ids"}:
            # Without a mask, a model that looks both ways would see the padding.
            entries = entries | {"attention_mask": entries["input_ids"] * 0 + 1}
            fills = {"attention_mask": 0} | fills | self.pad_values
        return {key: self._pad(key, entries[key], fill) for key, fill in fills.items() if fill is not None}

    def _known(self, entries: dict[Any, Any]) -> dict[Any, Any]:
        # A decoder that classifies finds its last token by the padding's id.
        pad = getattr(getattr(self.collate_fn, "tokenizer", self.collate_fn), "pad_token_id", None) or 0
        fills = {"input_ids": pad, "decoder_input_ids": pad, **_TARGETS}
        lengths = {
            entries[key].shape[1] for key in ("input_ids", *self.pad_values) if _has_length(entries.get(key))
        }
        rows = {key: x for key, x in entries.items() if _has_length(x) and x.ndim == 2}
        fills |= {key: x for key, x in _PER_TOKEN.items() if key in rows and rows[key].shape[1] in lengths}
        # Labels that are floats belong to classes, not to tokens.
        return {
            key: x
            for key, x in fills.items()
            if key in rows and (key in _PER_TOKEN or "int" in str(rows[key].dtype))
        }

    def _pad(self, key: Any, x: Any, fill: float) -> Any:
        length = x.shape[1]
        if self.buckets is None:
            size = max(_SHORTEST, 1 << (length - 1).bit_length())
        elif not (size := next((n for n in self.buckets if n >= length), 0)):
            raise ValueError(
                f"The batch's {key!r} has length {length}, and the largest bucket is {self.buckets[-1]}. "
                "Add a larger bucket, or truncate the examples."
            )
        shape = (len(x), size, *x.shape[2:])
        padded: Any = (
            x.new_full(shape, fill) if isinstance(x, torch.Tensor) else np.full(shape, fill, x.dtype)
        )
        padded[:, :length] = x
        return padded


def _has_length(x: Any) -> bool:
    return isinstance(x, torch.Tensor | np.ndarray) and x.ndim >= 2
