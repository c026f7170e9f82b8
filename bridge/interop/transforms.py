"""JAX's transformations for torch functions, and torch's autograd for JAX functions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import torch
from jax.sharding import PartitionSpec as P

from flaxbridge.base import errors, trees
from flaxbridge.base.compat import torch_compiler
from flaxbridge.base.failures import Outcome
from flaxbridge.dispatch import calls, randomness
from flaxbridge.program import argument_changes, trace
from flaxbridge.program.compiled import Compiled, Input
from flaxbridge.program.methods import children_of
from flaxbridge.tensor import checks, meshes
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, array_of

Function = Callable[..., Any]
Options = dict[str, Any] | None

# Every argument that is not a tensor is static anyway.
_STATIC = ("static_argnums", "static_argnames")
_BY_POSITION = ("donate_argnums", "donate_argnames", "in_shardings", "out_shardings")


def compiler_options(options: Options) -> dict[str, Any]:
    """The options of `jax.jit` that don't refer to a function's arguments."""
    if refused := [name for name in _BY_POSITION if name in (options or {})]:
        raise ValueError(
            f"{', '.join(refused)} can't apply to a module's own state. Use jax.jit around jax_call, or "
            "jax_jit around functional_call."
        )
    return {name: value for name, value in (options or {}).items() if name not in _STATIC}


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return () if value is None else (value,) if isinstance(value, int | str) else tuple(value)


def _named_like(fn: Function, wrapper: Function) -> Function:
    return functools.wraps(fn, updated=())(wrapper)


def _sharded(tree: Any, shardings: Any) -> Any:
    """The tree's tensors laid out as a prefix tree of shardings says."""

    def constrain(sharding: Any, part: Any) -> Any:
        if sharding is None:
            return part
        return trees.map_leaves(
            lambda t: calls.call_ours(meshes.constrain, t, sharding), part, trees.is_tensor
        )

    return jax.tree.map(constrain, shardings, tree, is_leaf=lambda x: x is None)


def jax_jit(
    torch_function: Function, kwargs_for_jax_jit: Options = None, fix_for_buffer_donation: bool = False
) -> Function:
    """Compiles a torch function. `backward()`, in-place writes and random draws behave as in torch.

    Tensors are traced and all other arguments are static. `kwargs_for_jax_jit` takes `jax.jit`'s options.
    Donation needs no fix, so `fix_for_buffer_donation` changes nothing.

    Example:
        step = jax_jit(lambda w, x: (x @ w).relu().sum())
    """
    return compile_function(torch_function, kwargs_for_jax_jit)


def compile_function(torch_function: Function, jit_options: Options, *, fullgraph: bool = False) -> Function:
    options = dict(jit_options or {})
    numbers, names = (_as_tuple(options.pop(name, None)) for name in ("donate_argnums", "donate_argnames"))
    before, after = options.pop("in_shardings", None), options.pop("out_shardings", None)
    static = _as_tuple(options.get("static_argnums"))

    def donated(args: Any, kwargs: Any) -> Any:
        bound = inspect.signature(torch_function).bind(*args, **kwargs).arguments if names else {}
        return [args[i] for i in numbers if i < len(args)], [bound.get(name) for name in names]

    def laid_out(*args: Any, **kwargs: Any) -> Any:
        if before is not None:
            dynamic = tuple(x for i, x in enumerate(args) if i not in static)
            moved = iter(_sharded(dynamic, tuple(before) if isinstance(before, list) else before))
            args = tuple(x if i in static else next(moved) for i, x in enumerate(args))
        result = torch_function(*args, **kwargs)
        return result if after is None else _sharded(result, after)

    compiled = Compiled(
        _named_like(torch_function, laid_out),
        jit_options=compiler_options(options),
        donated=donated,
        fullgraph=fullgraph,
        children=children_of(None, compiler_options(options)),
    )
    wrapper = _named_like(torch_function, lambda *args, **kwargs: compiled(*args, **kwargs))
    setattr(wrapper, trace.COMPILED, True)
    return wrapper


def gradient_checkpoint(torch_function: Function, kwargs: Options = None) -> Function:
    """Recomputes a torch function's activations in the backward pass. `kwargs` go to `jax.checkpoint`."""
    options = {name: value for name, value in (kwargs or {}).items() if name not in _STATIC}
    compiled = Compiled(torch_function, transform=functools.partial(jax.checkpoint, **options))
    return _named_like(torch_function, lambda *args, **keywords: compiled(*args, **keywords))


