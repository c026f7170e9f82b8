"""Named composites, under the name that torchax programs import them by."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flaxbridge.interop.composites import register_jax_composite, register_torch_composite

__all__ = ["register_jax_composite", "register_torch_composite"]


def __getattr__(name: str) -> Any:
    # They need the dispatcher, which imports this package.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from flaxbridge.interop import composites

    return getattr(composites, name)
