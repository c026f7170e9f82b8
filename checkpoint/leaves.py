"""Tensors and arrays on their way into a checkpoint: what they are, which are tied, and their bytes."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
import torch

from flaxbridge import arrays, compat_torch
from flaxbridge.checkpoint import element_types, records
from flaxbridge.runtime.tensor import Tensor


@dataclasses.dataclass(frozen=True)
class Traits:
    """What a leaf is beyond its elements. A random key's elements are its key data."""

    origin: str
    parameter: bool = False
    requires_grad: bool = False
    weak_type: bool = False
    key_impl: str | None = None


def is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | jax.Array | np.ndarray)


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct) and jax.dtypes.issubdtype(
        value.dtype, jax.dtypes.prng_key
    )


def traits_of(leaf: Any) -> Traits:
    if isinstance(leaf, torch.Tensor):
        return Traits("torch", isinstance(leaf, torch.nn.Parameter), leaf.requires_grad)
    if isinstance(leaf, np.ndarray):
        return Traits("numpy")
    if is_key(leaf):
        impl = jax.random.key_impl(leaf)
        if not isinstance(impl, str):
            raise TypeError("The key's generator is not one of JAX's own. Save jax.random.key_data(key).")
        return Traits("jax", key_impl=impl)
    return Traits("jax", weak_type=leaf.weak_type)


def check_savable(leaf: Any) -> None:
    if isinstance(leaf.jax() if isinstance(leaf, Tensor) else leaf, jax.core.Tracer):
        raise TypeError("A traced value can't be saved. Call save_checkpoint outside jax.jit and jax.grad.")
    if isinstance(leaf, np.ma.MaskedArray):
        raise TypeError("A masked array would lose its mask. Save its data and its mask as two arrays.")
    if not isinstance(leaf, torch.Tensor) or isinstance(leaf, Tensor):
        return
    if leaf.is_meta or torch.nn.parameter.is_lazy(leaf):
        raise TypeError("A meta or uninitialized tensor has no values to save. Initialize the module first.")
    if leaf.layout != torch.strided or leaf.is_nested or leaf.is_quantized:
        raise TypeError("Only dense tensors can be saved. Call to_dense(), unbind() or dequantize() first.")
    if type(leaf).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"A {type(leaf).__name__} can't be saved. Make it a plain tensor (a DTensor by full_tensor())."
        )


def tie_key(leaf: Any) -> Hashable:
    """Equal for leaves that are the same view of the same memory, for as long as both are alive."""
    if isinstance(leaf, Tensor):
        return "bridge", leaf.alias_key()
    if isinstance(leaf, torch.Tensor):
        with compat_torch.plain_torch():
            if leaf.layout == torch.strided and leaf.numel() and leaf.data_ptr():
                view = leaf.shape, leaf.stride(), leaf.dtype, leaf.is_conj(), leaf.is_neg()
                return leaf.device, leaf.data_ptr(), view
    if isinstance(leaf, np.ndarray) and leaf.size:
        return leaf.ctypes.data, leaf.shape, leaf.strides, leaf.dtype
    return id(leaf)


def to_host(leaf: Any, *, private: bool) -> tuple[records.Record, np.ndarray]:
    """The leaf's record, as yet with no place, and the row-major array to store.

    With `private`, no later write to the leaf, nor its donation to a jitted function, reaches that array.
    """
    if isinstance(leaf, torch.Tensor) and not isinstance(leaf, Tensor):
        name, shape = element_types.name_of(leaf.dtype), tuple(leaf.shape)
        host = _tensor_to_host(leaf, private)
    else:
        host = _array_to_host(leaf, private)
        name, shape = element_types.name_of(host.dtype), host.shape
    record = records.Record(name, shape, name not in element_types.ORBAX_TYPES, None)
    if name == "bool" and host.view(np.uint8).max(initial=0) > 1:
        # Storage turns any other true byte into 1, which would then fail its checksum.
        host = np.asarray(host.view(np.uint8) != 0)
    return record, records.as_bytes(host).view(record.stored_dtype).reshape(record.stored_shape)


def _array_to_host(leaf: Any, private: bool) -> np.ndarray:
    dtype = None
    if isinstance(leaf, Tensor):
        # With x64 off, a 64-bit tensor's array has only 32.
        leaf, dtype = leaf.jax(), element_types.numpy_type(element_types.name_of(leaf.dtype))
    elif is_key(leaf):
        leaf = jax.random.key_data(leaf)
    host = np.asarray(leaf)
    on_accelerator = isinstance(leaf, jax.Array) and all(d.platform != "cpu" for d in leaf.devices())
    return np.array(host, dtype, order="C", copy=True if private and not on_accelerator else None)


def _tensor_to_host(tensor: torch.Tensor, private: bool) -> np.ndarray:
    with compat_torch.plain_torch():
        tensor = tensor.detach().resolve_conj().resolve_neg()
        if element_types.name_of(tensor.dtype) not in element_types.ORBAX_TYPES:
            # Torch can't even copy some of these types, and JAX has no name for them.
            tensor = tensor.view(getattr(torch, f"int{8 * tensor.dtype.itemsize}"))
        host = tensor.to("cpu", copy=private, memory_format=torch.contiguous_format).contiguous()
        return arrays.to_numpy(host)
