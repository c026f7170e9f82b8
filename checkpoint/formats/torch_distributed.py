"""Reads a folder of `torch.distributed.checkpoint`: pickled indices, and chunks from `torch.save` or safetensors.

Torch's own reader gives an index to `pickle.load`, which runs whatever code it names.
"""

from __future__ import annotations

import functools
import io
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from flaxbridge.checkpoint import boxes, contents, limits
from flaxbridge.checkpoint.boxes import Box
from flaxbridge.checkpoint.contents import Contents
from flaxbridge.checkpoint.errors import reading
from flaxbridge.checkpoint.file_arrays import FileArray, Parts
from flaxbridge.checkpoint.formats import (
    nesting,
    pickles,
    safetensors_files,
    shards,
    torch_files,
    torch_tensors,
)
from flaxbridge.checkpoint.formats.pickle_names import table
from flaxbridge.checkpoint.formats.spans import Span
from flaxbridge.checkpoint.state import element_types, structure
from flaxbridge.checkpoint.store import step_folders

METADATA = ".metadata"
_FORMAT = "torch.distributed.checkpoint"
# With `use_collectives=False` each rank writes an index, and with `HuggingFaceStorageWriter` none does.
_OF_RANK = re.compile(r"__(\d+)\.metadata")
_UNINDEXED = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")
# For each box of a tensor, what opens each copy of it.
_Chunks = dict[Box, list[Callable[[], Any]]]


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


def recognises(folder: Path) -> bool:
    names = [entry.name for entry in step_folders.children(folder)]
    is_sharded = any(map(_UNINDEXED.fullmatch, names)) and "model.safetensors.index.json" not in names
    return is_sharded or METADATA in names or any(map(_OF_RANK.fullmatch, names))


def read(folder: Path) -> Contents:
    files = step_folders.children(folder)
    indices = {int(match[1]): file for file in files if (match := _OF_RANK.fullmatch(file.name))}
    if (folder / METADATA).is_file():
        indices = {0: folder / METADATA}
    elif not indices:
        return _read_unindexed(folder, [file for file in files if _UNINDEXED.fullmatch(file.name)])
    elif lost := {int(f.name.split("_")[2]) for f in files if f.suffix == ".distcp"} - indices.keys():
        raise ValueError(f"the ranks {sorted(lost)} never finished it, or their index files are lost")
    paths, checksums = {}, []  # type: ignore[var-annotated]
    forms: dict[str, tuple[str, tuple[int, ...]]] = {}
    values: dict[str, dict[int, Any]] = {}
    chunks: dict[str, _Chunks] = {}
    in_safetensors = functools.cache(
        lambda file, at: _with_corners(Span(file, [range(at, file.stat().st_size)]))
    )

    def open_chunk(span: Span, name: str, corner: Any) -> Any:
        with reading(span.file):
            if span.head(4) == torch_files.ZIP_MARK:
                return torch_files.Archive(span).state()
            return in_safetensors(span.file, span.runs[0].start)[name, corner]

    for rank, file in sorted(indices.items()):
        limits.check_size(file.name, file.stat().st_size, pickles.MAX_BYTES)
        index = pickles.load(io.BytesIO(file.read_bytes()), _NAMES)
        spans = _spans(folder, index["storage_data"])
        for name, entry in index["state_dict_metadata"].items():
            paths[name] = (index["planner_data"] or {}).get(name, [name])
            if entry is None:
                values.setdefault(name, {})[rank] = pickles.check_state(
                    open_chunk(spans[name, None], name, None)
                )
                continue
            properties = entry["properties"].state
            dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
            if forms.setdefault(name, form := (element_types.name_of(dtype), tuple(entry["size"]))) != form:
                raise ValueError(f"the ranks disagree on the shape or dtype of {name!r}")
            for corner, sizes in ((pickles.hashable(c["offsets"]), c["sizes"]) for c in entry["chunks"]):
                if all(sizes):
                    opener = functools.cache(functools.partial(open_chunk, spans[name, corner], name, corner))
                    chunks.setdefault(name, {}).setdefault(_box(corner, sizes), []).append(opener)
                    checksums = checksums or [_has_checksums(spans[name, corner])]
    entries = [
        (path, _agreed(values[name]) if name in values else _tensor(name, *forms[name], chunks.get(name, {})))
        for name, path in paths.items()
    ]
    return Contents(
        folder, _FORMAT, contents.describe(pickles.check_state(nesting.nest(entries))), all(checksums)
    )


