"""Mode "export": inside a compiled call, the code is exported, and its graph is traced in its place."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import jax
import numpy as np
import torch
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from flaxbridge.base import eager, errors, trees
from flaxbridge.base.compat import torch_autograd, torch_modes, torch_tensor
from flaxbridge.compilation import graphs
from flaxbridge.dispatch.gradients import checkpointing, grad_attribute
from flaxbridge.dispatch.special import plain_only
from flaxbridge.dispatch.state import lines
from flaxbridge.dispatch.state.numpy_memory import is_borrowed
from flaxbridge.tensor import subclasses
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, bridged, copy_kind, layout_of, to_host

_REAL = Tensor, torch.Tensor, torch.nn.Parameter
_LIFTING = torch.ops.aten.lift_fresh.default, torch.ops.aten.lift_fresh_copy.default
_READERS = {
    getattr(torch.Tensor, name) for name in ("tolist", "item", "numpy", "__bool__", "__int__", "__float__")
}


def _dropped(what: str) -> Exception:
    error = NotImplementedError(f'torch.export drops {what}. Use mode="jax" or "dynamo".')
    return eager.would_run(error, f"has {what}, which torch.export drops,")


def _inner_derivative() -> Exception:
    error = NotImplementedError(
        'torch.export can\'t capture torch.func or torch.autograd.grad. Use mode="jax" or "dynamo".'
    )
    return eager.would_run(error, "uses torch.func or torch.autograd.grad, which torch.export can't capture,")


def _example(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor of the same kind, whose memory is never touched."""
    with torch_modes.plain_torch():
        shape, strides, _, dtype = layout_of(tensor)
        example = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        example.requires_grad_(tensor.requires_grad)
        if not tensor.is_leaf:
            data, example = example.data, example.clone()
            example.data = data
        return example


