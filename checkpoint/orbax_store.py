"""Every use of Orbax and of TensorStore, its storage layer. Both are imported on first use."""

from __future__ import annotations

import contextlib
import inspect
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

Place = tuple[str, ...]

# Holds the place of a tied array's further names until `link` fills them.
PLACEHOLDER = np.zeros((), np.uint8)


def write(folder: Path, tree: Any) -> None:
    """Saves a tree of NumPy arrays, which must not change meanwhile, as the new Orbax checkpoint `folder`."""
    import orbax.checkpoint as ocp

    # Early 0.12 releases always copy the arrays once more.
    numpy_handler = ocp.type_handlers.NumpyHandler
    no_copy = "deepcopy_host_arrays"
    options: dict[str, Any] = (
        {no_copy: False} if no_copy in inspect.signature(numpy_handler).parameters else {}
    )
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, numpy_handler(**options)),
        # Unused, but Orbax logs a warning on every save if it is absent.
        (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),
    )
    # The storage options are part of the format, so none is left to Orbax's defaults.
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=True, use_zarr3=False, use_compression=False, type_handler_registry=registry
    )
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(folder, args=ocp.args.PyTreeSave(tree or {"no_arrays": PLACEHOLDER}))


@contextlib.contextmanager
def plainly_named(folder: Path) -> Iterator[Path]:
    """A name for `folder` that is safe to give to the rest of this module.

    Orbax puts paths into glob patterns and URLs: under `run[1]` it saves no arrays, and reports success.
    """
    if not re.search(r"[][*?#%|\\]", folder.as_posix()):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        alias = Path(temporary) / "folder"
        alias.symlink_to(folder, target_is_directory=True)
        yield alias


def reason(error: ValueError) -> str:
    """TensorStore's message, without the source lines and configuration that follow it."""
    return re.split(r" \[(?:source locations|tensorstore_spec|os_error_code)", str(error))[0]


@contextlib.contextmanager
def os_errors() -> Iterator[None]:
    """TensorStore reports a full disk, like all else, as a ValueError."""
    try:
        yield
    except ValueError as error:
        code = re.search(r"os_error_code='(\d+)'", str(error))
        if code is None:
            raise
        raise OSError(int(code[1]), reason(error)) from error


def _prefix(place: Place) -> str:
    return ".".join(place) + "/" if place else ""


def _database(folder: Path, place: Place) -> dict[str, Any]:
    return {
        "driver": "ocdbt",
        "base": {"driver": "file", "path": f"{folder}/"},
        "path": _prefix(place),
    }


def link(folder: Path, links: Sequence[tuple[Place, Place]]) -> None:
    """Makes the second place of each pair show the array at the first. Only references are copied."""
    import tensorstore as ts

    database = ts.KvStore.open(_database(folder, ())).result()
    with ts.Transaction(atomic=True) as removal:
        for _, target in links:
            (database.with_transaction(removal) / _prefix(target)).delete_range(
                ts.KvStore.KeyRange()
            ).result()
    with ts.Transaction(atomic=True) as copying:
        for source, target in links:
            alias = database.with_transaction(copying) / _prefix(target)
            (database / _prefix(source)).experimental_copy_range_to(alias).result()


class Reader:
    """Reads single arrays into the caller's memory, from any thread, which Orbax's own restore can't."""

    def __init__(self, folder: Path) -> None:
        import tensorstore as ts

        self._ts = ts
        self._folder = folder
        # The cache is for the database's index; the arrays go past it.
        self._context = ts.Context({"cache_pool#index": {"total_bytes_limit": 10**8}})

    def open(self, place: Place, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        """The stored array. Raises ValueError unless it has this shape and dtype."""
        database = _database(self._folder, place) | {"cache_pool": "cache_pool#index"}
        spec = {"driver": "zarr", "kvstore": database, "fill_missing_data_reads": False}
        return self._ts.open(spec, read=True, shape=shape, dtype=dtype, context=self._context).result()

    def count(self) -> int:
        """How many arrays the database holds."""
        database = self._ts.KvStore.open(_database(self._folder, ()), context=self._context).result()
        return sum(key.endswith(b"/.zarray") for key in database.list().result())

    def read_into(self, stored: Any, out: np.ndarray) -> None:
        self._ts.array(out, copy=False, write=True).write(stored).result()
