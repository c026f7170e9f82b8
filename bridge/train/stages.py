"""Reaches the stages inside an optax transformation, and tells those that read a weight's layout of torch's.

optax composes its stages as closures and offers no way to list them. So the closures are copied here, with each
`update` function in them wrapped. The user's transformation stays as it is.
"""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable
from typing import Any

import jax
import optax

Function = Callable[..., Any]

_JITTED: Any = type(jax.jit(abs))


def is_transformation(x: Any) -> bool:
    return not isinstance(x, type) and all(callable(getattr(x, name, None)) for name in ("init", "update"))


def is_from_optax(x: Any) -> bool:
    return (getattr(x, "__module__", None) or "").startswith("optax.")


class Rewrite:
    """Copies transformations with `wrap(update, holds_stages)` in place of each stage's `update`.

    `adapt` is applied to that `update` first, and to the functions with which `MultiSteps` skips a gradient.
    """

    def __init__(
        self, wrap: Callable[[Function, bool], Function], adapt: Callable[[Function], Function]
    ) -> None:
        self._wrap, self._adapt = wrap, adapt
        self._done: dict[int, tuple[Any, Any]] = {}

    def stage(self, update: Any) -> Function:
        inner = self._function(update)
        return self._wrap(self._adapt(_per_output_unit(inner)), inner is not update)

    def _visit(self, x: Any) -> Any:
        if id(x) not in self._done:
            self._done[id(x)] = x, x  # Closures may form cycles.
            self._done[id(x)] = x, self._copy(x)
        return self._done[id(x)][1]

    def _copy(self, x: Any) -> Any:
        if isinstance(x, optax.GradientTransformation):
            return x._replace(update=self.stage(x.update))
        if x is optax.skip_not_finite or x is optax.skip_large_updates:
            return self._adapt(x)
        if isinstance(x, functools.partial | _JITTED):
            return self._function(x)
        if isinstance(x, types.FunctionType | types.MethodType):
            return self.stage(x) if x.__name__ == "update_fn" else self._function(x)
        if type(x) in (tuple, list):
            items = list(map(self._visit, x))
            return x if all(a is b for a, b in zip(items, x, strict=True)) else type(x)(items)
        if type(x) is dict:
            values = list(x.values())
            return x if (new := self._visit(values)) is values else dict(zip(x, new, strict=True))
        if isinstance(x, types.ModuleType) or not is_transformation(x) or not hasattr(x, "__dict__"):
            return x
        if (attributes := self._visit(vars(x))) is not vars(x):
            vars(x := copy.copy(x)).update(attributes)
        return x

    def _function(self, fn: Any) -> Any:
        if isinstance(fn, types.MethodType):
            owner = self._visit(fn.__self__)
            return fn if owner is fn.__self__ else types.MethodType(fn.__func__, owner)
        if isinstance(fn, _JITTED):  # All of this runs in a trace anyway.
            return fn if (inner := self._visit(fn.__wrapped__)) is fn.__wrapped__ else inner
        if isinstance(fn, functools.partial):
            new = self._visit(old := [fn.func, fn.args, fn.keywords])
            return fn if new is old else functools.partial(new[0], *new[1], **new[2])
        if not isinstance(fn, types.FunctionType):
            return fn
        before = _closure(fn)
        after = {name: self._variable(name, value) for name, value in before.items()}
        # Muon's default is (in, out). Dimension numbers that the user gave refer to the weights as they are.
        if fn.__name__ == "muon_weight_dim_nums_fn" and before["param_labels"].__name__ == "<lambda>":
            after["muon_weight_dimension_numbers"] = _muon_dimensions
        changed = {name: types.CellType(x) for name, x in after.items() if x is not before[name]}
        named = {name: fn.__globals__.get(name) for name in fn.__code__.co_names}
        outer = {k: self._visit(x) for k, x in named.items() if isinstance(x, optax.GradientTransformation)}
        if not changed and not outer:
            return fn
        cells = tuple(map(changed.get, fn.__code__.co_freevars, fn.__closure__ or ()))
        new = types.FunctionType(fn.__code__, fn.__globals__ | outer, None, fn.__defaults__, cells)
        new.__kwdefaults__ = fn.__kwdefaults__
        return new

    def _variable(self, name: str, value: Any) -> Any:
        if name == "inner_factory":  # Of `inject_hyperparams`, which makes its stages at each update.
            return lambda *args, **kwargs: self._visit(value(*args, **kwargs))
        return tuple(map(self.stage, value)) if name == "update_fns" else self._visit(value)


def _closure(fn: Any) -> dict[str, Any]:
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def _is_flaxs(path: Any) -> bool:
    """The parameters of a `FlaxNNModule` keep Flax's layout, and its names."""
    return jax.tree_util.keystr(path[-1:], simple=True).rpartition(".")[2] in ("kernel", "embedding")


def _muon_dimensions(weights: Any) -> Any:
    numbers = optax.contrib.MuonDimensionNumbers
    return jax.tree.map_with_path(
        lambda path, _: numbers(0, 1) if _is_flaxs(path) else numbers(1, 0), weights
    )


def _per_output_unit(update: Any) -> Any:
    """`adaptive_grad_clip` takes a weight's last dimension for its units, unless it is given axes."""
    name = getattr(update, "__qualname__", "")
    if not (
        is_from_optax(update) and name.startswith("adaptive_grad_clip.") and _closure(update)["axis"] is None
    ):
        return update

    def units_last(path: Any, x: jax.Array) -> jax.Array:
        return x if _is_flaxs(path) or x.ndim < 2 else x.reshape(len(x), -1).T

    def back(path: Any, x: jax.Array, like: jax.Array) -> jax.Array:
        return x if _is_flaxs(path) else x.T.reshape(like.shape)

    def clip(updates: Any, state: Any, params: Any) -> Any:
        a, b = (jax.tree.map_with_path(units_last, tree) for tree in (updates, params))
        clipped, state = update(a, state, b)
        return jax.tree.map_with_path(back, clipped, updates), state

    return clip
