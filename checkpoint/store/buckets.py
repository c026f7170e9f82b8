"""Steps in an object store, which can't rename.

Each save writes its arrays into a folder of its own inside the step. One object, the manifest, names that folder,
so writing it makes or replaces the step at once. An empty marker beside the steps tells of each unfinished save.
"""

from __future__ import annotations

import contextlib
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from flaxbridge.checkpoint.store import manifest, orbax_store, step_folders, steps

_MARKER = re.compile(r"\.saving-(?P<step>\d+)-(?P<mode>new|any)-(?P<save>save-(?P<time>\d+)-[0-9a-f]+)")
_ABANDONED_SECONDS = 24 * 3600
_REMOVALS_AT_ONCE = 16


def _mark(root: Any, step: int, mode: str, save: str) -> Any:
    (marker := root / f".saving-{step}-{mode}-{save}").write_bytes(b"")
    return marker


@contextlib.contextmanager
def workspace(root: Any, step: int, *, overwrite: bool) -> Iterator[Any]:
    """The marker of a new save. After a failure it stays, since a write that was given up may still arrive."""
    marker = _mark(root, step, "any" if overwrite else "new", f"save-{int(time.time())}-{uuid.uuid4().hex}")
    yield marker
    marker.unlink()


def data_folder(marker: Any) -> Any:
    match: Any = _MARKER.fullmatch(marker.name)
    return marker.parent / match["step"] / orbax_store.ITEM / match["save"]


def _current(folder: Any) -> Any:
    """The folder of the save that the step is made of. An unreadable manifest names none."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        file = folder / manifest.NAME
        name = str(manifest.unseal(file.read_bytes(), file).get("data"))
        return folder / name if re.fullmatch(f"{orbax_store.ITEM}/{step_folders.SAVE}", name) else None
    return None


def _remove(files: Iterable[Any]) -> None:
    with ThreadPoolExecutor(_REMOVALS_AT_ONCE) as pool:
        list(pool.map(lambda file: file.unlink(), files))


@contextlib.contextmanager
def _retiring(folder: Any) -> Iterator[list[Any]]:
    """Gives the step's loose files, and removes its save once the caller has taken the manifest from that."""
    data = _current(folder)
    marker = data and _mark(folder.parent, int(folder.name), "any", data.name)
    spared = {*step_folders.foreign(folder), *step_folders.saves(folder), folder / manifest.NAME}
    yield step_folders.files_in(folder, spared)
    if data:
        _remove(step_folders.files_in(data))
        marker.unlink()


def publish(
    marker: Any, step: int, seal: Callable[..., bytes], show: Callable[..., None], overwrite: bool
) -> None:
    """Commits the manifest that `seal` makes. Then `show` adds the files by which Orbax opens the step."""
    root, data, folder = marker.parent, data_folder(marker), marker.parent / str(step)
    root.refresh()
    steps.check_free(root, step, overwrite=overwrite)
    if not (marker.exists() and (data / orbax_store.INDEX_FILE).exists()):
        raise OSError(f"The files of this save are gone from {data}. Save again.")
    with _retiring(folder) as old:
        try:
            sealed = seal(folder, data, data=str(data.relative_to(folder)))
            (folder / manifest.NAME).write_bytes(sealed, overwrite=overwrite)
        except FileExistsError:
            # A request that was sent again, after its answer was lost, finds its own work.
            if _current(folder) != data:
                raise
        _remove(old)
    show(folder, data)
    _sweep(root)


def _sweep(root: Any) -> None:
    """Removes the saves that can't be committed any more: they are a day old, or would need a free step."""
    root.refresh()
    for marker in root.iterdir():
        if match := _MARKER.fullmatch(marker.name):
            data, folder = data_folder(marker), root / match["step"]
            is_beaten = match["mode"] == "new" and _current(folder) not in (None, data)
            if is_beaten or time.time() - int(match["time"]) > _ABANDONED_SECONDS:
                # In this order, a save that still runs sees that its marker is gone, and does not commit.
                marker.unlink()
                current = _current(folder)
                if current != data and (current or not (folder / manifest.NAME).exists()):
                    _remove(step_folders.files_in(data))


def discard(folder: Any) -> None:
    with _retiring(folder) as loose:
        _remove(loose)
        (folder / manifest.NAME).unlink()
