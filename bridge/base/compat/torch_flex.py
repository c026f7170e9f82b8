"""The inside of `torch.nn.attention.flex_attention`."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.attention.flex_attention

from flaxbridge.base import patching

_MODULE: Any = torch.nn.attention.flex_attention
_FUNCTION = _MODULE.flex_attention
_CODE = _FUNCTION.__code__
_validate_device, _apply_kernel_options = _MODULE._validate_device, _MODULE._apply_kernel_options

OPERATOR = torch.ops.higher_order.flex_attention
# The last step of `create_block_mask`, and the constructor that it shares with hand-made masks.
FROM_MASK_MOD = _MODULE, "_create_sparse_block_from_block_mask"
FROM_LISTS = _MODULE.BlockMask, "from_kv_blocks"
# Kernel options of ours, which torch ignores and keeps in its graphs.
IGNORES_LISTS, BY_HAND = "FLAXBRIDGE_IGNORES_LISTS", "FLAXBRIDGE_BY_HAND"


class Blocks(NamedTuple):
    """A `BlockMask`, as torch hands it to the operator. Each kind of block is a pair of counts and indices."""

    partial: tuple[Any, Any]
    full: tuple[Any, Any] | None
    size: tuple[int, int]
    mask_mod: Callable[..., Any]

    @classmethod
    def of(cls, parts: Any) -> Blocks:
        return cls(parts[2:4], None if parts[4] is None else parts[4:6], parts[-3:-1], parts[-1])

    @property
    def is_placeholder(self) -> bool:
        return bool(self.size[0] == _MODULE._LARGE_SPARSE_BLOCK_SIZE)


def _copy(code: types.CodeType, namespace: dict[str, Any]) -> Callable[..., Any]:
    copy = types.FunctionType(code, namespace, None, _FUNCTION.__defaults__)
    copy.__kwdefaults__ = _FUNCTION.__kwdefaults__
    return copy


original = _copy(_CODE, vars(_MODULE))


def _redirect(  # type: ignore[no-untyped-def]
    query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options, *, return_aux
):
    # This code runs with the globals of torch's module.
    return _flaxbridge_entry(  # type: ignore[name-defined]  # noqa: F821
        query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options, return_aux
    )


@contextlib.contextmanager
def redirected(entry: Callable[..., Any]) -> Iterator[None]:
    """A block in which `flex_attention` calls `entry`. Users import it by name, so its code is what changes."""
    _MODULE._flaxbridge_entry = entry  # It stays, for a thread that is in the middle of a call.
    _FUNCTION.__code__ = _redirect.__code__
    try:
        yield
    finally:
        _FUNCTION.__code__ = _CODE


def _any_device(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    _validate_device(query.detach(), key.detach(), value.detach())


# While this is on, Dynamo and export capture a call on the CPU that needs a gradient, which torch would refuse.
CAPTURED_WITH_GRADIENTS = patching.Shared(
    lambda undo: undo.enter_context(patching.replaced(_MODULE, "_validate_device", _any_device))
)


def _options(query: Any, key: Any, value: Any, lse: bool, options: Any, aux: Any = None) -> Any:
    """Torch's kernel options, without its refusal of `max_scores` on the CPU."""
    checked = _apply_kernel_options(query, key, value, lse, options, aux and aux._replace(max_scores=False))
    return checked | {"OUTPUT_MAX": bool(aux and aux.max_scores)}


def _placeholder(query: torch.Tensor, key: torch.Tensor) -> Any:
    """Torch's stand-in for no mask, without the work of transposing its lists."""
    lists = query.new_ones(1, 1, 1, dtype=torch.int32), query.new_zeros(1, 1, 1, 1, dtype=torch.int32)
    return _MODULE.BlockMask.from_kv_blocks(
        *lists, BLOCK_SIZE=_MODULE._LARGE_SPARSE_BLOCK_SIZE, seq_lengths=(1, 1), compute_q_blocks=False
    )


def with_operator(operator: Callable[..., Any]) -> Callable[..., Any]:
    """`flex_attention` with torch's own checks and results, around another operator, which it calls uncompiled."""
    changes = {
        "flex_attention_hop": operator,
        "setup_compilation_env": contextlib.nullcontext,
        "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG": True,
        "_validate_device": _any_device,
        "_apply_kernel_options": _options,
        "_create_empty_block_mask": _placeholder,
    }
    return _copy(_CODE.replace(), vars(_MODULE) | changes)


def under_torch_compile() -> bool:
    """Whether a caller is a function from `torch.compile`, even one that runs as plain Python."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "compile_wrapper" and "_dynamo" in frame.f_code.co_filename:
            return True
        frame = frame.f_back
    return False


def captured_statistics_are_natural(options: dict[str, Any]) -> bool:
    """Whether a captured graph takes the operator's statistics for natural logarithms, rather than base 2."""
    return options.get("BACKEND") == "FLASH" and "stats_are_log2" in str(_CODE.co_consts)


def indexing_by_tensors() -> Any:
    """A block in which `x[i]` does not read a 0-d `i` as a Python number."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()
