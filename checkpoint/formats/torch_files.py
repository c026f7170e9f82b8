"""Reads what `torch.save` writes: a zip archive, or before torch 1.6 a row of pickles. Lone pickles too.

`torch.load` ignores the archive's checksums. With `weights_only` it refuses NumPy arrays and pickles of protocol 4,
and without, it runs code.
"""

from __future__ import annotations

import functools
import io
import mmap
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from flaxbridge.checkpoint import contents, limits
from flaxbridge.checkpoint.contents import Contents
from flaxbridge.checkpoint.file_arrays import BAD_CHECKSUM, Span, allocate
from flaxbridge.checkpoint.formats import pickles
from flaxbridge.checkpoint.formats.torch_tensors import NAMES, Bytes, Storages

ZIP_MARK = b"PK\x03\x04"
# The fixed part of an entry's header, which ends in the lengths of its name and its extra field.
ENTRY_HEADER = struct.Struct("<26xHH")
_LEGACY_MARK = 0x1950A86A20F9469CFC6C
_BEST_DEFLATION = 1032
_BIG_ENDIAN = "it was saved on a big-endian machine. Open it with torch.load and save it again"


def recognises(head: bytes) -> bool:
    is_pickle = head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")
    return is_pickle or head.startswith(ZIP_MARK)


def read(file: Path) -> Contents:
    span = Span(file)
    if is_archive(span):
        archive = Archive(span)
        return Contents(file, "torch.save", contents.describe(archive.state()), archive.has_checksums)
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        state, name = pickles.load(mapped, NAMES), "pickle"
        if type(state) is int and state == _LEGACY_MARK:
            state, name = _legacy_state(mapped, span), "torch.save, legacy"
    return Contents(file, name, contents.describe(pickles.check_state(state)), has_checksums=False)


def is_archive(span: Span) -> bool:
    return span.part(0, min(span.size, 4)).load().tobytes() == ZIP_MARK


def _legacy_state(stream: mmap.mmap, span: Span) -> Any:
    _, machine = pickles.load(stream, {}), pickles.load(stream, {})
    if not machine["little_endian"]:
        raise ValueError(_BIG_ENDIAN)
    storages = Storages()
    state = pickles.load(stream, NAMES, storages.refer)
    keys, position = pickles.load(stream, {}), stream.tell()
    for key in keys:
        # Each storage follows its count of elements.
        storage = storages.pop(pickles.hashable(key))
        storage.read = Bytes(span.part(position + 8, storage.nbytes)).read
        position += 8 + storage.nbytes
    if storages:
        raise ValueError("some of its storages are missing")
    return state


class Archive:
    """A zip archive of `torch.save`. Torch never checks its CRC-32s, and they are checked here."""

    def __init__(self, span: Span) -> None:
        self._span = span
        try:
            self._zip = zipfile.ZipFile(span)
        except zipfile.BadZipFile as error:
            raise ValueError(f"{span.file.name} is cut short or damaged, as its zip index shows") from error
        names = [name for name in self._zip.namelist() if name.rpartition("/")[2] == "data.pkl"]
        if not names:
            raise ValueError("it is a zip archive, but not one from torch.save. Unpack it first")
        self._folder = min(names, key=len).removesuffix("data.pkl")
        # With `set_crc32_options(False)`, torch writes zeros.
        self.has_checksums = self._entry("data.pkl").CRC != 0

    def state(self) -> Any:
        names = {name.removeprefix(self._folder) for name in self._zip.namelist()}
        if "constants.pkl" in names:
            raise ValueError(
                "it is a TorchScript program, and loading it would run code. If you trust the file, save "
                "torch.jit.load(path).state_dict()"
            )
        if "byteorder" in names and self._text("byteorder") != b"little":
            raise ValueError(_BIG_ENDIAN)
        storages = Storages()
        state = pickles.load(io.BytesIO(self._text("data.pkl")), NAMES, storages.refer)
        for key, storage in storages.items():
            entry = self._entry(f"data/{key}")
            if entry.file_size != storage.nbytes:
                raise ValueError(f"its storage {key!r} has {entry.file_size} bytes, not {storage.nbytes}")
            storage.read = self._reader(entry)
        return pickles.check_state(state)

    def _entry(self, name: str) -> zipfile.ZipInfo:
        return self._zip.getinfo(self._folder + name)

    def _text(self, name: str) -> bytes:
        entry = self._entry(name)
        limits.check_size(f"its {name}", entry.file_size, pickles.MAX_BYTES)
        read = self._reader(entry)
        try:
            return read(0, entry.file_size).tobytes()
        except ValueError as error:
            raise ValueError(f"its {name} is damaged ({error})") from error

    def _reader(self, entry: zipfile.ZipInfo) -> Any:
        if entry.compress_type == zipfile.ZIP_DEFLATED:
            limits.check_size(f"its {entry.filename}", entry.file_size, _BEST_DEFLATION * self._span.size)
            return functools.partial(self._inflate, entry)
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it is compressed in a way that torch does not read either")
        header = self._span.part(entry.header_offset, ENTRY_HEADER.size).load()
        start = entry.header_offset + ENTRY_HEADER.size + sum(ENTRY_HEADER.unpack(header.data))
        return Bytes(self._span.part(start, entry.file_size), entry.CRC if self.has_checksums else None).read

    def _inflate(self, entry: zipfile.ZipInfo, start: int, size: int) -> np.ndarray:
        """Torch compresses nothing, but it reads an archive that was packed again."""
        out = allocate(size)
        try:
            with self._zip.open(entry) as stream:
                stream.seek(start)
                for position in range(0, size, 2**24):
                    wanted = min(2**24, size - position)
                    out[position : position + wanted] = np.frombuffer(stream.read(wanted), np.uint8, wanted)
                # The checksum is compared at the end.
                stream.seek(0, io.SEEK_END)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise ValueError(BAD_CHECKSUM) from error
        return out
