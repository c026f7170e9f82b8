"""The bridge between PyTorch and JAX/Flax."""
