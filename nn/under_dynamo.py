"""A call under `torch.compile`. Dynamo traces the replay, and each segment becomes an operator in its graph.

The functions whose names start with `_plan` run while Dynamo traces, on the real module. One guard covers all that
they read.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from flaxbridge.base import trees
from flaxbridge.base.compat import flax_modules, torch_autograd, torch_dynamo, torch_modules
from flaxbridge.base.compat.torch_dynamo import while_tracing
from flaxbridge.nn import carried, flax_calls, flax_layers, replay, torch_operator
from flaxbridge.nn.flax_modes import Method, Path
from flaxbridge.nn.segments import Walk
from flaxbridge.program import cache
from flaxbridge.tensor.tensor import Tensor

_walks: dict[int, tuple[Walk, Any]] = {}
_segments: dict[int, Any] = {}
_numbers = itertools.count()


def call(layer: Any, method: Method, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(layer._call)(method, args, kwargs)
    # Dynamo can't resume inside a loop. So after any break the whole call runs eagerly, and never half of a replay.
    for _ in range(1):
        leaves: list[torch.Tensor] = []
        outline = _outline((args, kwargs), leaves)
        walk, count, device = while_tracing(_plan_call, layer, method, outline, leaves)
        result = _Replay(layer, walk, count, leaves, device)()
    return result[0]


def member(layer: Any, name: str) -> tuple[str, Any]:
    if not torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(layer._member)(name)
    for _ in range(1):
        result = while_tracing(_plan_member, layer, name)
    return result


def _outline(tree: Any, leaves: list[torch.Tensor]) -> Any:
    """`trees.flatten` for the containers that Dynamo can follow, as nested tuples."""
    if isinstance(tree, torch.Tensor):
        leaves.append(tree)
        return None
    if type(tree) is torch.Size or not (isinstance(tree, (tuple, list, dict)) or _is_dataclass(tree)):
        return (tree,)
    if _is_dataclass(tree):
        names: Any = tuple(field.name for field in dataclasses.fields(tree))
        parts = [getattr(tree, name) for name in names]
    else:
        names, parts = (tuple(tree), list(tree.values())) if isinstance(tree, dict) else (None, list(tree))
    return type(tree), names, tuple(_outline(x, leaves) for x in parts)


def _is_dataclass(tree: Any) -> bool:
    return not isinstance(tree, type) and dataclasses.is_dataclass(type(tree))


def _built(outline: Any, leaves: Iterator[Any]) -> Any:
    if outline is None:
        return next(leaves)
    if len(outline) == 1:
        return outline[0]
    cls, names, parts = outline
    children = [_built(part, leaves) for part in parts]
    if names is None:
        return cls(children) if cls is tuple or cls is list else cls(*children)
    named = dict(zip(names, children, strict=True))
    return cls(**named) if hasattr(cls, "__dataclass_fields__") else cls(named)


class _Replay(replay.Replay):
    def _variable(self, index: int) -> torch.Tensor:
        owner, (is_outside, names, name, trainable) = self.top, while_tracing(_plan_variable, self.top, index)
        if is_outside:
            owner = owner._programs.root()
        for child in names:
            owner = torch_modules.child_slots(owner)[child]
        return flax_layers.held_by(owner, name, trainable)

    def _seed(self) -> Any:
        return torch.randint(2**32, (2,), device=self.device).to(torch.int32)

    def _next(self) -> Any:
        return while_tracing(_plan_leg, self.walk)

    def _resume(self, entered: Path | None, tree: Any) -> tuple[Sequence[int], list[Any]]:
        leaves: list[torch.Tensor] = []
        outline = _outline(tree, leaves)
        return while_tracing(_plan_answer, self.top, self.walk, entered, outline, leaves), leaves

    def _run(self, segment: Any, inputs: list[Any]) -> Sequence[Any]:
        return torch_operator.run(while_tracing(_plan_operator, segment, inputs, self.device), *inputs)

    def _build(self, spec: Any, leaves: list[Any]) -> Any:
        return _built(spec, iter(leaves))

    def _write(self, targets: list[Any], new: list[Any]) -> None:
        for target, x in zip(targets, new, strict=True):
            target.detach().copy_(x)


def _state_of(layer: Any) -> Any:
    """All that a call depends on besides its arguments and its tensors."""
    settings, averaging = layer._settings(None)
    # Dynamo guards the first four itself: the device, grad mode, autocast and the default dtype.
    process = flax_calls.processes(), flax_modules.interceptors(), cache.settings(None)[4:]
    return layer._programs.likeness(), layer._place, settings, len(averaging), process


def _guard(layer: Any) -> None:
    parts = [x for x in layer.modules() if isinstance(x, flax_layers.Layer)]
    held = [(x, vars(x), torch_modules.child_slots(x), *torch_modules.hook_slots(x)) for x in parts]
    if torch_dynamo.has_changed(itertools.chain(*held)):
        raise NotImplementedError(
            "The compiled code sets a mode, a hook or an attribute of the module. Do that before."
        )
    state, outside = _state_of(layer), layer._programs.outside
    version = outside.poll()

    def holds(other: Any) -> bool:
        return (
            isinstance(other, flax_layers.Layer) and _state_of(other) == state and outside.poll() == version
        )

    torch_dynamo.guard(layer, holds, f"the modes, hooks and Flax attributes of {layer._programs.model.name}")


def _plan_member(layer: Any, name: str) -> tuple[str, Any]:
    _guard(layer)
    return layer._member(name)


def _plan_call(layer: Any, method: Method, outline: Any, leaves: list[Any]) -> tuple[int, int, torch.device]:
    if torch.compiler.is_exporting():
        raise RuntimeError(flax_layers.NOT_EXPORTED)
    if torch_autograd.needs_transformable_function():
        raise NotImplementedError("It runs under torch.func.")
    _guard(layer)
    settings, averaging = layer._settings(method)
    args, kwargs = _built(outline, iter(leaves))
    if averaging:
        raise NotImplementedError("A batch norm has momentum=None.")
    traced, state, given, device, objects, _ = layer._programs(layer, settings, args, kwargs)
    if objects or len(given) != len(leaves) or device is None or any(isinstance(x, Tensor) for x in state):
        raise NotImplementedError("It has NNX objects or JAX's arrays among its inputs.")
    if traced.carried and any(x is not None and x.requires_grad for x in (*state, *leaves)):
        raise NotImplementedError(carried.NOT_COMPILED)
    if traced.closed_over:
        raise NotImplementedError("It calls torch code that closes over weights.")
    _walks[number := next(_numbers)] = Walk(traced.course), layer._programs.model
    return number, len(state), device


def _plan_variable(layer: Any, index: int) -> tuple[bool, Path, str, bool]:
    layer._needed(index)
    (place, name, trainable), depth = layer._programs.places[index], len(layer._place)
    is_outside = place[:depth] != layer._place
    return is_outside, place if is_outside else place[depth:], name, trainable


def _plan_leg(number: int) -> tuple[Any, ...]:
    walk, model = _walks[number]
    leg, key = walk.next(), None
    blanks = [torch.empty(0) for _ in leg.given]
    tree = trees.unflatten(leg.spec, blanks)
    if leg.kind == "end":
        del _walks[number]
        if tree[0][1] != (None, {}) or walk.traced.model is not model:
            raise NotImplementedError("It changes its arguments or creates variables.")
    found: list[torch.Tensor] = []
    outline = _outline(tree, found)
    if list(map(id, found)) != list(map(id, blanks)):
        raise NotImplementedError(
            "It gives tensors in something other than tuples, lists, dicts and dataclasses."
        )
    if leg.segment is not None:
        _segments[key := next(_numbers)] = leg.segment
    return tuple(leg._replace(segment=key, spec=outline))  # type: ignore[arg-type]


def _plan_answer(layer: Any, number: int, entered: Path | None, outline: Any, leaves: list[Any]) -> Any:
    walk = _walks[number][0]
    return walk.resume(replay.answer_of(layer, walk.course.types, entered, _built(outline, iter(leaves)))[1])


def _plan_operator(key: int, examples: list[torch.Tensor], device: torch.device) -> str:
    return torch_operator.register(_segments.pop(key), examples, device)
