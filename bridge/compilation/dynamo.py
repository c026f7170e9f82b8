"""Mode "dynamo": the `torch.compile` back end, which runs each of Dynamo's graphs as a compiled call."""

from __future__ import annotations

import copy
import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.split_module import split_module

from flaxbridge.base import moved, trees
from flaxbridge.base.compat import torch_autograd, torch_compiler, torch_modes, torch_modules
from flaxbridge.compilation import graphs
from flaxbridge.interop.transforms import compiler_options
from flaxbridge.program import trace
from flaxbridge.program.compiled import Compiled
from flaxbridge.program.methods import CompiledMethods
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, layout_of

# The latest graph of each of Dynamo's frames.
_LATEST: weakref.WeakValueDictionary[Any, _Graph] = weakref.WeakValueDictionary()


def backend(module: GraphModule, examples: Sequence[Any], *, options: dict[str, Any] | None = None) -> Any:
    """What `torch.compile(backend="flaxbridge")` finds through the entry point. `options` go to `jax.jit`."""
    own = GraphModule(module, copy.deepcopy(module.graph))  # Dynamo reads its graph again afterwards.
    torch_compiler.guard_empty_hooks()
    jit_options, break_after = compiler_options(options), torch_compiler.break_after(module)
    takes_gradients = torch_compiler.code_names("grad") or (break_after and "autograd.grad" in break_after[2])
    if takes_gradients and (links := _links(own)):
        return _in_parts(own, links, jit_options, break_after)
    graph = _Graph(own, jit_options, break_after)
    # Dynamo makes a graph for each value of a counter. From the third on, one must be called twice to be compiled.
    (frame, number), shapes = torch_compiler.graph_number(), [str(getattr(x, "shape", "")) for x in examples]
    if number and (last := _LATEST.get(frame)) and last.calls == 1 and last.shapes == shapes:
        graph.unused_before = last.unused_before + 1
    graph.shapes, _LATEST[frame] = shapes, graph
    return graph.run


__getattr__ = functools.partial(moved.look_up, __name__)


def _values(node: Node) -> list[torch.Tensor]:
    """The tensors that Dynamo saw the node give."""
    value: Any = node.meta.get("example_value")
    return [x for x in (value if isinstance(value, tuple | list) else [value]) if trees.is_tensor(x)]


def _storages(node: Node) -> set[int]:
    """The wrappers of `torch.func` have none, and no step of theirs can be taken outside their transformation."""
    return {id(x.untyped_storage()) for x in _values(node) if torch_autograd.func_unwrapped(x) is x}


def _base(node: Node) -> Node | None:
    """The operand whose memory the node's result shares: it is a view of that, or has written to it."""
    if getattr(node.target, "namespace", None) == "higher_order":
        return None
    own = _storages(node)
    return next((n for n in node.all_input_nodes if own & _storages(n)), None)


def _root(node: Node) -> Node:
    """The node that made, or was given, the memory of this one's result."""
    while (base := _base(node)) is not None:
        node = base
    return node


def _links(module: GraphModule) -> list[Node]:
    """The results that require grad and that the graph goes on to compute with."""
    if any(torch_autograd.func_unwrapped(x) is not x for node in module.graph.nodes for x in _values(node)):
        return []  # A program can't end inside one of `torch.func`'s transformations.
    output = module.graph.output_node()
    return [
        node
        for node in output.all_input_nodes
        if node.op != "placeholder" and len(node.users) > 1 and any(x.requires_grad for x in _values(node))
    ]


def _in_parts(module: GraphModule, links: list[Node], jit_options: dict[str, Any], break_after: Any) -> Any:
    """A new program after each link. Torch has no gradient of one result of a program with respect to another."""
    whole = split_module(module, module, lambda x: sum(link < x for link in links), keep_original_order=True)
    for node in (parts := whole.graph.find_nodes(op="call_module")):
        graph = _Graph(getattr(whole, node.target), jit_options, break_after if node is parts[-1] else None)
        with whole.graph.inserting_before(node):
            node.replace_all_uses_with(whole.graph.call_function(graph.run, node.args))
        whole.graph.erase_node(node)
    return lambda *inputs: torch.fx.Interpreter(whole).run(*inputs)


def _lift_attributes(module: GraphModule) -> list[torch.Tensor]:
    """Makes the tensors that a graph holds, such as an optimizer's, its first inputs, so that it may write them."""
    held: list[torch.Tensor] = []
    for node in module.graph.find_nodes(op="get_attr"):
        if trees.is_tensor(tensor := operator.attrgetter(node.target)(module)):
            with module.graph.inserting_before(None):
                node.replace_all_uses_with(module.graph.placeholder(f"held_{node.name}"), propagate_meta=True)
            module.graph.erase_node(node)
            held.insert(0, tensor)
    return held


