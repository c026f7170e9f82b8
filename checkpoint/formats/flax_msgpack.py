"""Reads what `flax.serialization` writes. msgpack decodes the values, and the arrays are stepped over.

Flax's reader holds the whole file and every array at once, and msgpack can't skip a value without buffering it.
"""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

import msgpack

from flaxbridge.base import versions
from flaxbridge.checkpoint import contents, limits
from flaxbridge.checkpoint.contents import Contents
from flaxbridge.checkpoint.file_arrays import FileArray
from flaxbridge.checkpoint.formats import spans
from flaxbridge.checkpoint.formats.spans import Span

versions.require("msgpack")

_MAPS = frozenset((*range(0x80, 0x90), 0xDE, 0xDF))
_LISTS = frozenset((*range(0x90, 0xA0), 0xDC, 0xDD))
# The first byte of a byte string or an extension, and how many more bytes give its length.
_BYTES = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_EXTENSIONS = {0xC7: 1, 0xC8: 2, 0xC9: 4} | dict.fromkeys(range(0xD4, 0xD9), 0)
# Flax's extensions, and the one that Orbax adds.
_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4


def recognises(head: bytes) -> bool:
    """A map. A first byte of 0x80 with more behind it is a pickle's, and pictures and HDF5 start with 0x89."""
    return head == b"\x80" or (
        len(head) > 1 and head[0] in _MAPS - {0x80} and head[1:4] not in (b"PNG", b"HDF")
    )


def read(file: Path) -> Contents:
    return Contents(file, "Flax msgpack", contents.describe(read_state(file)), has_checksums=False)


def read_state(file: Path) -> Any:
    stream = _Stream(Span(file))
    try:
        state = stream.value(0)
    except (msgpack.OutOfData, IndexError) as error:
        raise ValueError("it is cut short, or is not msgpack") from error
    except msgpack.BufferFull as error:
        raise ValueError(f"a value in it is past the limit of {limits.MAX_BYTES} bytes") from error
    if stream.read(1):
        raise ValueError("it starts as msgpack does, but goes on after the end of the state")
    return state


class _Stream(io.BufferedReader):
    raw: Any

    def __init__(self, span: Span) -> None:
        super().__init__(span)
        self._spans: dict[FileArray, Span] = {}

    def value(self, depth: int) -> Any:
        if depth > limits.MAX_DEPTH:
            raise ValueError(limits.TOO_DEEP)
        if (mark := self.peek(1)[0]) in _EXTENSIONS:
            size = int.from_bytes(self.read(1 + _EXTENSIONS[mark])[1:]) or 2 ** (mark - 0xD4)
            kind, end = self.read(1)[0], self.tell() + size
            value = self._extension(kind, depth + 1)
            if self.tell() != end:
                raise ValueError("a value in it does not have the length that it states")
            return value
        if mark in _LISTS:
            return [self.value(depth + 1) for _ in range(self._unpack("read_array_header"))]
        if mark not in _MAPS:
            return self._unpack("unpack")
        items = {self.value(depth + 1): self.value(depth + 1) for _ in range(self._unpack("read_map_header"))}
        if "__msgpack_chunked_array__" not in items:
            return items
        # Flax cuts an array of more than 1 GiB into flat chunks.
        chunks = list(items["chunks"].values())
        runs = [run for chunk in chunks for run in self._spans[chunk].runs]
        return spans.array(chunks[0].dtype, items["shape"].values(), Span(self.raw.file, runs))

    def _unpack(self, method: str) -> Any:
        start, unpacker = self.tell(), msgpack.Unpacker(self, read_size=256, max_buffer_size=limits.MAX_BYTES)
        result = getattr(unpacker, method)()
        self.seek(start + unpacker.tell())
        return result

    def _extension(self, kind: int, depth: int) -> Any:
        if kind in (_COMPLEX, _TUPLE):
            return complex(*self.value(depth)) if kind == _COMPLEX else tuple(self.value(depth))
        if kind not in (_ARRAY, _SCALAR):
            raise ValueError(f"it has a msgpack extension of type {kind}, which Flax does not write")
        _, shape, dtype = self._unpack("read_array_header"), self.value(depth), self.value(depth)
        size = int.from_bytes(self.read(_BYTES[self.read(1)[0]]))
        array = spans.array(dtype, shape, span := self.raw.part(self.tell(), size))
        self._spans[array] = span
        self.seek(size, io.SEEK_CUR)
        return array.to_numpy().reshape(())[()] if kind == _SCALAR else array
