"""The manifest file: its version, limits and checksum, and its list of the checkpoint's other files."""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from flaxbridge.checkpoint.errors import CheckpointError

NAME = "flaxbridge.json"
VERSION = 1
MAX_BYTES = 64 * 2**20
MAX_DEPTH = 100
# A level of the state takes two levels of JSON, and the envelope and a leaf take a few more.
_MAX_JSON_DEPTH = 2 * MAX_DEPTH + 8
# Larger files hold array data, which has checksums of its own, and are not read twice.
_LARGEST_CHECKED_FILE = 2**20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def damaged(folder: Path, problem: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint {folder} is damaged: {problem}. Copy it again from its source, or load another step."
    )


def _serialize(document: Any) -> bytes:
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def check_size(document: Any) -> None:
    size = len(_serialize(document))
    if size > MAX_BYTES:
        raise ValueError(
            f"The state's structure and Python values take {size} bytes, and a manifest is limited to "
            f"{MAX_BYTES}. Store long lists and byte strings as NumPy arrays."
        )


def write(folder: Path, tree: Any, arrays: list[dict[str, Any]]) -> None:
    """Adds the manifest to a finished Orbax checkpoint."""
    files = {p.relative_to(folder).as_posix(): _describe(p) for p in sorted(folder.rglob("*")) if p.is_file()}
    document = {"format": "flaxbridge", "version": VERSION, "tree": tree, "arrays": arrays, "files": files}
    document["crc32"] = zlib.crc32(_serialize(document))
    check_size(document)
    (folder / NAME).write_bytes(_serialize(document))


def _describe(file: Path) -> dict[str, int]:
    size = file.stat().st_size
    return {"size": size} | (
        {"crc32": zlib.crc32(file.read_bytes())} if size <= _LARGEST_CHECKED_FILE else {}
    )


def read(folder: Path) -> dict[str, Any]:
    """The manifest, once its limits, version and checksum have been checked."""
    file = folder / NAME
    if file.stat().st_size > MAX_BYTES:
        raise CheckpointError(f"{file} is refused: it is larger than the limit of {MAX_BYTES} bytes.")
    data = file.read_bytes()
    if _json_depth(data) > _MAX_JSON_DEPTH:
        raise CheckpointError(f"{file} is refused: its nesting is past the limit of {MAX_DEPTH} levels.")
    try:
        document = json.loads(data.decode())
        if not isinstance(document, dict) or document.get("format") != "flaxbridge":
            raise ValueError("it does not name the format")
        version, checksum = document.get("version"), document.pop("crc32", None)
        if type(version) is not int or version < 1:
            raise ValueError("it has no version")
        intact = version > VERSION or checksum == zlib.crc32(_serialize(document))
    except ValueError as error:
        raise damaged(folder, f"{NAME} is not a manifest ({error})") from error
    if version > VERSION:
        raise CheckpointError(
            f"{file} has format version {version}, which is newer than this flaxbridge reads (up to "
            f"{VERSION}). Upgrade with `pip install --upgrade flaxbridge`."
        )
    if not intact:
        raise damaged(folder, f"{NAME} does not match its checksum")
    return document


def _json_depth(data: bytes) -> int:
    """Found without parsing, since the parser recurses and can overflow the stack."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    return int(np.cumsum(np.where(opens, np.int8(1), np.int8(-1)), dtype=np.int32).max(initial=0))


def file_problems(folder: Path, files: dict[str, dict[str, int]]) -> list[str]:
    """Says which of the listed files are missing, cut short or altered."""
    problems = []
    for name, expected in files.items():
        # By name alone: caches such as Hugging Face's make each file a link to somewhere else.
        if Path(name).anchor or ".." in Path(name).parts:
            raise ValueError(f"the file {name!r} is outside the checkpoint's folder")
        file = folder / name
        if not file.is_file():
            problems.append(f"the file {name} is missing")
        elif (size := file.stat().st_size) != expected["size"]:
            problems.append(f"the file {name} has {size} bytes instead of {expected['size']}")
        elif "crc32" in expected and zlib.crc32(file.read_bytes()) != expected["crc32"]:
            problems.append(f"the file {name} does not match its checksum")
    return problems
