"""What Dynamo and `torch.export` share: the block in which they capture, and their graphs as torch code."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from flaxbridge.base.compat import torch_autocast, torch_flex, torch_modes
from flaxbridge.dispatch import functions, operators
from flaxbridge.dispatch.environment import disable_temporarily
from flaxbridge.dispatch.gradients import checkpointing
from flaxbridge.dispatch.special import flex_attention

Function = Callable[..., Any]
# What Hugging Face gives Dynamo in place of a float32 `grouped_mm`, for which Inductor has no kernel.
_EXPERTS_LOOP = "transformers.grouped_mm_fallback"


@contextlib.contextmanager
def outside_environments() -> Iterator[None]:
    """Takes our modes off torch's stacks as well, since Dynamo captures nothing under a dispatch mode."""
    with (
        disable_temporarily(),
        torch_modes.modes_removed(functions.MODE, operators.MODE),
        torch_flex.CAPTURED_WITH_GRADIENTS,
    ):
        yield


def _cond(pred: Any, true_fn: Function, false_fn: Function, operands: Sequence[Any]) -> Any:
    return torch.cond(pred, true_fn, false_fn, tuple(operands))


def _while_loop(cond_fn: Function, body_fn: Function, carried: Sequence[Any], fixed: Sequence[Any]) -> Any:
    return torch.while_loop(
        lambda *xs: cond_fn(*xs, *fixed), lambda *xs: body_fn(*xs, *fixed), tuple(carried)
    )


def _checkpoint(body: Function, *args: Any, **options: Any) -> Any:
    return checkpointing.where_differentiated(body, *args)


def _flex_options(node: Any) -> dict[str, Any]:
    """The kernel options of a `flex_attention`, with what only the graph around it shows."""
    options, counts = dict(node.args[6]), torch_flex.Blocks.of(node.args[4]).partial[0]
    if not any(user.users and user.args[1:] != (0,) for user in node.users):
        options["OUTPUT_LOGSUMEXP"] = False  # On CUDA, torch asks for it for its own backward pass.
    is_dynamos = "example_value" in counts.meta
    if is_dynamos and counts.op != "placeholder" and "create_block_mask" not in (counts.stack_trace or ""):
        options[torch_flex.BY_HAND] = True
    return options


def make_traceable(module: torch.fx.GraphModule, device_type: str = "cpu") -> None:
    """Rewrites a graph that was captured on `device_type`, and those inside it, to run in a compiled call."""
    replacements = {
        torch.ops.higher_order.cond: _cond,
        torch.ops.higher_order.while_loop: _while_loop,
        torch.ops.higher_order.tag_activation_checkpoint: _checkpoint,
        torch_flex.OPERATOR: flex_attention.captured,
        # Export drops a `contiguous()` that its own strides made needless, and attention's may differ here.
        torch.ops.aten.view.default: torch.ops.aten.reshape.default,
    }
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in part.graph.nodes:
                node.target = replacements.get(node.target, node.target)
                if str(node.target).removesuffix(".default") == _EXPERTS_LOOP:
                    node.target = torch.nn.functional.grouped_mm
                if node.target is flex_attention.captured:
                    node.update_arg(6, _flex_options(node))
                # In a trace for CUDA, "cpu" would mean CUDA too. Dynamo knows that this block does not.
                if node.target is torch_autocast.enter_autocast and (device_type, node.args[0]) == (
                    "cuda",
                    "cpu",
                ):
                    node.args = torch_autocast.IDLE_DEVICE, torch.bfloat16, False, None
            part.recompile()
