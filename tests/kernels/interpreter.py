"""Runs our Triton programs on the CPU, in Triton's interpreter, where a GPU would launch them."""

import threading

import jax
import numpy as np
import torch
import triton
from triton.runtime.interpreter import InterpretedFunction, _patch_lang

from flaxbridge.kernels import launch as launcher

# The interpreter patches Triton's modules while it runs, and each device of a mesh calls from its own thread.
_ONE_AT_A_TIME = threading.Lock()
_INTERPRETED = {}


def _interpreted(function):
    if function.fn not in _INTERPRETED:
        _INTERPRETED[function.fn] = InterpretedFunction(function.fn)
    return _INTERPRETED[function.fn]


def install(monkeypatch):
    """Interpret nested functions too, which Triton does by itself only if told before it is imported."""
    monkeypatch.setattr(
        triton.JITFunction, "__call__", lambda self, *a, **k: _interpreted(self).rewrite()(*a, **k)
    )
    monkeypatch.setattr(launcher, "launch", launch)


def launch(program, spec, schedule, copies, capability, inputs, outputs, updated=None):
    def run(*arrays):
        given = [torch.from_numpy(np.array(x, np.int8 if x.dtype == bool else None)) for x in arrays]
        # NaN shows any element that a program fails to write.
        made = [torch.from_numpy(np.full(x.shape, np.nan, x.dtype)) for x in outputs]
        with _ONE_AT_A_TIME, np.errstate(all="ignore"):
            library = _patch_lang(triton.language.zeros.fn)  # What Triton's own nested functions call.
            try:
                _interpreted(program)[(copies,)](*given, *made, spec)
            finally:
                library.restore()
        return [x.numpy() for x in made + ([] if updated is None else [given[updated]])]

    shapes = [*outputs, *([] if updated is None else [inputs[updated]])]
    found = jax.pure_callback(run, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in shapes], *inputs)
    return launcher.varying_like(found, inputs)
