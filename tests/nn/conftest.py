import jax
import pytest


@pytest.fixture
def full_precision():
    """Flax's products on a GPU are TF32 by default, and torch's are not."""
    jax.config.update("jax_default_matmul_precision", "highest")
