"""The folder of numbered steps. A step appears, is replaced and goes away by renames alone."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from flaxbridge.checkpoint import manifest, orbax_store
from flaxbridge.checkpoint.syncing import sync, sync_all

if sys.platform != "win32":
    import fcntl

# While a step is being overwritten, its old contents wait under this prefix, and still count as the step.
_REPLACED = ".replaced-"
_WORKSPACE = ".saving-"
_STEP = re.compile(rf"(?:{re.escape(_REPLACED)})?(0|[1-9][0-9]*)")
_MARKS = (manifest.NAME, orbax_store.TREE_FILE, orbax_store.STEP_FILE)


def absolute(path: str | os.PathLike[str]) -> Path:
    if re.match(r"\w\w+://", os.fspath(path)):
        raise ValueError(
            f"{path} is a URL, and checkpoints live in local folders. Mount it, or copy the files."
        )
    path = Path(path).expanduser()
    # In Hugging Face's cache an index is a link, and its shards lie beside the link.
    return path.parent.resolve() / path.name if path.is_file() else path.resolve()


def is_orbax(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _MARKS)


def list_steps(root: Path) -> dict[int, Path]:
    """The folder of each step under `root`, oldest first."""
    found = {}
    # In sorted order a step comes after what it replaced, and so wins.
    for folder in sorted(root.iterdir()):
        if (match := _STEP.fullmatch(folder.name)) and is_orbax(folder):
            found[int(match[1])] = folder
    return dict(sorted(found.items()))


def check_free(root: Path, step: int) -> None:
    if any(os.path.lexists(root / name) for name in (str(step), f"{_REPLACED}{step}")):
        raise FileExistsError(f"Step {step} already exists in {root}. Pass overwrite=True to replace it.")


def _try_lock(file: IO[bytes]) -> bool:
    """False if a running save holds the lock, or if the file system has no locks to tell by."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _remove_abandoned(root: Path) -> None:
    for lock in root.glob(f"{_WORKSPACE}*/lock"):
        # Another process may be removing it too, or own it.
        with contextlib.suppress(FileNotFoundError, PermissionError), lock.open("r+b") as file:
            if _try_lock(file):
                _remove_workspace(lock.parent)


def _remove_workspace(folder: Path) -> None:
    # The lock file goes last, so that the next save finishes a removal that was cut short.
    for entry in folder.iterdir():
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def workspace(root: Path) -> Iterator[Path]:
    """A hidden folder that is removed afterwards, or by a later save if this process is killed."""
    root.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(root)
    folder = root / f"{_WORKSPACE}{uuid.uuid4().hex}"
    folder.mkdir()
    try:
        with (folder / "unlocked").open("wb") as file:
            if _try_lock(file):
                (folder / "unlocked").rename(folder / "lock")
            yield folder
    finally:
        # With the lock released, another save may get there first.
        with contextlib.suppress(FileNotFoundError):
            _remove_workspace(folder)


def _discard(folder: Path, work: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        folder.rename(work / uuid.uuid4().hex)


def publish(finished: Path, root: Path, step: int, *, overwrite: bool) -> None:
    """Makes a finished checkpoint, which lies in a workspace, the step."""
    sync_all(finished)
    final, replaced = root / str(step), root / f"{_REPLACED}{step}"
    if not overwrite:
        check_free(root, step)
    elif os.path.lexists(final):
        _discard(replaced, finished.parent)
        final.rename(replaced)
    try:
        finished.rename(final)
    except OSError:
        if os.path.lexists(replaced) and not os.path.lexists(final):
            replaced.rename(final)
        raise
    sync(root)
    _discard(replaced, finished.parent)


def prune(root: Path, keep: int, newest: int, work: Path) -> None:
    """Leaves step `newest` and the highest others, `keep` in all. Other programs' folders are left alone."""
    others = [
        s for s, folder in list_steps(root).items() if s != newest and (folder / manifest.NAME).is_file()
    ]
    for step in others[::-1][keep - 1 :]:
        _discard(root / f"{_REPLACED}{step}", work)
        _discard(root / str(step), work)