class _Closure(TorchFunctionMode):
    """Shows export an example for each tensor that the code closes over, wherever that lives."""

    def __init__(self, inputs: list[Any]) -> None:
        super().__init__()
        self.inputs, self.device = inputs, context.call_device()
        self.examples: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.borrowed: list[tuple[np.ndarray, bytes, torch.Tensor]] = []
        """The tensors that the code makes of NumPy's memory, of which export takes a copy when it ends."""

    def _note_borrowed(self, func: Any, source: Any, result: Any) -> None:
        if func in _LIFTING and type(source) is torch.Tensor and is_borrowed(source):
            with torch_modes.plain_torch():
                source = source.numpy()
        elif not (func in (torch.as_tensor, torch.asarray) and isinstance(source, np.ndarray)):
            return
        self.borrowed.append((source, source.tobytes(), result))

    def check_borrowed(self) -> None:
        if any(
            array.tobytes() != contents or torch_tensor.version(x) for array, contents, x in self.borrowed
        ):
            raise _dropped("a write to memory that a tensor shares with NumPy")

    def swap(self, tensor: Any) -> Any:
        if type(tensor) not in _REAL or tensor.is_meta or torch_autograd.func_unwrapped(tensor) is not tensor:
            return tensor  # No tensor, or one of export's own.
        if torch_autograd.func_unwrapped(tensor) is not tensor:
            raise _inner_derivative()
        if id(tensor) not in self.examples:
            with torch_modes.plain_torch():
                bridged(tensor)  # So that the trace knows that it was read.
            self.examples[id(tensor)] = tensor, _example(tensor)
        return self.examples[id(tensor)][1]

    def original(self, constant: torch.Tensor) -> torch.Tensor:
        return next((tensor for tensor, example in self.examples.values() if example is constant), constant)

    def _leaves_device(self, func: Any, given: list[Any]) -> bool:
        if self.device is None or self.device == torch.device("cpu"):
            to_cuda = func is torch.Tensor.to and any(
                isinstance(x, str | torch.device) and "cuda" in str(x) for x in given
            )
            return self.device is not None and (to_cuda or func is torch.Tensor.cuda)
        return func is torch.Tensor.cpu or (
            func is torch.Tensor.to and any(type(x) is str and x == "cpu" for x in given)
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            if func is torch.Tensor.register_hook:
                raise _dropped("a gradient hook")
            if any(
                map(torch_modes.is_dispatch_mode, filter(torch_modes.is_users, torch_modes.other_modes()))
            ):
                raise _dropped("a dispatch mode")
            plain_only.check(func, args, kwargs or {}, is_users=(is_users := lines.is_users_call(2)))
            if func == torch_tensor.get_grad and is_users:
                raise _dropped("a use of .grad")
            if func is torch.autograd.grad:
                raise _inner_derivative()
            if self._leaves_device(func, [*args, *(kwargs or {}).values()]):
                error = NotImplementedError(
                    'torch.export is shown tensors on the CPU. Use mode="jax" or "dynamo".'
                )
                raise eager.would_run(error, "moves a tensor to another device")
            if func in _READERS and type(args[0]) in _REAL:
                with torch_modes.plain_torch():
                    return func(to_host(bridged(args[0])), *args[1:], **(kwargs or {}))
            first, (args, kwargs) = next(iter(args), None), jax.tree.map(self.swap, (args, kwargs))
            self._note_borrowed(func, first, result := func(*args, **(kwargs or {})))
            # A write gives its example back, which the code must not keep.
            return self.original(result)
        return func(*args, **(kwargs or {}))


class _Flat(torch.nn.Module):
    """A call as export wants it: tensors in, new tensors out. Its containers are ours to rebuild."""

    def __init__(self, fn: graphs.Function, spec: trees.Spec, closure: _Closure, found: list[Any]) -> None:
        super().__init__()
        # In a closure, since export would take a module or a list among the attributes for its own.
        self.parts = lambda: (fn, spec, closure, found)

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        fn, spec, closure, found = self.parts()
        for fake, given in zip(inputs, closure.inputs, strict=True):
            copy_kind(given, fake)
        args, kwargs = trees.unflatten(spec, inputs)
        with closure:
            result = fn(*args, **kwargs)
        closure.check_borrowed()
        outputs, output_spec = trees.flatten((result, (args, kwargs)), trees.is_tensor)
        outputs = [closure.swap(x) for x in outputs]
        _check_gradients(outputs)
        position = {id(x): i for i, x in enumerate(inputs)}
        new = list({id(x): x for x in outputs if id(x) not in position}.values())
        position |= {id(x): len(inputs) + i for i, x in enumerate(new)}
        found[:] = output_spec, [position[id(x)] for x in outputs]
        return new


def _check_gradients(outputs: list[torch.Tensor]) -> None:
    for node in grad_attribute.upstream([x.grad_fn for x in outputs if x.grad_fn is not None], ()):
        if type(node).__name__ == "BackwardHookFunctionBackward" or torch_autograd.count_hooks(node):
            raise _dropped("a gradient hook")
        if torch_autograd.has_users_backward(node):
            error = NotImplementedError(
                f"torch.export drops {type(node).__name__}, the backward of a custom autograd.Function, so "
                'gradients would be wrong. Use mode="jax" or "dynamo", or call under torch.no_grad().'
            )
            raise eager.would_run(error, "has a custom backward, which torch.export drops,")


def _run(module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """`module(*inputs)`, with each checkpoint's nodes as a checkpoint again."""
    interpreter, graph = torch.fx.Interpreter(module, garbage_collect_values=False), module.graph
    interpreter.env = known = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))

    def run(nodes: list[torch.fx.Node]) -> None:
        for node in nodes:
            known[node] = interpreter.run_node(node)

    steps = [node for node in graph.nodes if node not in known]
    for region, nodes in itertools.groupby(
        steps, lambda x: x.meta.get("custom", {}).get(checkpointing.ANNOTATION)
    ):
        if region is not None and checkpointing.applies():
            checkpointing.recomputed(run, list(nodes))
        else:
            run(list(nodes))
    return known[graph.output_node()]


def through_export(fn: graphs.Function) -> graphs.Function:
    """`fn` by way of its exported graph. The result is to be traced, and is exported again for each trace."""

    @functools.wraps(fn, updated=())
    def exported(*args: Any, **kwargs: Any) -> Any:
        if not context.tracing():  # The call needs its Python code.
            return fn(*args, **kwargs)
        inputs, spec = trees.flatten((args, kwargs), trees.is_tensor)
        for cls in filter(subclasses.origin_of, map(type, inputs)):
            raise _dropped(f"a weight of the class {cls.__name__}")
        closure, found = _Closure(inputs), list[Any]()
        examples = tuple(map(_example, inputs))
        # A trace switches torch.compile off, and export needs it for control flow.
        with graphs.outside_environments(), torch.compiler.set_stance("default"):
            try:
                program = torch.export.export(_Flat(fn, spec, closure, found), examples, strict=False)
            except GuardOnDataDependentSymNode as error:
                raise errors.traced_value(error).with_traceback(error.__traceback__) from None
        graphs.make_traceable(program.graph_module)
        constants = [
            closure.original(program.constants[str(x.target)])  # type: ignore[arg-type]
            for x in program.graph_signature.input_specs
            if x.kind is not InputKind.USER_INPUT
        ]
        available = [*inputs, *_run(program.graph_module, [*constants, *inputs])]
        result, arguments = trees.unflatten(found[0], (available[i] for i in found[1]))
        trees.update_in_place((args, kwargs), arguments)
        return result

    return exported
