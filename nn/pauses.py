"""Marks the places in a trace where torch takes over: around a child with hooks, and for one that was replaced.

What torch will answer is a guess, which is that it gives what the Flax layer does. A call that gets another answer
is traced again with that one.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import torch
from flax import linen, nnx
from jax.extend.core import Primitive

from flaxbridge.base import dtypes, trees, wide
from flaxbridge.base.compat import jax_core
from flaxbridge.dispatch.state.snapshots import identical
from flaxbridge.nn import flax_arguments
from flaxbridge.tensor import checks

Path = tuple[str, ...]
Type = tuple[tuple[int, ...], torch.dtype]
# Why torch takes over at a child: it has hooks, it was replaced, or there are hooks for all modules.
Reason = Literal["hooked", "replaced", "global"]

primitive = Primitive("pause")
primitive.multiple_results = True
primitive.def_abstract_eval(
    lambda *_, number, types: [jax.core.ShapedArray(shape, dtypes.jax_dtype(dtype)) for shape, dtype in types]
)


class Answer(NamedTuple):
    """What torch hands back at a pause."""

    spec: trees.Spec
    types: tuple[Type, ...]
    slots: tuple[tuple[int, Type], ...] = ()
    """The variables whose types have changed since the call began, as under FSDP's mixed precision."""


class Pause(NamedTuple):
    kind: str
    """ "enter" and "leave" for a child with hooks, and "call" for a torch layer."""
    place: Path
    spec: trees.Spec
    """Of what torch is given."""
    answer: Answer | None
    """None if there is no guess."""


@dataclasses.dataclass(frozen=True)
class FlaxObject:
    """What a hook sees of an argument or a result that is neither an array nor a plain value."""

    index: int


def _is_flax_object(x: Any) -> bool:
    is_foreign = isinstance(x, jax.Array) and not dtypes.has_torch_dtype(x)
    return is_foreign or isinstance(x, nnx.Variable | nnx.Pytree | linen.Module)


def _contents(x: Any) -> tuple[list[Any], trees.Spec]:
    return trees.flatten(x, lambda x: trees.is_array(x) or _is_flax_object(x))


def _for_torch(x: jax.Array) -> jax.Array:
    """Torch wants int64 of labels and indices."""
    return wide.astype(x, jnp.int64) if x.dtype == jnp.int32 and not dtypes.x64_enabled() else x


class Recorder:
    def __init__(self, answers: Mapping[int, Answer], dropped: frozenset[str]) -> None:
        """`dropped` names the arguments that a torch layer does not get, since it has its own mode and generator."""
        self.answers, self.dropped, self.trace = answers, dropped, jax_core.current_trace()
        self.pauses: list[Pause] = []
        self.missed: list[str] = []
        """The children that global hooks can't reach."""
        self._inside: list[Path] = []
        self._guessing = False
        self._objects: list[Any] = []

    def _taken_apart(self, tree: Any) -> tuple[list[jax.Array], Answer]:
        objects, spec = trees.flatten(tree, _is_flax_object)
        marks = [FlaxObject(len(self._objects) + i) for i in range(len(objects))]
        self._objects += objects
        leaves, spec = trees.flatten(trees.unflatten(spec, marks), trees.is_array)
        leaves = list(map(_for_torch, leaves))
        return leaves, Answer(spec, tuple((x.shape, dtypes.torch_dtype(x.dtype)) for x in leaves))

    def _pause(self, kind: str, place: Path, given: Any, guess: Answer | None = None) -> Any:
        (leaves, same), number = self._taken_apart(given), len(self.pauses)
        answer = self.answers.get(number, guess if kind == "call" else same)
        self.pauses.append(Pause(kind, place, same.spec, answer))
        results = primitive.bind(*leaves, number=number, types=answer.types if answer else ())
        if answer is None:
            raise LookupError("The trace can go on once the torch layer has been called.")
        tree = trees.unflatten(answer.spec, map(checks.narrowed, results))
        return trees.map_leaves(lambda x: self._objects[x.index], tree, lambda x: isinstance(x, FlaxObject))

    def around(
        self, place: Path, reason: Reason, signature: Any, call: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """`call(*args, **kwargs)` as the torch child at `place` makes it. `signature` is the layer's `__call__`."""
        if self._guessing or place in self._inside:  # The second is a call of the base class.
            return call(*args, **kwargs)
        name, replaced = ".".join(place), reason == "replaced"
        if jax_core.current_trace() is not self.trace:
            if reason == "global":
                self.missed.append(name)
                return call(*args, **kwargs)
            raise NotImplementedError(
                f"{name} {'was replaced' if replaced else 'has a hook'}, but it runs under a JAX transformation "
                "such as scan, vmap, remat or jit, where torch can't take over. Use a child that lies outside it."
            )
        if not replaced:
            own = dict(enumerate(args)) | kwargs
            args, kwargs = self._pause("enter", place, (args, kwargs))
            copies = {key: (x, _contents(x)) for key, x in (dict(enumerate(args)) | kwargs).items()}
            self._inside.append(place)
            result = call(*args, **kwargs)
            self._inside.pop()
            # The layer got copies of the lists and dicts, and its caller must see what it did to them.
            for key, (x, (leaves, spec)) in copies.items():
                now, now_spec = _contents(x)
                if key in own and (now_spec != spec or not identical(now, leaves)):
                    flax_arguments.update(own[key], x)
            return self._pause("leave", place, result)
        guess, self._guessing = None, True
        # The Flax layer need not take what its successor does. Nothing that it records here is ever run.
        with contextlib.suppress(Exception):
            guess = self._taken_apart(call(*args, **kwargs))[1]
        self._guessing = False
        names = [
            p.name for p in inspect.signature(signature).parameters.values() if p.kind < p.VAR_POSITIONAL
        ]
        left_out = {i for i, found in enumerate(names[1:]) if found in self.dropped}
        args = tuple(x for i, x in enumerate(args) if i not in left_out)
        kwargs = {key: x for key, x in kwargs.items() if key not in self.dropped}
        if objects := trees.flatten((args, kwargs), _is_flax_object)[0]:
            raise TypeError(
                f"{name} is called with a {type(objects[0]).__name__}, which a torch layer can't take."
            )
        return self._pause("call", place, (args, kwargs), guess)


_recorder = contextvars.ContextVar[Recorder]("recorder")


@contextlib.contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    token = _recorder.set(recorder)
    try:
        yield
    finally:
        _recorder.reset(token)


def through(
    children: list[tuple[Path, Reason]],
    signature: Any,
    call: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A layer's call, by way of each of the `children` that stand for it: their places and reasons."""
    if not children:
        return call(*args, **kwargs)
    return _recorder.get().around(
        *children[0], signature, lambda *a, **k: through(children[1:], signature, call, *a, **k), args, kwargs
    )
