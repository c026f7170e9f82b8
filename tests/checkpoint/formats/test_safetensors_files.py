import json
import struct

import pytest
import safetensors.torch

from flaxbridge.checkpoint import CheckpointError, limits, load_checkpoint
from tests.checkpoint.compare import assert_same
from tests.checkpoint.states import every_dtype


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_every_dtype_under_any_suffix(tmp_path, framework):
    state = every_dtype()
    safetensors.torch.save_file(state, tmp_path / "model.pt", {"note": "x"})
    loaded = load_checkpoint(tmp_path / "model.pt", framework=framework)
    assert_same(sorted(loaded.items()), sorted(state.items()))


def write(file, header, data, length=0):
    text = json.dumps(header).encode().ljust(length)
    file.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return file


@pytest.mark.parametrize("length", [0x80, 0x0280, 0x82, 0x7B])
def test_a_length_that_looks_like_another_formats_mark(tmp_path, length):
    header = {"w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}
    assert load_checkpoint(write(tmp_path / "file", header, b"\7", length))["w"].tolist() == [7]


@pytest.mark.parametrize(
    ("change", "size"),
    [
        *(({}, 3), ({}, 5), ({"shape": [2**50]}, 4), ({"shape": [-2, -2]}, 4), ({"dtype": "O"}, 4)),
        *(({"data_offsets": [-4, 0]}, 4), ({"dtype": "F4", "shape": [8, 1]}, 4)),
    ],
)
def test_a_header_that_does_not_fit_its_file(tmp_path, change, size):
    header = {"w": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]} | change}
    with pytest.raises(CheckpointError, match="weights is refused"):
        load_checkpoint(write(tmp_path / "weights", header, bytes(size)))


def test_limits(tmp_path):
    for length, text, reason in (
        (2**60, b'{"', f"limit of {limits.MAX_BYTES}"),
        (10**5 + 5, b'{"a":' + b"[" * 10**5, "recursion limit"),
    ):
        (tmp_path / "file").write_bytes(struct.pack("<Q", length) + text)
        with pytest.raises(CheckpointError, match=reason):
            load_checkpoint(tmp_path / "file")
