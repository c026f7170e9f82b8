"""What traced code can do with state that no guard can watch: the clock, files, the system's entropy, C extensions.

A compiled call that does any of it runs as Python, or is traced again for each call.
"""

from __future__ import annotations

import builtins
import ctypes
import mmap
import os
import queue
import time
import types
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

from flaxbridge.base.errors import Break
from flaxbridge.dispatch.state import bytecode

UnderJit = Literal["raises", "once", "compared", "traced"]


class Act(NamedTuple):
    what: str
    under_jit: UnderJit = "raises"
    """The user's own `jax.jit` refuses it, or allows it as set-up, or if two traces are equal, or always."""
    place: Break | None = None
    """Where a C function is called, which `explain` lists among the breaks."""


SEEDS, _SCIPY = Act("seeds a generator"), Act("draws random numbers with SciPy")
_ENTROPY, _FILE = Act("draws random numbers from the system"), Act("uses a file", "once")
_LOGS, _THREAD = Act("logs", "traced"), Act("runs code on another thread", "once")
_CLOCKS = [x + unit for x in ("time", "perf_counter", "monotonic", "process_time") for unit in ("", "_ns")]
BUILTINS = {
    **{id(getattr(time, name)): Act("reads the clock") for name in _CLOCKS},
    **dict.fromkeys(map(id, (builtins.open, os.stat, os.listdir, os.scandir, os.access, os.getcwd)), _FILE),
    id(os.urandom): _ENTROPY,
    id(builtins.input): Act("reads input"),
    id(builtins.print): Act("prints", "traced"),
    id(warnings.warn): Act(
        "warns", "traced"
    ),  # Under another name than `warnings.warn`, which `warned` replaces.
    id(torch.is_inference_mode_enabled): Act("asks for inference mode, which a trace never has,", "traced"),
    id(time.sleep): Act("sleeps", "traced"),
}
"""By the id of a function that is written in C."""
_C_FUNCTION: type = vars(ctypes)["_CFuncPtr"]
_BINDERS = "pybind11_builtins", "nanobind", "_cython_"
_ON_PATHS = "open read_text read_bytes write_text write_bytes stat exists is_file is_dir iterdir glob rglob"
MODULES: dict[str, dict[str, Act]] = {
    "random": dict.fromkeys(("SystemRandom.getrandbits", "SystemRandom.random", "Random.__init__"), _ENTROPY),
    "secrets": dict.fromkeys(("randbelow", "token_bytes", "token_hex"), _ENTROPY),
    "uuid": {"uuid4": _ENTROPY},
    "logging": {"Logger._log": _LOGS},
    "torch.random": {"seed": SEEDS, "initial_seed": Act("reads the generator's seed")},
    "torch.utils.tensorboard.writer": dict.fromkeys(("add_scalar", "add_scalars", "add_text"), _LOGS),
    "threading": dict.fromkeys(("Thread.start", "Semaphore.acquire", "Semaphore.release"), _THREAD),
    "concurrent.futures.thread": {"submit": _THREAD},
    "concurrent.futures._base": {"map": _THREAD},
    "torch.serialization": {"load": _FILE},
    "genericpath": dict.fromkeys(("exists", "isfile", "isdir", "getsize", "getmtime"), _FILE),
    "glob": {"glob": _FILE},
    "numpy.lib._npyio_impl": dict.fromkeys(("load", "loadtxt", "genfromtxt"), _FILE),
    **dict.fromkeys(("pathlib", "pathlib._local", "pathlib._abc"), dict.fromkeys(_ON_PATHS.split(), _FILE)),
    "scipy.stats._distn_infrastructure": {"rvs": _SCIPY},
    "scipy.stats._multivariate": {"rvs": _SCIPY},
}
"""The libraries' Python functions, by their module and their name."""


def act_of(frame: types.FrameType) -> Act | None:
    """What a call of a function in one of the `MODULES` does."""
    known, code = MODULES[frame.f_globals["__name__"]], frame.f_code
    if code.co_qualname == "Random.__init__" and frame.f_locals["x"] is not None:
        return None
    return known.get(code.co_qualname) or known.get(code.co_name)


def as_called(act: Act, caller: Any) -> Act:
    """NumPy's `RandomState(seed)` starts from the system's random numbers, and then overwrites them."""
    line, arguments = (
        bytecode.lines_of(caller.f_code)[caller.f_lineno],
        caller.f_code.co_code[caller.f_lasti + 1],
    )
    is_seeded = act is _ENTROPY and "RandomState" in line.names | line.globals and arguments
    return act._replace(under_jit="compared") if is_seeded else act


def caller_of(frame: types.FrameType) -> types.FrameType | None:
    """None for Hugging Face's `warning_once`, which a cache in C keeps from logging again."""
    caller, home = frame.f_back, frame.f_globals
    while caller is not None and caller.f_globals is home:
        caller = caller.f_back
    return None if caller is None or caller.f_code.co_name.endswith("_once") else caller


def act_on(x: Any, label: str, is_library: Callable[[str | None], bool]) -> Act | None:
    """What using an object amounts to, if its state can't be read."""
    cls = type(x)
    what = f"uses {label}, a {cls.__name__},"
    if hasattr(cls, "__next__") or issubclass(cls, queue.Queue | queue.SimpleQueue | torch.Generator):
        return Act(what, "traced" if hasattr(cls, "write") else "raises")
    if hasattr(cls, "writerow"):
        return Act(what, "traced")
    if issubclass(cls, mmap.mmap) or str(cls.__module__).startswith("multiprocessing."):
        return Act(what)
    is_function = cls is types.BuiltinFunctionType or str(cls.__module__).startswith(_BINDERS)
    homes = (
        [getattr(x, "__module__", None)]
        if is_function
        else [c.__module__ for c in cls.__mro__ if _is_in_c(c)]
    )
    in_c = any(home and not is_library(home) for home in homes) and (
        is_function or not is_library(cls.__module__)
    )
    if issubclass(cls, (ctypes.CDLL, _C_FUNCTION)) or (in_c and callable(x)):
        return Act(f"calls {label}, which is written in C,", "compared")
    # One that hashes by its value doesn't change.
    if in_c and not is_function and cls.__hash__ in (None, object.__hash__):
        return Act(f"uses {label}, a {cls.__name__} whose state is in C,", "once")
    return None


def _is_in_c(cls: type) -> bool:
    return type(vars(cls).get("__new__")) is types.BuiltinFunctionType
