"""Saves and loads torch and Flax training state exactly, as Orbax checkpoints."""

from flaxbridge.checkpoint.background import PendingSave
from flaxbridge.checkpoint.errors import CheckpointError
from flaxbridge.checkpoint.loading import load_checkpoint
from flaxbridge.checkpoint.saving import save_checkpoint
from flaxbridge.checkpoint.state_dicts import pytree_to_state_dict, state_dict_to_pytree

__all__ = [
    "CheckpointError",
    "PendingSave",
    "load_checkpoint",
    "pytree_to_state_dict",
    "save_checkpoint",
    "state_dict_to_pytree",
]
