"""Runs a traced function as a forward and a backward program, joined by one node of torch's graph."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

import jax
import torch

from flaxbridge.base import arrays, dtypes, gpu_memory, wide
from flaxbridge.base.compat import jax_core, torch_autograd
from flaxbridge.dispatch import determinism
from flaxbridge.dispatch.gradients import autograd
from flaxbridge.dispatch.gradients.jax_function import JaxFunction, Mask, select
from flaxbridge.program import graph, partition, trace, zero_copy
from flaxbridge.program.bundles import Bundles, Kinds
from flaxbridge.tensor.tensor import Tensor, abstract, array_of

# Below this many bytes, a copy or an array of JAX's own costs less than the bookkeeping that would avoid it.
_LARGE = 2**18
_PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})

# Which large plain inputs the backward pass reads where they are, and not in a copy of its own: none; those that
# torch would save; or also those that an earlier program made, as across one of Dynamo's breaks.
InPlace = Literal["none", "saved", "breaks"]


def training_options() -> dict[str, Any]:
    """Without Triton's matmuls and merged matmuls, a step compiles in two thirds of the time and runs as fast."""
    options = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_dot_merger_threshold_mb": 0}
    return {name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")}


def _calls_back(closed: Any) -> bool:
    return bool(closed.effects) or graph.may_raise(closed)


def _can_share(closed: Any, inputs: Sequence[Any], device: torch.device) -> bool:
    """Whether a call on plain tensors runs on their one device. If not, they are copied."""
    if device.type not in ("cpu", "cuda") or not jax.sharding.get_abstract_mesh().empty:
        return False
    if not all(
        isinstance(x, torch.Tensor) and type(x.data) is torch.Tensor and x.layout == torch.strided
        for x in inputs
    ):
        return False
    # A callback needs one of JAX's usual CPU devices.
    if (device.type == "cpu" and _calls_back(closed)) or not all(
        map(dtypes.has_torch_dtype, closed.out_avals)
    ):
        return False
    return not any(isinstance(x, jax.Array) and len(x.devices()) > 1 for x in closed.consts) and not any(
        equation.primitive.name in ("sharding_constraint", "shard_map", "reshard")
        or any(equation.params.get("devices", ()))
        for equation in graph.equations(closed)
    )


def _mesh_of(closed: Any) -> jax.sharding.Mesh | None:
    meshes = (x.params.get("mesh") for x in graph.equations(closed))
    return next((x for x in meshes if isinstance(x, jax.sharding.Mesh)), None)


def _within_reach(x: Any, mesh: jax.sharding.Mesh) -> Any:
    """JAX moves an array from another platform by itself, but narrows 64 bits on the way."""
    if (
        isinstance(x, jax.Array)
        and wide.is_wide(x)
        and not x.committed
        and x.devices().isdisjoint(mesh.devices.flat)
    ):
        return wide.put(x, jax.NamedSharding(mesh, jax.P()))
    return x


class Launch:
    """One kind of call outside any transformation: its shapes, dtypes and device, and the gradients it wants."""

    def __init__(
        self,
        function: JaxFunction,
        inputs: Sequence[Any],
        device: torch.device | None,
        written: Collection[int],
        in_place: InPlace,
    ) -> None:
        """`written` are the inputs that get new values."""
        self.function, self.device, self.wanted = function, device, function.wanted(inputs)
        self.options = dict(function.jit_options or {})
        examples = list(map(abstract, inputs))
        closed = jax.make_jaxpr(function.fn)(*examples)
        types = closed.out_avals
        reported = autograd.result_dtypes(function, types)
        self.kinds = [
            None if dtype is None else (t.shape, dtype) for t, dtype in zip(types, reported, strict=True)
        ]
        self.shares = (
            device is not None
            and not self.options.keys() & {"device", "backend"}
            and _can_share(closed, inputs, device)
            and all(self.kinds)
        )
        self._has_effects, self._mesh = _calls_back(closed), None if self.shares else _mesh_of(closed)
        self._aliases: dict[Any, jax.Array] = {}
        self._backwards: dict[Any, Any] = {}
        self.backward = autograd.Backward(function, self.wanted, device, types)
        self.passes: partition.Passes | None = None
        if not self.backward.outputs:
            self._forward = self._runner(function.fn, self.kinds, inputs)
            return
        self.backward.pull_back = self._pull_back
        self.options["compiler_options"] = training_options() | self.options.get("compiler_options", {})
        self._places = [autograd.place_of(x) for x in select(inputs, self.wanted)]
        self._shapes = [tuple(x.shape) for x in select(inputs, self.wanted)]
        self._written = dict.fromkeys(written, True)
        if written:
            needed = jax.make_jaxpr(
                lambda *x: [y for i, y in enumerate(function.fn(*x)) if i in self.backward.outputs]
            )
            is_read = jax_core.used_inputs(needed(*examples).jaxpr)
            self._written = {i: is_read[i] for i in written}
        on_cuda = self.shares and device is not None and device.type == "cuda"
        lasting, if_needed = self._lasting(inputs, in_place)
        if on_cuda:  # Should one be written, the node runs the forward pass again.
            lasting += [len(inputs) + i for i, t in enumerate(types) if _is_large(t)]
        vjp = functools.partial(function.vjp, self.wanted)
        self.passes = passes = partition.Passes(vjp, examples, lasting, if_needed)
        # Unless JAX has taken most of the GPU for itself, torch holds the activations.
        in_torch = (
            on_cuda and device is not None and not gpu_memory.is_preallocated(arrays.jax_device_of(device))
        )
        kinds = [
            (shape, dtypes.torch_dtype(t.dtype)) if on_cuda and dtypes.has_torch_dtype(t) else None
            for t, shape in zip(passes.saved_types, passes.saved_shapes, strict=True)
        ]
        self._saved = bundles = Bundles(kinds)
        saved = [kinds[i] if in_torch and _is_large(passes.saved_types[i]) else None for i in bundles.loose]

        def forward(*operands: Any) -> list[Any]:
            found = passes.forward(*operands)
            return found[: len(types)] + bundles.join(found[len(types) :])

        self._forward = self._runner(forward, [*self.kinds, *saved, *[None] * len(bundles.kinds)], inputs)

    def _lasting(self, inputs: Sequence[Any], in_place: InPlace) -> tuple[list[int], list[int]]:
        """The inputs that the backward pass may read where they are: freely, and where torch would save them too."""
        if not self.shares:
            donated = self.options.get("donate_argnums", ())
            return [i for i, x in enumerate(inputs) if isinstance(x, Tensor) and i not in donated], []
        large = [i for i, x in enumerate(inputs) if x.nbytes >= _LARGE and i not in self._written]
        crossing = [i for i in large if in_place == "breaks" and autograd.is_result(inputs[i])]
        return crossing, [] if in_place == "none" else large

    def _runner(
        self, fn: Callable[..., Any], kinds: Kinds, inputs: Sequence[Any] | None = None
    ) -> Callable[..., Any]:
        """A function from tensors and arrays to `fn`'s results, as tensors where `kinds` says so.

        A forward program has `inputs` like those of every call.
        """
        options, device, forward = self.options.get("compiler_options"), self.device, inputs is not None
        if self.shares and device is not None:
            if device.type == "cuda":
                return zero_copy.OnCuda(
                    fn, kinds, options, device, self._aliases, self._has_effects, inputs or ()
                )
            return zero_copy.OnHost(fn, kinds, options, same_layouts=forward)
        jitted = determinism.jit(fn, **self.options if forward else {"compiler_options": options})

        def run(inputs: Sequence[Any], known: Sequence[Any] = ()) -> list[Any]:
            with autograd.placing(device):
                # The program may have a mesh of other devices.
                given = [autograd.to_array(x, device, stays_on_cpu=False) for x in inputs[len(known) :]]
                if self._mesh is not None:
                    known, given = (), [_within_reach(x, self._mesh) for x in (*known, *given)]
                found = jitted(*known, *given)
            return [
                autograd.to_tensor(x, kind and kind[1], device) for x, kind in zip(found, kinds, strict=True)
            ]

        return run

    def __call__(self, inputs: list[Any], known: Sequence[Any] = ()) -> list[Any]:
        """`known` has the arrays of the first inputs, if those are on the "jax" device."""
        found = self._forward(inputs, known) if known else self._forward(inputs)
        if self.passes is None:
            return found
        results, saved, kept = found[: len(self.kinds)], found[len(self.kinds) :], list(inputs)
        hooked, ends = torch_autograd.has_saved_tensor_hooks(), inputs + results
        for i in self.passes.shared:
            if not self.shares:
                saved.append(array_of(ends[i]))
            else:  # With hooks, nothing would notice a write to a result.
                saved.append(ends[i].clone() if hooked and i >= len(inputs) else ends[i].detach())
        if hooked:
            saved = list(map(self._as_tensor, saved))
        for i, is_read in self._written.items():
            # A second gradient needs the value before this call, and later calls must not count as writes to it.
            kept[i] = inputs[i].clone() if is_read else inputs[i].data
        return self.backward.record(select(inputs, self.wanted), results, saved, kept)

    def _as_tensor(self, x: Any) -> Any:
        if isinstance(x, torch.Tensor) or not dtypes.has_torch_dtype(x):
            return x
        if self.shares and self.device is not None and self.device.type == "cpu":
            return zero_copy.host_tensor(x, dtypes.torch_dtype(x.dtype))
        return autograd.to_tensor(x, dtypes.torch_dtype(x.dtype), self.device)

    def _pull_back(self, saved: list[Any], cotangents: Sequence[Any]) -> list[Any]:
        trace.refuse_capture(self.device)
        if (used := tuple([c is not None for c in cotangents])) not in self._backwards:
            reached = self.backward.reached(cotangents)
            self._backwards[used] = self._backward_for(len(saved), used, reached), reached
        run, reached = self._backwards[used]
        given = select(cotangents, used)
        if self.shares and not _PLAIN_TYPES.issuperset(map(type, given)):
            given = [c.to(self.device) for c in given]
        found = iter(run([*saved, *given]))
        gradients = [next(found) if here else None for here in reached]
        # A plain tensor may meet bridge tensors, and a 0-d CPU tensor those of any device.
        return [
            g if g is None or place == self.device else g.to(place)
            for g, (_, place) in zip(gradients, self._places, strict=True)
        ]

    def _backward_for(self, count: int, used: Mask, reached: Mask) -> Callable[..., Any]:
        passes, types = self.passes, self.backward.types
        assert passes is not None

        def backward(*operands: Any) -> list[Any]:
            given = iter(operands[count:])
            cotangents = [next(given) if here else None for here in used]
            return select(passes.backward(self._saved.split(operands[:count]), cotangents, types), reached)

        kinds = [(shape, dtype) for shape, (dtype, _) in zip(self._shapes, self._places, strict=True)]
        return self._runner(backward, select(kinds, reached))


def _is_large(aval: Any) -> bool:
    return dtypes.has_torch_dtype(aval) and aval.size * aval.dtype.itemsize >= _LARGE
