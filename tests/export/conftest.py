import jax
import pytest


@pytest.fixture(autouse=True)
def _without_tf32():
    with jax.default_matmul_precision("highest"):
        yield
