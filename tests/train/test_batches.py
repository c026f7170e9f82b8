import jax
import pytest
import torch
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from torch.utils.data import DataLoader

from flaxbridge.train import prefetch
from tests.compare import assert_same

SAMPLES = [{"x": torch.full((3,), i / 2), "y": i, "name": str(i)} for i in range(10)]


@pytest.fixture
def mesh():
    return jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu"))


def test_batches_are_the_loaders_and_split_over_the_batch_axes(mesh):
    loader = DataLoader(SAMPLES[:9], 4)
    batches = prefetch(loader, mesh)
    assert len(batches) == 3
    assert_same(list(batches), list(loader))
    assert [batch["x"].addressable_data(0).shape for batch in batches] == [(2, 3), (2, 3), (1, 3)]


def test_it_reads_ahead_and_survives_a_reused_buffer_and_a_late_error():
    def loader():
        for i in range(4):
            yield buffer.fill_(i)
        raise OSError("unreadable")

    buffer = torch.zeros(64)
    batches = iter(prefetch(loader(), size=2))
    first = next(batches)
    assert buffer[0] == 2
    assert [int(x[0]) for x in (first, next(batches), next(batches), next(batches))] == [0, 1, 2, 3]
    with pytest.raises(OSError, match="unreadable"):
        next(batches)


def test_a_sharding_is_kept_or_the_batch_refused(mesh):
    batches = iter(prefetch(DataLoader(SAMPLES, 8), NamedSharding(mesh, P(("data", "model"), None))))
    assert next(batches)["y"].addressable_data(0).shape == (2,)
    with pytest.raises(ValueError, match=r"\(2, 3\).*drop_last=True"):
        next(batches)
    with pytest.raises(TypeError, match="`sharding`"):
        prefetch([], P("data"))
    with pytest.raises(OverflowError, match="accuracy_mode"):
        list(prefetch([torch.tensor([2**40])]))
