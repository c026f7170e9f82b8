"""Patterns that XLA does not improve by itself: in a traced program, and in its backward pass."""
