"""`flaxbridge.export.save`: a serialized program, with its weights beside it as a checkpoint."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import torch

from flaxbridge.base import versions
from flaxbridge.checkpoint.saving import save_alone
from flaxbridge.checkpoint.state.state_dicts import pytree_to_state_dict, state_dict_to_pytree
from flaxbridge.checkpoint.store import steps
from flaxbridge.export.conversion import lower, weights_of
from flaxbridge.export.gradients import export
from flaxbridge.export.program import Program
from flaxbridge.interop.jittable import unwrapped

versions.require("flatbuffers")


def save(
    module: torch.nn.Module | torch.export.ExportedProgram,
    args: Any,
    path: str | os.PathLike[str],
    dynamic_shapes: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    platforms: Sequence[str] | None = None,
) -> Path:
    """Exports a module into a new folder, from which JAX and Orbax alone can run it. Returns the folder.

    `program.jax` is a serialized `jax.export.Exported`, called as `exported.call(weights, ([a, b],))`.
    `weights/0` is the checkpoint of those weights, nested by their names.

    Args:
        args, kwargs, dynamic_shapes: as `torch.export.export` takes them. A program needs none of them.
        platforms: where it will run, such as `("cpu", "cuda")`. By default on JAX's default platform.

    Example:
        save(model.eval(), (images,), "resnet", dynamic_shapes=({0: torch.export.Dim("batch")},))
    """
    if not isinstance(folder := steps.absolute(path), Path):
        raise ValueError(
            f"{path} is a URL, and an export is written to a local folder. Upload that afterwards."
        )
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise FileExistsError(
            f"{folder} exists and is not an empty folder. Remove it, or choose another path."
        )
    module = unwrapped(module)
    run: Callable[..., Any]
    if isinstance(module, torch.export.ExportedProgram):
        run = program = Program(module)
    else:
        args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
        program, run = export(module, args, dict(kwargs or {}), dynamic_shapes=dynamic_shapes)
    # As NumPy arrays, since Orbax would restore JAX's only on the devices that they were saved from.
    weights = state_dict_to_pytree(
        dict(zip(program.weights, jax.device_get(weights_of(program)), strict=True))
    )

    def call(weights: Any, inputs: Any) -> Any:
        named = pytree_to_state_dict(weights)
        return run([named[name] for name in program.weights], inputs)

    serialized = _serialize(lower(program, call, weights, platforms))
    with steps.draft_of(folder) as draft:
        draft.mkdir()
        (draft / "program.jax").write_bytes(serialized)
        save_alone(weights, draft / "weights", 0)
    return folder


def _serialize(exported: jax.export.Exported) -> bytearray:
    try:
        return exported.serialize(vjp_order=1)
    except Exception as error:  # noqa: BLE001 - A user's `backward` may raise anything, and inference needs none.
        serialized = exported.serialize()
        warnings.warn(
            f"The program is saved without its gradient, which JAX can't derive: {error}", stacklevel=3
        )
        return serialized
