"""Reads what `flax.serialization` writes, and steps over the arrays.

Flax's reader holds the whole file and every array at once, and msgpack can't skip a value without reading it.
"""

from __future__ import annotations

import functools
import struct
from pathlib import Path
from typing import IO, Any

import msgpack
import numpy as np

from flaxbridge.base import versions
from flaxbridge.checkpoint import contents, limits
from flaxbridge.checkpoint.contents import Contents
from flaxbridge.checkpoint.file_arrays import FileArray, Span, allocate

versions.require("msgpack")

_MAPS = frozenset((*range(0x80, 0x90), 0xDE, 0xDF))
_LISTS = frozenset((*range(0x90, 0xA0), 0xDC, 0xDD))
# The first byte of a byte string or an extension: how its length is written, or the length itself.
_BYTES = {0xC4: ">B", 0xC5: ">H", 0xC6: ">I"}
_EXTENSIONS = {0xC7: ">B", 0xC8: ">H", 0xC9: ">I"}
_FIXED_EXTENSIONS = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}
# Flax's extensions, and the one that Orbax adds.
_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4
_CHUNKED = "__msgpack_chunked_array__"


def recognises(head: bytes) -> bool:
    """A map. A first byte of 0x80 with more behind it is a pickle's, and pictures and HDF5 start with 0x89."""
    return head == b"\x80" or (
        len(head) > 1 and head[0] in _MAPS - {0x80} and head[1:4] not in (b"PNG", b"HDF")
    )


def read(file: Path) -> Contents:
    return Contents(file, "Flax msgpack", contents.describe(read_state(file)), has_checksums=False)


def read_state(file: Path) -> Any:
    span = Span(file)
    with file.open("rb") as stream:
        try:
            state = _Parser(stream, span).value(0)
        except (msgpack.OutOfData, IndexError, struct.error) as error:
            raise ValueError("it is cut short, or is not msgpack") from error
        except msgpack.BufferFull as error:
            raise ValueError(f"a value in it is past the limit of {limits.MAX_BYTES} bytes") from error
        if stream.tell() != span.size:
            raise ValueError("it starts as msgpack does, but goes on after the end of the state")
    return state


class _Parser:
    def __init__(self, stream: IO[bytes], span: Span) -> None:
        self._stream, self._span = stream, span

    def value(self, depth: int) -> Any:
        if depth > limits.MAX_DEPTH:
            raise ValueError(limits.TOO_DEEP)
        mark = self._stream.read(1)[0]
        if mark in _EXTENSIONS or mark in _FIXED_EXTENSIONS:
            return self._extension(_FIXED_EXTENSIONS.get(mark) or self._number(_EXTENSIONS[mark]), depth)
        self._stream.seek(-1, 1)
        if mark in _LISTS:
            return [self.value(depth + 1) for _ in range(self._unpack("read_array_header"))]
        if mark not in _MAPS:
            return self._unpack("unpack")
        items = {self.value(depth + 1): self.value(depth + 1) for _ in range(self._unpack("read_map_header"))}
        return _joined(items) if _CHUNKED in items else items

    def _unpack(self, method: str) -> Any:
        start = self._stream.tell()
        unpacker = msgpack.Unpacker(self._stream, read_size=256, max_buffer_size=limits.MAX_BYTES)
        result = getattr(unpacker, method)()
        self._stream.seek(start + unpacker.tell())
        return result

    def _number(self, form: str) -> int:
        return struct.unpack(form, self._stream.read(struct.calcsize(form)))[0]

    def _extension(self, size: int, depth: int) -> Any:
        kind = self._number("b")
        end = self._stream.tell() + size
        if kind in (_ARRAY, _SCALAR):
            value: Any = self._array(depth)
            if kind == _SCALAR:
                (value,) = value.to_numpy().flat
        elif kind in (_COMPLEX, _TUPLE):
            parts = self.value(depth + 1)
            value = complex(*parts) if kind == _COMPLEX else tuple(parts)
        else:
            raise ValueError(f"it has a msgpack extension of type {kind}, which Flax does not write")
        if self._stream.tell() != end:
            raise ValueError("a value in it does not have the length that it states")
        return value

    def _array(self, depth: int) -> FileArray:
        self._unpack("read_array_header")
        shape, dtype = tuple(self.value(depth + 1)), self.value(depth + 1)
        size = self._number(_BYTES[self._stream.read(1)[0]])
        array = FileArray(dtype, shape, self._span.part(self._stream.tell(), size).load)
        if array.nbytes != size:
            raise ValueError(f"an array of shape {shape} has {size} bytes")
        self._stream.seek(size, 1)
        return array


def _joined(items: dict[str, Any]) -> FileArray:
    """Flax cuts an array of more than 1 GiB into flat chunks."""
    chunks = list(items["chunks"].values())
    array = FileArray(chunks[0].dtype, tuple(items["shape"].values()), functools.partial(_join, chunks))
    if array.nbytes != sum(chunk.nbytes for chunk in chunks):
        raise ValueError(f"the chunks of an array do not make up its shape {array.shape}")
    return array


def _join(chunks: list[FileArray]) -> np.ndarray:
    out, start = allocate(sum(chunk.nbytes for chunk in chunks)), 0
    for chunk in chunks:
        out[start : start + chunk.nbytes] = chunk.read()
        start += chunk.nbytes
    return out
