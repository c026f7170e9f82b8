"""`jax.jit` under `torch.use_deterministic_algorithms`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import torch

from flaxbridge.base.compat import jax_core


def jit(fn: Callable[..., Any], compiler_options: Any = None, **options: Any) -> Callable[..., Any]:
    """Where torch asks for it, the program avoids the GPU's atomic sums, whose order changes between runs."""

    @functools.cache
    def jitted(inner: bool, deterministic: bool) -> Any:
        chosen = {"xla_gpu_deterministic_ops": True} if deterministic else {}
        # JAX takes compiler options from the outermost program only.
        return jax.jit(fn, compiler_options=None if inner else chosen | (compiler_options or {}), **options)

    @functools.wraps(fn, ("__name__",), ())
    def call(*args: Any) -> Any:
        return jitted(jax_core.current_trace() is not None, torch.are_deterministic_algorithms_enabled())(
            *args
        )

    return call
