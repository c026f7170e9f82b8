"""States that several of the checkpoint tests save and load."""

import argparse
import collections
import pathlib
import types

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def every_bit_pattern(dtype):
    generator = torch.Generator().manual_seed(0)
    data = torch.cat([torch.arange(256), torch.randint(256, (3840,), generator=generator)]).to(torch.uint8)
    return data.bool() if dtype == torch.bool else data.view(dtype).reshape(2, -1)


SAFETENSORS_DTYPES = [
    *(
        "bool",
        "uint8",
        "int8",
        "uint16",
        "int16",
        "uint32",
        "int32",
        "uint64",
        "int64",
        "float16",
        "bfloat16",
    ),
    *(
        "float32",
        "float64",
        "complex64",
        "float8_e4m3fn",
        "float8_e5m2",
        "float8_e8m0fnu",
        "float4_e2m1fn_x2",
    ),
]


def every_dtype():
    state = {name: every_bit_pattern(getattr(torch, name)) for name in SAFETENSORS_DTYPES}
    return state | {"é.0": torch.tensor(1.0), "empty": torch.ones(0, 3)}


def sharding(shape, *spec):
    devices = np.array(jax.devices("cpu")[: np.prod(shape)]).reshape(shape)
    return NamedSharding(Mesh(devices, ("x", "y")), P(*spec))


def torch_run():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def train(run, steps):
    for _ in range(steps):
        run["optimizer"].zero_grad()
        run["model"](torch.randn(5, 3)).square().sum().backward()
        run["optimizer"].step()
        run["schedule"].step()
    return {name: part.state_dict() for name, part in run.items()}


class Count(nnx.BatchStat):
    pass


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(2, 2, rngs=rngs), nnx.Linear(2, 2, rngs=rngs)])
        self.layers[1].kernel = self.layers[0].kernel
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.calls = Count(jnp.zeros(()), note=("a", 1))
        self.offset = nnx.data(jnp.full(2, float(seed)))

    def __call__(self, x):
        self.calls[...] += 1
        return self.dropout(self.layers[1](self.layers[0](x))) + self.offset


def training_state():
    base = torch.randn(4, 6, dtype=torch.complex64)
    real = torch.randn(4, 6).bfloat16()
    return {
        "model": torch.nn.BatchNorm1d(2).state_dict(),
        "views": [
            base,
            base.t(),
            base.conj(),
            base[1:, ::2],
            real[2],
            real[0].expand(3, 6),
            real[:0],
            real[1, 1],
        ],
        "numpy": [
            np.random.RandomState(0).get_state(),
            np.eye(2, 3, dtype=">f4").T,
            np.array(["é"]),
            np.ones(0),
        ],
        "values": [
            None,
            True,
            -(2**70),
            0.5,
            1j,
            "é",
            b"\xff",
            b"",
            bytearray(b"a"),
            range(3),
            np.float64(0.1),
        ],
        "containers": [
            {1},
            frozenset("a"),
            collections.Counter([3]),
            collections.deque([1], 2),
            {(0, 1): ()},
        ],
        "defaults": collections.defaultdict(list, a=[1]),
        "torch": [torch.Size([2]), torch.float16, torch.device("cuda", 1), pathlib.Path("a/b")],
        "args": [argparse.Namespace(rate=0.1), types.SimpleNamespace(name="x")],
    }
