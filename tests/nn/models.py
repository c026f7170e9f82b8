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
