import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp

from flaxbridge.checkpoint import CheckpointError, load_checkpoint
from tests.checkpoint.compare import assert_same, flip
from tests.checkpoint.states import torch_run, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def test_model_and_optimizer_state_come_back_bit_for_bit(tmp_path):
    run, resumed = torch_run(), torch_run()
    state = train(run, 2)
    del state["schedule"]
    dcp.save(state | {"epoch": 2, "empty": torch.ones(0)}, checkpoint_id=tmp_path / "step-2", no_dist=True)
    loaded = load_checkpoint(tmp_path, framework="torch")
    assert (loaded["epoch"], loaded["empty"].shape) == (2, (0,))
    assert_same([loaded["model"], loaded["optimizer"]], [dict(state["model"]), state["optimizer"]])
    resumed["optimizer"].load_state_dict(loaded["optimizer"])
    assert_same(resumed["optimizer"].state_dict(), state["optimizer"])


def test_chunks_in_safetensors(tmp_path):
    state = {"epoch": 2, "model": {"w": torch.randn(3, 2).bfloat16(), "n": torch.tensor(7)}, "note": "x"}
    writer = dcp.FileSystemWriter(
        tmp_path, serialization_format=dcp.filesystem.SerializationFormat.SAFETENSORS
    )
    dcp.save(state, storage_writer=writer, no_dist=True)
    assert_same(load_checkpoint(tmp_path, like=state), state)


@pytest.fixture
def folder(tmp_path):
    dcp.save({"a": {"w": torch.arange(100.0)}}, checkpoint_id=tmp_path, no_dist=True)
    return tmp_path


def test_damage_is_named(folder):
    file = folder / "__0_0.distcp"
    flip(file, file.read_bytes().index(torch.arange(100.0).numpy().tobytes()) + 50)
    with pytest.raises(CheckpointError, match=r"state\['a'\]\['w'\].*checksum"):
        load_checkpoint(folder)
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=r"__0_0\.distcp is cut short"):
        load_checkpoint(folder)
    (folder / ".metadata").unlink()
    with pytest.raises(CheckpointError, match=r"\.metadata file is missing"):
        load_checkpoint(folder)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda m: setattr(*m.storage_data.values(), "relative_path", "../x"), "outside"),
        (lambda m: setattr(m.state_dict_metadata["a.w"], "size", torch.Size([2**40])), "do not make up"),
        (lambda m: m.planner_data.update({"a.w": ("a", 2**40)}), "limit of 10000 gaps"),
        (lambda m: m.planner_data.update({"a.w": ("a",) * 1000}), "limit of 100 levels"),
    ],
)
def test_an_index_that_makes_no_sense(folder, change, reason):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(CheckpointError, match=reason):
        load_checkpoint(folder)
