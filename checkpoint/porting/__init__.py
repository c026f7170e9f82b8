"""Moves weights between native torch layers and native Linen or NNX layers."""

from flaxbridge.checkpoint.porting.comparison import compare_layers
from flaxbridge.checkpoint.porting.links import PortingError, PortingWarning
from flaxbridge.checkpoint.porting.transfer import port_to_flax, port_to_torch

__all__ = ["PortingError", "PortingWarning", "compare_layers", "port_to_flax", "port_to_torch"]
