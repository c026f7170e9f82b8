import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import serialization
from flax.training.train_state import TrainState

from flaxbridge.checkpoint import CheckpointError, load_checkpoint
from tests.checkpoint.compare import assert_same


@pytest.mark.parametrize("chunk_size", [2**30, 16])
def test_it_reads_as_flax_does(tmp_path, monkeypatch, chunk_size):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", chunk_size)
    state = {
        "arrays": {str(size): np.arange(size).astype("bfloat16").reshape(1, -1) for size in (0, 1, 2, 200)},
        "values": [None, True, -5, 2**40, 0.1, "é" * 300, b"x", 1j, np.float32(2), {3: {}}],
        "wide": {str(number): np.array(number) for number in range(20)},
    }
    data = serialization.msgpack_serialize(state)
    (tmp_path / "file").write_bytes(data)
    loaded = load_checkpoint(tmp_path / "file", framework="torch")
    assert_same(loaded, serialization.msgpack_restore(data))
    assert isinstance(loaded["arrays"]["200"], torch.Tensor)


def test_like_brings_back_tuples_and_classes_from_the_highest_step(tmp_path):
    fresh = TrainState.create(apply_fn=len, params={"w": jnp.ones(2**15)}, tx=optax.adam(0.1))
    trained = fresh.apply_gradients(grads=fresh.params)
    for step, state in ((9, fresh), (10, trained)):
        (tmp_path / f"checkpoint_{step}").write_bytes(serialization.to_bytes(state))
    loaded = load_checkpoint(tmp_path, like=fresh)
    assert jax.tree.structure(loaded) == jax.tree.structure(trained)
    assert_same(jax.tree.leaves(loaded), jax.tree.leaves(trained))
    assert load_checkpoint(tmp_path, 9)["step"] == 0


def test_damage_and_limits(tmp_path):
    data, file = serialization.to_bytes({"w": np.ones(3), "name": "x"}), tmp_path / "model"
    cases = [data[:size] for size in range(len(data))] + [data + b"\0", data.replace(b"float64", b"object_")]
    for case in [*cases, b"\xdf\xff\xff\xff\xff", b"\x81\xa1a\xdb\xff\xff\xff\xff"]:
        file.write_bytes(case)
        with pytest.raises(CheckpointError, match="model is refused"):
            load_checkpoint(file)
    file.write_bytes(b"\x81\xa1a" * 10**5)
    with pytest.raises(CheckpointError, match="limit of 100 levels"):
        load_checkpoint(file)
