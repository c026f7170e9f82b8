import errno
import os
import pathlib
import resource
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from flaxbridge.checkpoint import (
    CheckpointError,
    load_checkpoint,
    manifest,
    orbax_store,
    save_checkpoint,
    steps,
)


def save(path, step, value=None, **options):
    weight = np.full(2, step if value is None else value)
    return save_checkpoint({"w": weight, "tied": weight}, path, step, **options)


def load(path, step=None):
    return load_checkpoint(path, step)["w"][0]


def test_earlier_steps_stay_and_the_highest_is_loaded(tmp_path):
    for step in (9, 10, 0):
        assert save(tmp_path, step) is None
    (tmp_path / "11").mkdir()
    assert (load(tmp_path), load(tmp_path, 0), load(tmp_path / "9")) == (10, 0, 9)
    with pytest.raises(FileNotFoundError, match=r"no step 5 .*\[0, 9, 10\]"):
        load(tmp_path, 5)


def test_keep_spares_the_new_step_and_what_is_not_ours(tmp_path):
    (tmp_path / "0").mkdir()
    (tmp_path / "0" / "_METADATA").touch()
    (tmp_path / "notes.txt").touch()
    for step in (2, 3, 10):
        save(tmp_path, step, keep=2)
    assert sorted(os.listdir(tmp_path)) == ["0", "10", "3", "notes.txt"]
    save(tmp_path, 1, keep=2)
    assert sorted(os.listdir(tmp_path)) == ["0", "1", "10", "notes.txt"]


@pytest.mark.parametrize("wait", [True, False])
def test_an_existing_step_needs_overwrite(tmp_path, wait):
    save(tmp_path, 1)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save(tmp_path, 1, 5, wait=wait)
    assert load(tmp_path) == 1
    save(tmp_path, 1, 5, overwrite=True, wait=wait)
    assert load(tmp_path) == 5
    assert os.listdir(tmp_path) == ["1"]


@pytest.mark.parametrize(
    "name", ["run", "a/b/../c", "my run é", "run[1]", "100%25 #1?|*", "a\\b{c}:d&e+f", "gs", "~/run"]
)
@pytest.mark.parametrize("kind", [str, pathlib.Path])
def test_paths(tmp_path, monkeypatch, name, kind):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    save(kind(name), 1)
    assert load(kind(name)) == 1
    (tmp_path / name.replace("~", "home")).resolve().rename(tmp_path / "moved")
    assert set(os.listdir(tmp_path)) <= {"moved", "a", "home"}
    assert load("moved") == 1


def test_arguments(tmp_path):
    for step in (np.int64(1), jnp.int32(2), torch.tensor(3)):
        save_checkpoint({}, tmp_path, step)
    assert sorted(os.listdir(tmp_path)) == ["1", "2", "3"]
    for step, error in ((-1, ValueError), (1.0, TypeError), ("4", TypeError), (True, TypeError)):
        with pytest.raises(error, match="`step`"):
            save_checkpoint({}, tmp_path, step)
    with pytest.raises(ValueError, match="`keep`"):
        save(tmp_path, 4, keep=0)
    with pytest.raises(ValueError, match="`framework`"):
        load_checkpoint(tmp_path, framework="numpy")
    with pytest.raises(ValueError, match="URL"):
        load(f"file://{tmp_path}")


def test_nothing_there(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FileNotFoundError, match="no checkpoint"):
            load(path)


def test_a_lost_manifest_does_not_send_the_load_to_an_older_step(tmp_path):
    save(tmp_path, 1)
    save(tmp_path, 2)
    (tmp_path / "2" / manifest.NAME).unlink()
    with pytest.raises(CheckpointError, match=manifest.NAME):
        load(tmp_path)


@pytest.mark.parametrize("step", [1, 2])
def test_a_full_disk_leaves_the_last_good_step(tmp_path, monkeypatch, step):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    save(tmp_path, 1)
    monkeypatch.setattr(manifest, "write", full)
    with pytest.raises(OSError, match="No space"):
        save(tmp_path, step, 5, overwrite=True, keep=1)
    assert os.listdir(tmp_path) == ["1"]
    assert load(tmp_path) == 1


def test_a_write_that_the_system_refuses_is_an_os_error(tmp_path):
    save(tmp_path, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            save_checkpoint(np.ones(2**22), tmp_path, 2, keep=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert load(tmp_path) == 1


@pytest.mark.parametrize("step", [1, 2])
def test_a_kill_around_any_rename_leaves_a_whole_step(tmp_path, monkeypatch, step):
    root, moments, rename = tmp_path / "run", [], pathlib.Path.rename

    def remember():
        moments.append(shutil.copytree(root, tmp_path / f"killed{len(moments)}"))

    def watched(source, target):
        remember()
        result = rename(source, target)
        remember()
        return result

    save(root, 1)
    with monkeypatch.context() as patch:
        patch.setattr(pathlib.Path, "rename", watched)
        save(root, step, 5, overwrite=True, keep=1)
    seen = [load(moment) for moment in moments]
    assert seen == sorted(seen) and set(seen) == {1, 5}
    for moment in moments:
        save(moment, 3, keep=1)
        # Before its lock is in place a workspace is empty, and can't be told from a live one.
        assert [name for name in os.listdir(moment) if not (moment / name / "unlocked").exists()] == ["3"]


def test_a_write_that_loses_arrays_is_not_published(tmp_path, monkeypatch):
    write = orbax_store.write
    monkeypatch.setattr(
        orbax_store,
        "write",
        lambda at, n, arrays: write(at, n, arrays[:1]) + write(at / "lost", n, arrays[1:]),
    )
    with pytest.raises(OSError, match="Only 1 of 2 chunks"):
        save_checkpoint({"a": np.ones(1), "b": np.ones(1)}, tmp_path, 0)
    assert os.listdir(tmp_path) == []


def test_a_running_save_is_not_taken_for_an_abandoned_one(tmp_path):
    with steps.workspace(tmp_path) as work:
        save(tmp_path, 1)
        assert work.is_dir()