class _Graph:
    """One graph. Python goes on with its results, so they have torch's devices, strides and aliasing."""

    def __init__(self, module: GraphModule, jit_options: dict[str, Any], break_after: Any) -> None:
        self.module, self.break_after, graph = module, break_after, module.graph
        self.calls, self.unused_before, self.shapes = 0, 0, list[str]()
        self.held = _lift_attributes(module)
        self.inputs: list[Node] = graph.find_nodes(op="placeholder")
        self.numbers = {node for node in self.inputs if self._unwrap_number(node)}
        output = graph.output_node()
        self.outputs: Any = output.args[0]
        self.views = self._shared_views(output.all_input_nodes)
        needed = [*output.all_input_nodes, *(n for view in self.views for n in view.all_input_nodes)]
        self.results = [n for n in dict.fromkeys(needed) if n not in self.views and n.op != "placeholder"]
        output.args = (tuple(self.results),)
        self.differentiable = any(x.requires_grad for node in self.results for x in _values(node))
        kinds = {x.device.type for node in graph.nodes for x in _values(node)}
        graphs.make_traceable(module, "cuda" if "cuda" in kinds else "cpu")
        self.compiled = Compiled(
            self.traced,
            jit_options=jit_options,
            name_arguments=self._name_arguments,
            in_place="breaks",
        )

    def _unwrap_number(self, node: Node) -> bool:
        """Dynamo passes a Python float that has changed as a tensor, for the graph to read with `item()`."""
        if not node.users or any(user.target != "item" for user in node.users):
            return False
        for user in list(node.users):
            user.replace_all_uses_with(node)
            self.module.graph.erase_node(user)
        return True

    @staticmethod
    def _shared_views(outputs: list[Node]) -> dict[Node, Node | None]:
        """The steps to each output that aliases an input or another output, which no compiled result does.

        They are taken again outside the program. A write is done already, and maps to the node it wrote to.
        """
        roots = [_root(node) for node in outputs]
        steps: dict[Node, Node | None] = {}
        for node, root in zip(outputs, roots, strict=True):
            if root.op == "placeholder" or roots.count(root) > 1:
                while (base := _base(node)) is not None:
                    steps[node] = base if node.meta["example_value"] is base.meta["example_value"] else None
                    node = base
        return dict(sorted(steps.items(), key=lambda step: step[0]))

    def _name_arguments(self, args: Any, _: Any) -> dict[str, Any]:
        pairs = zip(self.inputs, args, strict=True)
        return {f"the input {node.target}": x for node, x in pairs if type(x) is not int or node.users}

    def traced(self, *inputs: Any, grad: bool) -> Any:
        with torch.set_grad_enabled(grad):
            results = self.module.forward(*inputs)
            strides = [layout_of(x).of_copy().strides if trees.is_tensor(x) else None for x in results]
            return results, strides, torch.is_grad_enabled()

    def run(self, *inputs: Any) -> Any:
        if modes := [x for x in torch_modes.function_modes() if torch_modes.is_users(x)]:
            with torch_modes.modes_removed(*modes):  # Dynamo has put what they do into the graph.
                return self.run(*inputs)
        if context.observer is not None:
            context.observer(self.break_after)
        inputs = (*self.held, *inputs)
        known = {n: x.item() if n in self.numbers else x for n, x in zip(self.inputs, inputs, strict=True)}
        grad, self.calls = torch.is_grad_enabled(), self.calls + 1
        is_idle = (self.calls == 1 and self.unused_before >= 2) or not any(
            map(trees.is_tensor, known.values())
        )
        run = self.traced if is_idle else self.compiled
        with torch.set_grad_enabled(grad or self.differentiable):  # The graph may switch grad mode on.
            results, strides, grad = run(*known.values(), grad=grad)
        for node, x, wanted in zip(self.results, results, strides, strict=True):
            known[node] = x if wanted is None else _laid_out(x, wanted, _values(node))
        if self.views:
            interpreter = torch.fx.Interpreter(self.module, garbage_collect_values=False)
            interpreter.env = known
        for node, written in self.views.items():
            with torch.set_grad_enabled(any(x.requires_grad for x in _values(node))):
                known[node] = interpreter.run_node(node) if written is None else known[written]
        torch.set_grad_enabled(grad)
        return torch.fx.node.map_arg(self.outputs, known.__getitem__)


def _laid_out(x: torch.Tensor, strides: tuple[int, ...], examples: list[torch.Tensor]) -> torch.Tensor:
    x = x.to(examples[0].device) if examples else x
    return x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)


def compile_function(
    fn: graphs.Function, jit_options: dict[str, Any], traced: graphs.Function | None = None
) -> graphs.Function:
    """`torch.compile` with this back end, also inside `with env:`, and with RNNs kept in the graph.

    Dynamo can't follow tensors on the "jax" device, and misses torch's global hooks. A call with either goes to
    `traced`, as in mode "jax".
    """
    compiled = torch.compile(fn, backend=backend, options=jit_options or None)
    whole, module = traced or Compiled(fn, jit_options=jit_options), getattr(fn, "__self__", None)

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if context.tracing():
            return fn(*args, **kwargs)
        first = next(module.parameters(), None) if isinstance(module, torch.nn.Module) else None
        tensors = trees.flatten((first, args, kwargs), trees.is_tensor)[0]
        if not (any(isinstance(x, Tensor) for x in tensors) or any(torch_modules.global_hooks())):
            with graphs.outside_environments(), torch_compiler.dynamo_captures_rnns():
                return compiled(*args, **kwargs)
        return whole(*args, **kwargs)

    setattr(call, trace.COMPILED, True)
    return call


class DynamoMethods:
    """Calls a module's methods through Dynamo, for a `JittableModule`."""

    def __init__(self, module: torch.nn.Module, jit_options: dict[str, Any]) -> None:
        self.module, self.jit_options, self.traced = module, jit_options, CompiledMethods(module, jit_options)
        self.children = self.traced.children
        self.compiled: dict[str, tuple[Any, graphs.Function]] = {}

    def __call__(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        fn = getattr(self.module, method)
        if method not in self.compiled or self.compiled[method][0] != fn:
            self.compiled[method] = (
                fn,
                compile_function(fn, self.jit_options, functools.partial(self.traced, method)),
            )
        return self.compiled[method][1](*args, **kwargs)
