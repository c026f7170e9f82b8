"""Operators that keep a name of their own in StableHLO, as a function that the program calls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax

from flaxbridge.base import trees
from flaxbridge.base.compat import jax_core
from flaxbridge.dispatch import calls, randomness
from flaxbridge.dispatch.environment import default_env
from flaxbridge.interop.transforms import compiler_options
from flaxbridge.tensor import checks
from flaxbridge.tensor.tensor import Tensor, array_of


def register_torch_composite(
    composite_name: str, impl: Callable[..., Any], *ops: Any, **jit_args: Any
) -> None:
    """Has the default environment run a torch function for `ops`, which StableHLO shows as `call @composite_name`.

    `jit_args` go to `jax.jit`. Whatever is not a tensor is static.

    Example:
        register_torch_composite("mylib.swish", lambda x: x * x.sigmoid(), torch.ops.mylib.swish)
    """
    if not ops:
        raise TypeError(
            f"The composite {composite_name!r} needs an operator to stand for, after its function."
        )
    options = compiler_options(jit_args)

    def override(*args: Any, **kwargs: Any) -> Any:
        if jax_core.current_trace() is None:
            return impl(*args, **kwargs)
        (tensors, spec), found = trees.flatten((args, kwargs), trees.is_tensor), []

        def named(*arrays: jax.Array) -> Any:
            with checks.collecting() as ledger, randomness.continued():
                positional, keywords = trees.unflatten(spec, map(Tensor.wrap, arrays))
                results, result_spec = trees.flatten(impl(*positional, **keywords), trees.is_tensor)
                found.append(result_spec)
                return list(map(array_of, results)), ledger.take()

        def call(*arrays: jax.Array) -> Any:
            results, outcome = jax.jit(named, **options)(*arrays)
            return checks.report(outcome, results)

        named.__name__ = named.__qualname__ = composite_name
        results = calls.call_ours(call, *tensors)
        return trees.unflatten(found[0], results)

    for op in ops:
        default_env().override_op_definition(op, override)


def register_jax_composite(composite_name: str, impl: Callable[..., Any], *ops: Any, **jit_args: Any) -> None:
    """`register_torch_composite` for a JAX function, which gets the operator's arguments with tensors as arrays."""
    register_torch_composite(composite_name, functools.partial(calls.call_jax, impl), *ops, **jit_args)
