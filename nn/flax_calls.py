"""The compiled calls of one Flax model, which its wrapper and that one's children share."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import linen, nnx

from flaxbridge.base import dtypes, trees
from flaxbridge.base.compat import flax_modules, torch_modes, torch_modules
from flaxbridge.dispatch import autocast
from flaxbridge.dispatch.state import places
from flaxbridge.dispatch.state.jax_code import Outside
from flaxbridge.dispatch.state.snapshots import Snapshot
from flaxbridge.nn import arguments, carried, flax_arguments, programs
from flaxbridge.nn.autocast import Policy
from flaxbridge.nn.flax_models import FlaxModel, LinenModel, NnxModel, Settings
from flaxbridge.nn.jax_models import FunctionModel
from flaxbridge.nn.pauses import Answer, Path, Type
from flaxbridge.nn.programs import Traced
from flaxbridge.nn.segments import Course
from flaxbridge.program import cache, trace


class Call(NamedTuple):
    traced: Traced
    state: list[Any]
    arguments: list[Any]
    device: torch.device | None
    objects: list[Any]
    """The NNX objects among the arguments."""
    parts: Any


def type_of(x: Any) -> Type:
    return tuple(x.shape), x.dtype


def _as_operand(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return jnp.asarray(leaf)
    return leaf if trees.is_tensor(leaf) else carried.in_graph(leaf)


def processes() -> int:
    is_on = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if is_on else 1


def _placeholder(x: Any) -> Any:
    """What a trace takes for a tensor or a type, without keeping any memory alive."""
    if isinstance(x, jax.Array):
        return jax.typeof(x)
    shape, dtype = x if isinstance(x, tuple) else type_of(x)
    with torch_modes.plain_torch():
        return torch.empty(shape, dtype=dtype, device="meta")


@dataclasses.dataclass(eq=False)
class _Likeness:
    parts: Any

    def matches(self, other: _Likeness) -> bool:
        try:
            return bool(self.parts == other.parts)
        except ValueError:  # An array among the settings has no one answer.
            return False


_LIKENESSES = weakref.WeakSet[_Likeness]()


class Calls:
    """Since it is callable, `trees` takes it for a function, and never looks for a module's state in it."""

    def __init__(self, model: FlaxModel, types: list[Type], fitting: str = "") -> None:
        self.replace(model, types)
        self.outside = Outside()
        self._fitting = fitting  # Inputs that `__call__` is known to take, in words.
        self.root: Callable[[], Any] = lambda: None
        """Gives the wrapper while it lives."""
        self.is_switching = False
        """A layer's `train()` is on its way through the children."""

    def replace(self, model: FlaxModel, types: list[Type]) -> None:
        """`types` stand in for the variables that a call has no tensors for."""
        self.model, self.types, self._fitting = model, types, ""
        self.places = [(slot.path[:-1], slot.path[-1], slot.trainable) for slot in model.slots]
        self.paths: dict[Path, Path | None] = {(): (), **{place: path for place, path, _ in model.layers}}
        first = {path: place for place, path in reversed(self.paths.items())}
        self.called = {path if path in self.paths else place for path, place in first.items()}
        """One child for each Flax layer. In Linen there is one in each collection."""
        self._cache = cache.Cache()
        self._likeness: tuple[_Likeness, Snapshot] | None = None

    def likeness(self) -> object:
        """One object for all models of the same code and settings, so that repeated blocks share a compiled graph."""
        if self._likeness is None or not self._likeness[1].holds():
            model, attributes = self.model, self.model.attributes()
            own = _Likeness((model.slots, trees.flatten(attributes, lambda _: False)[1], model.likeness()))
            _LIKENESSES.add(own := next(filter(own.matches, _LIKENESSES), own))
            self._likeness = own, Snapshot((), attributes)
        return self._likeness[0]

    def __reduce__(self) -> Any:
        # As Flax's own objects, without weights. Its initializers are closures, which pickle itself refuses.
        return described, (cloudpickle.dumps((*self.model.hollow(), self._fitting)), self.types)

    def layer_at(self, path: Path) -> Any:
        return self.model.layer_at(
            path, (jax.ShapeDtypeStruct(x, dtypes.canonical(t)) for x, t in self.types)
        )

    def __call__(self, top: Any, settings: Settings, args: Any, kwargs: Any) -> Call:
        """A call of the layer `top`, traced if it is the first of its kind."""
        model, state, objects, parts = self.model, top._tensors(), list[Any](), None
        carried.drop_overwritten(state)
        if not kwargs and all(map(trees.is_tensor, args)):  # The usual call needs no walk.
            given, spec, marked = list(args), None, (args, kwargs)
        else:
            marked, objects = flax_arguments.take_out((args, kwargs))
            parts = flax_arguments.split(objects)
            leaves, spec = trees.flatten((marked, parts), arguments.is_input)
            given = list(map(_as_operand, leaves))

        def names() -> tuple[list[str], list[tuple[str, Any]]]:
            layer = self.layer_at(settings.top)
            fn = (lambda *_: None) if layer is None else model.function(layer, settings)
            named = arguments.named_inputs(fn, *marked)
            named += [("an NNX object", x) for x in trees.flatten(parts, arguments.is_input)[0]]
            return [".".join(slot.path) for slot in model.slots], named

        def by_id() -> dict[int, str]:
            own, named = names()
            return dict(zip(map(id, state), own, strict=True)) | {
                id(x): f"the argument {n}" for n, x in named
            }

        is_whole, types = not (top._place or settings.paused), None
        with torch_modes.no_torch_functions():
            if is_whole:
                inputs = [*state, *given]
                device = trace.device_for(inputs, by_id)
            else:  # Each segment looks at the tensors that it reads.
                types = tuple(
                    old if x is None else type_of(x) for x, old in zip(state, self.types, strict=True)
                )
                near = list(filter(trees.is_tensor, given)) or list(filter(trees.is_tensor, state))[:1]
                inputs, device = given, trace.device_for(near, by_id)
            sharded = torch_modules.is_fully_sharded(top)
            around = self.outside.poll(), flax_modules.interceptors()
            key = cache.key_for(
                (spec, settings, types, count := processes(), sharded, around), inputs, device
            )
        traced: Any = None if self.outside.must_be_seen() else self._cache.find(key)
        if traced is None:
            own, named = names()
            # As in torch, autocast leaves double precision alone.
            has_double = any(x is not None and x.dtype is torch.float64 for x in (*state, *given))
            half = None if has_double else autocast.dtype_on(device)
            settings = settings._replace(autocast=None if half is None else Policy(dtypes.jax_dtype(half)))
            is_main = settings.method is None and not top._place
            fitting = self._fitting if is_main else ""
            shapes = [(name, _placeholder(_as_operand(x))) for name, x in named]
            explained = functools.partial(
                arguments.explained, ".".join((model.name, *top._place)), own, shapes, fitting
            )
            spec = trees.flatten((marked, parts), arguments.is_input)[1]
            request = programs.Request(model, spec, settings, device, count, explained, self.outside)
            blanks = list(map(_placeholder, [*(types or state), *given]))
            traced = programs.trace(request, inputs if is_whole else blanks, {})
            traced.course = Course(
                traced, list(map(type_of, blanks[: len(state)])), _retracer(request, blanks)
            )
            if sharded:  # A copy of the weights for the backward pass would undo the sharding.
                traced.in_place = "saved"
            if is_main and traced.error is None:
                self._fitting = fitting or arguments.shapes_of(named)
            if not self.outside.must_be_seen():
                self._cache.add(key, traced, {f"argument {name!r}": x for name, x in named})
        return Call(traced, state, given, device, objects, parts)


places.STATES[Calls] = places.Kind(
    lambda x: {"": x.outside.poll()}
)  # For a compiled model around the wrapper.


def _retracer(request: programs.Request, blanks: list[Any]) -> Callable[[dict[int, Answer]], Traced]:
    def retrace(answers: dict[int, Answer]) -> Traced:
        changed = {i: _placeholder(found) for answer in answers.values() for i, found in answer.slots}
        return programs.trace(request, [changed.get(i, x) for i, x in enumerate(blanks)], answers)

    return retrace


def described(description: bytes, types: list[Type]) -> Calls:
    *parts, fitting = cloudpickle.loads(description)
    if isinstance(parts[0], LinenModel | NnxModel):  # Pickles of release 0.1.0 hold the model itself.
        parts = list(parts[0].hollow())
    is_nnx = isinstance(parts[0], nnx.Module)
    kind: Any = LinenModel if isinstance(parts[0], linen.Module) else NnxModel if is_nnx else FunctionModel
    return Calls(kind(*parts), types, fitting)


described.__module__, described.__qualname__ = "flaxbridge.nn", "FlaxNNModule._described"  # For pickles.
