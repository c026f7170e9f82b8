"""Padding packed sequences. Packing them is in `segments`.

Torch's own kernels and gradients for both read the lengths straight from memory, so both run above autograd.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from flaxbridge.ops.table import above_autograd, aten, decomposition

above_autograd(aten._pack_padded_sequence, aten._pad_packed_sequence)


@decomposition(aten._pad_packed_sequence)
def pad(data: Tensor, batch_sizes: Any, batch_first: bool, value: Any, steps: int) -> tuple[Tensor, Tensor]:
    sizes = np.array(batch_sizes.tolist())
    if 0 < steps < len(sizes):
        raise RuntimeError(f"Expected total_length to be at least the longest length {len(sizes)}: {steps}")
    steps, batch = max(steps, len(sizes)), int(sizes[0])
    running = np.arange(batch) < sizes[:, None]
    rows = torch.tensor(np.flatnonzero(running), device=data.device)
    padded = data.new_full((steps * batch, *data.shape[1:]), value).index_copy(0, rows, data)
    padded = padded.unflatten(0, (steps, batch))
    return padded.transpose(0, 1) if batch_first else padded, torch.tensor(running.sum(0))
