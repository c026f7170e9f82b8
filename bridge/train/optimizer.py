"""`OptaxOptimizer`: an optax transformation as a `torch.optim.Optimizer`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from flaxbridge.base import dtypes, trees
from flaxbridge.base.compat import jax_core, torch_modes
from flaxbridge.dispatch.state.jax_code import Outside
from flaxbridge.program import weight_aliases
from flaxbridge.tensor import meshes
from flaxbridge.tensor.tensor import Tensor, array_of, as_array, for_jax
from flaxbridge.train import groups, interrupts, states, updates
from flaxbridge.train.arguments import in_kind, overwrite
from flaxbridge.train.stages import is_transformation

Group = dict[str, Any]
Arrays = dict[Any, jax.Array]

_USUAL = ("b1", "b2", "betas", "eps", "learning_rate", "momentum", "weight_decay")
# The other options of torch's optimizers that change the result. False, 0 and None leave each of them off.
_TORCH_OPTIONS = frozenset(
    name
    for cls in vars(torch.optim).values()
    if isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)
    for name in inspect.signature(cls).parameters
) - {"params", "defaults", "foreach", "fused", "capturable"}
_MARKS = "marks_skipped"
"""In a saved group whose state tells a parameter that has had no gradient from one that has had zeros."""


class OptaxOptimizer(torch.optim.Optimizer):
    """Updates plain or "jax" tensors with an optax transformation, in one compiled call for each group.

    Args:
        params: as for any torch optimizer. With `named_parameters()`, optax sees a dict by name.
        transformation: a transformation, whose updates are multiplied by the group's `lr` (by default 1); or a
            function that makes one, such as `optax.adamw`, which gets `lr` as its `learning_rate`.
        hyperparameters: `lr`, `maximize`, and the function's other arguments. Groups and schedulers may change each.

    Example:
        optimizer = OptaxOptimizer(model.named_parameters(), optax.lion, lr=1e-4, weight_decay=0.1)
    """

    def __init__(self, params: Any, transformation: Any, **hyperparameters: Any) -> None:
        if not (is_transformation(transformation) or callable(transformation)):
            raise TypeError(
                "`transformation` is an optax transformation, or a function that makes one, not a "
                f"{type(transformation).__name__}. The parameters come first."
            )
        if "learning_rate" in hyperparameters:
            hyperparameters["lr"] = hyperparameters.pop("learning_rate")
        self.transformation = transformation
        self._updates: dict[int, _Update] = {}
        defaults = {"lr": 1.0} | hyperparameters if is_transformation(transformation) else hyperparameters
        # A group that sets a usual option must not be ignored, even if the transformation can't take it.
        takes = () if is_transformation(transformation) else inspect.signature(transformation).parameters
        self._names = frozenset({"lr", *_USUAL, *defaults, *takes}) - {"params"}
        super().__init__(list(params.items()) if isinstance(params, Mapping) else params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        _make(self.transformation, self._hyperparameters(self.defaults | param_group))
        super().add_param_group(param_group)
        held = {f"parameter {i}": p for i, p in enumerate(p for x in self.param_groups for p in x["params"])}
        weight_aliases.refuse_shared(held, held)

    def __getstate__(self) -> dict[str, Any]:
        own = {"transformation": self.transformation, "_names": self._names, "_updates": {}}
        return super().__getstate__() | own

    def _hyperparameters(self, group: Group) -> dict[str, Any]:
        """A group also holds the notes of schedulers and of the user."""
        found = {k: x for k, x in group.items() if k in self._names or (k in _TORCH_OPTIONS and x)}
        return {
            name: x.item() if isinstance(x, torch.Tensor | np.generic) else x for name, x in found.items()
        }

    def step(self, closure: Callable[[], Any] | None = None, **extra_args: Any) -> Any:
        """One update. A parameter without a gradient keeps its value, its state and its count of steps.

        Args:
            closure: computes the loss and its gradients. The transformation gets the loss as `value`, and a
                line search calls it again.
            extra_args: more keywords for the transformation's `update`.
        """
        loss = None if closure is None else _evaluate(closure)
        if loss is not None:
            extra_args = {"value": loss} | extra_args
        # Nothing is written until every group's update is computed, so an error or Ctrl-C leaves no half step.
        with interrupts.Hold() as hold:
            hold.harmless = lambda: True
            steps = list(filter(None, (self._begin(i, extra_args) for i in range(len(self.param_groups)))))
            others = groups.of_others([step.measure for step in steps])
            closure = closure if len(self.param_groups) == 1 else None
            results = [step.run(closure, given) for step, given in zip(steps, others, strict=True)]
        with interrupts.Hold(), torch_modes.no_torch_functions():
            for step, (params, state) in zip(steps, results, strict=True):
                if state:
                    step.group.pop(_MARKS, None)
                for tensor, array in params:
                    overwrite(tensor, array)
                for tensor, name, array in state:
                    self.state[tensor][name] = Tensor.wrap(array)
        return loss

    def _begin(self, i: int, extra_args: dict[str, Any]) -> _Step | None:
        """None if the group has nothing to do."""
        group = self.param_groups[i]
        if not dtypes.x64_enabled() and any(dtypes.is_double(p.dtype) for p in group["params"]):
            with jax.enable_x64(True):
                return self._begin(i, extra_args)
        extra_args = for_jax(extra_args, as_array)
        with torch_modes.no_torch_functions():
            idle = all(p.grad is None for p in group["params"])
            if idle and (not group["params"] or (i in self._updates and not self._updates[i].has_clock)):
                return None
            update, tensors = self._updates.setdefault(i, _Update(self.transformation)), _by_name(group)
            params = {name: as_array(p) for name, p in tensors.items()}
            update.prepare(self._hyperparameters(group), params)
            if idle and not update.has_clock:
                return None
            state = self._read_state(tensors, update) or update.initial(params)
            if group.get(_MARKS) is False:
                state = update.with_zeros_marked(state)
            return _Step(group, update, tensors, params, _gradients(tensors), state, extra_args)

    def _read_state(self, tensors: dict[Any, torch.Tensor], update: _Update) -> list[jax.Array]:
        if not any(self.state.get(p) for p in tensors.values()):
            return []
        state = []
        for slot in update.slots:
            tensor = self.state[tensors[slot.owner]].get(slot.name)
            if tensor is None or tuple(tensor.shape) not in slot.shapes:
                raise ValueError(
                    f"The optimizer's state has no {slot.name!r} of shape {slot.shapes[0]} for parameter "
                    f"{slot.owner!r}. Load a state dict of the same transformation and parameters."
                )
            state.append(as_array(tensor))
        return state

    def state_dict(self) -> dict[str, Any]:
        """Torch's format. The state's tensors are on their parameters' device, and later steps leave them alone."""
        saved = super().state_dict()
        for key, param in _numbered(saved, self.param_groups):
            if key in saved["state"]:
                entries = saved["state"][key].items()
                saved["state"][key] = {name: in_kind(as_array(t), param, t.dtype) for name, t in entries}
        saved["param_groups"] = [{_MARKS: True} | group for group in saved["param_groups"]]
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Torch would cast the state to the parameters' dtype, counters and keys included.
        state = trees.map_leaves(
            _Kept, state_dict["state"], lambda x: trees.is_data(x) or type(x) is np.ndarray
        )
        super().load_state_dict({**state_dict, "state": state})
        for group in self.param_groups:
            if not group.pop(_MARKS, False):
                group[_MARKS] = False
        for update in self._updates.values():
            update.earlier.clear()
        for param, entries in self.state.items():
            for name, kept in entries.items():
                array = as_array(kept.value) if trees.is_tensor(kept.value) else jnp.asarray(kept.value)
                if isinstance(param, Tensor) and array.shape == param.shape:
                    array = meshes.kept_split(array_of(param), array)
                entries[name] = Tensor.wrap(array)


