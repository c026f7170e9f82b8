"""The entries of torch's `op_db`, and their samples as calls that can be made on any device."""

import dataclasses
import random
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.utils._pytree as pytree
from torch.testing._internal import common_methods_invocations as database

# Importing torch's test library freezes `torch.backends` for the whole process.
vars(torch.backends)["__allow_nonbracketed_mutation_flag"] = True
# The checks do their own seeding, and need more than one draw from an operator.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

ENTRIES = {entry.full_name: entry for entry in database.op_db}

# These claim dtypes on the CPU, but torch runs none of their samples there.
NEED_CUDA = ("jiterator_", "torch._scaled_mm")
_READS_STORAGE = ("as_strided", "as_strided_copy", "as_strided_scatter")
_NEEDS_NO_DEVICE = ("broadcast_shapes",)


@dataclasses.dataclass
class Call:
    """One sample. `tensors` are its inputs; `arguments` puts any copies of them back in their places."""

    number: int
    tensors: list[torch.Tensor]
    arguments: Callable[[list[torch.Tensor], str], tuple[tuple, dict]]
    before_gradient: Callable[[Any], Any]

    def copies(self, device, requires_grad=False):
        copies = [tensor.detach().clone().to(device) for tensor in self.tensors]
        for copy, tensor in zip(copies, self.tensors, strict=True):
            copy.requires_grad_(requires_grad and tensor.requires_grad)
        return copies

    def run(self, fn, tensors, device, **extra):
        args, kwargs = self.arguments(tensors, device)
        return fn(*args, **kwargs, **extra)

    def __str__(self):
        def brief(x):
            return f"{str(x.dtype)[6:]}{list(x.shape)}" if isinstance(x, torch.Tensor) else x

        args, kwargs = pytree.tree_map(brief, self.arguments(self.tensors, "cpu"))
        words = [*map(str, args), *(f"{name}={value}" for name, value in kwargs.items())]
        return f"#{self.number} ({', '.join(words)})".replace("'", "")


def seed_everything(name):
    seed = zlib.crc32(name.encode())
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def calls(entry, dtype, requires_grad=False, limit=None):
    """The entry's samples, or a seeded choice of `limit` of them."""
    seed_everything(entry.full_name)
    samples = list(enumerate(entry.sample_inputs_func(entry, "cpu", dtype, requires_grad)))
    if limit is not None and len(samples) > limit:
        samples = sorted(random.Random(entry.full_name).sample(samples, limit), key=lambda pair: pair[0])
    return [to_call(entry, number, sample) for number, sample in samples]


def to_call(entry, number, sample):
    args, kwargs = _without_hidden_draws(entry, [sample.input, *sample.args], dict(sample.kwargs))
    leaves, structure = pytree.tree_flatten(
        (tuple(args), kwargs), is_leaf=lambda x: isinstance(x, torch.Size)
    )
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    if entry.name == "tensor_split":
        # Torch wants the split points on the CPU, whatever the device of the input.
        places = places[:1]
    keeps_storage = entry.name in _READS_STORAGE
    tensors = [_whole_storage(leaves[i]) if keeps_storage else leaves[i] for i in places]

    def arguments(given, device):
        filled = [device if _is_cpu(leaf) else leaf for leaf in leaves]
        for i, tensor in zip(places, given, strict=True):
            like = leaves[i]
            filled[i] = (
                tensor.as_strided(like.shape, like.stride(), like.storage_offset())
                if keeps_storage
                else tensor
            )
        args, kwargs = pytree.tree_unflatten(filled, structure)
        if entry.is_factory_function or not (
            places or entry.name in _NEEDS_NO_DEVICE or any(map(_is_cpu, leaves))
        ):
            kwargs["device"] = device
        return args, kwargs

    return Call(number, tensors, arguments, sample.output_process_fn_grad)


def _is_cpu(leaf):
    return isinstance(leaf, str | torch.device) and str(leaf) == "cpu"


def _whole_storage(tensor):
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.detach().as_strided((length,), (1,), 0).requires_grad_(tensor.requires_grad)


def _without_hidden_draws(entry, args, kwargs):
    """A draw deep inside an operator would leave nothing to compare."""
    if entry.name == "nn.functional.scaled_dot_product_attention":
        kwargs["dropout_p"] = 0.0
    elif entry.name == "nn.functional.multi_head_attention_forward":
        args[10] = 0.0
    elif entry.name == "svd_lowrank" and kwargs.get("M") is not None:
        # Subtracting M raises the rank above q, and a truncated result depends on the random sketch.
        kwargs["q"] = min(kwargs["M"].shape[-2:])
    elif entry.name.startswith("nn.functional.fractional_max_pool"):
        x, rank = args[0], int(entry.name[-2])
        batch = len(x) if x.ndim == rank + 2 else 1
        kwargs.setdefault("_random_samples", torch.rand(batch, x.shape[-rank - 1], rank, dtype=x.dtype))
    return args, kwargs
