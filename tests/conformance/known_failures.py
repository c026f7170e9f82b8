"""Every `op_db` entry that is known to fail, with the reason. Each line is a strict xfail."""

from typing import NamedTuple

VALUES = "eager jit variants"
GRADIENTS = "backward jax_grad"
TRACED = "jit jax_grad"
EVERY_CHECK = f"{VALUES} {GRADIENTS}"
VALUE_SHAPED = "The result's shape depends on values, which a trace does not know."


class Known(NamedTuple):
    """`names`, `checks`, `dtypes` and `modes` are lists of words. With no dtypes, it holds for all.

    Pytest runs each name with the first check, dtype and mode, so those must fail.
    """

    names: str
    checks: str
    reason: str
    dtypes: str = ""
    modes: str = "accuracy default"
    status: str = "raises"


KNOWN = [
    Known("item equal allclose", "jit", "The result is a Python value."),
    Known("nonzero argwhere unique unique_consecutive masked_select repeat_interleave", TRACED, VALUE_SHAPED),
    Known("bincount", TRACED, VALUE_SHAPED, dtypes="int64"),
]


def find(key):
    for known in KNOWN:
        fields = (known.names, known.dtypes or key.dtype, known.modes, known.checks)
        if all(word in field.split() for word, field in zip(key, fields, strict=True)):
            return known
    return None
