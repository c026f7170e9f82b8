import collections
import pathlib
import pickle
import sys

import numpy as np
import pytest
import torch

from flaxbridge.checkpoint import CheckpointError, load_checkpoint
from flaxbridge.checkpoint.formats import pickles
from tests.checkpoint.compare import assert_same


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def load(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    return load_checkpoint(tmp_path / "file")


def test_a_lone_pickle_of_data(tmp_path):
    state = {"w": np.eye(2, dtype="bfloat16"), "step": 3}
    assert_same(load(tmp_path, pickle.dumps(state)), state)


@pytest.mark.parametrize("form", ["zip", "legacy", "pickle", "index", "distributed"])
def test_code_is_refused_with_the_reason_and_the_way_out(tmp_path, form):
    witness, folder = tmp_path / "ran", tmp_path / "checkpoint"
    state = {"w": torch.ones(1), "hook": Call(pathlib.Path.touch, (witness,))}
    folder.mkdir()
    if form in ("pickle", "distributed"):
        (folder / ("file" if form == "pickle" else ".metadata")).write_bytes(pickle.dumps(state["hook"]))
    else:
        torch.save(state, folder / "file", _use_new_zipfile_serialization=form != "legacy")
    if form == "index":
        (folder / "index.json").write_text('{"weight_map": {"w": "file"}}')
    with pytest.raises(
        CheckpointError, match=r"would run code.*refers to .*If you trust.*weights_only=False"
    ):
        load_checkpoint(folder)
    assert not witness.exists()


def test_whole_modules_and_programs_are_refused_and_nothing_is_imported(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "module")
    with pytest.raises(CheckpointError, match=r"torch\.nn\.modules\.linear\.Linear.*state_dict"):
        load_checkpoint(tmp_path / "module")
    torch.jit._serialization.save(
        torch.jit._trace.trace(torch.nn.Linear(1, 1), torch.ones(1)), tmp_path / "program"
    )
    with pytest.raises(CheckpointError, match=r"TorchScript.*state_dict"):
        load_checkpoint(tmp_path / "program")
    with pytest.raises(CheckpointError, match=r"this\.s"):
        load(tmp_path, b"\x80\x02cthis\ns\n.")
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"\x80\x02ccollections\nCounter\n}X\x01\0\0\0xK\x01sb.", id="an attribute of a class"),
        pytest.param(b"\x80\x02ccollections\nOrderedDict\n.", id="a class as a value"),
        pytest.param(b"\x80\x05\x96" + (2**40).to_bytes(8, "little") + b".", id="a huge buffer"),
        pytest.param(b"\x80\x02\x82\x01.", id="an extension code"),
        pytest.param(b"\x80\x02(ibuiltins\nlist\n.", id="an old call"),
        pytest.param(pickle.dumps(Call(bytearray, (2**40,))), id="a huge bytearray"),
        pytest.param(pickle.dumps(Call(set, (range(2**60),))), id="a huge set"),
        pytest.param(pickle.dumps(collections.defaultdict(bytes)), id="a factory"),
        pytest.param(b"\x80\x04\x8e" + (2**60).to_bytes(8, "little") + b".", id="a huge length"),
    ],
)
def test_known_names_cannot_be_misused(tmp_path, data):
    with pytest.raises(CheckpointError, match="refused"):
        load(tmp_path, data)
    assert not hasattr(collections.Counter, "x")


def doubled(kind):
    state = kind()
    for _ in range(60):
        state = kind([state, state])
    return state


def cycle():
    state = []
    state.append(state)
    return state


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: b"\x80\x02)" + b"\x85" * 10**5 + b".", "100 levels"),
        (lambda: b"\x80\x02})" + b"\x85" * 10**5 + b"Ns.", "100 parts"),
        (lambda: pickle.dumps(cycle()), "100 levels"),
        (lambda: pickle.dumps(doubled(list)), "5000000 entries"),
        (lambda: pickle.dumps(Call(set, ([doubled(tuple)],))), "100 parts"),
        (lambda: pickle.dumps([Call(bytearray, (data,)) for data in [bytes(10**5)] * 100]), "8 times"),
    ],
)
def test_limits(tmp_path, make, limit):
    with pytest.raises(CheckpointError, match=f"limit of {limit}"):
        load(tmp_path, make())


def test_limits_of_length(tmp_path, monkeypatch):
    torch.save(list(range(100)), tmp_path / "file")
    for name, text in (("MAX_INSTRUCTIONS", "50 instructions"), ("MAX_BYTES", "50 bytes")):
        monkeypatch.setattr(pickles, name, 50)
        with pytest.raises(CheckpointError, match=f"limit of {text}"):
            load_checkpoint(tmp_path / "file")
