"""Finds the attention kernels' options in the expressions of a score_mod and a mask_mod.

Each rule is an identity that holds for all values. What no rule covers stays an expression.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import torch

from flaxbridge.base import dtypes
from flaxbridge.base.compat import torch_modes
from flaxbridge.dispatch.special import flex_mods
from flaxbridge.dispatch.special.flex_mods import BATCH, KEY, QUERY, SCORE, Node, reads
from flaxbridge.ops.table import aten
from flaxbridge.tensor import values
from flaxbridge.tensor.tensor import bridged, to_host, value_of

_AND, _OR = (
    {"bitwise_and", "logical_and", "and", "mul", "minimum"},
    {"bitwise_or", "logical_or", "or", "maximum"},
)
_NOT, _SAME = {"bitwise_not", "logical_not"}, {"clone", "alias", "to_copy", "view", "expand"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# Positions with offsets and factors up to these can't overflow.
_LARGEST_OFFSET, _LARGEST_FACTOR = 2**24, 16


def _number(x: Any) -> Any:
    """The value of a number or of a 0-d tensor, if it is known now and needs no gradient; else None."""
    if isinstance(x, torch.Tensor):
        if x.ndim or x.requires_grad or isinstance(value_of(x), values.Tracer):
            return None
        return bridged(x).tolist()
    return x if isinstance(x, int | float) else None


def _bare(x: Any) -> Any:
    """The expression without outer steps that change nothing."""
    while isinstance(x, Node) and x.name in _SAME and x.is_scalar and _is_like(x.args[0], x):
        x = x.args[0]
    return x


def _is_like(x: Any, node: Node) -> bool:
    return isinstance(x, Node) and x.is_scalar and x.dtype == node.dtype


def _signed_operands(node: Node) -> list[tuple[Any, Any]] | None:
    """The operands of a sum, a difference or a multiple, each with its factor."""
    name, args = node.name, node.args
    if name in ("add", "sub", "rsub"):
        alpha = _number(args[2] if len(args) > 2 else node.kwargs.get("alpha", 1))
        first, second = args[1::-1] if name == "rsub" else args[:2]
        return None if alpha is None else [(first, 1), (second, alpha if name == "add" else -alpha)]
    if name == "neg":
        return [(args[0], -1)]
    if name == "mul":
        return next(([(x, n)] for x, y in (args, args[::-1]) if (n := _number(y)) is not None), None)
    if name == "div" and node.kwargs.get("rounding_mode") is None and (n := _number(args[1])):
        return [(args[0], 1 / n)]
    return None


def _drift(x: Any, known: dict[Node, int | None]) -> int | None:
    """By how much a value grows when the query and the key both move on by one; None unless that is fixed.

    So with 0, it is a function of the distance between the two and of known numbers.
    """
    if not isinstance(x, Node):
        return (
            None if isinstance(x, torch.Tensor | torch.SymInt | torch.SymFloat) and _number(x) is None else 0
        )
    if x not in known:
        known[x] = _drift_of_node(x, known) if x.is_scalar and x.reads <= {QUERY, KEY} else None
    return known[x]


def _drift_of_node(node: Node, known: dict[Node, int | None]) -> int | None:
    if node.op is None:
        return 1
    operands = (*node.args, *node.kwargs.values())
    drifts: list[Any] = [_drift(x, known) for x in operands]
    if None in drifts:
        return None
    if not any(drifts):
        tags = getattr(node.op, "tags", ())
        return (
            0
            if torch.Tag.pointwise in tags or node.name in {*_SAME, "rsub", "floor_divide", "masked_fill"}
            else None
        )
    if node.name in _SAME:
        return drifts[0] if _is_exact(node) else None
    if not all(map(_is_exact, node.args)):
        return None
    if node.name in _COMPARISONS:
        return 0 if drifts[0] == drifts[1] else None
    if not _is_exact(node) or (parts := _signed_operands(node)) is None:
        return None
    total = sum(factor * _drift(x, known) for x, factor in parts)
    return total if abs(total) <= _LARGEST_FACTOR else None


def _is_exact(x: Any) -> bool:
    if isinstance(x, Node):
        return x.dtype in (torch.int32, torch.int64)
    return isinstance(n := _number(x), int) and abs(n) <= _LARGEST_OFFSET


class Term(NamedTuple):
    """A condition for a query to see a key: the expression `holds`, or does not."""

    expression: Any
    holds: bool

    def as_expression(self) -> Any:
        x = self.expression
        return x if self.holds else Node(aten.logical_not.default, (x,), {}, reads(x), torch.bool)


@dataclasses.dataclass
class Mask:
    """A query sees a key if the band, the segments and all the other expressions allow it."""

    q_len: Any
    kv_len: Any
    lowest: int | None = None
    highest: int | None = None
    segments: tuple[Node, Node] | None = None
    """Of the queries and of the keys."""
    of_queries: list[Any] = dataclasses.field(default_factory=list)
    of_keys: list[Any] = dataclasses.field(default_factory=list)
    dense: list[Any] = dataclasses.field(default_factory=list)

    def require(self, term: Term) -> None:
        x, holds = term = Term(_bare(term.expression), term.holds)
        if not isinstance(x, Node) and (known := _number(x)) is not None and bool(known) == holds:
            return
        if isinstance(x, Node) and _drift(x, {}) == 0 and self._narrow_band(term):
            return
        if parts := _conjuncts(term):
            for part in parts:
                self.require(part)
        elif reads(x) <= {BATCH, KEY}:
            self.of_keys.append(term.as_expression())
        elif reads(x) <= {BATCH, QUERY}:
            self.of_queries.append(term.as_expression())
        elif self.segments is None and (sides := _equal_sides(term)):
            self.segments = sides
        else:
            self.dense.append(term.as_expression())

    def _narrow_band(self, term: Term) -> bool:
        """Tries each distance on the host. It gives whether the term is a band and no more."""
        if not (isinstance(self.q_len, int) and isinstance(self.kv_len, int)):
            return False

        def holds(q: torch.Tensor, k: torch.Tensor) -> Any:
            return flex_mods.replay(term.as_expression(), {QUERY: q, KEY: k}, lambda x: to_host(bridged(x)))

        with torch_modes.plain_torch():
            distance = torch.arange(1 - self.q_len, self.kv_len, device="cpu")
            seen = distance[
                torch.vmap(holds)((-distance).clamp(min=0), distance.clamp(min=0)).bool()
            ].tolist()
        if not seen:
            return False
        lowest = seen[0] if self.lowest is None else max(self.lowest, seen[0])
        highest = seen[-1] if self.highest is None else min(self.highest, seen[-1])
        if lowest > highest:
            return False
        self.lowest, self.highest = lowest, highest
        return len(seen) == seen[-1] - seen[0] + 1


def _conjuncts(term: Term) -> list[Term]:
    x, holds = term
    if (
        not isinstance(x, Node)
        or not x.args
        or any(getattr(y, "dtype", torch.bool) != torch.bool for y in (x, *x.args))
    ):
        return []
    if x.name in _NOT:
        return [Term(x.args[0], not holds)]
    operands = (
        [y if isinstance(y, Node | torch.Tensor) else torch.tensor(y) for y in x.args]
        if x.name in _AND | _OR
        else x.args
    )
    if x.name in (_AND if holds else _OR):
        return [Term(y, holds) for y in operands]
    if x.name in (_OR if holds else _AND):  # As `or_masks` starts with False.
        return next(
            ([Term(y, holds)] for y, z in (operands, operands[::-1]) if _number(z) is (not holds)), []
        )
    if x.name == "where":
        for side, (kept, other) in ((True, x.args[1:]), (False, x.args[:0:-1])):
            if _number(other) is (not holds):
                return [Term(x.args[0], side), Term(kept, holds)]
    return []


def _equal_sides(term: Term) -> tuple[Node, Node] | None:
    """For `f(batch, query) == g(batch, key)` on integers, the two sides."""
    x, holds = term
    if x.name != ("eq" if holds else "ne"):
        return None
    sides = x.args
    if (
        isinstance(sides[0], Node)
        and sides[0].name == "sub"
        and not sides[0].kwargs
        and _number(sides[1]) == 0
    ):
        sides = sides[0].args
    if not all(
        isinstance(y, Node) and y.dtype == sides[0].dtype and not dtypes.is_inexact(y.dtype) for y in sides
    ):
        return None
    pairs = sides, sides[::-1]
    return next(((q, k) for q, k in pairs if q.reads <= {BATCH, QUERY} and k.reads <= {BATCH, KEY}), None)


def without_masking(score: Any) -> tuple[Any, list[Term]]:
    """A score_mod without the last steps that set scores to -inf, and the conditions of those steps."""
    x = _bare(score)
    if isinstance(x, Node) and x.name in ("where", "masked_fill"):
        condition, *branches = x.args if x.name == "where" else (x.args[1], x.args[2], x.args[0])
        for holds, (kept, other) in ((True, branches), (False, branches[::-1])):
            if SCORE not in reads(condition) and _is_like(kept, x) and _number(other) == -math.inf:
                rest, terms = without_masking(kept)
                return rest, [Term(condition, holds), *terms]
    return x, []


class Scores(NamedTuple):
    """`gain * score`, or `gain * tanh(inner * score)`. With a bias, add the whole expression at a score of 0."""

    gain: float = 1.0
    inner: float | None = None
    has_bias: bool = False


def scores_of(score: Any) -> Scores | None:
    x = _bare(score)
    if SCORE not in reads(x) or not x.is_scalar:
        return None
    if x.op is None:
        return Scores()
    parts = [(x.args[0], 1)] if x.name == "tanh" else _signed_operands(x) or []
    moving = [(y, factor) for y, factor in parts if SCORE in reads(y)]
    if len(moving) != 1 or not _is_like(moving[0][0], x) or (form := scores_of(moving[0][0])) is None:
        return None
    if x.name == "tanh":
        return Scores(inner=form.gain) if form.inner is None and not form.has_bias else None
    return Scores(form.gain * moving[0][1], form.inner, form.has_bias or len(parts) > 1)
