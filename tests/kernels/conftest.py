import dataclasses
import functools
import types

import jax
import pytest

from flaxbridge.kernels import blockwise, cudnn, dispatcher

_SMALL_BLOCKS = dataclasses.replace(
    dispatcher.BACKENDS["blockwise"], attend=functools.partial(blockwise.attend, block=16)
)


@pytest.fixture(autouse=True)
def _on_the_cpu_unless_marked_gpu(request):
    platform = "gpu" if request.node.get_closest_marker("gpu") else "cpu"
    with jax.default_device(jax.devices(platform)[0]):
        yield


@pytest.fixture
def hopper(monkeypatch):
    """Take any device for an H100. A call is then fitted to cuDNN, and the CPU runs the fitted call."""
    monkeypatch.setattr(cudnn, "compute_capability", lambda device: (9, 0))


@pytest.fixture
def backend(request, monkeypatch):
    """The name and dtype for "reference", "blockwise" (blocks of 16), "cudnn" or "cudnn_on_cpu"."""
    monkeypatch.setitem(dispatcher.BACKENDS, "blockwise", _SMALL_BLOCKS)
    if request.param == "cudnn_on_cpu":
        request.getfixturevalue("hopper")
    name = request.param.removesuffix("_on_cpu")
    return types.SimpleNamespace(name=name, dtype="bfloat16" if name == "cudnn" else "float32")
