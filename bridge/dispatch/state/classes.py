"""Which objects hold the user's data in their attributes, and which are a library's machinery."""

from __future__ import annotations

from flaxbridge.dispatch.state import lines

FLEX_ATTENTION = "torch.nn.attention.flex_attention"
# Their code reads the attributes of the user's subclasses too.
_RECORDS: tuple[str, ...] = ("types", "argparse", "collections", "configparser", "unittest.mock", "weakref")
_RECORDS += ("torch.optim", "torch.distributions", "torch.nn.utils", "torch.ao", FLEX_ATTENTION)
_RECORDS += ("absl.flags", "scipy.sparse")
# The objects of any other library count, unless they are among these.
_MACHINERY = (
    *("builtins", "typing", "typing_extensions", "abc", "enum", "dataclasses", "functools", "contextlib"),
    *("inspect", "importlib", "_frozen_importlib", "logging", "threading", "asyncio", "pathlib", "os"),
    *("flaxbridge", "torch", "functorch", "torchgen", "triton", "jax", "jaxlib", "optax", "chex"),
    *("sympy", "mpmath", "_pytest", "absl"),
    # They hold NumPy's generator, whether or not they draw.
    *(f"scipy.stats._{x}" for x in ("continuous_distns", "discrete_distns", "distn_infrastructure")),
    "scipy.stats._multivariate",
)
_DATA_OF_TORCH = (
    "torch.utils.data",
    "torch.quasirandom",
    "torch.amp.grad_scaler",
    "torch.cuda.amp.grad_scaler",
)
_WRITTEN_IN_PYTHON = 1 << 9


def _is_under(home: str, packages: tuple[str, ...]) -> bool:
    return any(home == x or home.startswith(f"{x}.") for x in packages)


def is_record(cls: type) -> bool:
    """Whether a library's code reads its attributes, so that all count and not only those that a line names."""
    homes = {str(base.__module__) for base in cls.__mro__} - {"collections.abc"}
    return any(home.startswith(_RECORDS) for home in homes) or is_librarys(cls)


def is_librarys(cls: type) -> bool:
    """Whether it is a library's own class for data, such as a dataset's."""
    home = str(cls.__module__)
    has_attributes = cls.__flags__ & _WRITTEN_IN_PYTHON and (cls.__dictoffset__ or hasattr(cls, "__slots__"))
    is_data = _is_under(home, _DATA_OF_TORCH) or not _is_under(home, _MACHINERY)
    return bool(has_attributes) and lines.is_library(home) and is_data and not home.startswith(_RECORDS)


def follows_attributes(cls: type) -> bool:
    if any(str(base.__module__).startswith("flax.") for base in cls.__mro__):
        return False
    return is_record(cls) or not lines.is_library(str(cls.__module__))
