"""What the debug switches of `env.config` do around one operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from flaxbridge import compat_torch
from flaxbridge.runtime import errors, signatures
from flaxbridge.runtime.context import context
from flaxbridge.runtime.signatures import Args, Kwargs
from flaxbridge.runtime.tensor import Tensor, to_host

_CROSSINGS = ("_to_copy", "copy_")


def watch(run: Callable[[Any, Args, Kwargs], Any], op: Any, args: Args, kwargs: Kwargs) -> Any:
    config, name = context.environment.config, compat_torch.schema(op).name
    if config.debug_print_each_op_operands:
        print(op, *signatures.substitute(args, kwargs, torch.Tensor, lambda t: f"{t.dtype}{list(t.shape)}"))
    elif config.debug_print_each_op:
        print(op)
    if context.tracing():
        return run(op, args, kwargs)
    if name not in _CROSSINGS:
        _check_not_mixed(op, list(signatures.tensors_in(args, kwargs)))
    unpredictable = torch.Tag.nondeterministic_seeded in op.tags or "empty" in name or name == "resize_"
    if not config.debug_accuracy_for_each_op or unpredictable:
        return run(op, args, kwargs)
    plain_args, plain_kwargs = signatures.substitute(args, kwargs, torch.Tensor, _host_copy)
    result = run(op, args, kwargs)
    if op.namespace == "aten" and not name.startswith("as_strided"):
        _compare(op, result, plain_args, plain_kwargs)
    return result


def _check_not_mixed(op: Any, tensors: list[torch.Tensor]) -> None:
    config = context.environment.config
    for tensor in tensors:
        refused = (
            config.debug_mixed_tensor if tensor.dim() else not config.allow_mixed_math_with_scalar_tensor
        )
        if refused and not isinstance(tensor, Tensor) and any(isinstance(t, Tensor) for t in tensors):
            raise RuntimeError(
                f"{op} mixes tensors on the jax device with one of shape {tuple(tensor.shape)} on "
                f'{tensor.device}{errors.users_line()}\nMove it with .to("jax"), or allow it in env.config.'
            )


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    with compat_torch.plain_torch():
        return to_host(tensor) if isinstance(tensor, Tensor) else tensor.detach().clone()


def _compare(op: Any, result: Any, args: Args, kwargs: Kwargs) -> None:
    with compat_torch.plain_torch():
        expected = op(*args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
        pairs = zip(
            signatures.tensors_in((result,), {}), signatures.tensors_in((expected,), {}), strict=False
        )
        for got, wanted in pairs:
            half = wanted.dtype in (torch.bfloat16, torch.float16)
            torch.testing.assert_close(
                _host_copy(got),
                wanted,
                rtol=2e-2 if half else 1e-4,
                atol=2e-2 if half else 1e-4,
                equal_nan=True,
                msg=lambda detail: f"{op} differs from plain torch{errors.users_line()}\n{detail}",
            )
