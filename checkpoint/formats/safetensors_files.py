"""Reads and writes safetensors files, one tensor at a time.

The library needs every tensor at once to write a file. To read one it maps all of it, and what was read stays
resident. Its `pread` back end is newer than the oldest supported release.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import struct
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np

from flaxbridge.checkpoint import contents, limits
from flaxbridge.checkpoint.contents import Contents
from flaxbridge.checkpoint.errors import KeyPath, entry_name
from flaxbridge.checkpoint.file_arrays import BAD_CHECKSUM, FileArray, Span
from flaxbridge.checkpoint.state import element_types, structure
from flaxbridge.checkpoint.store import manifest
from flaxbridge.checkpoint.store.records import Traits

_LENGTH = struct.Struct("<Q")
_NOTES = "__metadata__"
# The note in which `write` keeps what the format has no room for: nesting, values, ties and checksums.
_MANIFEST = "flaxbridge"
_IF_EDITED = f"If it was edited on purpose, save it without the metadata entry {_MANIFEST!r}"
# The format counts these numbers one by one, and torch in pairs.
_PAIRED = "torch.float4_e2m1fn_x2"
_DTYPES = {
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64", "F4": _PAIRED, "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E4M3FNUZ": "float8_e4m3fnuz"},
    **{"F8_E5M2": "float8_e5m2", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def recognises(head: bytes) -> bool:
    return head[8:10] == b'{"' or (head[4:8] == bytes(4) and head[8:].lstrip().startswith(b"{"))


def read(file: Path) -> Contents:
    span = Span(file)
    (length,) = _LENGTH.unpack(span.part(0, _LENGTH.size).load().data)
    limits.check_size("its header", length)
    header = limits.parse_json(span.part(_LENGTH.size, length).load().tobytes())
    notes = dict(header.pop(_NOTES, None) or {})
    data = span.part(_LENGTH.size + length, span.size - _LENGTH.size - length)
    spans, end = {}, 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        start, stop = entry["data_offsets"]
        if start != end:
            raise ValueError(f"the tensor {name!r} does not start where the one before it ends")
        spans[name], end = data.part(start, stop - start), stop
    if end != data.size:
        raise ValueError(f"it has {data.size - end} bytes after its last tensor")
    arrays = {name: _array(name, entry, spans[name]) for name, entry in header.items()}
    if _MANIFEST not in notes:
        return Contents(file, "safetensors", contents.describe(arrays), has_checksums=False, notes=notes)
    document = manifest.unseal(notes.pop(_MANIFEST).encode(), file)
    if sorted(name for record in document["arrays"] for name in record["names"]) != sorted(arrays):
        raise ValueError(f"its tensors are not those that it was written with. {_IF_EDITED}")
    checked = []
    for record in document["arrays"]:
        fetch = functools.partial(_read_checked, [spans[name] for name in record["names"]], record["crc32"])
        checked.append(dataclasses.replace(arrays[record["names"][0]], read=fetch))
    tree = structure.parse(document["tree"], checked)
    return Contents(file, "safetensors", tree, has_checksums=True, notes=notes)


def _array(name: str, entry: dict[str, Any], span: Span) -> FileArray:
    if entry["dtype"] not in _DTYPES:
        raise ValueError(f"the tensor {name!r} has the unknown dtype {entry['dtype']!r}")
    dtype, shape = _DTYPES[entry["dtype"]], list(entry["shape"])
    if dtype == _PAIRED:
        shape[-1] //= 2
    array = FileArray(dtype, tuple(shape), span.load, Traits("torch"))
    if array.nbytes != span.size:
        raise ValueError(f"the tensor {name!r} has {span.size} bytes, and its shape needs {array.nbytes}")
    return array


def _read_checked(copies: list[Span], crc32: int) -> np.ndarray:
    data = copies[0].load()
    if zlib.crc32(data.data) != crc32 or any(copy.crc32() != crc32 for copy in copies[1:]):
        raise ValueError(f"{BAD_CHECKSUM}. {_IF_EDITED}")
    return data


def write(tree: Any, stream: IO[bytes], notes: dict[str, str]) -> None:
    """Names each array by its keys, joined with dots. A tied one is written under each of its names."""
    encoded = structure.Encoded(tree)
    names = _names(encoded)
    # Wide types first, which leaves every tensor aligned.
    order = sorted(range(len(names)), key=lambda index: -element_types.item_size(encoded.arrays[index].dtype))
    entries, end = {}, 0
    for index in order:
        array = encoded.arrays[index]
        shape = [*array.shape[:-1], 2 * array.shape[-1]] if array.dtype == _PAIRED else array.shape
        for name in names[index]:
            offsets = [end, end := end + array.nbytes]
            entries[name] = {"dtype": _CODES[array.dtype], "shape": shape, "data_offsets": offsets}

    def header(checksums: list[int]) -> bytes:
        records = [{"names": n, "crc32": crc32} for n, crc32 in zip(names, checksums, strict=True)]
        sealed = manifest.seal(tree=encoded.tree, arrays=records).decode()
        # Hugging Face's loaders want to be told the format.
        return json.dumps({_NOTES: {"format": "pt"} | notes | {_MANIFEST: sealed}} | entries).encode()

    # The header is written last, into room for the longest checksums, the manifest's own among them.
    checksums = [2**32 - 1] * len(names)
    length = (len(header(checksums)) + 24) // 8 * 8
    limits.check_size("The safetensors header", length)
    stream.seek(_LENGTH.size + length)
    for index in order:
        checksums[index] = _copy(encoded.arrays[index], stream, len(names[index]))
    stream.seek(0)
    stream.write(_LENGTH.pack(length) + header(checksums).ljust(length))


def _copy(array: FileArray, stream: IO[bytes], times: int) -> int:
    data = array.read().data
    for _ in range(times):
        stream.write(data)
    return zlib.crc32(data)


def _names(encoded: structure.Encoded) -> list[list[str]]:
    names: list[list[str]] = [[] for _ in encoded.arrays]
    taken: dict[str, KeyPath] = {}
    for path, index in encoded.mentions:
        name, dtype = ".".join(map(str, path)) or "value", encoded.arrays[index].dtype
        if dtype not in _CODES:
            raise ValueError(
                f"{entry_name(path)} is of {dtype}, which safetensors lacks. Use another format."
            )
        if name in taken or name == _NOTES:
            other = entry_name(taken[name]) if name in taken else "the metadata"
            raise ValueError(
                f"{other} and {entry_name(path)} would both be named {name!r}. Use another format."
            )
        taken[name] = path
        names[index].append(name)
    return names
