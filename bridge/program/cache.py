"""The programs of one compiled function: what tells their calls apart, and why a new one was traced."""

from __future__ import annotations

import collections
import inspect
import reprlib
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import torch

from flaxbridge.base import errors, trees
from flaxbridge.base.compat import torch_autograd
from flaxbridge.dispatch import autocast, lowering
from flaxbridge.dispatch.state import jit_cache
from flaxbridge.dispatch.state.snapshots import signature
from flaxbridge.program.program import Program
from flaxbridge.tensor.context import context

# Switching between training and evaluation, or a shorter last batch, stays below this.
_RETRACES_FOR_ONE_CAUSE = 4
_REMEMBERED_CALLS, _PADDED = 16, 16
MAX_KEYS, MAX_VARIANTS = 128, 8
_SETTINGS = (
    *("the device", "grad mode", "autocast", "the default dtype", "the matmul precision"),
    *("the convolution precision", "the mesh", "use_flash_attention", "an overridden operator"),
    *("check_traced_values", "a setting of JAX's", "the random key's type", "a mode or setting of torch's"),
    "torch.func",
)


def settings(device: torch.device | None, *, is_torch_code: bool = False) -> tuple[Hashable, ...]:
    """All that changes a trace besides its arguments and what its guard watches, as `_SETTINGS` names it."""
    env, keys = context.environment, context.keys
    return (
        *(device, torch.is_grad_enabled(), autocast.dtype_on(device), torch.get_default_dtype()),
        *(lowering.precision_of("matmul"), lowering.precision_of("convolution")),
        *(env.mesh, env.use_flash_attention, tuple(env.overrides.items()), env.config.check_traced_values),
        *(jit_cache.jax_settings(), keys and keys.key.dtype),
        *(jit_cache.torch_surroundings(), is_torch_code and torch_autograd.needs_transformable_function()),
    )


def key_for(
    structure: Hashable, inputs: Sequence[Any], device: torch.device | None, *, is_torch_code: bool = False
) -> Hashable:
    """Torch functions must be switched off."""
    return structure, tuple(map(signature, inputs)), settings(device, is_torch_code=is_torch_code)


class _Argument(NamedTuple):
    structure: Hashable
    parts: tuple[str, ...]
    sizes: tuple[int, ...]


def by_name(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call under their parameters' names, or else their positions."""
    try:
        parameters = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters
    except ValueError:  # Built-in functions have no signature.
        parameters = inspect.Signature().parameters
    names = [repr(name) for name, p in parameters.items() if p.kind < p.VAR_POSITIONAL]
    names += map(str, range(len(names), len(args)))
    given = (*zip(names, args, strict=False), *((repr(name), x) for name, x in kwargs.items()))
    return {f"argument {name}": x for name, x in given}


def _describe(value: Any) -> _Argument:
    def text(x: Any) -> str:
        if not isinstance(x, torch.Tensor | jax.Array):
            return reprlib.repr(x)
        grad = " that requires grad" if getattr(x, "requires_grad", False) else ""
        return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}{grad}"

    leaves, structure = trees.flatten(value, lambda x: trees.is_data(x) or isinstance(x, int | float | str))
    return _Argument(
        structure, tuple(map(text, leaves)), tuple(n for x in leaves for n in getattr(x, "shape", ()))
    )


def _differences(old: dict[str, _Argument], new: dict[str, _Argument]) -> dict[str, str]:
    found = {name: "" for name in old | new if old.get(name) != new.get(name)}
    for name in found.keys() & old.keys() & new.keys():
        pairs = zip(old[name].parts, new[name].parts, strict=False)
        found[name] = next((f" (from {a} to {b})" for a, b in pairs if a != b), "")
    return found


def _is_bucket(old: dict[str, _Argument], new: dict[str, _Argument]) -> bool:
    """Whether a call has new lengths that look padded."""
    before, now = ({n for x in call.values() for n in x.sizes} for call in (old, new))
    return bool(now - before) and all(n % _PADDED == 0 for n in now - before)


