"""`load_checkpoint`."""

from __future__ import annotations

import os
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import torch

from flaxbridge import arrays
from flaxbridge.checkpoint import (
    background,
    manifest,
    matching,
    orbax_store,
    placement,
    records,
    steps,
    structure,
)
from flaxbridge.checkpoint.errors import CheckpointError, entry_name
from flaxbridge.checkpoint.saving import whole_number

# Each array in flight is in memory twice.
_READ_THREADS = 8
# What parsing raises on JSON of the wrong form.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError, struct.error)


def load_checkpoint(
    path: str | os.PathLike[str],
    step: int | None = None,
    *,
    framework: Literal["jax", "torch"] = "jax",
    like: Any = None,
) -> Any:
    """Loads what `save_checkpoint` saved, verifying its checksums. No code from the files is run.

    Args:
        path: The folder that holds the steps, or the folder of one step.
        step: None means the highest.
        framework: Whether tensors and JAX arrays come back as JAX arrays or as CPU tensors. NumPy arrays
            stay NumPy arrays, and so does a 64-bit leaf that JAX would narrow.
        like: A tree or module whose classes, shapes, dtypes, devices and shardings the result must have.
            It is not changed: a torch module gives a state dict, and an NNX module gives a new module.

    Raises:
        FileNotFoundError: There is no such checkpoint or step.
        CheckpointError: It is damaged, is in another or a newer format, or does not fit `like`.

    Example:
        model.load_state_dict(load_checkpoint("run", framework="torch")["model"])
    """
    if framework not in ("jax", "torch"):
        raise ValueError(f"`framework` must be 'jax' or 'torch', not {framework!r}.")
    root = steps.absolute(path)
    step = None if step is None else whole_number("step", step, 0)
    background.wait_for(root)
    folder = steps.find(root, step)
    stored, saved = _open(folder)
    if like is None:
        plan = matching.as_saved(saved, framework)
    else:
        matcher = matching.Matcher(stored, framework)
        plan = matcher.match(saved, like)
        if matcher.problems:
            raise CheckpointError(
                "\n  ".join([f"The checkpoint {folder} does not fit `like`:", *matcher.problems])
            )
    with orbax_store.plainly_named(folder) as alias:
        buffers = _read_arrays(orbax_store.Reader(alias), folder, stored, saved)
    return plan(placement.Placer(stored, buffers))


def _open(folder: Path) -> tuple[list[records.Record], Any]:
    document = manifest.read(folder)
    try:
        stored = [records.parse(written) for written in document["arrays"]]
        saved = structure.parse(document["tree"], stored)
        problems = manifest.file_problems(folder, document["files"])
    except _MALFORMED as error:
        raise CheckpointError(
            f"{folder / manifest.NAME} is refused: {type(error).__name__}: {error}"
        ) from error
    if problems:
        raise manifest.damaged(folder, "; ".join(problems))
    return stored, saved


def _read_arrays(
    reader: orbax_store.Reader, folder: Path, stored: list[records.Record], saved: Any
) -> dict[int, torch.Tensor]:
    """The bytes of every array that the tree mentions, by index."""
    names: dict[int, list[str]] = {}
    for array in structure.arrays_in(saved):
        names.setdefault(array.index, []).append(entry_name(array.path))

    def read(record: records.Record) -> torch.Tensor:
        if record.path is None:
            return placement.allocate(record)
        source = reader.open(record.path, record.stored_shape, record.stored_dtype)
        buffer = placement.allocate(record)
        out = arrays.to_numpy(buffer).view(record.stored_dtype).reshape(record.stored_shape)
        reader.read_into(source, out)
        if not record.matches(out):
            raise ValueError("its values do not match their checksum")
        return buffer

    buffers, problems = {}, []
    with ThreadPoolExecutor(_READ_THREADS) as pool:
        for index, future in {index: pool.submit(read, stored[index]) for index in names}.items():
            try:
                buffers[index] = future.result()
            except ValueError as error:
                reason = orbax_store.reason(error)
                problems.append(f"{' and '.join(names[index])} can't be read ({reason})")
    if problems:
        raise manifest.damaged(folder, "; ".join(problems))
    return buffers
