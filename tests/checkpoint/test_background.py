import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from flaxbridge.checkpoint import load_checkpoint, save_checkpoint
from flaxbridge.checkpoint.store import background, orbax_store


def test_values_are_saved_as_they_were_at_the_call(tmp_path, monkeypatch):
    release, write = threading.Event(), orbax_store.write
    monkeypatch.setattr(background, "CAN_OUTLIVE_MAIN", True)
    monkeypatch.setattr(orbax_store, "write", lambda *args: release.wait() and write(*args))
    shared = torch.ones(64)
    arrays = [torch.ones(64), np.ones(64), jnp.ones(64), jax.dlpack.from_dlpack(shared)]
    state = {"arrays": arrays, "history": [1]}
    try:
        pending = save_checkpoint(state, tmp_path, 0, wait=False)
        arrays[0] += 1
        arrays[1] += 1
        jax.jit(lambda x: x + 1, donate_argnums=0)(arrays[2]).block_until_ready()
        shared += 1
        state["history"].append(2)
        assert not pending.done()
        assert not (tmp_path / "0").exists()
    finally:
        release.set()
    loaded = load_checkpoint(tmp_path)
    assert pending.done()
    assert [float(array.sum()) for array in loaded["arrays"]] == [64] * 4
    assert loaded["history"] == [1]


def test_saves_to_one_folder_happen_in_order(tmp_path):
    for step in range(4):
        pending = save_checkpoint(np.array(step), tmp_path, step, keep=2, wait=False)
    with pytest.raises(FileExistsError):
        save_checkpoint(None, tmp_path, 3, wait=False)
    pending.wait()
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["2", "3"]


def test_a_failure_is_raised_by_the_handle_and_by_the_next_call(tmp_path):
    blocked = tmp_path / "file"
    blocked.touch()
    pending = save_checkpoint({}, blocked / "run", 7, wait=False)
    with pytest.raises(NotADirectoryError, match="step 7"):
        save_checkpoint({}, blocked / "run", 8)
    with pytest.raises(NotADirectoryError, match="step 7"):
        pending.wait()
    blocked.unlink()
    save_checkpoint(1, blocked / "run", 8)
    assert load_checkpoint(blocked / "run") == 1


@pytest.mark.slow
def test_the_program_waits_for_its_last_save_and_imports_tensorstore_late(tmp_path):
    program = """
import sys, numpy
from flaxbridge.checkpoint import save_checkpoint
assert "tensorstore" not in sys.modules
save_checkpoint({"w": numpy.arange(3)}, sys.argv[1], 0, wait=False)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert load_checkpoint(tmp_path)["w"].tolist() == [0, 1, 2]


def test_no_failure_is_lost_when_two_threads_save_to_one_folder(tmp_path):
    def fail():
        raise OSError("full")

    background.start(tmp_path, 1, fail)
    background.start(tmp_path, 2, lambda: None).wait()
    with pytest.raises(OSError, match="full"):
        load_checkpoint(tmp_path)


_ENDINGS = """
import atexit, multiprocessing, os, sys
from flaxbridge.checkpoint import save_checkpoint

def fail():
    return save_checkpoint({}, "file/run", 7, wait=False)

def handled():
    try:
        fail().wait()
    except OSError:
        pass

def exits():
    fail()
    sys.exit(0)

def in_child():
    child = multiprocessing.get_context("fork").Process(target=lambda: (print("child"), fail()))
    child.start()
    child.join()
    sys.exit(child.exitcode)

for ending in (handled, fail, exits, in_child):
    if not os.fork():
        break
    print(ending.__name__, os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
else:
    sys.exit()
atexit.register(lambda: (setattr(sys, "stderr", sys.__stderr__), sys.stderr.flush(), print("handler")))
log = open(ending.__name__, "w")
log.write("never closed")
ending()
"""


@pytest.mark.slow
def test_a_failure_that_nobody_saw_is_the_exit_status_and_the_exit_is_otherwise_as_usual(tmp_path):
    (tmp_path / "file").touch()
    command = [sys.executable, "-c", _ENDINGS]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == [
        *("handler", "handled 0", "handler", "fail 120", "handler", "exits 120"),
        *("child", "handler", "in_child 1"),
    ]
    assert result.stderr.count("Raised while saving step 7") == 3
    assert {(tmp_path / name).read_text() for name in ("fail", "exits")} == {"never closed"}