class Cache:
    """It warns once at most of a function that keeps being compiled again."""

    def __init__(self) -> None:
        self._programs: dict[Hashable, list[Program]] = {}
        self._lock = threading.Lock()
        self._calls: collections.deque[Any] = collections.deque(maxlen=_REMEMBERED_CALLS)
        self._counts: collections.Counter[str] | None = collections.Counter()

    def find(self, key: Hashable, missed: Sequence[Program] = ()) -> Program | None:
        for program in self._programs.get(key, ()):
            if program.guard is None:
                return program
            if program not in missed and program.guard.change() is None:
                program.guard.served = True
                if missed:  # The next call is likely to go the same way.
                    self.keep(key, [program, *(x for x in self.under(key) if x is not program)])
                return program
        return None

    def under(self, key: Hashable) -> list[Program]:
        return self._programs.get(key, [])

    def keep(self, key: Hashable, programs: list[Program]) -> None:
        with self._lock:
            self._programs[key] = programs

    def add(self, key: Any, program: Program, arguments: Mapping[str, Any], *, counts: bool = True) -> None:
        """`arguments` are the call's, by name. It `counts` as a recompilation unless it has another's executable."""
        side_effect = program.guard.side_effect if program.guard else None
        with self._lock:
            variants = self._programs.pop(key, [])
            # A program whose effects can't be repeated stands for that one call.
            self._programs[key] = variants if side_effect else [program, *variants[: MAX_VARIANTS - 1]]
            if len(self._programs) > MAX_KEYS:
                del self._programs[next(iter(self._programs))]
        stale = variants[0].guard.change() if variants and variants[0].guard else None
        if variants and variants[0].assumptions and stale is None:
            program.reason = "a value that Python reads changed"
        else:
            program.reason = self._note(key, arguments, stale, "was recompiled" if counts else None)

    def pass_over(self, key: Any, arguments: Callable[[], Mapping[str, Any]]) -> None:
        """Notes a call that would have needed a program of its own."""
        if self._counts is not None:
            self._note(key, arguments(), None, "ran as Python or was recompiled")

    def _note(
        self, key: Any, arguments: Mapping[str, Any], stale: str | None, what: str | None
    ) -> str | None:
        """How the call differs from the earlier ones."""
        call, now, reason = {name: _describe(value) for name, value in arguments.items()}, key[-1], None
        nearest = min((_differences(old, call) for old, _ in reversed(self._calls)), key=len, default={})
        causes = nearest if stale is None else {stale: ""}
        if self._calls:
            switched = [name for name, a, b in zip(_SETTINGS, self._calls[-1][1], now, strict=True) if a != b]
            changes = [cause + how for cause, how in causes.items()] + switched
            reason = f"{' and '.join(changes or ['the layout of a tensor'])} changed"
            if len(self._calls) < _REMEMBERED_CALLS and _is_bucket(self._calls[-1][0], call):
                what = None
        self._calls.append((call, now))
        if what is not None:
            self.count(causes, what)
        return reason

    def count(self, causes: Mapping[str, str], what: str) -> None:
        if (counts := self._counts) is None:
            return
        counts.update(causes.keys())
        if frequent := [c + how for c, how in causes.items() if counts[c] >= _RETRACES_FOR_ONE_CAUSE]:
            self._counts = None
            warnings.warn(
                f"A compiled function {what} {_RETRACES_FOR_ONE_CAUSE} times because "
                f"{' and '.join(frequent)} changed{errors.users_line()}\n"
                "Each new shape, and each new value that is not a tensor, needs a program of its own. Pad "
                "batches to a few lengths with flaxbridge.train.pad_to_buckets, pass changing numbers as tensors, "
                "and keep changing state in buffers.",
                stacklevel=2,
            )
