"""Training torch models with optax, on one device or over a mesh."""

from flaxbridge.base import versions
from flaxbridge.train.batches import prefetch
from flaxbridge.train.buckets import pad_to_buckets
from flaxbridge.train.optimizer import OptaxOptimizer
from flaxbridge.train.scanned import ScannedModule
from flaxbridge.train.sharding import shard_module
from flaxbridge.train.step import make_train_step

versions.require("optax")

__all__ = ["OptaxOptimizer", "ScannedModule", "make_train_step", "pad_to_buckets", "prefetch", "shard_module"]
