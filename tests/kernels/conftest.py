import dataclasses
import functools
import types

import jax
import numpy as np
import pytest

from flaxbridge.kernels import nvidia
from flaxbridge.kernels.attention import dispatcher
from flaxbridge.kernels.attention.backends import blockwise, fused, tpu

# JAX caches a trace by its function, so the patched back ends are functions of their own.
_PATCHED = {
    name: dataclasses.replace(backend, attend=functools.partial(backend.attend))
    for name, backend in dispatcher.BACKENDS.items()
}
_PATCHED["tpu"] = dataclasses.replace(_PATCHED["tpu"], refusal=lambda call, device: tpu.unsupported(call))


@pytest.fixture(autouse=True)
def _on_the_cpu_unless_marked_gpu(request):
    platform = "gpu" if request.node.get_closest_marker("gpu") else "cpu"
    with jax.default_device(jax.devices(platform)[0]):
        yield


@pytest.fixture
def hopper(monkeypatch):
    """Take any device for an H100. A call is then fitted to a GPU's kernel, and the CPU runs the fitted call."""
    monkeypatch.setattr(nvidia, "compute_capability", lambda device: (9, 0))


@pytest.fixture
def interpreted(hopper, monkeypatch):
    """Run our Triton programs' own source on the CPU."""
    pytest.importorskip("triton", minversion="3.7", reason="the interpreter of Triton 3.6 fails on NumPy 2.4")
    from tests.kernels import interpreter

    interpreter.install(monkeypatch)


@pytest.fixture
def kernel(request):
    """The name of a back end of the kernels other than attention. "triton_on_cpu" is interpreted."""
    if request.param == "triton_on_cpu":
        request.getfixturevalue("interpreted")
    with jax.default_matmul_precision("highest"):
        yield request.param.removesuffix("_on_cpu")


@pytest.fixture
def interpreted_flash(interpreted, monkeypatch):
    """In the smallest tiles that keep a test quick."""
    from flaxbridge.kernels.attention.flash import passes, spec

    def small(program, call):
        rows, columns = (
            16 if length <= 48 else 32 if length <= 100 else 64 for length in call.score_shape[2:]
        )
        return spec.Tiling(rows, columns * (2 if program == "query_gradient" else 1), 4, 2)

    monkeypatch.setattr(passes, "choose_tiling", small)
    on_platform = fused.both_passes
    monkeypatch.setattr(fused, "both_passes", lambda _, *a, **k: on_platform("cpu", *a, **k))
    monkeypatch.setattr(fused, "may_be_sharded", lambda: False)


@pytest.fixture
def backend(request, monkeypatch):
    """A back end's name, the options that choose it, and the dtype to test it in.

    "blockwise" has blocks of 16, "ring" two devices, and "flash_on_cpu" and "tpu" are interpreted.
    """
    name = request.param.removesuffix("_on_cpu")
    monkeypatch.setattr(blockwise, "BLOCK", 16)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setitem(dispatcher.BACKENDS, name, _PATCHED[name])
    if request.param.endswith("_on_cpu"):
        request.getfixturevalue({"cudnn": "hopper", "flash": "interpreted_flash"}[name])
    options = {"backend": name}
    if name == "ring":
        options["mesh"] = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("x",))
    dtype = "bfloat16" if name == "cudnn" or request.param == "flash" else "float32"
    return types.SimpleNamespace(name=name, options=options, dtype=dtype)
