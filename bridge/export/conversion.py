"""The public conversions of an exported program."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from flaxbridge.base import dtypes
from flaxbridge.export.interpreter import ExportError
from flaxbridge.export.program import Program
from flaxbridge.tensor.tensor import copy_to_array


def exported_program_to_jax(exported_program: torch.export.ExportedProgram, export_raw: bool = False) -> Any:
    """`(weights, fn)`: a list of arrays, and a pure function for `jax.jit`, `jax.grad` and the rest.

    `fn(weights, args, kwargs=None, *, rng=None)` gives the flat tuple of the program's outputs. If the program
    writes to buffers or inputs, a dict of their new values follows those. With `export_raw`, the result is
    `(names, tensors, fn)`, with torch's own tensors in the order of `weights`.

    Example:
        weights, fn = exported_program_to_jax(torch.export.export(model, (a, b)))
        (out,) = jax.jit(fn)(weights, (jnp.ones((2, 3)), jnp.ones(3)))
    """
    program = Program(exported_program)
    if export_raw:
        return list(program.weights), list(program.weights.values()), program.__call__
    return weights_of(program), program.__call__


def extract_avals(exported: torch.export.ExportedProgram) -> list[jax.ShapeDtypeStruct]:
    """The shape and dtype of each tensor among the inputs. Dynamic sizes are symbolic, with their ranges.

    Example:
        jax.export.export(jax.jit(fn))(weights, extract_avals(program))
    """
    return avals_of(Program(exported))


def exported_program_to_stablehlo(
    exported_program: torch.export.ExportedProgram, *, platforms: Sequence[str] | None = None
) -> tuple[list[jax.Array], jax.export.Exported]:
    """`(weights, exported)`, for `platforms` such as `("cpu", "cuda", "tpu")`, or else for JAX's default one.

    Example:
        weights, exported = exported_program_to_stablehlo(torch.export.export(model, (a, b)))
        (out,) = exported.call(weights, ([a.numpy(), b.numpy()],))
        print(exported.mlir_module())
    """
    program = Program(exported_program)
    weights = weights_of(program)
    return weights, lower(program, program.__call__, weights, platforms)


def weights_of(program: Program) -> list[jax.Array]:
    return [copy_to_array(tensor) for tensor in program.weights.values()]


def avals_of(program: Program) -> list[jax.ShapeDtypeStruct]:
    recorded = (node.meta.get("val") for node in program.exported.graph.nodes)
    program.dimensions.expect(x for x in recorded if isinstance(x, torch.Tensor))
    pairs = zip(program.dimensions.symbolic_shapes(), program.tensors.values(), strict=True)
    return [jax.ShapeDtypeStruct(shape, dtypes.canonical(x.dtype)) for shape, x in pairs]


def lower(
    program: Program, fn: Callable[..., Any], weights: Any, platforms: Sequence[str] | None
) -> jax.export.Exported:
    """Exports `fn(weights, ([*inputs],))`, which calls the program."""
    platforms = [platforms] if isinstance(platforms, str) else platforms
    structs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), weights)
    # Some lowerings take care to avoid what XLA's CPU runtime can't run, and what they do then runs anywhere.
    device = jax.default_device("cpu") if "cpu" in (platforms or ()) else contextlib.nullcontext()
    # A fused attention kernel would tie the artifact to one platform and one release of JAX.
    with device, program.env.override_property(use_flash_attention=False):
        while True:
            try:
                return jax.export.export(jax.jit(fn), platforms=platforms)(structs, (avals_of(program),))
            except ExportError as error:
                if not program.dimensions.settle(error.__cause__):
                    raise
