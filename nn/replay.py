"""Makes a call in segments, and lets torch take over between them. Dynamo traces this code too."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch

from flaxbridge.base import eager, errors, trees
from flaxbridge.base.compat import torch_modes, torch_modules
from flaxbridge.dispatch import randomness, writes
from flaxbridge.nn.pauses import Answer, Path
from flaxbridge.nn.segments import SEED, Walk
from flaxbridge.tensor.context import context


class _Waiting(threading.local):
    def __init__(self) -> None:
        self.call: Any = None
        """A child with hooks that is being called, and the replay that its `forward` goes on with."""


waiting = _Waiting()


class _SumOverProcesses(torch.autograd.Function):
    """Each process's loss depends on the sum, so its gradient is a sum too."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total)
        # Dynamo in torch 2.11 gives no gradient through a result that was written in place.
        return total.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return _SumOverProcesses.apply(gradient)


def answer_of(top: Any, types: Sequence[Any], entered: Path | None, tree: Any) -> tuple[list[Any], Answer]:
    """`types` are those that the variables had when the call began."""
    leaves, spec = trees.flatten(tree, trees.is_tensor)
    with torch_modes.no_torch_functions():
        now = () if entered is None else top._types_under(entered)
        changed = tuple((i, found) for i, found in now if found != types[i])
        return leaves, Answer(spec, tuple((tuple(x.shape), x.dtype) for x in leaves), changed)


class Replay:
    """One call of the layer `top`, whose model has `count` variables."""

    def __init__(self, top: Any, walk: Any, count: int, arguments: list[Any], device: Any) -> None:
        self.top, self.walk, self.count, self.device = top, walk, count, device
        self.values = {1 + count + i: x for i, x in enumerate(arguments)}

    def __call__(self) -> Any:
        result, targets, new = self._proceed()
        self._write(targets, new)
        return result

    def _value(self, number: int) -> Any:
        if 0 < number <= self.count:  # Hooks may have swapped it, as FSDP's do.
            return self._variable(number - 1)
        if number == SEED and number not in self.values:
            self.values[SEED] = self._seed()
        return self.values[number]

    def _proceed(self) -> Any:
        """To the end of the call, or of the child that it is in. Gives their result."""
        while True:
            segment, reads, written, makes, kind, place, spec, given = self._next()
            if segment is not None:
                # The backward pass must not see what the end of the call writes.
                copies = written if torch.is_grad_enabled() else ()
                inputs = [self._value(n).clone() if n in copies else self._value(n) for n in reads]
                for number, x in zip(makes, self._run(segment, inputs), strict=True):
                    self.values[number] = x
            tree = self._build(spec, [self._value(n) for n in given])
            if kind == "end" or kind == "leave":
                return tree
            self._answer(None, self._sums(tree) if kind == "sum" else self._child(kind, place, *tree))

    def _child(self, kind: str, place: Path, args: Any, kwargs: Any) -> Any:
        child = self.top
        for name in place[len(self.top._place) :]:
            child = torch_modules.child_slots(child).get(name)
        if child is None:
            raise TypeError(
                f"{'.'.join(place)} was removed, but the Flax code calls it. Assign nn.Identity()."
            )
        if kind == "call":
            return child(*args, **kwargs)
        return self._call(child, args, kwargs)

    def _call(self, child: Any, args: Any, kwargs: Any) -> Any:
        """Of a child with hooks, whose `forward` goes on with this replay."""
        outer, waiting.call = waiting.call, (child, self)
        try:
            return child(*args, **kwargs)
        finally:
            waiting.call = outer

    def enter(self, place: Path, args: Any, kwargs: Any) -> Any:
        """The `forward` of the child that this call is waiting for."""
        waiting.call = None
        self._answer(place, (args, kwargs))
        return self._proceed()

    def _answer(self, entered: Path | None, tree: Any) -> None:
        numbers, leaves = self._resume(entered, tree)
        for number, x in zip(numbers, leaves, strict=True):
            self.values[number] = x

    def _sums(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return [_SumOverProcesses.apply(x) for x in tensors]

    def _variable(self, index: int) -> torch.Tensor:
        raise NotImplementedError

    def _seed(self) -> Any:
        raise NotImplementedError

    def _next(self) -> Any:
        raise NotImplementedError

    def _resume(self, entered: Path | None, tree: Any) -> tuple[Sequence[int], list[Any]]:
        raise NotImplementedError

    def _run(self, segment: Any, inputs: list[Any]) -> Sequence[Any]:
        raise NotImplementedError

    def _build(self, spec: Any, leaves: list[Any]) -> Any:
        raise NotImplementedError

    def _write(self, targets: list[Any], new: list[Any]) -> None:
        raise NotImplementedError


def _refuse_global_hooks(child: str) -> None:
    """Torch's own, such as those of `FlopCounterMode`, only follow which module is running."""
    for hook in (x for hooks in torch_modules.global_hooks() for x in hooks.values()):
        if not str(getattr(hook, "__module__", "")).startswith("torch."):
            raise NotImplementedError(
                f"The global module hook {getattr(hook, '__qualname__', hook)} can't run for {child}, which lies "
                "under a JAX transformation such as scan, vmap, remat or jit. Register it on the children that "
                "lie outside instead."
            )


class EagerReplay(Replay):
    walk: Walk

    def _variable(self, index: int) -> torch.Tensor:
        return self.top._needed(index)

    def _seed(self) -> Any:
        return randomness.next_seed(self.device)

    def _next(self) -> Any:
        if missed := self.walk.traced.missed:
            _refuse_global_hooks(missed[0])
        return self.walk.next()

    def _resume(self, entered: Path | None, tree: Any) -> tuple[Sequence[int], list[Any]]:
        leaves, answer = answer_of(self.top, self.walk.course.types, entered, tree)
        return self.walk.resume(answer), leaves

    def _run(self, segment: Any, inputs: list[Any]) -> Sequence[Any]:
        return segment.run(inputs, self.device, "saved")

    def _build(self, spec: Any, leaves: list[Any]) -> Any:
        return trees.unflatten(spec, leaves)

    def _write(self, targets: list[Any], new: list[Any]) -> None:
        writes.copy_results(list(zip(targets, new, strict=True)))

    def _sums(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if context.tracing():
            error = errors.StateError(
                "A Flax module sums over a named axis inside a traced call, which can't reach the other processes. "
                "Call it outside the traced code, or bind the axis with jax.shard_map."
            )
            raise eager.would_run(error, "sums over processes")
        return super()._sums(tensors)
