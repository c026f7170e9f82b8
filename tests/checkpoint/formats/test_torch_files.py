import argparse
import pathlib
import random
import re
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from flaxbridge.checkpoint import CheckpointError, load_checkpoint
from tests.checkpoint.compare import assert_same, flip
from tests.checkpoint.states import every_bit_pattern, training_state


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("is_zip", [True, False])
def test_what_torch_saves_comes_back(tmp_path, protocol, is_zip):
    state, file = training_state(), tmp_path / "é a.safetensors"
    torch.save(state, file, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    for framework in ("torch", "jax"):
        assert_same(load_checkpoint(file, framework=framework), state)
    assert isinstance(load_checkpoint(file)["views"][0], jax.Array)


def test_dtypes_ties_parameters_and_attributes(tmp_path, tied_model):
    names = ["bool", "uint16", "int64", "bfloat16", "float8_e4m3fn", "complex128"]
    buffer = torch.nn.Buffer(torch.ones(2))
    state = [every_bit_pattern(getattr(torch, name)) for name in names]
    state += [tied_model.state_dict(), tied_model[0].weight, buffer, torch.ones(1, requires_grad=True)]
    torch.save([*state, torch.__version__, jnp.ones(2, jnp.bfloat16)], tmp_path / "file")
    *loaded, version, array = load_checkpoint(tmp_path / "file", framework="torch")
    assert_same([loaded, version, array], [state, str(torch.__version__), jnp.ones(2, jnp.bfloat16)])
    assert loaded[-4]["0.weight"] is loaded[-4]["1.weight"]
    assert isinstance(loaded[-3], torch.nn.Parameter) and loaded[-1].requires_grad


def test_a_lazily_negated_view(tmp_path):
    negated = torch.randn(3, dtype=torch.complex64).conj().imag
    torch.save(negated, tmp_path / "file")
    assert negated.is_neg()
    assert_same(load_checkpoint(tmp_path / "file"), negated)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("device", ["pretended", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_file_saved_from_cuda_loads_on_the_cpu(tmp_path, monkeypatch, is_zip, device):
    weight = torch.randn(3).to("cuda" if device == "cuda" else "cpu")
    if device != "cuda":
        monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
    torch.save({"w": weight}, tmp_path / "file", _use_new_zipfile_serialization=is_zip)
    assert b"cuda:" in (tmp_path / "file").read_bytes()
    loaded = load_checkpoint(tmp_path / "file", framework="torch")
    assert loaded["w"].is_cpu
    assert_same(loaded, {"w": weight})


@pytest.mark.slow
def test_lightnings_checkpoint(tmp_path):
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Model(lightning.LightningModule):
        def __init__(self, settings):
            super().__init__()
            self.save_hyperparameters({"settings": settings, "folder": pathlib.Path("data")})
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])]

    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    environment = LightningEnvironment()
    trainer = lightning.Trainer(
        accelerator="cpu", devices=1, max_steps=2, default_root_dir=tmp_path, plugins=environment, **options
    )
    trainer.fit(Model(argparse.Namespace(rate=0.1)), torch.utils.data.DataLoader(torch.randn(2, 2)))
    (file,) = tmp_path.rglob("*.ckpt")
    assert_same(load_checkpoint(file.parent, framework="torch"), torch.load(file, weights_only=False))


def test_archives_that_were_packed_again_or_have_no_checksums(tmp_path):
    state = training_state()
    torch.save(state, tmp_path / "file")
    with (
        zipfile.ZipFile(tmp_path / "file") as old,
        zipfile.ZipFile(tmp_path / "packed", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, tmp_path / "unchecked")
    finally:
        torch.serialization.set_crc32_options(True)
    for name in ("packed", "unchecked"):
        assert_same(load_checkpoint(tmp_path / name), state)


def test_100_flipped_bits_name_their_leaf(tmp_path):
    whole, viewed, file, rng = torch.randn(500), torch.randn(500), tmp_path / "file", random.Random(0)
    torch.save({"whole": whole, "part": viewed[100:200]}, file)
    for name, tensor in [("whole", whole), ("part", viewed)] * 50:
        where = file.read_bytes().index(tensor.numpy().tobytes()) + rng.randrange(2000), rng.randrange(8)
        flip(file, *where)
        with pytest.raises(CheckpointError, match=rf"damaged: state\['{name}'\][^;]*checksum[^;]*$"):
            load_checkpoint(file)
        flip(file, *where)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_cut_anywhere_is_named(tmp_path, is_zip):
    file = tmp_path / "model.pt"
    torch.save({"w": torch.ones(20)}, file, _use_new_zipfile_serialization=is_zip)
    data = file.read_bytes()
    for size in range(0, len(data), 7):
        file.write_bytes(data[:size])
        with pytest.raises(CheckpointError, match=re.escape(file.name)):
            load_checkpoint(file)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.eye(2).to_sparse(), r"sparse.*to_dense"),
        (lambda: torch.empty(2, device="meta"), "meta"),
        (lambda: torch.ones(1).expand(2**40), "expanded past the limit"),
        (lambda: np.array([None]), "would run code"),
    ],
)
def test_tensors_that_cannot_be_read(tmp_path, make, reason):
    torch.save({"w": make()}, tmp_path / "file")
    with pytest.raises(CheckpointError, match=reason):
        load_checkpoint(tmp_path / "file")
