"""What a module keeps for itself, and the layers whose insides matter."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

_C: Any = torch._C


@contextlib.contextmanager
def unoptimised(script: Any) -> Iterator[None]:
    """Runs a TorchScript function or method as it is written, and leaves no plan of that behind."""
    script._debug_flush_compilation_cache()
    try:
        with torch.jit.optimized_execution(False):
            yield
    finally:
        script._debug_flush_compilation_cache()


CAUSAL_MASK_DETECTOR = torch.nn.modules.transformer, "_detect_is_causal_mask"
BatchNormBase: Any = torch.nn.modules.batchnorm._BatchNorm
BATCH_NORM_FORWARD = BatchNormBase, "forward"
# What `to`, `float` and the like call, with a function that converts one tensor.
CONVERT = torch.nn.Module, "_apply"
# The forward pre-hooks that compute a weight, and ignore the input.
WEIGHT_HOOKS = prune.BasePruningMethod, SpectralNorm, WeightNorm
LEGACY_BACKWARD_HOOK = torch.nn.Module, "_get_backward_hooks"
SCRIPT_CALLS = (_C.ScriptFunction, "__call__"), (_C.ScriptMethod, "__call__")


def check_batch_norm_input(module: Any, x: torch.Tensor) -> None:
    module._check_input_dim(x)


def causal_bias_type() -> Any:
    """The class of `causal_lower_right` and its kin if it was imported, which takes seconds; else None."""
    return getattr(sys.modules.get("torch.nn.attention.bias"), "CausalBias", None)


# Runs the hooks and `forward` of its `self`.
CALL = torch.nn.Module._call_impl
# Set by `module.compile()`, and called in place of the hooks and `forward`.
COMPILED_CALL = "_compiled_call_impl"
SLOT_NAMES = "_parameters", "_buffers"


def module_slots(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


def child_slots(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


@contextlib.contextmanager
def with_child(module: torch.nn.Module, key: str, child: torch.nn.Module | None) -> Iterator[None]:
    """Swaps a child by way of a new dict, so that only this thread's view of the module changes."""
    namespace, children = vars(module), module._modules
    namespace["_modules"] = {**children, key: child}
    try:
        yield
    finally:
        namespace["_modules"] = children


# What torch keeps on every module for its own bookkeeping.
MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training"}
# Caches of the parameters, which RNNs rebuild whenever those are replaced.
DERIVED_ATTRIBUTES = frozenset({"_flat_weights", "_flat_weight_refs"})
NOT_ATTRIBUTES = MODULE_INTERNALS | DERIVED_ATTRIBUTES
# The dicts of a module's tensors, its children and the hooks around its calls.
STRUCTURE = (
    *SLOT_NAMES,
    "_modules",
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
)


def hook_slots(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    """The dicts of the hooks around a module's calls."""
    return (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )


def is_fully_sharded(module: torch.nn.Module) -> bool:
    """Whether FSDP frees the memory of its parameters between the forward and the backward pass."""
    return "_is_fsdp_managed_module" in vars(module)


def has_legacy_backward_hook(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks) and not module._is_full_backward_hook


def structure_of(module: torch.nn.Module) -> tuple[Any, ...]:
    """Changes when a module's children or the hooks around its calls do."""
    return *module._modules.values(), *(key for registry in hook_slots(module) for key in registry)


def global_hooks() -> list[dict[int, Any]]:
    """The dicts of the hooks around all modules' calls."""
    kinds = "forward_pre", "forward", "backward_pre", "backward"
    return [getattr(torch.nn.modules.module, f"_global_{kind}_hooks") for kind in kinds]
