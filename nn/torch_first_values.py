"""New first values for a torch module's tensors: on the meta device, and for each member of an ensemble."""

from __future__ import annotations

import functools
import weakref
from typing import Any, NoReturn

import jax
import torch
from flax import nnx
from torch.utils.weak import WeakIdKeyDictionary

from flaxbridge.base import dtypes
from flaxbridge.base.compat import jax_core, torch_modes, torch_modules, torch_tensor
from flaxbridge.dispatch import calls, randomness
from flaxbridge.nn.torch_attributes import Attributes
from flaxbridge.program.functionalize import ModuleState
from flaxbridge.tensor.tensor import Tensor, as_array, copy_kind, for_jax
from flaxbridge.train import initialization

# The parameters that were constructed under a `vmap`, with that trace and their counts of writes at the time.
_constructed = WeakIdKeyDictionary()

_FOR_META = "Move that code into a reset_parameters() method, or build the module on the CPU."
_FOR_MEMBERS = (
    "The members of an ensemble can't get values of their own then. Move that code into a reset_parameters() "
    'method, and build the module under torch.device("meta"). For members that start alike, build it outside vmap.'
)


def _note_construction(module: torch.nn.Module, name: str, parameter: Any) -> None:
    if torch.compiler.is_dynamo_compiling() or (trace := jax_core.batching_trace()) is None:
        return
    # A parameter that takes the place of another was loaded, or is tied.
    if torch_modules.module_slots(module)[0].get(name) is None:
        _constructed[parameter] = weakref.ref(trace), torch_tensor.version(parameter)


# By the time of wrapping, nothing else could tell a module that was just built from one with trained weights.
torch.nn.modules.module.register_module_parameter_registration_hook(_note_construction)


def params_stream(rngs: Any) -> nnx.RngStream | None:
    has_one = isinstance(rngs, nnx.Rngs) and ("params" in rngs or "default" in rngs)
    return rngs["params"] if has_one else None


def _drawn_once(state: ModuleState, stream: nnx.RngStream | None) -> dict[str, int]:
    """The random parameters that the running `vmap` made one of for all members, with their counts of writes."""
    trace = jax_core.batching_trace()
    if trace is None or (stream is not None and not jax_core.is_tracer_of(trace, stream.key.get_value())):
        return {}
    with torch_modes.plain_torch():
        return {
            name: torch_tensor.version(x) - _constructed[x][1]
            for name, x in state.tensors().items()
            if x in _constructed and _constructed[x][0]() is trace and not x.is_meta
            if (x != x.flatten()[:1]).any()
        }


def first_values(module: torch.nn.Module, wanted: Any, rngs: Any) -> dict[str, jax.Array]:
    """Arrays from the module's own initialisers, for those of the `wanted` tensors that can't be copied."""
    state, stream = ModuleState(module), params_stream(rngs)
    tensors, drawn = state.tensors(), _drawn_once(state, stream)
    if not (names := [name for name in wanted if tensors[name].is_meta or name in drawn]):
        return {}
    key = randomness.key_from_seed(randomness.draw_seed()) if stream is None else stream()
    if stream is None and jax_core.batching_trace() is not None:
        key = jax.random.fold_in(key, jax_core.batch_index())
    try:
        return _initialized(state, names, drawn, key)
    except initialization.LostValues as error:
        problem = ValueError(f"{error.cause}. {_FOR_MEMBERS if drawn else _FOR_META}")
    if jax_core.staging_trace() is None:
        raise problem
    # `eval_shape` needs no values, and can't be told from `jit`.
    shapes = {n: jax.ShapeDtypeStruct(tensors[n].shape, dtypes.canonical(tensors[n].dtype)) for n in names}
    return jax.pure_callback(functools.partial(_raise, problem), shapes, vmap_method="sequential")


def _raise(error: Exception) -> NoReturn:
    raise error


def _initialized(state: ModuleState, names: list[str], drawn: dict[str, int], key: Any) -> Any:
    survey = initialization.Survey(state, None, names)
    with calls.torch_scope(key=key):
        stand_ins = {name: _stand_in(x, x.is_meta or name in drawn) for name, x in state.tensors().items()}
        with state.replaced(stand_ins):
            before = Attributes(state)
            try:
                for layer in state.modules.values():
                    vars(layer).pop("_is_hf_initialized", None)
                writes = initialization.initialize(state.module, survey, key)
            finally:
                before.restore(before.changed())
        for name, count in writes.items():
            if not count or drawn.get(name, count) != count:
                raise initialization.LostValues(
                    f"{name} does not get its value from reset_parameters() or init_weights() alone"
                )
        return for_jax({name: stand_ins[name] for name in names})


def _stand_in(tensor: torch.Tensor, is_blank: bool) -> Tensor:
    twin = Tensor.wrap(initialization.blank(tensor) if is_blank else as_array(tensor))
    copy_kind(tensor, twin)
    return twin
