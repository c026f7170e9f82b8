"""`flex_attention`: on the attention dispatcher if its mods fit the kernels' options, and else by its formula."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from flaxbridge.base import patching, wide
from flaxbridge.base.compat import jax_core, torch_compiler, torch_flex, torch_modes
from flaxbridge.dispatch import autocast, devices, lowering, operators
from flaxbridge.dispatch.gradients import autograd, checkpointing
from flaxbridge.dispatch.gradients.jax_function import JaxFunction
from flaxbridge.dispatch.special import control_flow, flex_blocks, flex_export, flex_forms, flex_mods
from flaxbridge.dispatch.special.flex_mods import evaluate, reads
from flaxbridge.dispatch.state import jit_cache
from flaxbridge.ops.nn import attention
from flaxbridge.tensor.context import context
from flaxbridge.tensor.layout import MARKER

Tensor = torch.Tensor

# The most bytes of a dense mask or bias that is made for a kernel, and the most scores that the formula holds.
LARGEST_DENSE, MOST_SCORES = 2**30, 2**25


def patch(undo: contextlib.ExitStack) -> None:
    undo.enter_context(torch_flex.redirected(_entry))
    for (owner, name), by_hand in ((torch_flex.FROM_MASK_MOD, False), (torch_flex.FROM_LISTS, True)):
        made = vars(owner)[name]
        noting = flex_blocks.noting_source(getattr(made, "__func__", made), by_hand)
        undo.enter_context(patching.replaced(owner, name, classmethod(noting) if by_hand else noting))


def _entry(*arguments: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return torch_flex.original(*arguments[:-1], return_aux=arguments[-1])
    return _call(*arguments)


@torch_compiler.hidden_from_dynamo
def _call(q: Any, k: Any, v: Any, score_mod: Any, mask: Any, *rest: Any) -> Any:
    from flaxbridge.dispatch import functions  # It imports this file.

    *rest, options, aux = rest  # type: ignore[assignment]
    is_ours = bool(context.environments) and devices.involves_jax((q, k, v), {})
    if (is_ours or context.tracing()) and not torch_flex.under_torch_compile():
        options = {**(options or {}), torch_flex.IGNORES_LISTS: True}
    if not is_ours:
        is_exported = context.tracing() and torch.compiler.is_exporting()
        run = torch_flex.with_operator(flex_export.operator) if is_exported else torch_flex.original
        with torch_modes.modes_removed(
            functions.MODE, operators.MODE
        ):  # Torch's operator refuses a mode it doesn't know.
            return run(q, k, v, score_mod, mask, *rest, options, return_aux=aux)
    if context.tracing():  # A trace has one device, and torch compares those of its tensors.
        q, k, v = (x.to(MARKER) for x in (q, k, v))
    if mask is not None and mask.kv_num_blocks.device != MARKER:
        mask = copy.copy(mask)
        mask.kv_num_blocks = mask.kv_num_blocks.to(MARKER)
    flex_attention = torch_flex.with_operator(_attend)
    return flex_attention(q, k, v, score_mod, mask, *rest, options, return_aux=aux)


def captured(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Callable[..., Any],
    blocks: Sequence[Any],
    scale: float,
    options: dict[str, Any],
    of_scores: Sequence[Any] = (),
    of_mask: Sequence[Any] = (),
) -> tuple[Tensor, ...]:
    """The operator in a graph of Dynamo's or export's, whose mods take what they capture as arguments."""

    def closed(graph: Callable[..., Any], held: Sequence[Any]) -> Callable[..., Any]:
        def mod(*inputs: Any) -> Any:
            result = graph(*inputs, *held)
            return result[0] if isinstance(result, tuple | list) else result

        return mod

    parts = (*blocks[:-1], closed(blocks[-1], of_mask))
    if (
        not context.tracing()
    ):  # Dynamo's graph runs as plain torch the first time that it may never be reused.
        return tuple(torch_flex.OPERATOR(q, k, v, score_mod, blocks, scale, options, of_scores, of_mask))
    out, *statistics = _attend(q, k, v, closed(score_mod, of_scores), parts, scale, options)
    unit = math.log(2) if torch_flex.captured_statistics_are_natural(options) else 1
    return out, *(x * unit for x in statistics)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, score_mod: Any, parts: Any, scale: float, options: dict[str, Any]
) -> tuple[Tensor, ...]:
    """Torch's operator. Its results are the output, and each row's log-sum-exp and maximum in base 2."""
    if k.shape[0] not in (1, q.shape[0]):
        raise RuntimeError(f"Bq and Bkv must broadcast. Got Bq={q.shape[0]} and Bkv={k.shape[0]}")
    order = [*sorted(range(3), key=lambda axis: -q.stride()[axis]), 3]
    if torch.is_autocast_enabled("cpu"):
        (q, k, v), _ = autocast.cast((q, k, v), {}, torch.get_autocast_dtype("cpu"))
    k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
    with torch.autocast("cpu", enabled=False):
        positions = [torch.arange(size, device=MARKER) for size in (*q.shape[:3], k.shape[2])]
        blocks, dtype = torch_flex.Blocks.of(parts), torch.promote_types(q.dtype, torch.float32)
        score, mask = flex_mods.record(score_mod, dtype), flex_mods.record(blocks.mask_mod)
        mask = flex_blocks.whole_mask(blocks, mask, positions, options)
        out = _on_kernel(q, k, v, score, mask, scale, positions)
        statistics = [q.new_empty(0, dtype=dtype)] * 2
        if out is None or options["OUTPUT_LOGSUMEXP"] or options["OUTPUT_MAX"]:
            results = _by_formula(q, k, v if out is None else None, score, mask, scale, positions)
            out, statistics = results[2] if out is None else out, [x / math.log(2) for x in results[:2]]
    # Torch gives the output the query's order in memory.
    return out.permute(order).contiguous().permute([order.index(axis) for axis in range(4)]), *statistics


def _on_kernel(
    q: Tensor, k: Tensor, v: Tensor, score: Any, mask: Any, scale: float, positions: list[Tensor]
) -> Tensor | None:
    score, terms = flex_forms.without_masking(score)
    form = flex_forms.scores_of(score)
    if (
        form is None
        or not q.dtype == k.dtype == v.dtype
        or k.shape[:3] != v.shape[:3]
        or 0 in (*q.shape, *v.shape)
    ):
        return None
    scale *= form.gain * (1 if form.inner is None else form.inner)
    if not (isinstance(scale, int | float) and 0 < scale < math.inf):
        return None
    found = flex_forms.Mask(q.shape[2], k.shape[2])
    for term in (flex_forms.Term(mask, True), *terms):
        found.require(term)
    for expressions, size in ((found.dense, 1), ([score] * form.has_bias, 4)):
        axes = frozenset().union(*map(reads, expressions))
        size *= math.prod(x.shape[0] for axis, x in enumerate(positions) if axis in axes)
        if isinstance(size, int) and size > LARGEST_DENSE:
            return None

    operands = {"q": q, "k": k, "v": v}
    if found.dense:
        operands["mask"] = _all_of(found.dense, positions)
    if form.has_bias:
        operands["bias"] = evaluate(score, positions, q.new_zeros((), dtype=score.dtype))
    if found.segments or found.of_queries or found.of_keys:
        zero, arrays = q.new_zeros((), dtype=torch.int8), []
        sides = zip(found.segments or (zero, zero), (found.of_queries, found.of_keys), (q, k), strict=True)
        for ids, conditions, side in sides:
            parts = evaluate(ids, positions), _all_of([zero == 0, *conditions], positions)
            arrays += [x.flatten(1).expand(q.shape[0], side.shape[2]) for x in parts]
        operands["q_segment_ids"], operands["kv_segment_ids"] = autograd.apply(_SEGMENTS, arrays)
    env, softcap = context.environment, None if form.inner is None else abs(form.gain)
    kernel = _kernel(
        tuple(operands),
        lowering.precision_of("matmul"),
        jit_cache.jax_settings(),
        band=(found.lowest, found.highest),
        scale=scale,
        softcap=softcap,
        settings=attention.AttentionSettings(env.mesh, env.use_flash_attention),
    )
    return autograd.apply(kernel, list(operands.values()))[0]


def _all_of(conditions: list[Any], positions: list[Tensor]) -> Tensor:
    return functools.reduce(torch.logical_and, (evaluate(x, positions).bool() for x in conditions))


_SEGMENTS = JaxFunction(functools.partial(wide.keeping, attention.segments), {})


@functools.lru_cache(1024)
def _kernel(names: tuple[str, ...], precision: str, trace_settings: Any, **options: Any) -> JaxFunction:
    def on_arrays(*operands: Any) -> list[Any]:
        with lowering.precision_context(precision, operands[:3]):
            return [attention.in_a_band(**dict(zip(names, operands, strict=True)), **options)]

    def flex_attention(*operands: Any) -> list[Any]:
        return list(wide.keeping(on_arrays, *operands))

    return JaxFunction(flex_attention, {})


def _by_formula(
    q: Tensor, k: Tensor, v: Tensor | None, score: Any, mask: Any, scale: float, positions: list[Tensor]
) -> list[Tensor]:
    """Each row's log-sum-exp and maximum, and with `v` the output. It takes a few rows at a time."""
    dtype, groups = torch.promote_types(q.dtype, torch.float32), q.shape[1] // k.shape[1]
    keys = k.to(dtype).repeat_interleave(groups, 1).mT
    v = None if v is None else v.to(q.dtype).repeat_interleave(groups, 1)

    def attend(queries: Tensor, rows: Tensor) -> list[Tensor]:
        here, scores = [*positions[:2], rows, positions[3]], queries.to(dtype) @ keys * scale
        scores = torch.where(evaluate(mask, here), evaluate(score, here, scores).expand_as(scores), -math.inf)
        is_empty = (scores == -math.inf).all(-1, keepdim=True)
        safe = scores.to(dtype).masked_fill(is_empty, 0)  # Or the gradient of an empty row would be NaN.
        statistics = [
            x.masked_fill(is_empty[..., 0], -math.inf) for x in (safe.logsumexp(-1), safe.max(-1)[0])
        ]
        return (
            statistics
            if v is None
            else [*statistics, safe.softmax(-1).masked_fill(is_empty, 0).to(q.dtype) @ v]
        )

    length, count = q.shape[2], math.prod(x.shape[0] for x in positions)
    if not isinstance(count, int) or count <= MOST_SCORES:
        return attend(q, positions[2])
    size = max(1, MOST_SCORES * length // count)
    rows = torch.arange(-(-length // size) * size, device=MARKER).clamp(max=length - 1).view(-1, size)
    pieces = q[:, :, rows].movedim(2, 0), rows
    step = functools.partial(checkpointing.where_differentiated, attend)
    if jax_core.current_trace() is None:
        stacks = list(map(torch.stack, zip(*map(step, *pieces), strict=True)))
    else:
        stacks = control_flow.scan(step, [], pieces)
    return [x.movedim(0, 2).flatten(2, 3)[:, :, :length].contiguous() for x in stacks]
