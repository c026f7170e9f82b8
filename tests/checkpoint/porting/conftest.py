import warnings

import jax
import pytest

from flaxbridge.checkpoint import PortingWarning


@pytest.fixture(autouse=True)
def _exact_and_without_unexpected_reports():
    with jax.default_matmul_precision("highest"), warnings.catch_warnings():
        warnings.simplefilter("error", PortingWarning)
        yield
