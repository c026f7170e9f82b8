"""Every tensor of a module by name, those that it never registered included."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from flaxbridge.base.compat import torch_modules
from flaxbridge.interop.jittable import unwrapped

Tensors = dict[str, torch.Tensor]


def extract_all_buffers(m: torch.nn.Module) -> tuple[Tensors, Tensors]:
    """The trainable parameters, and all other tensors: buffers, frozen parameters and plain attributes.

    Unlike `JittableModule.params`, it lists a tied tensor under each of its names.
    """
    params: Tensors = {}
    buffers: Tensors = {}
    for prefix, owner in unwrapped(m).named_modules(remove_duplicate=False):
        for held in (*torch_modules.module_slots(owner), vars(owner)):
            for name, x in held.items():
                if isinstance(x, torch.Tensor):
                    group = params if isinstance(x, torch.nn.Parameter) and x.requires_grad else buffers
                    group[f"{prefix}.{name}" if prefix else name] = x
    return params, buffers


def set_all_buffers(
    m: torch.nn.Module, params: Mapping[str, torch.Tensor], buffers: Mapping[str, torch.Tensor]
) -> None:
    """Has the module hold these tensors, under the names of `extract_all_buffers`. The others stay."""
    trainable, others = extract_all_buffers(m)
    given, held, made = {**params, **buffers}, trainable | others, dict[int, torch.Tensor]()
    if unknown := sorted(given.keys() - held.keys()):
        raise ValueError(f"This {type(m).__name__} has no tensor named {', '.join(unknown)}.")
    for name, x in given.items():
        if isinstance(held[name], torch.nn.Parameter) and not isinstance(x, torch.nn.Parameter):
            x = made.setdefault(id(x), torch.nn.Parameter(x, name in params))  # Once, so that ties hold.
        prefix, _, key = name.rpartition(".")
        setattr(unwrapped(m).get_submodule(prefix), key, x)