def j2t_autograd(fn: Function, call_jax: Function = calls.call_jax) -> Function:
    """A JAX function as a torch function with gradients of any order.

    Plain tensors give plain tensors on their device, and bridge tensors give bridge tensors.

    Example:
        j2t_autograd(jax.nn.softplus)(x).sum().backward()
    """

    @torch_compiler.hidden_from_dynamo
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if call_jax is not calls.call_jax:
            return call_jax(fn, *args, **kwargs)
        device = trace.device_for(trees.flatten((args, kwargs))[0])
        return calls.call_with_autograd(fn, args, kwargs, twice_differentiable=True, device=device)

    return _named_like(fn, wrapper)


def _write_assigned(old: Any, new: Any, names: set[str]) -> None:
    """A buffer that a module has assigned goes into the tensor that was given, which may be the module's own."""

    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        for before, after in zip(old, new, strict=False):
            _write_assigned(before, after, names)
    for key in old.keys() & new.keys() if isinstance(old, dict) and isinstance(new, dict) else ():
        if key in names and old[key] is not new[key] and all(map(trees.is_tensor, (old[key], new[key]))):
            new[key] = old[key].copy_(new[key])
        _write_assigned(old[key], new[key], names)


def jax_value_and_grad(torch_function: Function, kwargs_for_value_and_grad: Options = None) -> Function:
    """`jax.value_and_grad` for a torch function. What it writes to, such as buffers, is updated.

    Its results are outside torch's own graph, though JAX's transformations see through them.

    Example:
        loss, grads = jax_value_and_grad(lambda w, x: (x @ w["kernel"]).sum())(weights, x)
    """
    options = dict(kwargs_for_value_and_grad or {})
    has_aux, argnums = options.pop("has_aux", False), options.pop("argnums", 0)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        positions = [range(len(args))[i] for i in _as_tuple(argnums)]
        moving, moving_spec = trees.flatten(tuple(args[i] for i in positions))
        if not moving or not all(map(trees.is_tensor, moving)):
            raise TypeError(
                f"jax_value_and_grad differentiates tensors, but argnums={argnums} selects others."
            )
        fixed, fixed_spec = trees.flatten(
            ([x for i, x in enumerate(args) if i not in positions], kwargs), trees.is_tensor
        )
        originals, found = [*moving, *fixed], []

        def pure(arrays: list[jax.Array]) -> Any:
            with checks.collecting() as ledger, calls.torch_scope() as scope:
                pairs = zip(arrays, moving, strict=True)
                traced: list[Any] = [Tensor.wrap(array).requires_grad_(x.requires_grad) for array, x in pairs]
                traced += trees.map_once(lambda x: Tensor.wrap(array_of(x)), fixed)
                inputs = [Input(tensor) for tensor in traced]
                chosen = trees.unflatten(moving_spec, traced)
                others, keywords = trees.unflatten(fixed_spec, traced[len(moving) :])
                rest = iter(others)
                positional = [
                    chosen[positions.index(i)] if i in positions else next(rest) for i in range(len(args))
                ]
                result = torch_function(*positional, **keywords)
                written = {i: x.tensor for i, x in enumerate(inputs) if x.was_written()}
                after = argument_changes.with_places((positional, keywords), traced)
                outputs, output_spec = trees.flatten((result, written, after), trees.is_tensor)
                found.append((output_spec, [x.dtype for x in outputs], scope.assigned))
                return array_of(result[0] if has_aux else result), (
                    list(map(array_of, outputs)),
                    ledger.take(),
                )

        for scope in context.scopes():
            scope.takes_gradients = True
        (_, (outputs, outcome)), arrays = jax.value_and_grad(pure, has_aux=True, **options)(
            [array_of(x) for x in moving]
        )
        output_spec, kinds, assigned = found[0]
        outputs, arrays = checks.report(outcome, (outputs, arrays))
        result, written, after = trees.unflatten(output_spec, map(Tensor.wrap, outputs, kinds))
        new_args, new_kwargs = argument_changes.filled(after, originals)
        with torch.no_grad():
            for i, update in written.items():
                originals[i].copy_(update)
            _write_assigned((args, kwargs), (new_args, new_kwargs), assigned)
        # As under `jax.grad`, the function has copies of the containers that are differentiated.
        changed = [args[i] if i in positions else x for i, x in enumerate(new_args)]
        argument_changes.apply((list(args), kwargs), (changed, new_kwargs))
        wrapped = (Tensor.wrap(array.conj()) for array in arrays)
        gradients = trees.unflatten(moving_spec, wrapped)
        return result, gradients[0] if isinstance(argnums, int) else gradients

    return _named_like(torch_function, wrapper)


