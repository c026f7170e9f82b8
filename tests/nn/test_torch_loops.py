"""`FlaxNNModule` in the loops that other libraries run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from flax import nnx
from torch.utils.data import DataLoader

import flaxbridge as fb
from tests.compare import assert_same
from tests.nn.models import ENV, wrapped


def batches():
    return torch.randn(4, 8, 3, generator=torch.Generator().manual_seed(1))


def train(module, data):
    optimizer = torch.optim.Adam(module.parameters(), 1e-2)
    for x in data:
        optimizer.zero_grad()
        module(x).square().mean().backward()
        optimizer.step()


@pytest.mark.filterwarnings("ignore:.*(does not have many workers|exists and is not empty|GPU available)")
def test_lightning_trains_checkpoints_and_resumes(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = wrapped("linen")

        def training_step(self, x):
            return self.net(x).square().mean()

        def validation_step(self, x):
            self.log("size", self.net(x).mean(), batch_size=len(x))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-2)

    def fit(task, epochs, **options):
        quiet = {"logger": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, default_root_dir=tmp_path, **quiet)
        trainer.fit(task, *(DataLoader(batches(), None) for _ in range(2)), **options)
        return trainer.checkpoint_callback.best_model_path

    first, resumed, alone = Task(), Task(), wrapped("linen")
    alone.load_state_dict(first.net.state_dict())
    path = fit(resumed, 2, ckpt_path=fit(first, 1))
    train(alone, torch.cat([batches()] * 2))
    assert_same(
        [resumed.net.state_dict(), Task.load_from_checkpoint(path).net.state_dict()], [alone.state_dict()] * 2
    )


def network(seed):
    # No BatchNorm, whose statistics are each process's own, as torch's are.
    rngs = nnx.Rngs(seed)
    layers = nnx.Linear(3, 4, rngs=rngs), nnx.LayerNorm(4, rngs=rngs), nnx.gelu, nnx.Linear(4, 2, rngs=rngs)
    return fb.FlaxNNModule(ENV, nnx.Sequential(*layers))


def run_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    module = network(rank)
    train(torch.nn.parallel.DistributedDataParallel(module), batches()[:, rank::2])
    torch.save(module.state_dict(), f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_processes_under_ddp_end_where_one_does(tmp_path):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    code = "import sys, tests.nn.test_torch_loops as t; t.run_rank(int(sys.argv[1]), sys.argv[2])"
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", code, rank, tmp_path], cwd=Path(__file__).parents[2], env=environment
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    train(alone := network(0), batches())
    assert_same([torch.load(tmp_path / f"{rank}.pt") for rank in "01"], [alone.state_dict()] * 2)
