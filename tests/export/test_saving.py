"""Saved programs, run where there is neither torch nor flaxbridge. `make exports` uses the full-size models."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

import flaxbridge as fb
from tests.compare import relative_error
from tests.export.checks import assert_same
from tests.small_modules import Function

FULL = bool(os.environ.get("FLAXBRIDGE_FULL"))
SERVER = """
import pathlib, sys
import jax, numpy as np, orbax.checkpoint as ocp

for folder in map(pathlib.Path, sys.argv[1:]):
    program = jax.export.deserialize(bytearray((folder / "program.jax").read_bytes()))
    weights = ocp.StandardCheckpointer().restore(folder / "weights" / "0")
    for file in folder.glob("*.npz"):
        np.save(file.with_suffix(".npy"), program.call(weights, (list(np.load(file).values()),))[0])
assert not {"torch", "flaxbridge"} & set(sys.modules)
"""


def resnet():
    small = {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [1, 1]}
    model = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(num_labels=10, **({} if FULL else small))
    )
    side = 224 if FULL else 16
    model(torch.randn(2, 3, side, side))  # Moves the running statistics.
    return model, [(torch.randn(batch, 3, side, side),) for batch in (2, 1, 3, 5)], ({0: Dim("batch")},)


def bert():
    small = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
        "vocab_size": 50,
    }
    model = transformers.BertModel(transformers.BertConfig(**({} if FULL else small)))
    sizes = [(2, 8), (1, 1), (3, 17), (2, 64)]
    inputs = [
        (torch.randint(50, (b, n)), (torch.arange(n) < n - torch.arange(b)[:, None]).long()) for b, n in sizes
    ]
    return model, inputs, ({0: Dim("batch"), 1: Dim("length", max=512)},) * 2


@pytest.mark.slow
def test_resnet_and_bert_run_without_torch_at_three_sizes(tmp_path):
    expected = {}
    for build in resnet, bert:
        model, (example, *others), dynamic_shapes = build()
        folder = fb.export.save(
            model.eval(), example, tmp_path / build.__name__, dynamic_shapes, platforms=["cpu"]
        )
        for i, inputs in enumerate(others):
            np.savez(folder / f"{i}.npz", *inputs)
            expected[folder / f"{i}.npy"] = model(*inputs)[0].detach()
    command = [sys.executable, "-c", SERVER, *{file.parent for file in expected}]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"JAX_PLATFORMS": "cpu"}
    )
    assert result.returncode == 0, result.stderr
    errors = {
        file: relative_error(torch.from_numpy(np.load(file)), wanted) for file, wanted in expected.items()
    }
    assert len(errors) == 6 and max(errors.values()) < 1e-4, errors


def load(folder):
    program = jax.export.deserialize(bytearray((folder / "program.jax").read_bytes()))
    return program, fb.load_checkpoint(folder / "weights")


def test_the_weights_stay_outside_and_the_gradient_inside(tmp_path):
    model, x = nn.Sequential(nn.Linear(256, 256)), torch.randn(2, 256)
    folder = fb.export.save(model, (), str(tmp_path / "é" / "my model"), kwargs={"input": x})
    assert (folder / "program.jax").stat().st_size < 256 * 256
    program, weights = load(folder)
    grads = jax.grad(lambda w: program.call(w, ([x.numpy()],))[0].sum())(weights)
    model(x).sum().backward()
    assert_same(grads["0"]["weight"], model[0].weight.grad)


def test_a_program_without_weights_or_a_gradient(tmp_path):
    model = Function(lambda x: torch.while_loop(lambda y: y.sum() < 5, lambda y: (y * 2,), (x,)))
    with pytest.warns(UserWarning, match="without its gradient"):
        program, weights = load(fb.export.save(model, (torch.ones(2),), tmp_path))
    assert program.call(weights, ([np.ones(2, np.float32)],))[0].tolist() == [4, 4]


def test_nothing_is_overwritten_or_half_written(tmp_path):
    with pytest.raises(fb.export.ExportError):
        fb.export.save(Function(torch.nonzero), (torch.ones(2),), tmp_path / "model")
    assert not list(tmp_path.iterdir())
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError):
        fb.export.save(nn.ReLU(), (torch.ones(2),), tmp_path)
