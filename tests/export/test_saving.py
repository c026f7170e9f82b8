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
from torch.utils.checkpoint import checkpoint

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


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0].abs() < 1) / len(gradient.T)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def hooked(x):
    if not torch.compiler.is_compiling():
        print(x.sum().item())
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return x


def scaled(x):
    with torch.no_grad():
        scale = x.abs().mean()
    return x * scale


# What runs between two layers, what is done to the model, and the block around `save`.
OWN_GRADIENTS = {
    "straight through": (StraightThrough.apply, None, torch.enable_grad),
    "reversed": (Reversed.apply, None, torch.enable_grad),
    "frozen": (Reversed.apply, lambda m: m.requires_grad_(False), torch.enable_grad),
    "inference mode": (Reversed.apply, None, torch.inference_mode),
    "no_grad in no_grad": (scaled, None, torch.no_grad),
    "tensor hook": (hooked, None, torch.enable_grad),
    "weight hook": (torch.sin, lambda m: m[0].weight.register_hook(torch.triu), torch.enable_grad),
    "both": (Reversed.apply, lambda m: m[0].weight.register_hook(torch.neg), torch.enable_grad),
    "module hook": (
        torch.sin,
        lambda m: m[1].register_full_backward_hook(lambda _, given, taken: (given[0] * 3,)),
        torch.enable_grad,
    ),
    "in a branch": (
        lambda x: torch.cond(x.abs().sum() > 0, lambda x: Reversed.apply(x) * 2, torch.cos, (x,)),
        None,
        torch.enable_grad,
    ),
    "checkpoint": (lambda x: checkpoint(torch.sin, x, use_reentrant=True), None, torch.enable_grad),
}


@pytest.mark.parametrize("name", OWN_GRADIENTS)
@pytest.mark.sampled(cases=1)
def test_the_saved_gradient_is_torchs(name, tmp_path):
    fn, change, block = OWN_GRADIENTS[name]
    model, x = nn.Sequential(nn.Linear(3, 4), Function(fn), nn.Linear(4, 2)), torch.randn(5, 3)
    if change:
        change(model)
    with block():
        program, weights = load(fb.export.save(model, (x[:2],), tmp_path, ({0: Dim("batch")},)))
    (y,), pull = jax.vjp(lambda w, x: program.call(w, ([x],)), weights, x.numpy())
    of_weights, of_x = pull((y,))
    (expected := model.requires_grad_()(x.requires_grad_())).backward(expected)
    assert_same([y, of_weights["0"]["weight"], of_x], [expected, model[0].weight.grad, x.grad])


@pytest.mark.slow
def test_a_custom_gradient_beside_buffers_ties_and_containers(tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm, self.head = nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5)
            self.head.weight, self.shift = self.embed.weight, torch.randn(3)

        def forward(self, batch, *, gain):
            scores = self.head(Reversed.apply(self.norm(self.embed(batch["ids"])) + self.shift)) * gain
            return {"scores": scores, "best": scores.argmax(-1), "nothing": None}

    model, batch = Net(), {"ids": torch.tensor([1, 4, 2, 2])}
    program, weights = load(fb.export.save(model, (batch,), tmp_path, kwargs={"gain": 2.0}))
    loss = lambda w: (program.call(w, ([np.int32(batch["ids"])],))[0] ** 2).sum()  # noqa: E731
    model(batch, gain=2.0)["scores"].square().sum().backward()
    assert_same(jax.grad(loss, allow_int=True)(weights)["embed"]["weight"], model.embed.weight.grad)


@pytest.mark.slow
def test_a_backward_that_cannot_be_traced_leaves_no_gradient(tmp_path):
    class Branching(Reversed):
        @staticmethod
        def backward(ctx, gradient):
            return gradient if gradient.sum() > 0 else -gradient

    with pytest.warns(UserWarning, match="without its gradient"):
        program, weights = load(fb.export.save(Function(Branching.apply), (torch.ones(2),), tmp_path))
    x = np.ones(2, np.float32)
    assert program.call(weights, ([x],))[0].tolist() == [1, 1]
    with pytest.raises(ValueError, match="No VJP"):
        jax.grad(lambda x: program.call(weights, ([x],))[0].sum())(x)


def test_nothing_is_overwritten_or_half_written(tmp_path):
    with pytest.raises(fb.export.ExportError):
        fb.export.save(Function(torch.nonzero), (torch.ones(2),), tmp_path / "model")
    assert not list(tmp_path.iterdir())
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError):
        fb.export.save(nn.ReLU(), (torch.ones(2),), tmp_path)


class Counting(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.calls, self.factor = 0, factor

    def forward(self, x):
        self.calls += 1
        return x * self.factor(self)


@pytest.mark.parametrize("factor", [lambda net: net.calls, lambda _: torch.tensor(np.random.rand())])
def test_python_state_that_would_be_frozen_is_refused(factor, tmp_path):
    with pytest.raises(fb.export.ExportError, match="one value for ever"):
        fb.export.save(net := Counting(factor), torch.ones(2), tmp_path / "refused")
    assert net.calls == 0 and not net._forward_hooks
    assert fb.export.save(
        Counting(lambda _: 2 + 0 * np.random.rand()), torch.ones(2), tmp_path / "kept"
    ).exists()
