"""One small network with BatchNorm and dropout in each framework."""

import torch
from flax import linen, nnx
from torch import nn

import flaxbridge as fb

ENV = fb.default_env()


class LinenNet(linen.Module):
    rate: float = 0.0

    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.5)(linen.Dense(4, use_bias=False)(x))
        return linen.Dense(2)(linen.Dropout(self.rate, deterministic=not train)(linen.tanh(x)))


class NnxNet(nnx.Module):
    def __init__(self, rate=0.0):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(3, 4, use_bias=False, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)])
        self.norm, self.dropout = nnx.BatchNorm(4, momentum=0.5, rngs=rngs), nnx.Dropout(rate, rngs=rngs)

    def encode(self, x):
        return self.layers[0](x)

    def __call__(self, x):
        return self.layers[1](self.dropout(nnx.tanh(self.norm(self.encode(x)))))


class TorchNet(nn.Module):
    def __init__(self, rate=0.0):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(rate))
        self.head = nn.Linear(4, 2)
        self.register_buffer("gain", torch.tensor([1.0, 2.0]))

    def encode(self, x, scale=1.0):
        return {"code": self.body[0](x) * scale}

    def forward(self, x):
        return self.head(self.body(x)) * self.gain


def wrapped(kind, rate=0.0):
    if kind == "nnx":
        return fb.FlaxNNModule(ENV, NnxNet(rate))
    return fb.FlaxNNModule(ENV, LinenNet(rate), (torch.zeros(1, 3),))


def function_module(fn, *samples):
    """`fn(module, *args)` as a compact Linen module in torch."""

    class Function(linen.Module):
        @linen.compact
        def __call__(self, *args):
            return fn(self, *args)

    return fb.FlaxNNModule(ENV, Function(), samples)


class Residual:
    """What a block and a stack of them do, in any framework."""

    def block(self, x):
        return x + self.down(self.up(x) ** 2)

    def stack(self, x):
        x = self.encode(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


class TorchBlock(nn.Module):
    forward = Residual.block

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 4)


class TorchStack(nn.Module):
    forward = Residual.stack

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(3, 4), nn.Linear(4, 2)
        self.blocks = nn.ModuleList([TorchBlock(), TorchBlock()])

    def encode(self, x):
        return self.stem(x) / 2


class NnxBlock(nnx.Module):
    __call__ = Residual.block

    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(4, 6, rngs=rngs), nnx.Linear(6, 4, rngs=rngs)


class NnxStack(nnx.Module):
    __call__, encode = Residual.stack, TorchStack.encode

    def __init__(self, rngs):
        self.stem, self.head = nnx.Linear(3, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)
        self.blocks, self.width = nnx.List([NnxBlock(rngs), NnxBlock(rngs)]), 4


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x):
        return x + linen.Dense(4, name="down")(linen.Dense(6, name="up")(x) ** 2)


class LinenStack(linen.Module):
    width: int = 4
    __call__, encode = Residual.stack, TorchStack.encode

    def setup(self):
        self.stem, self.head, self.blocks = linen.Dense(4), linen.Dense(2), [LinenBlock(), LinenBlock()]


def twins(kind):
    """A wrapped Flax network, and the same one in torch."""
    module, native = fb.FlaxNNModule(ENV, *STACKS[kind]()), TorchStack()
    module.load_state_dict(
        {
            name.replace("weight", "kernel").replace(
                "blocks.", "blocks." if kind == "nnx" else "blocks_"
            ): x.t()
            for name, x in native.state_dict().items()
        }
    )
    return module, native


STACKS = {"nnx": lambda: [NnxStack(nnx.Rngs(0))], "linen": lambda: [LinenStack(), (torch.zeros(1, 3),)]}


def torch_gradients(model):
    """Under torch's names and in torch's layout."""
    return {
        name.replace("kernel", "weight").replace("blocks_", "blocks."): p.grad.t()
        if "kernel" in name
        else p.grad
        for name, p in sorted(model.named_parameters(), key=lambda x: x[0].replace("kernel", "weight"))
        if p.grad is not None
    }
