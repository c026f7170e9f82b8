"""`torch.export` programs as JAX functions, as StableHLO, and as files that run without torch."""

from typing import TYPE_CHECKING, Any

from flaxbridge.export.conversion import exported_program_to_jax, exported_program_to_stablehlo, extract_avals
from flaxbridge.export.interpreter import ExportError

if TYPE_CHECKING:
    from flaxbridge.checkpoint.exports import save

__all__ = ["ExportError", "exported_program_to_jax", "exported_program_to_stablehlo", "extract_avals", "save"]


def __getattr__(name: str) -> Any:
    # It writes a checkpoint, so it lives in that layer, above this one, and Orbax loads only for its users.
    if name != "save":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from flaxbridge.checkpoint.exports import save

    return save
