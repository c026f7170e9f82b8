"""What the tests of the kernels other than attention share."""

import jax
import numpy as np
import pytest

# For the `kernel` fixture.
KERNELS = ["reference", "blockwise", "triton_on_cpu", pytest.param("triton", marks=pytest.mark.gpu)]


def normal(*shape, dtype="float32", seed=0):
    return jax.numpy.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def assert_near(actual, expected, bound=2e-6):
    """Each array's distance from the expected one, relative to that one's size."""
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, e = np.asarray(a, np.float64), np.asarray(e, np.float64)
        assert a.shape == e.shape
        assert np.linalg.norm(a - e) <= bound * np.linalg.norm(e)
