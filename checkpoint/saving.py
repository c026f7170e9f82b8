"""`save_checkpoint`."""

from __future__ import annotations

import dataclasses
import functools
import operator
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from flaxbridge.checkpoint import background, manifest, orbax_store, steps
from flaxbridge.checkpoint.structure import Snapshot

# Orbax numbers its operations in a global, so two at once would wait for each other's signals.
_orbax_lock = threading.Lock()


def whole_number(name: str, value: Any, least: int) -> int:
    """`value` as an int; a step count may well be a NumPy, JAX or torch integer."""
    try:
        number = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"`{name}` must be an integer, not {value!r}.") from None
    if number < least:
        raise ValueError(f"`{name}` must be at least {least}, not {number}.")
    return number


def save_checkpoint(
    state: Any,
    path: str | os.PathLike[str],
    step: int,
    *,
    keep: int | None = None,
    overwrite: bool = False,
    wait: bool = True,
) -> background.PendingSave | None:
    """Saves `state` as an Orbax checkpoint in the folder `path/step`, which appears whole or not at all.

    Args:
        state: Any nesting of tensors, arrays and Python values. A torch module, optimizer or scheduler
            stands for its `state_dict()`, and an NNX module for its `nnx.state`.
        path: The folder that holds the steps. It is made if need be.
        step: A number from 0 up.
        keep: How many steps to leave: this one and the highest others. None deletes nothing.
        overwrite: Replace the step if it exists, instead of raising `FileExistsError`.
        wait: If False, copy the values, write them in the background, and return a handle with `wait()`
            and `done()`. The next save or load in `path` waits for it too, as does the end of the program.

    Example:
        save_checkpoint({"model": model, "optimizer": optimizer, "epoch": 2}, "run", 100, keep=3)
    """
    root, step = steps.absolute(path), whole_number("step", step, 0)
    keep = None if keep is None else whole_number("keep", keep, 1)
    if jax.process_count() > 1:
        raise NotImplementedError(
            "save_checkpoint runs in a single JAX process. With several, save with Orbax itself."
        )
    background.wait_for(root)
    if not overwrite:
        steps.check_free(root, step)
    snapshot = Snapshot(state, private=not wait)
    manifest.check_size(snapshot.tree)
    write = functools.partial(_write, snapshot, root, step, keep, overwrite)
    if not wait:
        return background.start(root, step, write)
    write()
    return None


def _write(snapshot: Snapshot, root: Path, step: int, keep: int | None, overwrite: bool) -> None:
    with steps.workspace(root) as work, ThreadPoolExecutor() as pool:
        folder = work / "checkpoint"
        checked = [pool.submit(record.with_checksums, stored) for record, stored in snapshot.arrays]
        with _orbax_lock, orbax_store.os_errors(), orbax_store.plainly_named(work) as alias:
            _write_arrays(snapshot, alias / folder.name)
        manifest.write(folder, snapshot.tree, [dataclasses.asdict(record.result()) for record in checked])
        steps.publish(folder, root, step, overwrite=overwrite)
        if keep is not None:
            steps.prune(root, keep, step, work)


def _write_arrays(snapshot: Snapshot, folder: Path) -> None:
    orbax_store.write(folder, snapshot.layout.tree())
    orbax_store.link(folder, snapshot.links)
    # Older steps may be deleted next, so Orbax's word that it succeeded is not enough.
    expected = len(snapshot.links) + sum(record.path is not None for record, _ in snapshot.arrays)
    found = orbax_store.Reader(folder).count()
    if found < expected:
        raise OSError(f"Orbax wrote only {found} of {expected} arrays to {folder}. Save to another path.")
