"""Reads a folder of `torch.distributed.checkpoint`: a pickled index, and chunks that `torch.save` wrote.

Torch's own reader gives the index to `pickle.load`, which runs whatever code it names.
"""

from __future__ import annotations

import functools
import io
import math
from pathlib import Path
from typing import Any

import numpy as np

from flaxbridge.checkpoint import contents, limits
from flaxbridge.checkpoint.contents import Contents
from flaxbridge.checkpoint.errors import reading
from flaxbridge.checkpoint.file_arrays import FileArray, Span, allocate
from flaxbridge.checkpoint.formats import nesting, pickles, shards, torch_files, torch_tensors
from flaxbridge.checkpoint.formats.pickle_names import table
from flaxbridge.checkpoint.state import element_types
from flaxbridge.checkpoint.store.records import Traits

METADATA = ".metadata"


class _Fields:
    """Any of the index's dataclasses. Some serve as keys, so it is not a dict."""

    def __init__(self, state: Any) -> None:
        self.state = state

    def __getitem__(self, name: Any) -> Any:
        return self.state[name]


_CLASSES = ("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_StorageInfo")
_NAMES = {
    **torch_tensors.NAMES,
    **table(["torch.serialization"], {"_get_layout": lambda name: name}),
    **table(
        [
            f"torch.distributed.{module}"
            for module in ("checkpoint.metadata", "checkpoint.filesystem", "_shard.sharded_tensor.metadata")
        ],
        {
            **dict.fromkeys(
                (*_CLASSES, "TensorStorageMetadata", "ChunkStorageMetadata"),
                lambda: pickles.Unfinished(_Fields),
            ),
            **dict.fromkeys(
                ("BytesStorageMetadata", "_MEM_FORMAT_ENCODING", "MEM_FORMAT_ENCODING"), lambda *_: None
            ),
        },
    ),
}


def read(folder: Path) -> Contents:
    limits.check_size(METADATA, (folder / METADATA).stat().st_size, pickles.MAX_BYTES)
    index = pickles.load(io.BytesIO((folder / METADATA).read_bytes()), _NAMES)
    spans = _spans(folder, index["storage_data"])
    paths = index["planner_data"] or {}
    entries = []
    for name, entry in index["state_dict_metadata"].items():
        value = _archive(spans[name, None]).state() if entry is None else _tensor(name, entry, spans)
        entries.append((paths.get(name, [name]), value))
    tree = contents.describe(pickles.check_state(nesting.nest(entries)))
    has_checksums = all(_archive(span).has_checksums for span in list(spans.values())[:1])
    return Contents(folder, "torch.distributed.checkpoint", tree, has_checksums)


def _spans(folder: Path, locations: dict[_Fields, _Fields]) -> dict[Any, Span]:
    """Where each chunk lies, by the name of its entry and its offsets."""
    files = shards.files_in(folder, (at["relative_path"] for at in locations.values()))
    wholes = {name: Span(file) for name, file in files.items()}
    return {
        pickles.hashable((key["fqn"], key.state.get("offset"))): wholes[at["relative_path"]].part(
            at["offset"], at["length"]
        )
        for key, at in locations.items()
    }


def _archive(span: Span) -> torch_files.Archive:
    if not torch_files.is_archive(span):
        raise ValueError(
            f"{span.file.name} is damaged, or was written with an extension or as safetensors. For those, "
            "use torch.distributed.checkpoint.format_utils.dcp_to_torch_save first"
        )
    return torch_files.Archive(span)


def _tensor(name: str, entry: _Fields, spans: dict[Any, Span]) -> FileArray:
    properties = entry["properties"].state
    dtype = element_types.name_of(properties["dtype"] if isinstance(properties, dict) else properties[0])
    chunks = [
        (tuple(chunk["offsets"]), tuple(chunk["sizes"]), spans[name, pickles.hashable(chunk["offsets"])])
        for chunk in entry["chunks"]
        if math.prod(chunk["sizes"])
    ]
    shape = tuple(entry["size"])
    array = FileArray(dtype, shape, functools.partial(_assemble, dtype, shape, chunks), Traits("torch"))
    if not _tiles(shape, [chunk[:2] for chunk in chunks]) or array.nbytes > sum(c[2].size for c in chunks):
        raise ValueError(f"the chunks of {name!r} do not make up its shape {shape}")
    return array


def _tiles(shape: tuple[int, ...], boxes: list[tuple[tuple[int, ...], tuple[int, ...]]]) -> bool:
    if not boxes or not shape:
        return len(boxes) == math.prod(shape)
    starts = np.array([start for start, _ in boxes], np.int64)
    stops = starts + np.array([size for _, size in boxes], np.int64)
    return (
        bool(((starts >= 0) & (starts < stops) & (stops <= shape)).all())
        and sum(math.prod(size) for _, size in boxes) == math.prod(shape)
        and all(((a < stops) & (starts < b)).all(1).sum() == 1 for a, b in zip(starts, stops, strict=True))
    )


def _assemble(dtype: str, shape: tuple[int, ...], chunks: list[Any]) -> np.ndarray:
    if len(chunks) == 1:
        return _read_chunk(dtype, shape, chunks[0][2])
    size = element_types.item_size(dtype)
    out = allocate(math.prod(shape) * size)
    for start, sizes, span in chunks:
        box = tuple(slice(low, low + count) for low, count in zip(start, sizes, strict=True))
        out.reshape(*shape, size)[box] = _read_chunk(dtype, sizes, span).reshape(*sizes, size)
    return out


def _read_chunk(dtype: str, shape: tuple[int, ...], span: Span) -> np.ndarray:
    with reading(span.file):
        chunk = _archive(span).state()
        if not isinstance(chunk, FileArray) or (chunk.dtype, chunk.shape) != (dtype, shape):
            raise ValueError("a chunk is not the tensor that the index describes")
    return chunk.read()