@dataclasses.dataclass
class _Kept:
    value: Any


class _NeedsClosure(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Where a leaf of optax's state lives in torch's. What belongs to no parameter is kept with the first."""

    owner: Any
    name: str
    shapes: list[tuple[int, ...]]


@dataclasses.dataclass
class _Step:
    """One group's part of a step."""

    group: Group
    update: _Update
    tensors: dict[Any, torch.Tensor]
    params: Arrays
    gradients: Arrays
    state: list[jax.Array]
    extra_args: dict[str, Any]
    x64: bool = dataclasses.field(default_factory=dtypes.x64_enabled)

    def _call(self, others: groups.Measures, measures: bool, **more: Any) -> Any:
        with jax.enable_x64(self.x64):
            return self.update(
                self.params, self.gradients, self.state, more | self.extra_args, others, measures
            )

    def measure(self, others: groups.Measures) -> groups.Measures:
        try:
            found = self._call(others, True) if self.update.has_measures else {}
        except _NeedsClosure:
            found = {}
        self.update.has_measures = bool(found)
        return found

    def run(self, closure: Any, others: groups.Measures) -> tuple[list[Any], list[Any]]:
        """The group's parameters with their new values, and the new entries of their state."""
        tensors = self.tensors
        try:
            new, state = self._call(others, False)
        except _NeedsClosure:
            if not self.gradients:
                return [], []
            if closure is None:
                raise ValueError(
                    "This transformation evaluates the loss itself, so it needs `closure`, as torch.optim.LBFGS "
                    "does, and all the parameters in one group."
                ) from None
            try:
                with jax.disable_jit():
                    new, state = self._call(others, False, value_fn=_value_fn(tensors, closure))
            finally:
                with interrupts.Hold():
                    for name, p in tensors.items():
                        overwrite(p, self.params[name])
        entries = [
            (tensors[slot.owner], slot.name, x) for slot, x in zip(self.update.slots, state, strict=True)
        ]
        return [(tensors[name], array) for name, array in new.items()], entries


class _Update:
    """One group's compiled update, on the state as a list of arrays that torch can hold."""

    def __init__(self, transformation: Any) -> None:
        self.transformation = transformation
        self.fixed: dict[str, Any] = {}
        self.moving: dict[str, Any] = {}
        self.signature: Any = None
        self.outside = Outside()
        self.structure: Any = None
        self.has_clock = True
        """The state has a part that moves without gradients, such as a schedule's count."""
        self.has_measures = True
        """It may have a stage that reads all the groups."""
        self.earlier: dict[frozenset[states.Path], frozenset[frozenset[states.Path]]] = {}
        """For each set of parameters that a step has skipped, the sets that were skipped before it."""

    def prepare(self, hyperparameters: dict[str, Any], params: Arrays) -> None:
        """A float is a constant, since optax may branch on it, until it changes. Then it is an argument."""
        self.moving = {
            name: value
            for name, value in hyperparameters.items()
            if (name == "lr" and isinstance(value, int | float))
            or (type(value) is float and (name in self.moving or self.fixed.get(name, value) != value))
        }
        self.fixed = {name: value for name, value in hyperparameters.items() if name not in self.moving}
        kinds = [(name, x.shape, x.dtype) for name, x in params.items()]
        signature = trees.flatten(self.fixed)[1], kinds, self.outside.poll()
        if signature != self.signature:
            jax.eval_shape(functools.partial(self._note_structure, list(params)), params)
            self.signature, self.has_measures = signature, True
            self.jitted = jax.jit(functools.partial(self._run), static_argnums=(0, 1))  # Traced anew.

    def _note_structure(self, names: list[Any], params: Arrays) -> None:
        leaves, self.structure = jax.tree.flatten_with_path(state := self._init(params))
        stored = _storable([x for _, x in leaves])
        self.key_types = [jax.random.key_impl(x) if dtypes.is_key(x) else None for _, x in leaves]
        self.slots = [_slot(path, x.shape, params) for (path, _), x in zip(leaves, stored, strict=True)]
        self.paths = {name: (jax.tree_util.DictKey(name),) for name in names}
        stages = states.stages_of(state, self.paths.values()).values()
        self.has_clock = any(stage.accumulates or not stage.owned for stage in stages)
        # A count for each parameter is stored in the group's order, which does not depend on names.
        position = {path: i for i, path in enumerate(self.paths.values())}
        self.orders = {i: np.argsort([position[w] for w in s.owned]) for s in stages for i in s.counts}
        for i, order in self.orders.items():
            self.slots[i].shapes.append(order.shape)

    def _init(self, params: Arrays) -> Any:
        return _make(self.transformation, self.fixed | self.moving).init(params)

    def initial(self, params: Arrays) -> list[jax.Array]:
        # Not jitted, so that each zeros_like is split as its parameter is.
        return _storable(self._init(params))

    def with_zeros_marked(self, state: list[jax.Array]) -> list[jax.Array]:
        return jax.tree.leaves(states.with_zeros_marked(self.structure.unflatten(state), self.paths.values()))

    def __call__(
        self,
        params: Arrays,
        gradients: Arrays,
        state: Any,
        extra_args: dict[str, Any],
        others: groups.Measures,
        measures: bool,
    ) -> Any:
        """The new parameters and state, or with `measures` only those."""
        skipped = frozenset(self.paths[name] for name in params.keys() - gradients.keys())
        if (earlier := self.earlier.get(skipped)) is None:
            untouched = states.untouched_weights(
                self.structure.unflatten(state), self.paths.values(), skipped
            )
            earlier = frozenset({untouched, *self.earlier} - {skipped})
        functions = {name: jax.tree_util.Partial(x) for name, x in extra_args.items() if callable(x)}
        found = self.jitted(
            earlier, measures, params, gradients, state, self.moving, extra_args | functions, others
        )
        self.earlier[skipped] = earlier
        return found if measures else (found[0], list(map(meshes.kept_split, state, found[1])))

    def _run(self, earlier: Any, measures: bool, *operands: Any) -> Any:
        leaves, structure = jax.tree.flatten(operands)

        def apply(*leaves: Any) -> Any:
            return self._apply(earlier, measures, *jax.tree.unflatten(structure, leaves))

        roots = self.transformation, *self.fixed.values()
        return self.outside.watched(roots, None, functools.partial(meshes.call, apply, *leaves))[0]

    def _apply(self, earlier: Any, measures: bool, *operands: Any) -> Any:
        params, gradients, stored, moving, extra_args, others = operands
        hyperparameters = self.fixed | moving
        transformation = _make(self.transformation, hyperparameters)
        state = self.structure.unflatten(
            x if impl is None else jax.random.wrap_key_data(x, impl=impl)
            for x, impl in zip(self._reordered(stored, np.argsort), self.key_types, strict=True)
        )
        if not is_transformation(self.transformation):
            state = jax.tree.map_with_path(_current_hyperparameter, state, transformation.init(params))
        full = {name: gradients.get(name, jnp.zeros_like(p)) for name, p in params.items()}
        extra_args = {"value": None, "value_fn": _no_closure} | extra_args
        if hyperparameters.get("maximize"):
            full, value = jax.tree.map(jnp.negative, (full, extra_args["value"]))
            value_fn = extra_args["value_fn"]
            extra_args |= {"value": value, "value_fn": lambda params: -value_fn(params)}
        skipped = frozenset(self.paths[name] for name in params.keys() - gradients.keys())
        meeting = groups.Meeting(others)
        adapt = meeting.wrap if measures or others else lambda update: update
        new, state = updates.apply(
            transformation, params, full, state, skipped, earlier, adapt, **{"grad": full} | extra_args
        )
        if measures:
            return meeting.measures()
        changed = {name: x for name, x in new.items() if x is not params[name]}
        return changed, self._reordered(_storable(state), np.asarray)

    def _reordered(self, state: list[jax.Array], way: Callable[[Any], Any]) -> list[jax.Array]:
        return [x[way(self.orders[i])] if i in self.orders and x.ndim else x for i, x in enumerate(state)]


def _current_hyperparameter(path: states.Path, stored: jax.Array, fresh: Any) -> jax.Array:
    """`inject_hyperparams` reads its arguments from the state, which has those of the first step."""
    return fresh if jax.tree_util.GetAttrKey("hyperparams") in path else stored


def _make(transformation: Any, hyperparameters: dict[str, Any]) -> Any:
    rest = {name: value for name, value in hyperparameters.items() if name not in ("lr", "maximize")}
    if is_transformation(transformation):
        if rest:
            raise TypeError(
                f"{', '.join(rest)} can't change a transformation that is already made. Pass the function that "
                "makes it: OptaxOptimizer(params, optax.adamw, lr=1e-3, weight_decay=0.1)."
            )
        return optax.chain(
            transformation, optax.scale_by_learning_rate(hyperparameters["lr"], flip_sign=False)
        )
    rate = {"learning_rate": hyperparameters["lr"]} if "lr" in hyperparameters else {}
    return optax.with_extra_args_support(transformation(**rate, **rest))


def _slot(path: Any, shape: tuple[int, ...], params: Arrays) -> _Slot:
    own = next((k for k in path if isinstance(k, jax.tree_util.DictKey) and k.key in params), None)
    name = jax.tree_util.keystr(tuple(k for k in path if k is not own), simple=True, separator=".")
    return _Slot(next(iter(params)) if own is None else own.key, name, [shape])


def _storable(state: Any) -> list[jax.Array]:
    leaves = (x if isinstance(x, jax.Array) else jnp.asarray(x) for x in jax.tree.leaves(state))
    return [jax.random.key_data(x) if dtypes.is_key(x) else x.astype(x.dtype) for x in leaves]


def _by_name(group: Group) -> dict[Any, torch.Tensor]:
    names = group.get("param_names", ())
    unique = len(set(names)) == len(group["params"])
    return dict(zip(names, group["params"], strict=True) if unique else enumerate(group["params"]))


def _numbered(saved: dict[str, Any], own: list[Group]) -> list[tuple[Any, torch.Tensor]]:
    pairs = zip(saved["param_groups"], own, strict=True)
    return [pair for a, b in pairs for pair in zip(a["params"], b["params"], strict=True)]


def _gradients(tensors: dict[Any, torch.Tensor]) -> Arrays:
    found = {name: p.grad for name, p in tensors.items() if p.grad is not None}
    return {name: as_array(g.to_dense() if g.is_sparse else g) for name, g in found.items()}


def _evaluate(closure: Callable[[], Any]) -> Any:
    with torch.enable_grad():
        return closure()


def _no_closure(*args: Any, **kwargs: Any) -> Any:
    raise _NeedsClosure


def _value_fn(tensors: dict[Any, torch.Tensor], closure: Callable[[], Any]) -> Callable[[Arrays], jax.Array]:
    """The closure as a differentiable JAX function of the parameters, for as long as nothing is jitted."""

    def evaluate(params: Arrays) -> jax.Array:
        with jax_core.eagerly(), jax.disable_jit(False):
            for name, p in tensors.items():
                if p.requires_grad:
                    overwrite(p, params[name])
            return jnp.asarray(for_jax(_evaluate(closure), as_array))

    def with_tangent(primals: Any, tangents: Any) -> Any:
        value = evaluate(*primals)
        return value, sum(jnp.vdot(g, tangents[0][name]).real for name, g in _gradients(tensors).items())

    value_fn = jax.custom_jvp(evaluate)
    value_fn.defjvp(with_tangent)
    return lambda params: value_fn(params)
