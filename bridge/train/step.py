"""`make_train_step`: a torch model's forward and backward passes and an optax update, as one program."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, Protocol, cast

import jax
import jax.numpy as jnp
import optax
import torch

from flaxbridge.base import arrays, dtypes, errors, trees, wide
from flaxbridge.base.compat import jax_core, torch_modes
from flaxbridge.base.failures import Outcome
from flaxbridge.dispatch import calls, randomness
from flaxbridge.dispatch.gradients import autograd
from flaxbridge.interop import transforms
from flaxbridge.interop.weight_hooks import run_hooks
from flaxbridge.program import argument_changes, trace
from flaxbridge.program.compiled import Compiled, Input
from flaxbridge.program.launch import training_options
from flaxbridge.tensor import checks, meshes, pending
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, array_of
from flaxbridge.train import accumulation, interrupts, participation, placement, states, updates
from flaxbridge.train.arguments import Arguments, hand_back, in_kind


class TrainStep(Protocol):
    """What `make_train_step` gives."""

    def __call__(
        self, weights: Any, buffers: Any, opt_state: Any, args: Any, label: Any, *, rng: Any = None
    ) -> tuple[Any, Any, Any]: ...

    def lower(
        self, weights: Any, buffers: Any, opt_state: Any, args: Any, label: Any, *, rng: Any = None
    ) -> jax.stages.Lowered: ...


def make_train_step(
    model_fn: Callable[[Any, Any, Any], Any],
    loss_fn: Callable[[Any, Any], Any],
    optax_optimizer: optax.GradientTransformation,
    remat_policy: Callable[..., Any] | None = None,
    *,
    accumulate: int = 1,
) -> TrainStep:
    """A compiled `step(weights, buffers, opt_state, args, label, *, rng=None) -> (loss, weights, opt_state)`.

    The step takes tensors or arrays, and gives back the same kind. `weights` and `opt_state` are donated:
    tensors on the "jax" device take the new values, and arrays are deleted. `buffers` is updated in place,
    and so are the tensors and containers of a batch that the code changes.
    Without `rng`, each step draws a new key from torch's generator. As in torch, a weight that is frozen, or
    that the loss doesn't use, is left alone. After Ctrl-C the arguments hold the values of one whole step.
    `step.lower(...)` takes the same arguments, changes nothing, and gives JAX's `Lowered` of the program.

    Args:
        model_fn: torch code, `model_fn(weights, buffers, args) -> result`.
        loss_fn: torch code, `loss_fn(result, label) -> loss`. If it gives `(loss, metrics)`, the step gives that
            pair in place of the loss.
        optax_optimizer: the transformation whose `init` made `opt_state`.
        remat_policy: one of `jax.checkpoint_policies`. With None, nothing is recomputed.
        accumulate: the batch is taken in so many parts, one after the other, for one update. The loss, the
            metrics and the gradients are the whole batch's, and code for which they can't be raises. Batch norm
            takes each part by itself, as in torch's own accumulation.

    Example:
        step = make_train_step(functools.partial(jm.functional_call, "forward"), F.mse_loss, optimizer)
        loss, weights, opt_state = step(weights, buffers, opt_state, x, y)
    """
    if isinstance(model_fn, torch.nn.Module) or not callable(model_fn):
        raise TypeError(
            f"`model_fn` is a function of (weights, buffers, args), not a {type(model_fn).__name__}. For a "
            'module, pass functools.partial(JittableModule(module).functional_call, "forward").'
        )
    if not callable(getattr(optax_optimizer, "update", None)):
        raise TypeError(
            "`optax_optimizer` is an optax transformation, such as optax.adamw(1e-3), not a "
            f"{type(optax_optimizer).__name__}."
        )
    if remat_policy is not None and not callable(remat_policy):
        raise TypeError(f"`remat_policy` is one of jax.checkpoint_policies or None, not {remat_policy!r}.")
    if type(accumulate) is not int or accumulate < 1:
        raise ValueError(f"`accumulate` is the number of parts of a batch, 1 or more, not {accumulate!r}.")
    owner = _Step(model_fn, loss_fn, optax_optimizer, remat_policy, accumulate)

    # A method, since Python looks for signals after it calls an object, before the caller can store the results.
    def step(
        self: _Step, weights: Any, buffers: Any, opt_state: Any, args: Any, label: Any, *, rng: Any = None
    ) -> tuple[Any, Any, Any]:
        return self.step(weights, buffers, opt_state, args, label, rng, lowers=False)

    def lower(weights: Any, buffers: Any, opt_state: Any, args: Any, label: Any, *, rng: Any = None) -> Any:
        if context.tracing():
            raise errors.StateError("Inside jax.jit the step has no program of its own. Lower your function.")
        return owner.step(weights, buffers, opt_state, args, label, rng, lowers=True)

    vars(step).update({"lower": lower, trace.COMPILED: True})
    return cast(TrainStep, types.MethodType(step, owner))


@dataclasses.dataclass(frozen=True)
class _Form:
    """What the program must know about its arguments besides their arrays."""

    weight_dtypes: tuple[torch.dtype | None, ...]
    other_dtypes: tuple[torch.dtype | None, ...]
    shardings: tuple[Any, ...] | None
    """Of the weights and then the optimizer state, on a mesh."""
    fixed_buffers: frozenset[int]
    """The buffers that no new value could reach."""
    structure: Any
    """Of the weights and the optimizer state."""
    batch: tuple[int, Any]
    repeats: tuple[int, ...]
    """For each leaf of the buffers and the batch, the position of the first that is the same tensor."""

    @property
    def mesh(self) -> Any:
        return self.shardings and self.shardings[0].mesh

    def __call__(self, carried: list[jax.Array]) -> list[jax.Array]:
        return carried if self.shardings is None else list(map(meshes.constrain, carried, self.shardings))


class _Restart(Exception):
    """The trace has learnt what the call must be prepared with: frozen weights, hooks, a dtype or a larger state."""

    def __init__(self, opt_state: Any) -> None:
        self.opt_state = opt_state


@dataclasses.dataclass
class _Call:
    hold: interrupts.Hold
    lowers: bool
    given: Any = None
    results: Any = None

    def allow_signals(self) -> None:
        """Tracing and compiling take long, and may be stopped until the program has taken its arguments."""
        donated = [] if self.given.traced else self.given.arrays[: self.given.carried_count]
        self.hold.harmless = lambda: not any(x.is_deleted() for x in donated)
        self.hold.deliver()


class _Step:
    def __init__(self, model_fn: Any, loss_fn: Any, optimizer: Any, remat_policy: Any, parts: int) -> None:
        self._parts = parts
        self._model_fn, self._loss_fn, self._remat_policy = model_fn, loss_fn, remat_policy
        self._optimizer = optax.with_extra_args_support(optimizer)
        self._compiled = Compiled(
            self._train_step,
            jit_options={"compiler_options": training_options()},
            donated=lambda args, _: args[:2],
            keeps_arrays=True,
        )
        self._freezing = participation.Freezing()
        self._earlier: set[frozenset[states.Path]] = set()
        self._calls: dict[int, _Call] = {}
        self._compiling = False

    def step(
        self, weights: Any, buffers: Any, opt_state: Any, args: Any, label: Any, rng: Any, lowers: bool
    ) -> Any:
        call = _Call(interrupts.Hold(), lowers)
        try:
            with call.hold:
                try:
                    self._calls[threading.get_ident()] = call
                    while call.results is None:
                        try:
                            self._run(call, weights, buffers, opt_state, args, label, rng)
                        except _Restart as restart:
                            opt_state = restart.opt_state
                finally:
                    self._calls.pop(threading.get_ident(), None)
                    call.given = None  # Freeing the old arrays takes time, in which a signal may come.
                if call.hold.pending and not lowers:
                    hand_back((weights, opt_state), call.results[1:])
        except BaseException:
            if call.results is not None and not lowers:
                with interrupts.Hold():
                    hand_back((weights, opt_state), call.results[1:])
            raise
        return call.results

    def _run(
        self, call: _Call, weights: Any, buffers: Any, opt_state: Any, args: Any, label: Any, rng: Any
    ) -> None:
        env = context.environment
        with torch_modes.no_torch_functions():
            call.given = given = Arguments(weights, opt_state, buffers, args, label)
            kinds = [x.dtype if isinstance(x, torch.Tensor) else None for x in given.leaves]
            mesh, count = given.mesh, given.weight_count
            self._freezing.check_none_left_out(weights)
            form = _Form(
                tuple(kinds[:count]),
                tuple(kinds[given.carried_count :]),
                None if mesh is None else tuple(x.sharding for x in given.arrays[: given.carried_count]),
                given.fixed_buffers(),
                given.structure,
                given.batch(),
                given.repeats(),
            )
            frozen = self._freezing.frozen(weights, given.leaves[:count])
            hooks = self._freezing.hooks(weights, given.leaves[:count])
        with contextlib.ExitStack() as stack:
            if rng is None and mesh is not None and mesh.is_multi_process and context.keys is None:
                rng = placement.common_key(mesh)
            if rng is None and context.keys is None and getattr(first := given.leaves[0], "is_cuda", False):
                rng = randomness.key_from_seed(arrays.tensor_to_array(randomness.next_seed(first.device)))
            if rng is not None:
                stack.enter_context(randomness.keyed(rng))
            if given.traced and randomness.can_draw():
                stack.enter_context(randomness.keyed(randomness.next_key()))  # As a compiled call does.
            if mesh is not None and mesh.auto_axes and env.mesh is None:
                stack.enter_context(env.override_property(mesh=mesh))
            if self._compiling:
                call.allow_signals()
            operands = *given.as_arrays(), form, frozen, hooks
            if call.lowers:
                call.results = self._lowered(operands)
                return
            loss, new, structure, written, batch, (code, causes) = self._compiled(*operands)
            call.hold.harmless, self._compiling, is_new = bool, False, self._compiling
        with torch_modes.no_torch_functions():
            loss = trees.map_leaves(lambda x: in_kind(x, given.leaves[0], None), loss, trees.is_array)
            call.results = loss, *given.carried(new, structure)
            given.write(written, batch)  # Last, since a batch's tensor may refuse that.
        # Only now, when the caller's arguments can be given the values that the step has passed through.
        if causes:
            pending.watch(Outcome(code, causes), wait=is_new)

    def _lowered(self, operands: tuple[Any, ...]) -> jax.stages.Lowered:
        prepared: Any = self._compiled.prepare(operands, {})
        function, key = (
            prepared.program.function,
            [randomness.seed_like(None)] * prepared.program.staged.draws,
        )
        inputs = [autograd.to_array(x, None) for x in prepared.inputs]
        return jax.jit(function.fn, **function.jit_options).lower(*inputs, *key)

    def _train_step(
        self,
        weights: Any,
        opt_state: Any,
        buffers: Any,
        args: Any,
        label: Any,
        form: _Form,
        frozen: frozenset[int],
        hooks: participation.Hooks,
    ) -> tuple[Any, list[jax.Array], Any, dict[int, jax.Array], Any, Any]:
        call, self._compiling = self._calls[threading.get_ident()], True
        call.allow_signals()
        given, (weights, opt_state) = call.given, form.structure.unflatten([*weights, *opt_state])
        resting = self._fitted(given, weights, opt_state, buffers)
        buffers = trees.map_leaves(meshes.gathered_if_vector, buffers, trees.is_array)
        leaves, structure = jax.tree.flatten(weights)
        tensors = jax.tree.unflatten(structure, map(Tensor.wrap, leaves, form.weight_dtypes))
        before, spec = trees.flatten((buffers, args, label), trees.is_array)
        known = dict(self._freezing.buffer_dtypes)
        own = {id(x): known.get(key) for key, x in buffers.items()} if isinstance(buffers, dict) else {}
        others = [
            calls.wrap_argument(x, dtype or own.get(id(x))) if calls.is_argument(x) else x
            for x, dtype in zip(before, form.other_dtypes, strict=True)
        ]
        others = [others[i] for i in form.repeats]
        buffers, args, label = trees.unflatten(spec, others)
        watched = {
            i: Input(x) for i, x in enumerate(others) if isinstance(x, Tensor) and given.takes_writes(i)
        }
        batch_before = trees.flatten(argument_changes.with_places((args, label), others))[1]

        # As a program of its own, the loss is rewritten before it is differentiated.
        remat = functools.partial(jax.checkpoint, policy=self._remat_policy)
        loss_of: Callable[..., Any] = Compiled(
            self._loss, transform=remat if self._remat_policy else lambda fn: fn
        )
        reached: set[states.Path] = set()
        loss_of = participation.noting_gradients(loss_of, reached)
        value_and_grad = transforms.jax_value_and_grad(loss_of, {"has_aux": True})
        if self._parts == 1:
            with meshes.batch_of(*form.batch):
                (loss, (metrics, _)), gradients = value_and_grad(tensors, buffers, args, label, None, None)
        else:
            in_parts = accumulation.accumulated(self._loss, value_and_grad, self._parts, form.mesh)
            (loss, metrics), gradients = in_parts(tensors, buffers, args, label)
        with torch_modes.no_torch_functions():
            owners = given.weights, given.leaves[: given.weight_count]
            now = self._freezing.frozen(*owners), self._freezing.hooks(*owners), self._freezing.buffer_dtypes
            if now != (frozen, hooks, known):
                raise _Restart(given.opt_state)
            self._freezing.note_step(given.leaves[: given.weight_count])
        reached -= {path for i, path in enumerate(states.paths_of(weights)) if i in frozen}
        by_weight = jax.tree.leaves(gradients)
        for i, functions in hooks:
            if states.paths_of(weights)[i] in reached:
                by_weight[i] = run_hooks(functions, by_weight[i])
        gradients = jax.tree.unflatten(structure, by_weight)

        # A buffer that is an array, and has been widened, goes back in its own dtype.
        written = {
            i: array_of(x.tensor)
            if x.tensor.dtype == dtypes.torch_dtype(before[i].dtype)
            else checks.narrowed(array_of(x.tensor))
            for i, x in watched.items()
            if x.was_written()
        }
        given.check_unshared(written.keys())
        if form.fixed_buffers & written.keys():
            raise errors.StateError(
                "The model writes to `buffers`, whose arrays the step can't replace. Pass them in a dict."
            )
        new, gradients, loss = trees.map_for_jax(array_of, (tensors, gradients, loss))
        if resting:
            new, gradients = new | resting, gradients | resting
        gradients = jax.tree.map_with_path(lambda p, g: g if p in reached else jnp.zeros_like(g), gradients)
        paths = states.paths_of(new)
        skipped = frozenset(paths) - reached
        self._earlier.add(skipped)
        earlier = set(self._earlier)
        if not given.traced:
            earlier.add(states.untouched_weights(given.carried_arrays()[1], paths, skipped))
        convert = array_of if form.weight_dtypes[0] else lambda x: checks.narrowed(array_of(x))
        metrics = trees.map_leaves(convert, metrics, trees.is_tensor)
        batch = argument_changes.with_places((args, label), others)
        batch = (
            None
            if trees.flatten(batch)[1] == batch_before
            else trees.map_leaves(convert, batch, trees.is_tensor)
        )
        outcome = None if given.traced or context.ledger is None else context.ledger.take()
        code = outcome and outcome.code
        operands, tree = jax.tree.flatten((new, gradients, loss, opt_state, code))

        def update(*operands: jax.Array) -> tuple[Any, Any]:
            weights, gradients, loss, state, code = jax.tree.unflatten(tree, operands)
            after = updates.apply(self._optimizer, weights, gradients, state, skipped, earlier, value=loss)
            return _unless_failed(code, after, (weights, state))

        new, opt_state = wide.keeping(functools.partial(meshes.call, update), *operands)
        for i, array in written.items() if outcome else ():
            written[i] = wide.keeping(functools.partial(meshes.call, _unless_failed), code, array, before[i])
        for name in resting:
            del new[name]
        leaves, structure = jax.tree.flatten((new, opt_state))
        # Copies, or a leaf that the update passes through would come back as the donated array itself.
        return (
            (loss, *metrics) if metrics else loss,
            form([jnp.copy(x) for x in leaves]),
            structure,
            written,
            batch,
            (code, outcome and outcome.causes),
        )

    def _fitted(self, given: Arguments, weights: Any, opt_state: Any, buffers: Any) -> dict[str, jax.Array]:
        """Checks the state. Gives the weights that it knows, and that have since been frozen into `buffers`."""
        resting, known = {}, set()
        if isinstance(weights, dict) and isinstance(buffers, dict):
            stages = states.stages_of(opt_state, states.paths_of(weights) + states.paths_of(dict(buffers)))
            known = {path[0].key for stage in stages.values() for path in stage.owned}
            resting = {name: buffers[name] for name in known - weights.keys()}
        weights = weights | resting if resting else weights
        init = (
            functools.partial(wide.call, self._optimizer.init)
            if any(map(wide.is_double, jax.tree.leaves(weights)))
            else self._optimizer.init
        )
        fresh, paths = jax.eval_shape(init, weights), states.paths_of(weights)
        expected, found = (dict(jax.tree.leaves_with_path(state)) for state in (fresh, opt_state))
        if known and found.keys() < expected.keys():
            missing = [states.locate(path, set(paths))[1] for path in expected.keys() - found.keys()]
            if all(path is not None and path[0].key not in known for path in missing):
                with jax_core.eagerly():
                    (own, state), others = given.carried_arrays(), given.as_arrays()[2]
                    fresh = init(own | {name: others[name] for name in resting})
                    raise _Restart(given.with_own_leaves(states.extended(state, fresh, paths)))
        order = list(expected)
        counts = {
            order[i]: (len(s.owned),) for s in states.stages_of(fresh, paths).values() for i in s.counts
        }
        for path in (*expected, *found):
            need, have = (tree[path].shape if path in tree else "none" for tree in (expected, found))
            if have not in (need, counts.get(path)):
                raise ValueError(
                    f"opt_state{jax.tree_util.keystr(path)} has shape {have}, where these weights need "
                    f"{need}. Make it with optimizer.init(flaxbridge.to_jax(weights))."
                )
        if thin := {
            p: x.dtype
            for p, x in expected.items()
            if wide.NARROWER.get(x.dtype) == found[p].dtype and wide.is_double(x)
        }:
            # `to_jax` gave the optimizer float32 copies of float64 weights.
            with jax_core.eagerly():
                state = given.carried_arrays()[1]
                state = jax.tree.map_with_path(
                    lambda p, x: wide.astype(x, thin[p]) if p in thin else x, state
                )
            raise _Restart(given.with_own_leaves(state))
        return resting

    def _loss(self, weights: Any, buffers: Any, args: Any, label: Any, make_mode: Any, totals: Any) -> Any:
        call = self._calls[threading.get_ident()]
        self._freezing.mark(weights, call.given.weights, call.given.leaves[: call.given.weight_count])
        mode = make_mode and make_mode(totals)
        with self._freezing.watching(weights, buffers), mode or contextlib.nullcontext():
            with _naming("model_fn", args=args):
                result = self._model_fn(weights, buffers, args)
            with _naming("loss_fn", result=result, label=label):
                loss = self._loss_fn(result, label)
        loss, *metrics = loss if type(loss) is tuple and len(loss) == 2 else (loss,)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            found = (
                f"{loss.dtype} of shape {tuple(loss.shape)}" if trees.is_tensor(loss) else type(loss).__name__
            )
            raise TypeError(
                f"`loss_fn` must give one floating-point number, such as a mean(), not {found}. Metrics go beside "
                "it: return loss, metrics."
            )
        own = map(id, call.given.leaves[: call.given.weight_count])
        read = set() if context.scope is None else set(context.scope.captured)
        if not read.isdisjoint(own) or self._freezing.is_reached_by(loss, read):
            raise errors.StateError(
                "`model_fn` or `loss_fn` reads the module's own parameters, so `weights` would miss their "
                'gradients. Use the weights that model_fn is given: jm.functional_call("forward", weights, '
                "buffers, args). For a fixed reference, call a deepcopy of the module."
            )
        return loss.reshape(()), (metrics, mode.shares() if mode else {})


def _unless_failed(code: jax.Array | None, new: Any, old: Any) -> Any:
    """A step whose checks fail changes nothing. The update reads the old values anyway, so this costs no time."""

    def choose(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(code[0] == 0, new, old if dtypes.is_key(old) else old.astype(new.dtype))  # type: ignore[index]

    return new if code is None else jax.tree.map(choose, new, old)


@contextlib.contextmanager
def _naming(function: str, **arguments: Any) -> Iterator[None]:
    """Torch's errors give the shapes of an operator's operands, but not the argument that they came from."""
    try:
        yield
    except (RuntimeError, ValueError, IndexError) as error:
        shapes = {name: [tuple(x.shape) for x in trees.flatten(tree)[0]] for name, tree in arguments.items()}
        given = " and ".join(f"`{name}` with shapes {found}" for name, found in shapes.items())
        error.add_note(f"The training step called `{function}` on {given}.")
        raise
