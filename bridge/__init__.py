"""The bridge between PyTorch and JAX/Flax.

Names load when they are first used, so that `flaxbridge.kernels` needs no torch, and Flax and Orbax load
only for those who use them.
"""

import importlib
from typing import TYPE_CHECKING, Any

from flaxbridge.base import moved, versions

if TYPE_CHECKING:
    from flaxbridge import (
        amp,
        checkpoint,
        config,
        export,
        flax,
        interop,
        kernels,
        nn,
        ops,
        tensor,
        train,
        util,
    )
    from flaxbridge.base.errors import MissingOperatorError, StateError, TracedValueError
    from flaxbridge.checkpoint import load_checkpoint, save_checkpoint
    from flaxbridge.compilation import CompileOptions, compile, explain
    from flaxbridge.crossings import to_jax, to_torch
    from flaxbridge.dispatch.environment import (
        Environment,
        default_env,
        disable_globally,
        disable_temporarily,
        enable_accuracy_mode,
        enable_globally,
        enable_performance_mode,
        jax_device,
    )
    from flaxbridge.generation import generate
    from flaxbridge.interop import JittableModule, extract_jax
    from flaxbridge.nn import FlaxNNModule
    from flaxbridge.tensor.tensor import Tensor
    from flaxbridge.verification import verify

moved.install()

__version__ = "0.1.0"
VERSION = __version__
__all__ = [
    "VERSION",
    "CompileOptions",
    "Environment",
    "FlaxNNModule",
    "JittableModule",
    "MissingOperatorError",
    "StateError",
    "Tensor",
    "TracedValueError",
    "amp",
    "checkpoint",
    "compile",
    "config",
    "default_env",
    "disable_globally",
    "disable_temporarily",
    "enable_accuracy_mode",
    "enable_globally",
    "enable_performance_mode",
    "explain",
    "export",
    "extract_jax",
    "flax",
    "generate",
    "interop",
    "jax_device",
    "kernels",
    "load_checkpoint",
    "nn",
    "ops",
    "save_checkpoint",
    "tensor",
    "to_jax",
    "to_torch",
    "train",
    "util",
    "verify",
]

_SUBMODULES = (
    "amp",
    "checkpoint",
    "config",
    "export",
    "flax",
    "interop",
    "kernels",
    "nn",
    "ops",
    "tensor",
    "train",
    "util",
)
_HOMES = {
    "checkpoint": ("load_checkpoint", "save_checkpoint"),
    "compilation": ("CompileOptions", "compile", "explain"),
    "crossings": ("to_jax", "to_torch"),
    "generation": ("generate",),
    "interop": ("JittableModule", "extract_jax"),
    "nn": ("FlaxNNModule",),
    "base.errors": ("MissingOperatorError", "StateError", "TracedValueError"),
    "tensor": ("Tensor",),
    "verification": ("verify",),
}
# The counterparts of top-level names, which people look for beside them.
_ELSEWHERE = {"checkpoint": ("port_to_flax", "port_to_torch"), "nn": ("TorchToLinen", "TorchToNNX")}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        hints = [f". Use {__name__}.{home}.{name}" for home, names in _ELSEWHERE.items() if name in names]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{''.join(hints)}")
    versions.require("jax")
    if name != "kernels":
        versions.require("torch")
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    home = next((home for home, names in _HOMES.items() if name in names), "dispatch.environment")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
