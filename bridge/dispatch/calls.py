"""Calls across the bridge: JAX functions on tensors, and torch functions on arrays."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from flaxbridge.base import arrays, dtypes, trees, wide
from flaxbridge.base.compat import torch_compiler
from flaxbridge.dispatch import autocast, randomness
from flaxbridge.dispatch.gradients import autograd, closed_over, grad_attribute
from flaxbridge.dispatch.gradients.jax_function import JaxFunction
from flaxbridge.dispatch.state import by_hand, jit_cache, late_reads, refusal
from flaxbridge.tensor import checks, values
from flaxbridge.tensor.context import Scope, context
from flaxbridge.tensor.tensor import Tensor, array_of, for_jax

if TYPE_CHECKING:
    from flaxbridge.dispatch.environment import Environment


@contextlib.contextmanager
def torch_scope(env: Environment | None = None, key: Any = None, *, grad: bool = True) -> Iterator[Scope]:
    """The block in which torch code runs for JAX, whatever grad mode the caller is in."""
    outer = context.scope, context.running, torch.is_autocast_cache_enabled()
    scope = Scope(context.scope, differentiable=grad)
    with contextlib.ExitStack() as stack:
        stack.enter_context(env or context.environment)
        stack.enter_context(torch_compiler.compile_ignored())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(autocast.as_on(None))
        stack.enter_context(torch.set_grad_enabled(grad))
        if checks.current() is None:
            stack.enter_context(checks.collecting(is_ours=False))
        if key is not None:
            # A trace runs once for many calls, so it must leave no mark on torch's generator.
            stack.enter_context(randomness.rewound(if_drawn=True))
            stack.enter_context(randomness.keyed(key))
        context.scope, context.running, context.scopes_entered = scope, [], context.scopes_entered + 1
        torch.set_autocast_cache_enabled(False)  # It would carry tensors into the trace and out of it.
        try:
            yield scope
            grad_attribute.check_nodes(scope)
            late_reads.check(scope.late_reads)
            if scope.parent is not None:
                scope.parent.late_reads += scope.late_reads
        finally:
            context.scope, context.running = outer[:2]
            torch.set_autocast_cache_enabled(outer[2])


def wrap_argument(array: Any, dtype: torch.dtype | None = None) -> Tensor:
    """An array that JAX code hands to torch code.

    With x64 off, int32 is JAX's only way to carry torch's usual integer, so it arrives as int64, which
    torch wants of labels and indices.
    """
    by_hand.start()
    if not isinstance(array, jax.Array):
        array = context.environment.place(arrays.from_numpy(dtypes.as_jax_reads(array)))
    return Tensor.wrap(array, dtype or (torch.int64 if array.dtype == jnp.int32 else None))


def is_argument(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and dtypes.has_torch_dtype(x)


def _is_function(x: Any) -> bool:
    return callable(x) and not isinstance(x, type | torch.Tensor | jax.Array)


def torch_view(tree: Any) -> Any:
    """JAX values as torch sees them, over a pytree: arrays as tensors, dtypes, and functions via `call_jax`."""

    def convert(x: Any) -> Any:
        if is_argument(x):
            return wrap_argument(x) if context.tracing() or not isinstance(x, jax.Array) else Tensor.wrap(x)
        return dtypes.torch_dtype(x) if _is_jax_dtype(x) else _adapted(call_jax, x)

    return trees.map_leaves(convert, tree, lambda x: is_argument(x) or _is_jax_dtype(x) or _is_function(x))


def _is_jax_dtype(x: Any) -> bool:
    return isinstance(x, np.dtype | type(jnp.float32))


def jax_view(tree: Any) -> Any:
    """Torch values as JAX sees them, over a pytree: tensors as arrays, dtypes, and functions via `call_torch`.

    Example:
        jax.grad(jax_view(lambda x: torch.sin(x).sum()))(jnp.ones(3))
    """
    leaves, spec = trees.flatten(tree, lambda x: isinstance(x, torch.Tensor | torch.dtype) or _is_function(x))
    trees.expose_to_jax(trees.flatten(tree, trees.is_tensor)[1])
    given = iter(for_jax(list(filter(trees.is_tensor, leaves))))
    others = {id(x): _for_jax(x) for x in leaves if not trees.is_tensor(x)}
    return trees.unflatten(spec, [next(given) if trees.is_tensor(x) else others[id(x)] for x in leaves])


def _for_jax(x: Any) -> Any:
    return dtypes.canonical(x) if isinstance(x, torch.dtype) else _adapted(call_torch, x)


def _adapted(call: Callable[..., Any], fn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fn, updated=())
    def adapted(*args: Any, **kwargs: Any) -> Any:
        return call(fn, *args, **kwargs)

    adapted._flaxbridge_takes = "torch" if call is call_jax else "jax"  # type: ignore[attr-defined]
    return adapted


def _direct(args: Sequence[Any], kwargs: dict[str, Any], applies: Any, convert: Any) -> Any:
    """Converts dtypes and functions that are arguments themselves; those inside objects stay as they are."""
    return (
        tuple(convert(x) if applies(x) else x for x in args),
        {name: convert(x) if applies(x) else x for name, x in kwargs.items()},
    )


def call_torch(torch_func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a torch function on JAX arrays and gives arrays back. It works under any JAX transformation.

    A dtype or a function among the arguments is passed through `torch_view`, unless it is torch's own.
    """
    run = functools.partial(_call_torch, torch_func, args, kwargs)
    return refusal.without_effects(run, torch_func, arguments=(args, kwargs))


