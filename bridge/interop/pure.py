"""A call of a module on arrays, which leaves the module as it is and gives back what it wrote."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import jax
import torch

from flaxbridge.base import dtypes, errors, trees
from flaxbridge.base.compat import jax_core
from flaxbridge.dispatch import calls
from flaxbridge.dispatch.gradients import closed_over, grad_attribute
from flaxbridge.dispatch.state import jit_cache, refusal
from flaxbridge.interop.weight_hooks import with_hooks_of
from flaxbridge.program import functionalize, weight_aliases
from flaxbridge.program.compiled import Input
from flaxbridge.program.functionalize import Method, ModuleState, bound
from flaxbridge.tensor import checks, subclasses
from flaxbridge.tensor.tensor import Tensor, array_of, bridged, copy_kind, from_value, layout_of

Arrays = dict[str, jax.Array]


def _stand_in(value: Any, entry: functionalize.Entry) -> Tensor:
    like = entry.tensor
    array = array_of(value if isinstance(value, torch.Tensor) else calls.wrap_argument(value, like.dtype))
    array = with_hooks_of(like, array)
    if array.shape == like.shape and array.dtype == dtypes.jax_dtype(like.dtype):
        tensor = from_value(array, layout_of(like).of_copy())
    else:
        tensor = Tensor.wrap(array)
    subclasses.refuse_foreign(type(like))
    copy_kind(like, tensor)
    if isinstance(like, torch.nn.Parameter):
        tensor.requires_grad_(like.requires_grad and dtypes.is_inexact(tensor.dtype))
    return tensor


def call_purely(
    module: torch.nn.Module, groups: Any, method: Method, training: bool | None, args: Any, kwargs: Any
) -> tuple[Any, Arrays]:
    """The result as arrays, and the new values of the entries that the call wrote or assigned."""
    run = functools.partial(_call, module, groups, method, training, args, kwargs)
    return refusal.without_effects(run, module, method, arguments=(args, kwargs))


def _call(
    module: torch.nn.Module, groups: Any, method: Method, training: bool | None, args: Any, kwargs: Any
) -> tuple[Any, Arrays]:
    state = ModuleState(module)
    # Shapes are not checked, since inside `shard_map` the arrays are shards.
    given = state.checked(*groups, shapes=False)
    own = {name: t for name, t in state.tensors().items() if not isinstance(t, torch.nn.Parameter)}
    args, kwargs = trees.map_leaves(calls.wrap_argument, (args, kwargs), calls.is_argument)
    with jit_cache.watching(module, () if training is None else ("training",)):
        inputs = {name: Input(_stand_in(value, state.entries[name])) for name, value in (own | given).items()}
        stand_ins = {name: x.tensor for name, x in inputs.items()}
        with (
            state.replaced(stand_ins, training) as changes,
            weight_aliases.followed(state.tensors(), stand_ins),
        ):
            result = trees.map_leaves(bridged, bound(module, method)(*args, **kwargs), trees.is_tensor)
    changes.check_pure()
    trained = [name for name, x in stand_ins.items() if jax_core.differentiating_trace(x._view.storage.value)]
    if trained:
        grad_attribute.check_saved(trees.flatten(result)[0])
        _refuse_constants(state, trained, closed_over.behind(result))
    written = {name: x.tensor for name, x in inputs.items() if x.was_written()}
    weight_aliases.refuse_shared(state.tensors(), [*written, *trained])
    written |= {name: tensor for name, tensor in changes.tensors.items() if name in state.entries}
    for name, tensor in written.items():
        # It grows by one a call. A check that it still fits in 32 bits would cost the user's jit a callback.
        if name.rpartition(".")[2] == "num_batches_tracked" and tensor is not None:
            checks.note_fit(array_of(tensor))
    as_given = {state.first_name[name]: name for group in groups for name in group}
    return trees.map_for_jax(array_of, (result, {as_given.get(name, name): t for name, t in written.items()}))


def _refuse_constants(state: ModuleState, trained: list[str], constants: dict[int, torch.Tensor]) -> None:
    """Raises if one module closes over a weight that another, under the same `jax.grad`, has as an array."""
    notes = jax_core.notes_of_outermost_call()
    names, others = notes.setdefault("trained", {}), notes.setdefault("closed over", set())
    names |= {id(state.entries[name].tensor): f"{type(state.module).__name__}'s {name}" for name in trained}
    others |= constants.keys() - set(map(id, state.tensors().values()))
    for key in others & names.keys():
        raise errors.StateError(
            f"One torch module trains {names[key]}, while another reaches that weight through a list or a closure, "
            "and would keep its old values. Make it an attribute of both, or wrap a parent of the two."
        )


def takes(module: torch.nn.Module, method: Method, argument: str) -> bool:
    """Whether the method has a use for a keyword argument, which `**kwargs` alone is no sign of."""
    fn = getattr(module, method) if isinstance(method, str) else method
    if not (inspect.isfunction(fn) or inspect.ismethod(fn)):
        return False
    if names_keyword(fn, argument):
        return True
    passes_on = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(fn).parameters.values())
    forwards = (vars(cls).get("forward") for cls in {c for m in module.modules() for c in type(m).__mro__})
    return passes_on and any(names_keyword(x, argument) for x in forwards if inspect.isfunction(x))


def names_keyword(fn: Any, argument: str) -> bool:
    """Whether it is a parameter, or a string in the code of a function with `**kwargs`, as in `kwargs.get(...)`."""
    parameters, code = inspect.signature(fn).parameters, getattr(inspect.unwrap(fn), "__code__", None)
    is_open = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return argument in parameters or (is_open and code is not None and argument in code.co_consts)
