"""Torch's run-time assertions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import torch

from flaxbridge.base.failures import Check, Checks
from flaxbridge.ops.table import aten, decomposition, lowering


def _check_true(x: jax.Array, message: str = "") -> Checks:
    yield Check(x == 0, message or "Expected Tensor with single nonzero value, but got zero")


@lowering(aten._assert_async.default, aten._assert_async.msg, check=_check_true)
def assert_async(x: jax.Array, message: str = "") -> None:
    if x.size != 1:
        amount = "more than one value" if x.size else "no values"
        raise RuntimeError(f"Boolean value of Tensor with {amount} is ambiguous")


@decomposition(aten._assert_scalar.default)
def assert_scalar(condition: Any, message: str) -> None:
    if not condition:
        raise RuntimeError(message or "Assertion is failed")


@decomposition(aten._assert_tensor_metadata.default)
def assert_tensor_metadata(
    x: torch.Tensor,
    size: Sequence[int] | None,
    stride: Sequence[int] | None,
    dtype: torch.dtype | None,
    *,
    device: torch.device | None = None,
    layout: torch.layout | None = None,
) -> None:
    # The device is left out: an exported program names the one that it was traced on.
    for name, expected, actual in (
        ("sizes", None if size is None else tuple(size), tuple(x.shape)),
        ("strides", None if stride is None else tuple(stride), x.stride()),
        ("dtype", dtype, x.dtype),
        ("layout", layout, x.layout),
    ):
        if expected is not None and expected != actual:
            raise RuntimeError(f"Tensor {name} mismatch! Expected: {expected}, Got: {actual}")