def _call_torch(torch_func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with torch_scope(), jit_cache.watching():
        args, kwargs = _direct(
            args, kwargs, lambda x: _is_jax_dtype(x) or _is_foreign(x, ("torch",)), torch_view
        )
        args, kwargs = trees.map_leaves(wrap_argument, (args, kwargs), is_argument)
        closed_over.note(result := torch_func(*args, **kwargs))
        return for_jax(result)


@torch_compiler.hidden_from_dynamo
def call_jax(jax_func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a JAX function on tensors and gives tensors on the "jax" device back.

    `backward()` goes through it. A dtype or a function among the arguments is passed through `jax_view`,
    unless it is JAX's own. What a transformation makes of that function comes back as a torch function.

    Example:
        call_jax(jnp.einsum, "ij,jk->ik", a, b)
    """
    transforms = any(map(_is_torch_code, (*args, *kwargs.values())))
    args, kwargs = _direct(args, kwargs, lambda x: isinstance(x, torch.dtype) or _is_torch_code(x), _for_jax)
    result = call_with_autograd(jax_func, args, kwargs, twice_differentiable=False)
    return _adapted(call_jax, result) if transforms and _is_function(result) else result


def call_ours(fn: Callable[..., Any], /, *args: Any) -> Any:
    """`call_jax` for this package's own JAX code, which sees to 64-bit types itself."""
    return call_with_autograd(fn, args, {}, twice_differentiable=True, is_ours=True)


def _is_torch_code(x: Any) -> bool:
    return _is_foreign(x, ("jax", "jaxlib", "flax", "optax"))


def _is_foreign(x: Any, libraries: tuple[str, ...]) -> bool:
    """Whether `x` is a function of the caller's side: any but those that come from one of `libraries`."""
    if not _is_function(x):
        return False
    if (takes := getattr(x, "_flaxbridge_takes", None)) is not None:
        return takes not in libraries
    owners = (getattr(x, "__module__", None) or "", *(cls.__module__ for cls in type(x).__mro__))
    return not any(owner.partition(".")[0] in libraries for owner in owners)


def call_with_autograd(
    fn: Callable[..., Any],
    args: Any,
    kwargs: Any,
    *,
    twice_differentiable: bool,
    device: torch.device | None = None,
    is_ours: bool = False,
) -> Any:
    """The user's `fn` runs with x64 on if it is given float64. Our own gets all dtypes as they are."""
    tensors, spec = trees.flatten((args, kwargs), trees.is_tensor)
    trees.expose_to_jax(spec)
    result_specs = []

    def exact(*operands: jax.Array) -> list[jax.Array]:
        positional, keywords = trees.unflatten(spec, operands)
        with contextlib.nullcontext() if is_ours else jit_cache.in_sight():
            results, result_spec = trees.flatten(fn(*positional, **keywords), trees.is_array)
        result_specs.append(result_spec)
        return results

    in_double = not is_ours and any(dtypes.is_double(x.dtype) for x in tensors)
    flat = exact if is_ours else functools.partial(wide.call if in_double else call_narrowed, exact)
    # Outside a trace the function may then branch on values, which `wide.call` would hide from it.
    x64 = jax.enable_x64(True) if in_double and not context.tracing() else contextlib.nullcontext()
    with x64, closed_over.collecting() as weights:
        results = autograd.apply(
            JaxFunction(flat, twice_differentiable=twice_differentiable), tensors, device
        )
    if context.blocks_gradient():  # The function may close over arrays that JAX differentiates.
        results = [_unrecorded(x) if isinstance(x, Tensor) else x for x in results]
    return trees.unflatten(result_specs[0], closed_over.linked(results, weights))


def _unrecorded(x: Tensor) -> Tensor:
    return Tensor.wrap(values.under_no_grad(array_of(x)), x.dtype)


def call_narrowed(fn: Callable[..., list[Any]], *operands: Any) -> list[Any]:
    """Calls the user's JAX code. A 32-bit result stands for a 64-bit one if only such operands had its dtype."""
    given = [checks.narrowed(x) for x in operands]
    origins = {new.dtype: old.dtype for new, old in zip(given, operands, strict=True) if new is not old}
    for x in operands:
        origins.pop(x.dtype, None)
    return [checks.widened(x, origins[x.dtype]) if x.dtype in origins else x for x in fn(*given)]
