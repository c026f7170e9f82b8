"""`FlaxNNModule` under the name that torchax programs import it by."""

from flaxbridge.nn import FlaxNNModule

__all__ = ["FlaxNNModule"]
