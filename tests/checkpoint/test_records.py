import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch

from flaxbridge.checkpoint import boxes
from flaxbridge.checkpoint.store import orbax_store
from tests.checkpoint.compare import assert_same
from tests.checkpoint.states import sharding


@pytest.mark.parametrize(
    ("shard", "chunk"),
    [
        ((), ()),
        ((1, 8), (1, 8)),
        ((4096, 2048), (1024, 2048)),
        ((50257, 768), (1733, 768)),
        ((2, 4096, 2048), (1, 1024, 2048)),
        ((10_000_019,), (10_000_019,)),
    ],
)
def test_chunks_divide_a_shard_evenly(shard, chunk):
    assert boxes.chunk_shape(shard, 4, exact=range(len(shard))) == chunk


def test_an_axis_that_no_shard_cuts_need_not_be_divided_evenly():
    assert boxes.chunk_shape((10_000_019,), 4) == (2_000_004,)


def test_arrays_of_many_chunks_and_batches(round_trip, tmp_path, monkeypatch):
    monkeypatch.setattr(boxes, "CHUNK_BYTES", 64)
    monkeypatch.setattr(orbax_store, "_BATCH_BYTES", 256)
    monkeypatch.setattr(orbax_store, "_BYTES_IN_FLIGHT", 512)
    state = {str(shape[0]): torch.randn(shape) for shape in [(2, 3, 40), (37, 5), (97,), (12, 12)]}
    state["sharded"] = jax.device_put(np.arange(288, dtype="f4").reshape(8, 36), sharding((2, 2), "x", "y"))
    state["zeros"] = np.zeros(100)
    assert_same(round_trip(state), state)
    assert_same(ocp.StandardCheckpointer().restore(tmp_path / "0"), dict(sorted(state.items())))
    as_bytes = [np.array(["a" * 40] * 3), jax.device_put(np.ones((8, 40), "int4"), sharding((4, 1), "x"))]
    assert_same(round_trip(as_bytes), as_bytes)
