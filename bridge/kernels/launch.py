"""Compiles a Triton program to PTX and puts it into a JAX program. Neither step needs a GPU."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import triton
from jax import Array
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from flaxbridge.base.compat.jax_core import call_ptx
from flaxbridge.kernels.primitives import varying_like

_TYPES = {
    "bool": "i8",
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
    "int32": "i32",
    "int64": "i64",
}
# KiB of shared memory for one program, by compute capability. Other GPUs have at least 99.
_SHARED_MEMORY: dict[tuple[int, ...], int] = {
    (8, 0): 163,
    (8, 7): 163,
    (9, 0): 227,
    (10, 0): 227,
    (10, 3): 227,
}


class TooLargeError(ValueError):
    """The tiles need more shared memory than the GPU has."""


def launch(
    program: Any,
    spec: Any,
    schedule: tuple[int, int],
    copies: int,
    capability: tuple[int, ...],
    inputs: Sequence[Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    updated: int | None = None,
) -> list[Array]:
    """Run `copies` copies of `program(*inputs, *outputs, spec)`, with the `schedule`'s warps and stages.

    Returns the outputs, and after them the input at index `updated`, which the program may write to.
    """
    types = tuple(_TYPES[array.dtype.name] for arrays in (inputs, outputs) for array in arrays)
    kernel = _compile(program, spec, schedule, capability, types)
    ptx, needs = kernel.asm["ptx"], kernel.metadata
    if needs.shared > (limit := 1024 * _SHARED_MEMORY.get(capability, 99)):
        raise TooLargeError(
            f"The kernel {needs.name} needs {needs.shared} bytes of shared memory, and this GPU has {limit}."
        )

    results, aliases = list(outputs), {}
    if updated is not None:
        aliases[updated] = len(results)
        results.append(jax.ShapeDtypeStruct(inputs[updated].shape, inputs[updated].dtype))
    # XLA passes one pointer for each input and result. Triton adds some parameters for scratch memory, which these
    # programs never read, so the updated input's second pointer and some placeholders take their places.
    parameters = re.search(r"\.entry[^)]*", ptx)[0].count(".param")  # type: ignore[index]
    placeholders = [jax.ShapeDtypeStruct((1,), jnp.int32)] * (parameters - len(inputs) - len(results))
    found = call_ptx(
        ptx,
        needs.name,
        inputs,
        results + placeholders,
        aliases,
        blocks=copies,
        threads=32 * needs.num_warps,
        shared_bytes=needs.shared,
    )
    return varying_like(found[: len(results)], inputs)


def power_of_two(size: int) -> int:
    """The least one that is not smaller."""
    return 1 << max(0, size - 1).bit_length()


def _constant(value: Any) -> Any:
    """A dataclass with each field marked as a constant, or Triton can't pass that field on to a function."""
    fields = {name: _constant(x) if dataclasses.is_dataclass(x) else x for name, x in vars(value).items()}
    return type(value)(**{name: triton.language.constexpr(x) for name, x in fields.items()})


@functools.lru_cache(maxsize=256)
def _compile(
    program: Any, spec: Any, schedule: tuple[int, int], capability: tuple[int, ...], types: tuple[str, ...]
) -> Any:
    signature = dict(zip(program.arg_names, [*(f"*{name}" for name in types), "constexpr"], strict=True))
    # XLA aligns every buffer, and without that knowledge Triton loads one element at a time.
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(types))}
    return triton.compile(
        ASTSource(program, signature, {"spec": _constant(spec)}, aligned),
        GPUTarget("cuda", 10 * capability[0] + capability[1], 32),
        {"num_warps": schedule[0], "num_stages": schedule[1]},
    )
