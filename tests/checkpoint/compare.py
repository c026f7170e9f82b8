"""Bit-for-bit comparison of states, written without the package's own tree walking."""

import collections
import struct
from collections.abc import Mapping

import jax
import numpy as np
import torch
from flax import nnx


def bits(leaf):
    """Dtype, shape and bytes, whichever library holds them."""
    if isinstance(leaf, torch.Tensor):
        flat = torch.empty(leaf.numel(), dtype=leaf.dtype)
        flat.view(leaf.shape).copy_(leaf.detach().resolve_conj().resolve_neg().cpu())
        data = flat.view(torch.uint8).numpy().tobytes() if leaf.numel() else b""
        return str(leaf.dtype).removeprefix("torch."), tuple(leaf.shape), data
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return str(leaf.dtype), leaf.shape, np.asarray(jax.random.key_data(leaf)).tobytes()
    return str(leaf.dtype), leaf.shape, np.asarray(leaf).tobytes()


def fingerprint(value):
    """Equal only for states with the same classes, keys, order and bits."""
    name = type(value).__name__
    if isinstance(value, nnx.Variable):
        return name, value.get_metadata(), fingerprint(value.get_raw_value())
    if isinstance(value, torch.Tensor | jax.Array):
        return "array", bits(value)
    if isinstance(value, np.ndarray | np.generic):
        return "array" if isinstance(value, np.ndarray) else name, bits(value)
    if isinstance(value, Mapping):
        extra = (
            fingerprint(getattr(value, "_metadata", None)) if type(value) is collections.OrderedDict else None
        )
        return name, extra, [(fingerprint(key), fingerprint(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return name, getattr(value, "_fields", None), [fingerprint(item) for item in value]
    if isinstance(value, float | complex):
        return name, struct.pack("dd", value.real, value.imag)
    return name, value


def assert_same(loaded, saved):
    assert fingerprint(loaded) == fingerprint(saved)


def flip(file, position, bit=0):
    with file.open("r+b") as stream:
        stream.seek(position)
        byte = stream.read(1)[0]
        stream.seek(position)
        stream.write(bytes([byte ^ 1 << bit]))
