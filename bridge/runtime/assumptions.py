"""Validation of traced values, as `torch.distributions` and `torch._check_tensor_all` do it.

Python goes on as if the condition held, and the compiled program raises if it does not.
"""

from __future__ import annotations

from typing import Any

import jax
import torch

from flaxbridge import compat_torch
from flaxbridge.runtime import errors, values
from flaxbridge.runtime.signatures import Args, Kwargs
from flaxbridge.runtime.tensor import Tensor, value_of


def is_all_true(func: Any, args: Args, kwargs: Kwargs) -> Any:
    with compat_torch.no_subclass_functions():
        result = func(*args, **kwargs)
    if not (isinstance(result, Tensor) and values.is_unknown(holds := value_of(result))):
        return result
    message = f"A check of a tensor's values failed in a compiled program{errors.users_line()}"

    def verify(value: Any) -> None:
        if not value:  # Under vmap both branches run.
            raise ValueError(message)

    jax.lax.cond(holds, lambda: None, lambda: jax.debug.callback(verify, holds))
    return torch.ones_like(result)
