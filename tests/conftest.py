import collections
import gc
import importlib.metadata
import math
import os
import shlex
import zlib

# Tests compile thousands of tiny programs, so compile time is all that counts. Four host devices make meshes.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0 --xla_gpu_autotune_level=0"
    " --xla_cpu_parallel_codegen_split_count=1 --xla_llvm_disable_expensive_passes=true"
    # The older emitters take a third of the time. Jaxlib 0.10.0's round float8 twice, and 0.12 aborts on the flag.
    + " --xla_cpu_use_fusion_emitters=false"
    * (importlib.metadata.version("jaxlib") == "0.10.2"),
)
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Torch's threads would spin between tiny operators, on the core that another worker needs.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import jax
import pytest
import torch

from tests.conformance import shares
from tests.conformance.known_failures import ON_GPU, ON_OLD_JAX
from tests.small_modules import tied_pair


def pytest_addoption(parser):
    parser.addoption(
        "--shard", default="1/1", metavar="I/N", help="run the I-th of N parts of the tests, from 1"
    )


def pytest_configure():
    # Set before the workers start, so that a commit made meanwhile can't give them different tests.
    os.environ["FLAXBRIDGE_SHARE"] = str(shares.current())


def _left_out(family):
    """The first case of a `sampled` test stays. Their names choose the others, so every commit runs the same."""
    first, *others = family
    cases = first.get_closest_marker("sampled").kwargs.get("cases", math.ceil(len(family) / 5))
    others.sort(key=lambda item: ((code := zlib.crc32(item.name.encode())) % 5, code))
    return others[cases - 1 :]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Marks as slow what the quick suite leaves out, and keeps one shard."""
    families, current = collections.defaultdict(list), shares.current()
    for item in items:
        share = item.get_closest_marker("share")
        if item.get_closest_marker("pretrained") or (share and share.args != (current,)):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("sampled") and not any(map(item.get_closest_marker, ("gpu", "slow"))):
            families[item.function].append(item)
    for family in families.values():
        for item in _left_out(family):
            item.add_marker(pytest.mark.slow)
    shard, shards = map(int, config.getoption("shard").split("/"))
    if not 1 <= shard <= shards:
        raise pytest.UsageError("--shard I/N needs I between 1 and N")
    items[:] = items[shard - 1 :: shards]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (share := item.get_closest_marker("share")):
        commands = (
            f"This test alone: python -m pytest {shlex.quote(item.nodeid)}\n"
            f"Its share, on any commit: make test FLAXBRIDGE_SHARE={share.args[0]} TESTS=tests/conformance"
        )
        report.sections.append(("To reproduce", commands))
    return report


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported stays for good, so the garbage collector need not walk through it again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        gc.set_threshold(50_000)


def pytest_unconfigure():
    # Triton reports as leaked whatever of its own is not collected at exit.
    gc.unfreeze()


def pytest_collection_finish():
    # Importing torch's test library freezes `torch.backends` for the whole process.
    vars(torch.backends)["__allow_nonbracketed_mutation_flag"] = True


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


@pytest.fixture(autouse=True, scope="module")
def _caches_frozen():
    """JAX's caches grow to millions of objects, which would make each later collection take seconds."""
    yield
    gc.collect()
    gc.freeze()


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
