"""Patterns that XLA does not improve by itself. These apply to a traced program, before it is differentiated.

A pattern takes an equation, and a function that gives the equation behind a value if nothing else reads that value.
It gives None, or a JAX function with the values to call it on in place of the equation.
"""

from __future__ import annotations

import collections
from typing import Any

from jax.extend.core import Literal

from flaxbridge.base.compat import jax_core
from flaxbridge.dispatch.names import operator_of
from flaxbridge.program.rewrite import gated_matmul, projected_loss

# By the operator that a pattern ends in.
PATTERNS = {
    "nll_loss_forward": projected_loss.match,
    **dict.fromkeys(("mm", "addmm", "_grouped_mm"), gated_matmul.match),
}


def rewrite(closed: Any) -> Any:
    if not any(operator_of(x)[0] in PATTERNS for x in closed.jaxpr.eqns):
        return closed
    jaxpr = jax_core.without_unused(closed.jaxpr)
    reads = [*jaxpr.outvars, *(x for equation in jaxpr.eqns for x in equation.invars)]
    uses = collections.Counter(x for x in reads if not isinstance(x, Literal))
    makers = {x: equation for equation in jaxpr.eqns for x in equation.outvars if uses[x] == 1}

    def replacement(equation: Any) -> Any:
        match = PATTERNS.get(operator_of(equation)[0])
        found = match and match(equation, lambda x: None if isinstance(x, Literal) else makers.get(x))
        return found and jax_core.equation_for(*found, equation)

    new = list(map(replacement, jaxpr.eqns))
    if not any(new):
        return closed
    jaxpr = jaxpr.replace(eqns=[a or b for a, b in zip(new, jaxpr.eqns, strict=True)])
    return closed.replace(jaxpr=jax_core.without_unused(jaxpr))
