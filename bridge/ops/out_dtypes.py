"""The operators whose `out=` must have the result's very dtype. The others take any that it can be cast to.

Torch has no rule for this, and its meta kernels accept half of what its CPU kernels refuse.
"""

from __future__ import annotations

from typing import Any

import torch

_EXACT = """
    abs ceil conj_physical floor frac frexp heaviside isneginf isposinf nan_to_num neg round sgn sign signbit
    trunc complex polar where gelu hardshrink log_sigmoid_forward softplus softshrink
    amax amin aminmax argmax argmin max.dim_max min.dim_min cummax cummin logcumsumexp renorm
    kthvalue mode sort topk bucketize searchsorted isin histc histogram multinomial nonzero
    gather index_add index_copy index_reduce index_select masked_select take
    scatter scatter_add scatter_reduce slice_scatter diag_embed tril triu
    addbmm addmm addmv baddbmm bmm dot linear mm mv vdot
    softmax _softmax log_softmax _log_softmax avg_pool2d avg_pool3d native_batch_norm _native_batch_norm_legit
    _linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex _linalg_svd linalg_cholesky_ex linalg_cross
    linalg_inv_ex linalg_ldl_factor_ex linalg_ldl_solve linalg_lu linalg_lu_factor_ex linalg_lu_solve linalg_qr
    linalg_polar linalg_solve_triangular linalg_vector_norm lu_unpack ormqr triangular_solve
"""
_NAMES = frozenset(f"aten.{name}" for name in _EXACT.split())


def must_match(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dtype: torch.dtype) -> bool:
    """Whether this call raises, rather than cast its result into an `out` of another `dtype`."""
    packet = str(op.overloadpacket)
    if op.namespace != "aten" or (packet == "aten.abs" and args[0].is_complex()):
        return False
    if packet in ("aten.all", "aten.any"):
        return dtype not in (torch.bool, torch.uint8)
    named_another = kwargs.get("dtype") not in (None, dtype)
    return named_another or packet.endswith("_copy") or packet in _NAMES or str(op) in _NAMES
