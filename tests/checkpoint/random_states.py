"""Seeded states with awkward keys, values, arrays and containers."""

import collections
import pathlib
import struct
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch


class Pair(NamedTuple):
    left: object
    right: object


KEYS = [
    *(
        "a",
        "b",
        "a.b",
        "a.b.c",
        "a.",
        ".",
        "",
        "x[1]",
        "x_1_",
        "é/\\",
        "a/0",
        "0",
        "1",
        "a.0",
        "a~2",
        "..",
        " ",
    ),
    *("'", '"', "\n", "\0", "type", "_METADATA", "😀", "k" * 300, "k" * 301, "." * 150),
    *(0, 1, -1, 2**70, None, 1.5, b"a", (1, "a"), (), frozenset({1}), np.int64(7), False),
]


VALUES = [
    *(None, True, False, 0, -1, 2**53, 2**70, -(2**70), 7**6000, 0.1, -0.0, 1.0, 5e-324),
    *(float("inf"), float("-inf"), float("nan"), struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0]),
    *(1 + 2j, complex("nan-0j"), "", 'é\\"[{', "\ud83d\ude00", "\\", b"", b"\0\xff", bytearray(b"x")),
    *(range(1, 2**70, 3), pathlib.Path("a/b"), {1, "a", (2, 3)}, frozenset(), torch.Size([2, 3])),
    *(torch.bfloat16, torch.device("cuda", 1), np.dtype("float16"), np.float64(0.1), np.float32("nan")),
    *(np.uint64(2**64 - 1), np.True_, np.str_("é"), np.str_(""), np.datetime64("2020-01-02")),
    np.dtype(jnp.bfloat16).type(1.5),
]


DTYPES = [
    "bool",
    "uint8",
    "int16",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
]


def random_array(rng):
    dtype = np.dtype(getattr(jnp, rng.choice(DTYPES)))
    shape = [rng.choice([0, 1, 2, 2, 3, 3, 20]) for _ in range(rng.randrange(4))]
    data = np.frombuffer(rng.randbytes(int(np.prod(shape)) * dtype.itemsize), np.uint8)
    data = data & 1 if dtype.kind == "b" else data.copy()
    library = rng.choice(["numpy", "torch", "jax"])
    if library == "torch" and data.size:
        tensor = torch.frombuffer(data, dtype=getattr(torch, dtype.name)).reshape(shape)
        return tensor.permute(rng.sample(range(len(shape)), len(shape)))
    array = data.view(dtype).reshape(shape)
    return jax.device_put(array) if library == "jax" and dtype.itemsize < 8 else array.T


def random_state(rng, depth, arrays):
    if depth == 0 or rng.random() < 0.1:
        if rng.random() < 0.3:
            return rng.choice(VALUES)
        arrays.append(rng.choice(arrays) if arrays and rng.random() < 0.2 else random_array(rng))
        return arrays[-1]
    kind = rng.choice([dict, dict, collections.OrderedDict, list, tuple, Pair, collections.deque])
    children = [random_state(rng, depth - 1, arrays) for _ in range(2 if kind is Pair else rng.randrange(6))]
    if issubclass(kind, dict):
        return kind(zip(rng.sample(KEYS, len(children)), children, strict=True))
    return Pair(*children) if kind is Pair else kind(children)
