import gzip
import os

import pytest
import safetensors.torch
import torch

from flaxbridge.checkpoint import CheckpointError, load_checkpoint


def put(file, number):
    file.parent.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file({"n": torch.tensor(number)}, file)


def test_paths_as_people_write_them(tmp_path, monkeypatch):
    put(tmp_path / "my modèls" / "a [1].pt", 1)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for path in ("~/my modèls/a [1].pt", "my modèls/../my modèls/", tmp_path / "my modèls"):
        assert load_checkpoint(path)["n"] == 1
    with pytest.raises(FileNotFoundError, match="leave `step` out"):
        load_checkpoint("my modèls/a [1].pt", 3)


def test_a_trainers_folder_gives_its_finished_model_or_else_its_last_step(tmp_path):
    for step in (500, 1000):
        put(tmp_path / f"checkpoint-{step}" / "model.safetensors", step)
        put(tmp_path / f"checkpoint-{step}" / "optimizer.pt", -1)
    assert load_checkpoint(tmp_path)["n"] == 1000
    put(tmp_path / "model.safetensors", 0)
    assert [load_checkpoint(tmp_path, step)["n"] for step in (None, 500)] == [0, 500]


def test_numbered_files_are_steps_and_their_notes_are_not(tmp_path):
    for step in (9, 10):
        put(tmp_path / f"step_{step}.pt", step)
        (tmp_path / f"step_{step + 1}.json").write_text("{}")
    assert [load_checkpoint(tmp_path, step)["n"] for step in (None, 9)] == [10, 9]


@pytest.mark.parametrize(
    "names",
    [("step_1.pt", "step_1.optim.pt"), ("best.pt", "last.pt"), ("rank_0/w", "rank_1/w"), ("0.pt", "1.pt")],
)
def test_a_choice_is_left_to_the_user(tmp_path, names):
    for name in names:
        put(tmp_path / name, 0)
    with pytest.raises(CheckpointError, match=f"Give the path.*{names[1].split('/')[0]}"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (gzip.compress(b"x", mtime=0), "Unpack it"),
        (b"<!DOCTYPE html>", "none of the formats"),
        (b"\x89HDF\r\n", "none of the formats"),
        (b'{"n_layer": 2}', "no index"),
    ],
)
def test_what_is_no_checkpoint(tmp_path, data, reason):
    (tmp_path / "model.safetensors").write_bytes(data)
    with pytest.raises(CheckpointError, match=f"model.safetensors is refused.*{reason}"):
        load_checkpoint(tmp_path)


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(CheckpointError, match="not a regular file"):
        load_checkpoint(tmp_path / "pipe")
