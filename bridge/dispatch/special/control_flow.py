"""`torch.cond` and `torch.while_loop`: plain Python on known values, JAX's own control flow on traced ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

from flaxbridge.base import failures, trees
from flaxbridge.base.compat import jax_core
from flaxbridge.base.failures import Cause, Outcome
from flaxbridge.dispatch import calls, randomness
from flaxbridge.dispatch.gradients import autograd
from flaxbridge.tensor import checks, meshes, values
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, array_of, value_of

Function = Callable[..., Any]


def runs_on_jax(*arguments: Any) -> bool:
    tensors = trees.flatten(arguments, trees.is_tensor)[0]
    return bool(context.environments) and (context.tracing() or any(isinstance(t, Tensor) for t in tensors))


class _Body:
    """A torch function of `operands` as a function of their arrays, for one of JAX's inner traces."""

    def __init__(self, fn: Function, operands: Sequence[Any]) -> None:
        self.fn = fn
        self.tensors, self.spec = trees.flatten(tuple(operands), trees.is_tensor)
        self.grad = torch.is_grad_enabled()
        self.causes: tuple[Cause, ...] = ()

    def __call__(self, key: jax.Array | None, arrays: Sequence[jax.Array]) -> tuple[list[jax.Array], Any]:
        """The results, and the code of the checks."""
        with checks.collecting() as ledger, calls.torch_scope(key=key, grad=self.grad) as scope:
            tensors = list(map(Tensor.wrap, arrays))
            for tensor in tensors:
                tensor._view.storage.read_only = True  # Torch forbids a body to write its operands too.
            results, self.result_spec = trees.flatten(
                self.fn(*trees.unflatten(self.spec, tensors)), trees.is_tensor
            )
            self.result_dtypes = [result.dtype for result in results]
            outputs = [array_of(result) for result in results]
            outcome = ledger.take() or Outcome(jnp.asarray(failures.PASSED), ())
        self.weights = [tensor for tensor in scope.captured.values() if tensor.requires_grad]
        self.causes = outcome.causes
        return outputs, _on_each_shard(outcome.code)

    def outcome(self, code: jax.Array) -> Outcome | None:
        return Outcome(code, self.causes).of_rows() if self.causes else None


def _on_each_shard(code: jax.Array) -> jax.Array:
    """Under `shard_map`, JAX wants branches and turns to agree on the axes along which a value varies."""
    for axis in jax.sharding.get_abstract_mesh().manual_axes:
        code += 0 * jax.lax.axis_index(axis)
    return code


def _key() -> jax.Array | None:
    return None if context.keys is None else randomness.spare_key()


def cond(
    original: Function, pred: Any, true_fn: Function, false_fn: Function, operands: Sequence[Any] = ()
) -> Any:
    if not runs_on_jax(pred, operands):
        return original(pred, true_fn, false_fn, operands)
    if not (isinstance(pred, Tensor) and values.is_unknown(value_of(pred))):
        return true_fn(*operands) if pred else false_fn(*operands)
    key, branches = _key(), [_Body(fn, operands) for fn in (true_fn, false_fn)]
    arrays = [array_of(tensor) for tensor in branches[0].tensors]
    first: list[jax.Array] = []

    def branch(body: _Body, *operands: Any) -> tuple[list[jax.Array], list[jax.Array]]:
        results, code = body(*operands)
        first[:] = first or results
        same = [x.shape for x in first] == [x.shape for x in results]
        codes = [code if other is body else code * 0 for other in branches]
        return list(map(meshes.split_like, first, results)) if same else results, codes

    both = (functools.partial(branch, body) for body in branches)
    results, codes = jax.lax.cond(array_of(pred.reshape(()) != 0), *both, key, arrays)
    if branches[0].result_spec != branches[1].result_spec:
        raise TypeError("Both branches of torch.cond must return the same structure of tensors.")
    return _results(results, branches, codes)


def while_loop(
    original: Function, cond_fn: Function, body_fn: Function, carried_inputs: Sequence[Any]
) -> Any:
    if not runs_on_jax(carried_inputs):
        return original(cond_fn, body_fn, carried_inputs)
    carried = tuple(carried_inputs)
    if jax_core.staging_trace() is None:
        while cond_fn(*carried):
            carried = tuple(body_fn(*carried))
        return carried
    carried = trees.map_leaves(torch.tensor, carried, lambda x: type(x) in (int, float, bool))
    key, test, body = _key(), _Body(cond_fn, carried), _Body(lambda *xs: tuple(body_fn(*xs)), carried)

    def tested(key: Any, arrays: list[jax.Array], code: jax.Array) -> tuple[Any, ...]:
        (goes_on,), own = test(None, arrays)
        return key, arrays, goes_on.reshape(()), code, own

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        later, now = (None, None) if key is None else jax.random.split(state[0])
        results, code = body(now, state[1])
        return tested(later, list(map(meshes.split_like, state[1], results)), code)

    start = tested(key, list(map(array_of, body.tensors)), _on_each_shard(jnp.asarray(failures.PASSED)))
    # The loop ends at a failed check, as torch's would.
    _, arrays, _, *codes = jax.lax.while_loop(lambda s: s[2] & (s[3][0] + s[4][0] == 0), step, start)
    return _results(arrays, [body, test], codes)


def scan(fn: Function, start: Sequence[Any], rows: Sequence[Any]) -> list[Any]:
    """Calls `fn(*carried, *row)` along the first axis. It gives the new carried tensors, then those to stack."""
    key, body = _key(), _Body(lambda *xs: tuple(fn(*xs)), (*start, *rows))

    def step(state: tuple[Any, Any], row: list[jax.Array]) -> tuple[Any, Any]:
        later, now = (None, None) if key is None else jax.random.split(state[0])
        results, code = body(now, [*state[1], *row])
        return (later, list(map(meshes.split_like, state[1], results))), (results[len(start) :], code)

    (_, carried), (stacked, codes) = jax.lax.scan(
        step, (key, list(map(array_of, start))), list(map(array_of, rows))
    )
    return list(_results([*carried, *stacked], [body], [codes]))


def _results(arrays: Sequence[jax.Array], bodies: Sequence[_Body], codes: Sequence[jax.Array]) -> Any:
    arrays = checks.report(functools.reduce(failures.then, map(_Body.outcome, bodies, codes)), arrays)
    sources = [tensor for body in bodies for tensor in (*body.tensors, *body.weights)]
    tensors = autograd.link(list(map(Tensor.wrap, arrays, bodies[0].result_dtypes)), sources)
    return trees.unflatten(bodies[0].result_spec, tensors)
