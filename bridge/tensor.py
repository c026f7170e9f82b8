"""The names that torchax programs import from `tensor`."""

from flaxbridge.runtime.environment import Environment
from flaxbridge.runtime.errors import MissingOperatorError as OperatorNotFound
from flaxbridge.runtime.tensor import Tensor

__all__ = ["Environment", "OperatorNotFound", "Tensor"]
