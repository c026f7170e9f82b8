"""Failures of matrix factorizations."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import torch

from flaxbridge.base.failures import Check, Checks
from flaxbridge.ops.table import aten, decomposition, lowering

_REASONS = {
    "cholesky": "The factorization could not be completed because the input is not positive-definite "
    "(the leading minor of order {0} is not positive-definite).",
    "inv": "The diagonal element {0} is zero, the inversion could not be completed because the input matrix "
    "is singular.",
    "lstsq": "The least squares solution could not be computed because the input matrix does not have full "
    "rank (error code: {0}).",
    "solve": "The solver failed because the input matrix is singular.",
    "factor": "The pivot [{0},{0}] is zero, so solving with this factorization would divide by zero.",
}


def check_info(info: jax.Array, name: str, *, is_matrix: bool) -> Checks:
    """Fails at the first matrix whose LAPACK-style `info` is not zero."""
    if info.size:
        batch = (info != 0).argmax()
        reason = next((text for key, text in _REASONS.items() if key in name), "It failed with code {0}.")
        place = "" if is_matrix else "(Batch element {1}): "
        code = info.ravel()[batch]
        yield Check(code != 0, f"{name}: {place}{reason}", (code, batch), torch.linalg.LinAlgError)


@lowering(aten._linalg_check_errors.default, check=check_info, meta=lambda *args, **kwargs: None)
def check_errors(info: jax.Array, name: str, *, is_matrix: bool) -> None:
    """All the work is in the check."""


def _honour_check_errors(op: Any) -> None:
    @decomposition(op.default)
    def checked(*args: Any, check_errors: bool, **kwargs: Any) -> Any:
        if not check_errors:
            return NotImplemented
        results = op.default(*args, **kwargs)
        name = op.__name__.strip("_").replace("_", ".", 1)
        aten._linalg_check_errors(results[-1], name, is_matrix=args[0].dim() == 2)
        return results


for _op in (
    aten.linalg_cholesky_ex,
    aten.linalg_inv_ex,
    aten.linalg_ldl_factor_ex,
    aten.linalg_lu_factor_ex,
    aten._linalg_solve_ex,
):
    _honour_check_errors(_op)


def first_true(flags: jax.Array) -> jax.Array:
    """The position of the first True along the last axis, counted from 1; or 0 if there is none."""
    return jnp.argmax(jnp.concatenate([jnp.zeros((*flags.shape[:-1], 1), bool), flags], -1), -1)


def require_finite(a: jax.Array, *_: Any, **__: Any) -> Checks:
    message = "The algorithm failed to converge: the matrix has non-finite values."
    yield Check(~jnp.isfinite(a), message, error=torch.linalg.LinAlgError)
