"""Finds a checkpoint and tells its format by content. Each format has a file here, and none runs code."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from flaxbridge.checkpoint import limits, manifest, steps
from flaxbridge.checkpoint.contents import Contents
from flaxbridge.checkpoint.errors import CheckpointError, reading
from flaxbridge.checkpoint.formats import (
    flax_msgpack,
    native,
    orbax_folders,
    safetensors_files,
    shards,
    torch_distributed,
    torch_files,
)

_KNOWN = (
    "torch.save files, safetensors, Flax's msgpack, and folders of Orbax, torch.distributed.checkpoint or "
    "Hugging Face"
)
# Among several checkpoints in a folder, those that Hugging Face's libraries would load, in their order.
_WHOLE_WEIGHTS = (
    *("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin"),
    *("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin", "flax_model.msgpack"),
)
_WEIGHTS = [name + index for name in _WHOLE_WEIGHTS for index in ("", ".index.json")]
_NUMBERED = re.compile(r"(?P<prefix>(?:[^\d.]\D*)?)(?P<step>[0-9]+)(?P<suffix>(\.[a-z]+)*)")
_STEP_PREFIX = re.compile(r"(checkpoint|ckpt|step|global_step|epoch|iter)?[-_=]?")
_SHARD = re.compile(r"-\d+-of-0*([2-9]|[1-9]\d+)\b")


def list_steps(root: Path) -> dict[int, Path]:
    """The steps in a folder, oldest first: ours and Orbax's, and those named like `checkpoint_5`."""
    if not root.is_dir() or _is_one_checkpoint(root):
        return {}
    numbered = steps.list_steps(root)
    return dict(sorted((_named_steps(root, {*numbered.values()}) | numbered).items()))


def _is_one_checkpoint(folder: Path) -> bool:
    return steps.is_orbax(folder) or (folder / torch_distributed.METADATA).is_file()


def _named_steps(root: Path, known: set[Path]) -> dict[int, Path]:
    """Empty unless the names form one series: a folder of models and their optimizers forms two."""
    series: dict[tuple[str, str], dict[int, Path]] = {}
    for entry in {*root.iterdir()} - known:
        if (match := _NUMBERED.fullmatch(entry.name)) and _is_step(entry, match["prefix"]):
            series.setdefault((match["prefix"], match["suffix"]), {})[int(match["step"])] = entry
    return dict(sorted(series.popitem()[1].items())) if len(series) == 1 else {}


def _is_step(entry: Path, prefix: str) -> bool:
    if not _STEP_PREFIX.fullmatch(prefix):
        # Orbax's manager takes any prefix, and puts this after it.
        return prefix.endswith("_") and steps.is_orbax(entry)
    # Files with a bare number are shards as often as they are steps.
    return (
        any(entry.iterdir())
        if entry.is_dir()
        else bool(prefix) and _file_reader(entry) not in (None, _open_index)
    )


def find(root: Path, step: int | None) -> Path:
    """The file or folder of a step, or of the highest one. `root` may also be one checkpoint itself."""
    if not root.exists():
        raise FileNotFoundError(f"There is no checkpoint at {root}: the path does not exist.")
    numbered = steps.list_steps(root) if root.is_dir() else {}
    if step is None and numbered and not _is_one_checkpoint(root):
        return numbered[max(numbered)]
    if step in numbered:
        return numbered[step]
    found = list_steps(root)
    if step in found:
        return found[step]
    if step is not None:
        choice = f"Its steps are {list(found)}." if found else "It has no steps, so leave `step` out."
        raise FileNotFoundError(f"There is no step {step} in {root}. {choice}")
    # Hugging Face's Trainer leaves the finished model beside its steps.
    return root if not found or any((root / name).is_file() for name in _WEIGHTS) else found[max(found)]


def open_checkpoint(path: Path) -> Contents:
    """Reads the structure of one checkpoint, and checks it against the limits and the sizes of its files."""
    if (path / manifest.NAME).is_file():
        return native.read(path)
    with reading(path):
        if not path.is_dir():
            return _open_file(path)
        if (path / torch_distributed.METADATA).is_file():
            return torch_distributed.read(path)
        if orbax_folders.recognises(path):
            return orbax_folders.read(path)
        return open_checkpoint(_only_checkpoint(path))


def _open_file(file: Path, *, allow_index: bool = True) -> Contents:
    with reading(file):
        if not file.is_file():
            raise ValueError("it is not a regular file")
        reader = _file_reader(file)
        if reader is None or (reader is _open_index and not allow_index):
            raise ValueError(_why_unknown(file))
        return reader(file)


def _open_index(file: Path) -> Contents:
    return shards.read(file, lambda shard: _open_file(shard, allow_index=False))


def _head(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(64)


def _file_reader(file: Path) -> Callable[[Path], Contents] | None:
    head = _head(file) if file.is_file() else b""
    # Safetensors comes first, since it starts with a length, which can look like any other format's mark.
    for module in (safetensors_files, torch_files, flax_msgpack):
        if module.recognises(head):
            return module.read
    is_json = head.translate(None, b"\0\xef\xbb\xbf\xfe\xff").lstrip().startswith(b"{")
    return _open_index if is_json else None


def _why_unknown(file: Path) -> str:
    head = _head(file)
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`"
    if head.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")):
        return "it is compressed. Unpack it first"
    return f"it is in none of the formats that can be read: {_KNOWN}" if head else "it is empty"


def _only_checkpoint(folder: Path) -> Path:
    """The file that stands for a folder which is no checkpoint by itself."""
    for name in _WEIGHTS:
        if (folder / name).is_file():
            return folder / name
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    if not entries:
        raise FileNotFoundError(f"There is no checkpoint in {folder}.")
    if any(entry.suffix == ".distcp" for entry in entries):
        raise ValueError(f"its {torch_distributed.METADATA} file is missing. Copy hidden files too")
    readers = {entry: reader for entry in entries if (reader := _file_reader(entry))}
    files = [file for file, reader in readers.items() if reader is not _open_index]
    indices = [file for file in readers if file not in files and _is_index(file)]
    if not indices and (parts := [file.name for file in files if _SHARD.search(file.name)]):
        raise ValueError(f"{parts[0]} is one shard of several, and their index file is missing")
    if len(choices := indices or files) == 1:
        return choices[0]
    names = [entry.name for entry in choices or entries][:20]
    problem = "holds several checkpoints" if choices else f"is in none of the known formats ({_KNOWN})"
    raise CheckpointError(f"{folder} {problem}. Give the path of the one that you mean among {names}.")


def _is_index(file: Path) -> bool:
    with file.open("rb") as stream:
        return b'"weight_map"' in stream.read(limits.MAX_BYTES).replace(b"\0", b"")
