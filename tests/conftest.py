import os
import zlib

# Tests compile thousands of tiny programs, so compile time is all that counts. Four host devices make meshes.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0"
    " --xla_cpu_parallel_codegen_split_count=1 --xla_gpu_autotune_level=0",
)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest
import torch

from tests.conformance.known_failures import ON_GPU, ON_OLD_JAX
from tests.small_modules import tied_pair


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The quick suite takes a sampled test's first case, and a fifth of the others."""
    seen = set()
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("gpu"):
            if item.function in seen and zlib.crc32(item.name.encode()) % 5:
                item.add_marker(pytest.mark.slow)
            seen.add(item.function)


def pytest_runtest_setup(item):
    if item.name in ON_GPU and jax.default_backend() == "gpu":
        item.add_marker(pytest.mark.xfail(reason=ON_GPU[item.name], strict=True))
    if item.name in ON_OLD_JAX and jax.__version_info__ < (0, 10, 2):
        item.add_marker(pytest.mark.xfail(reason=ON_OLD_JAX[item.name], raises=ImportError, strict=True))
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() and jax.default_backend() == "gpu"):
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded_default_mode():
    torch.manual_seed(0)
    yield
    jax.config.update("jax_enable_x64", False)
    jax.config.update("jax_default_matmul_precision", None)


@pytest.fixture
def env():
    """The default environment, entered."""
    import flaxbridge as fb

    with fb.default_env() as entered:
        yield entered


@pytest.fixture
def accuracy_mode():
    import flaxbridge as fb

    fb.enable_accuracy_mode()


@pytest.fixture
def tied_model():
    return tied_pair()


@pytest.fixture
def full_precision():
    """Flax's products on a GPU are TF32 by default, and torch's are not."""
    jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture
def unchecked():
    """Compiled code runs on after a bad value, as it does on an accelerator until the failure is read."""
    import flaxbridge as fb

    fb.default_env().config.check_traced_values = False
    yield
    fb.default_env().config.check_traced_values = True
