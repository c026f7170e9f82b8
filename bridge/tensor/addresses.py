"""Host addresses for the libraries that write safetensors files.

They compare addresses to find tied weights, and read the bytes of what looks like a CPU tensor from its address.
So they get the address of a copy. Other code gets none, since its writes there would be lost.
"""

from __future__ import annotations

import math
import sys
import weakref
from typing import Any

import torch

from flaxbridge.base.compat import torch_modes

_READERS = (
    "accelerate.utils.",
    "huggingface_hub.serialization.",
    "safetensors.",
    "transformers.modeling_utils",
)


def caller_saves_files() -> bool:
    """Whether the method that asks was called by one of those libraries."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith(_READERS)


def memory_of(tensor: Any) -> torch.UntypedStorage:
    """Room for the tensor's whole storage, shared with its views for as long as a tensor that asked is alive."""
    storage = tensor._view.storage
    size = math.prod(storage.layout.shape) * storage.layout.dtype.itemsize
    if (memory := storage.host_memory and storage.host_memory()) is None or memory.nbytes() != size:
        memory = torch.UntypedStorage(size, device="cpu")
        storage.host_memory = weakref.ref(memory)
    tensor._host_memory = memory
    return memory


def of_copy(tensor: Any, values: torch.Tensor) -> int:
    """Writes the tensor's values to its place in that room, and gives their address."""
    shape, strides, offset, dtype = tensor._layout
    with torch_modes.plain_torch():
        place = torch.empty(0, dtype=dtype, device="cpu").set_(memory_of(tensor), offset, shape, strides)
        once = tuple(
            slice(None if stride else 1) for stride in strides
        )  # Torch refuses to write to an expansion.
        place[once].copy_(values[once])
        return place.data_ptr()
