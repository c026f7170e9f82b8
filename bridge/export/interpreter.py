"""Calls a graph's operators on tensors of the "jax" device, which hands them to the one dispatcher."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from flaxbridge.base import errors, trees
from flaxbridge.base.compat import torch_ops
from flaxbridge.dispatch.special import control_flow, flex_attention
from flaxbridge.export.dimensions import Sizes
from flaxbridge.tensor import symbols
from flaxbridge.tensor.layout import MARKER, Layout
from flaxbridge.tensor.tensor import Tensor, array_of, from_value, value_of

Graph = Callable[..., Sequence[Any]]


class ExportError(NotImplementedError):
    """An exported program does something that a JAX program can't."""


class Interpreter(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule, sizes: Sizes) -> None:
        super().__init__(module)
        self.sizes, self.extra_traceback = sizes, False

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        found = super().get_attr(target, args, kwargs)
        if not isinstance(found, torch.fx.GraphModule):
            return found
        return lambda *operands: Interpreter(found, self.sizes).run(*operands, enable_io_processing=False)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = torch.fx.node.map_aggregate(
            (args, kwargs), lambda x: MARKER if isinstance(x, torch.device) else x
        )
        if getattr(target, "namespace", None) != "higher_order":
            return target(*args, **kwargs)
        if target.name() not in _HIGHER_ORDER:
            raise NotImplementedError(
                f"Of torch's higher-order operators, only {', '.join(_HIGHER_ORDER)} are known."
            )
        return _HIGHER_ORDER[target.name()](*args, **kwargs)

    def run_node(self, node: torch.fx.Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        try:
            result = super().run_node(node)
            if torch_ops.is_overload(node.target) and isinstance(result, Tensor):
                result = self._as_recorded(node, result)
            if symbols.active():
                # Views and factories are lowered when they are read, which would blame a later operator.
                for tensor in result if isinstance(result, list | tuple) else [result]:
                    if isinstance(tensor, Tensor):
                        array_of(tensor)
            self.sizes.collect_guards()
        except (ExportError, errors.MissingOperatorError):
            raise
        except Exception as error:
            if reason := _reason(error):
                raise ExportError(f"{node.target} can't be exported{_source(node)}\n{reason}") from error
            error.add_note(f"In {node.target}{_source(node)}")
            raise
        return result

    def _as_recorded(self, node: torch.fx.Node, result: Tensor) -> Tensor:
        """Checks the shape against torch's, and takes on its strides, on which the graph's views rely."""
        recorded = node.meta.get("val")
        if not isinstance(recorded, torch.Tensor) or (layout := layout_like(recorded, self.sizes)) is None:
            return result
        if layout.shape != result._layout.shape:
            raise NotImplementedError(
                f"It gives shape {result._layout.shape}, where torch recorded {layout.shape}."
            )
        is_new = result._view.parent is None and not any(
            result is self.env.get(x) for x in node.all_input_nodes
        )
        if is_new and symbols.hashable(layout.strides) != symbols.hashable(result._layout.strides):
            return from_value(value_of(result), layout._replace(dtype=result._layout.dtype))
        return result


def layout_like(recorded: torch.Tensor, sizes: Sizes) -> Layout | None:
    """The layout in this call of a tensor that the program recorded, unless values decide it."""
    shape, strides = (tuple(map(sizes.here, part)) for part in (recorded.shape, recorded.stride()))
    return (
        None if any(size is None for size in shape + strides) else Layout(shape, strides, 0, recorded.dtype)
    )


def _reason(error: Exception) -> str | None:
    if isinstance(error, errors.TracedValueError):
        return (
            "It needs a tensor's value in Python, or its result's shape depends on one. A JAX program has only "
            "shapes that follow from those of its inputs: use torch.where, masked_fill or torch.cond."
        )
    if isinstance(error, errors.StateError) and "Random numbers" in str(error):
        return (
            "It draws random numbers, and has no key. Export the module in eval mode, or give the function "
            "from exported_program_to_jax a key as rng=."
        )
    if symbols.active():
        return f"{type(error).__name__}: {error}\nIf a dynamic dimension is the cause, make it static."
    return str(error) if isinstance(error, NotImplementedError) else None


def _source(node: torch.fx.Node) -> str:
    """The innermost line outside torch, of those that made the node."""
    frames = (node.stack_trace or "").split("File ")[1:]
    own = [frame for frame in frames if not frame.startswith(f'"{torch.__path__[0]}')]
    return f", at {own[-1].rstrip()}" if own else "."


def _on_tensors(graph: Graph, operands: Sequence[Any]) -> Graph:
    """The graph as a function of the tensors among its operands. The others are sizes."""

    def call(*tensors: Any) -> Sequence[Any]:
        rest = iter(tensors)
        return graph(*(next(rest) if trees.is_tensor(x) else x for x in operands))

    return call


def _never_called(*args: Any) -> Any:
    raise AssertionError("An exported program runs on the jax device.")


def _cond(predicate: Any, if_true: Graph, if_false: Graph, operands: Sequence[Any]) -> Any:
    if isinstance(predicate, torch.SymBool):
        predicate = Tensor.wrap(symbols.as_array(predicate))
    if_true, if_false = _on_tensors(if_true, operands), _on_tensors(if_false, operands)
    return control_flow.cond(
        _never_called, predicate, if_true, if_false, list(filter(trees.is_tensor, operands))
    )


def _while_loop(test: Graph, body: Graph, carried: Sequence[Any], others: Sequence[Any]) -> Any:
    return control_flow.while_loop(
        _never_called, lambda *xs: test(*xs, *others), lambda *xs: body(*xs, *others), carried
    )


def _scan(body: Graph, start: Sequence[Any], rows: Sequence[Any], others: Sequence[Any]) -> Any:
    return control_flow.scan(lambda *xs: body(*xs, *others), start, rows)


def _within(block: contextlib.AbstractContextManager[Any], graph: Graph, *operands: Any) -> Any:
    with block:
        return graph(*operands)


def _autocast(device: str, dtype: torch.dtype | None, enabled: bool, cache: Any, *call: Any) -> Any:
    dtype = dtype or torch.get_autocast_dtype(device)
    return _within(torch.autocast("cpu", dtype, enabled, cache_enabled=False), *call)


_HIGHER_ORDER: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "flat_apply": torch.ops.higher_order.flat_apply,  # How `create_block_mask` indexes.
    "flex_attention": flex_attention.captured,
    "map_impl": lambda body, rows, others: _scan(body, [], rows, others),
    "wrap_with_set_grad_enabled": lambda enabled, *call: _within(torch.set_grad_enabled(enabled), *call),
    "wrap_with_autocast": _autocast,
}