def jax_shard_map(torch_function: Function, kwargs_for_jax_shard_map: Options = None) -> Function:
    """`jax.shard_map` for a torch function, which sees one shard of each argument.

    Random draws differ between the shards of the arguments. `torch.distributed`'s functional collectives take a
    mesh axis's name as their group.

    Example:
        jax_shard_map(torch.relu, {"mesh": mesh, "in_specs": P("data"), "out_specs": P("data")})(x)
    """
    options = dict(kwargs_for_jax_shard_map or {})
    if "check_rep" in options:
        options["check_vma"] = options.pop("check_rep")
    specs = jax.tree.leaves(options.get("in_specs"))
    axes = sorted({axis for spec in specs for axis in jax.tree.leaves(tuple(spec))})
    options["out_specs"] = (
        options.get("out_specs"),
        P(tuple(axes) or None),
    )  # Each shard's checks come second.

    def per_shard(key: jax.Array | None, grad: bool, *arrays: Any) -> Any:
        if key is not None and axes:
            key = jax.random.fold_in(key, jax.lax.axis_index(tuple(axes)))
        with checks.collecting() as ledger, calls.torch_scope(key=key) as scope:
            args = trees.map_leaves(Tensor.wrap, arrays, calls.is_argument)
            result, has_changed = argument_changes.watched(functools.partial(torch_function, *args), args)
            if has_changed:
                raise errors.StateError(
                    "A function under jax_shard_map writes to an argument. Return the new value."
                )
            if grad and any(tensor.requires_grad for tensor in scope.captured.values()):
                raise errors.StateError(
                    "A function under jax_shard_map closes over weights, which would get no gradient. Pass them "
                    "as arguments, or call it under torch.no_grad()."
                )
            return trees.map_for_jax(array_of, result), jax.tree.map(lambda code: code[None], ledger.take())

    def sharded(key: jax.Array | None, grad: bool, *arrays: Any) -> Any:
        result, rows = jax.shard_map(functools.partial(per_shard, key, grad), **options)(*arrays)
        first = rows and meshes.call(lambda code: Outcome(code, rows.causes).of_rows(), rows.code)
        return checks.report(first, result)

    def wrapper(*args: Any) -> Any:
        args = trees.map_leaves(calls.wrap_argument, args, calls.is_argument)
        key = randomness.spare_key()
        return calls.call_ours(functools.partial(sharded, key, torch.is_grad_enabled()), *args)

    return _named_like(torch_function, wrapper)


def wrap_jax_jit(
    torch_function: Function, jax_jit_func: Function = jax.jit, kwargs_for_jax: Options = None
) -> Function:
    """A torch function under a JAX transformation, which gets `kwargs_for_jax`.

    Example:
        wrap_jax_jit(torch.dot, jax.vmap, {"in_axes": (0, None)})(matrix, vector)
    """
    own: dict[Any, Function] = {
        jax.jit: jax_jit,
        jax.checkpoint: gradient_checkpoint,
        jax.shard_map: jax_shard_map,
        jax.value_and_grad: jax_value_and_grad,
    }
    if jax_jit_func in own:
        return own[jax_jit_func](torch_function, kwargs_for_jax)
    return calls.torch_view(jax_jit_func(calls.jax_view(torch_function), **(kwargs_for_jax or {})))


def fori_loop(lower: Any, upper: Any, body_fun: Function, init_val: Any, **options: Any) -> Any:
    """`jax.lax.fori_loop` over a torch function `body_fun(i, value)`, which is traced once."""

    def loop(lower: Any, upper: Any, init_val: Any) -> Any:
        return calls.call_jax(jax.lax.fori_loop, lower, upper, body_fun, init_val, **options)

    # A compiled call takes the weights that the body closes over as inputs, so that they get gradients.
    return (loop if context.tracing() else Compiled(loop, only_traced=True))(lower, upper, init_val)
