"""Two processes of `jax.distributed`, with two devices each, save and load over the loopback interface."""

import errno
import os
import socket
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import flaxbridge as fb
from flaxbridge.checkpoint import load_checkpoint, save_checkpoint
from flaxbridge.checkpoint.store import orbax_store, processes
from tests.checkpoint.programs import run

WHOLE = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)


def sharding(shape, *spec, devices=slice(None)):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[devices]).reshape(shape), ("x", "y"))
    return jax.NamedSharding(mesh, jax.P(*spec))


def spread(whole, target):
    return jax.make_array_from_callback(whole.shape, target, whole.__getitem__, whole.dtype)


def make_state():
    rows = spread(WHOLE, sharding((4, 1), "x"))
    key_data = np.arange(8, dtype=np.uint32).reshape(4, 2)
    return {
        "rows": rows,
        "tied": rows,
        "grid": spread(WHOLE + 1, sharding((2, 2), "y", "x")),
        "replicated": spread(WHOLE + 2, sharding((2, 2))),
        "in the second": spread(WHOLE + 3, sharding((2, 1), "x", devices=slice(2, 4))),
        "tensor": fb.Tensor(spread(WHOLE + 4, sharding((2, 2), None, "x"))),
        "host": torch.tensor(WHOLE + 5),
        "keys": jax.random.wrap_key_data(spread(key_data, sharding((4, 1), "x"))),
        "values": {"epoch": 3, "tags": {"a", "b"}},
    }


def save_and_load(root, index):
    state = make_state()
    save_checkpoint(state, root / "run", 1)
    save_checkpoint(state, root / "run", 2, keep=1, wait=False).wait()
    assert sorted(name for name in os.listdir(root / "run") if name.isdigit()) == ["2"]
    target = sharding((2, 2), "x", "y")
    like = state | dict.fromkeys(
        list(state)[:5], jax.ShapeDtypeStruct(WHOLE.shape, "float32", sharding=target)
    )
    loaded = load_checkpoint(root / "run", like=like)
    loaded["tensor"] = loaded["tensor"].jax()
    for offset, name in enumerate(list(state)[1:6]):
        assert loaded[name].sharding == (state[name].jax().sharding if name == "tensor" else target)
        assert all(np.array_equal(s.data, WHOLE[s.index] + offset) for s in loaded[name].addressable_shards)
    assert jax.random.key_data(loaded["keys"]).addressable_data(0).tolist() == [[4 * index, 4 * index + 1]]

    # Each process reads its own half, and no more.
    save_checkpoint(state["rows"], root / "rows", 0)
    boxes, read_into = [], orbax_store.Reader.read_into
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(orbax_store.Reader, "read_into", lambda *a: (boxes.append(a[-2]), read_into(*a)))
        load_checkpoint(root / "rows", like=state["rows"])
    assert sorted(box[0].start for box in boxes) == [32 * index, 32 * index + 16]

    save_checkpoint({"position": index}, root / f"own{index}", 0)
    assert load_checkpoint(root / f"own{index}") == {"position": index}


def fail_together(root, index):
    state = make_state()
    for arguments, error, text in (
        ((state, root / "run", 2), FileExistsError, "Step 2 already exists"),
        ((state, root / "run", 3 + index), ValueError, "same path and step"),
        ((state | {"a": [0, index]}, root / "run", 3), ValueError, r"state\['a'\]\[1\] is not the same"),
        ((state | {"a": np.full(2, index)}, root / "run", 3), ValueError, r"state\['a'\] is not the same"),
        ((state | {"a": np.ones(1 + index)}, root / "run", 3), ValueError, r"state\['a'\] is not the same"),
        ((state | {"a": [0, len][index]}, root / "run", 3), TypeError, r"state\['a'\] holds"),
        ((state, root / f"apart{index}", 3), ValueError, "has shards in other processes"),
    ):
        with pytest.raises(error, match=text):
            save_checkpoint(*arguments, keep=1)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"):
        if index == 1:
            patch.setattr(orbax_store, "write", full)
        save_checkpoint(state, root / "run", 3, keep=1)
    save_checkpoint(state, root / "run", 2, overwrite=True)
    if index == 0:
        processes.ARRIVAL_SECONDS = 0.1
        with pytest.raises(RuntimeError, match="did not take part"):
            save_checkpoint(state, root / "run", 3)


def member(root, address, index):
    jax.config.update("jax_num_cpu_devices", 2)
    # Neither saving nor loading needs a collective.
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.distributed.initialize(
        address, 2, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    save_and_load(root, index)
    fail_together(root, index)
    jax.distributed.shutdown()


if __name__ == "__main__":
    root = Path(sys.argv[1])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    run(*[(member, root, address, index) for index in range(2)])