def _read_unindexed(folder: Path, files: list[Path]) -> Contents:
    """No file says how large a tensor is, so it ends where its last chunk does."""
    chunks: dict[str, _Chunks] = {}
    dtypes = {}
    for file in files:
        for (name, corner), chunk in _with_corners(Span(file)).items():
            dtypes[name], box = chunk.dtype, _box(corner, chunk.shape)
            chunks.setdefault(name, {}).setdefault(box, []).append(lambda chunk=chunk: chunk)  # type: ignore[misc]
    shapes = {
        name: tuple(max(s.stop for s in sides) for sides in zip(*held, strict=True))
        for name, held in chunks.items()
    }
    state = {name: _tensor(name, dtypes[name], shapes[name], held) for name, held in chunks.items()}
    return Contents(folder, _FORMAT, contents.describe(state), has_checksums=False)


def _with_corners(span: Span) -> dict[Any, FileArray]:
    """The chunks in safetensors, by name and corner."""
    arrays, _, notes = safetensors_files.tensors(span)
    places = json.loads(notes["DCP_SHARDING_INFO"])
    return {(name, tuple(places[name]["saved_offsets"])): array for name, array in arrays.items()}


def _box(corner: Any, sizes: Any) -> Box:
    return tuple(range(low, low + size) for low, size in zip(corner, sizes, strict=True))


def _has_checksums(span: Span) -> bool:
    return span.head(4) == torch_files.ZIP_MARK and torch_files.Archive(span).has_checksums


def _agreed(by_rank: dict[int, Any]) -> Any:
    """A value that every rank has written. If theirs differ, none is dropped."""
    first, *others = (structure.Encoded(value) for value in by_rank.values())
    bits = [
        (e.tree, [(a.dtype, a.shape, a.read().tobytes()) for a in e.arrays])
        for e in (first, *others)
        if others
    ]
    return by_rank if any(other != bits[0] for other in bits) else next(iter(by_rank.values()))


def _spans(folder: Path, locations: dict[_Fields, _Fields]) -> dict[Any, Span]:
    """Where each chunk lies, by the name of its entry and its corner."""
    if any(at.state.get("transform_descriptors") for at in locations.values()):
        raise ValueError(
            "it was written with an extension. Use torch.distributed.checkpoint's dcp_to_torch_save"
        )
    files = shards.files_in(folder, (at["relative_path"] for at in locations.values()))
    wholes = {name: Span(file) for name, file in files.items()}
    return {
        pickles.hashable((key["fqn"], key.state.get("offset"))): wholes[at["relative_path"]].part(
            at["offset"], at["length"]
        )
        for key, at in locations.items()
    }


def _tensor(name: str, dtype: str, shape: tuple[int, ...], chunks: _Chunks) -> FileArray:
    def fill(box: Box, out: np.ndarray) -> None:
        for held, openers in chunks.items():
            if boxes.size(part := boxes.overlap(box, held)):
                values = boxes.cut(out, part, box)
                for number, chunk in enumerate(opener() for opener in openers):
                    if not isinstance(chunk, FileArray) or (chunk.dtype, chunk.shape) != (
                        dtype,
                        boxes.shape_of(held),
                    ):
                        raise ValueError("a chunk is not the tensor that the index describes")
                    chunk.parts.fill(
                        boxes.within(part, held), copy := np.empty_like(values) if number else values
                    )
                    if number and copy.tobytes() != values.tobytes():
                        raise ValueError(
                            "the ranks saved different values for it. Leave it out with partial=True"
                        )

    array = Parts(dtype, shape, fill).array("torch")
    if not boxes.tile(shape, chunks):
        raise ValueError(f"the chunks of {name!r} do not make up its shape {shape}")
    limits.check_size(f"the tensor {name!r}", array.nbytes, limits.MAX_ARRAY_BYTES)
    return array
