"""What `TorchToNNX` and `TorchToLinen` share: a torch module's tensors by Flax collection, and a pure call."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import torch

from flaxbridge.base import errors, trees
from flaxbridge.base.compat import jax_core
from flaxbridge.dispatch import calls
from flaxbridge.dispatch.state import jit_cache, namespaces
from flaxbridge.dispatch.state.snapshots import identical
from flaxbridge.interop import pure
from flaxbridge.interop.jittable import JittableModule, unwrapped
from flaxbridge.nn import flax_arguments, torch_attributes
from flaxbridge.nn.flax_modes import MODE_FLAGS
from flaxbridge.nn.flax_module import FlaxNNModule, statistics_of
from flaxbridge.nn.mode_calls import Choices
from flaxbridge.nn.torch_attributes import Attributes, tensors_in
from flaxbridge.program.compiled import Input
from flaxbridge.program.functionalize import Method, ModuleState, bound, qualified
from flaxbridge.program.rewrite import rewrite
from flaxbridge.tensor import checks, values
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor, array_of, value_of

Arrays = dict[str, jax.Array]
# For each submodule whose mode Flax has set: the submodule whose `train()` decides on it, and the argument.
Modes = dict[str, tuple[str, bool]]

COLLECTIONS = ("params", "batch_stats", "buffers")

# The attributes that a call stored on a module, and that Flax had no place for.
_lost: weakref.WeakKeyDictionary[torch.nn.Module, set[str]] = weakref.WeakKeyDictionary()


def is_norm(layer: torch.nn.Module) -> bool:
    return hasattr(layer, "track_running_stats")


def flag_of(layer: torch.nn.Module) -> str:
    """Which of the two flags that Flax's own norms and dropout have stands for the layer's mode."""
    return "use_running_average" if is_norm(layer) else "deterministic"


def like(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """`new`, as a parameter if `old` is one."""
    return torch.nn.Parameter(new, old.requires_grad) if isinstance(old, torch.nn.Parameter) else new


@dataclasses.dataclass
class Outcome:
    """What a call did."""

    result: Any = None
    written: Arrays = dataclasses.field(default_factory=dict)
    drew: bool = False
    stored: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The plain attributes that it changed, packed."""
    carried: list[str] = dataclasses.field(default_factory=list)
    """Those of them that it read first."""
    is_cache: bool = False
    """They depend on no traced value and no older tensor, so the next call could make them again."""
    arguments: Any = None
    """The `(args, kwargs)` afterwards, if it changed them."""


class TorchModel:
    """A torch module, which is shared and supplies only its code. To Flax it is a static value."""

    choices: Choices
    """Only that of a `TorchToNNX` layer has them."""

    def __init__(self, module: Any, wrapper: str) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"{wrapper} wraps an instance of a torch.nn.Module, but got {module!r}.")
        self.module: torch.nn.Module = unwrapped(module)

    def __deepcopy__(self, memo: Any) -> TorchModel:
        return self  # So that a copy of the layer has the same structure, as `jax.tree.map` wants.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"choices": Choices(state["module"])} | state)  # Older pickles have none.

    def __repr__(self) -> str:
        return type(self.module).__name__

    def collections(self) -> dict[str, str]:
        """The Flax collection of each tensor, a tied one once."""
        state = ModuleState(self.module)
        statistics = set(_statistics(state))
        return {
            name: "params" if entry.trainable else "batch_stats" if name in statistics else "buffers"
            for name, entry in state.entries.items()
        }

    def take_modes(self, method: str, kwargs: dict[str, Any]) -> Modes:
        """Takes Flax's mode flags out of `kwargs`, and leaves there those that the torch method has a use for."""
        modes: Modes = {}
        for flag in [flag for flag in MODE_FLAGS if flag in kwargs]:
            if flag in inspect.signature(getattr(self.module, method)).parameters:
                continue
            value = kwargs[flag] if pure.takes(self.module, method, flag) else kwargs.pop(flag)
            for name, layer in self.module.named_modules():
                if value is not None and (MODE_FLAGS[flag] or flag == flag_of(layer)):
                    modes[name] = "", bool(value) == MODE_FLAGS[flag]
        return modes

    def call(
        self,
        arrays: Arrays,
        stored: Mapping[str, Any],
        key: jax.Array | None,
        modes: Modes,
        method: Method,
        arguments: Any,
        *,
        remedy: str | None = None,
        lasting: Collection[str] = (),
        away: Mapping[str, str] | None = None,
    ) -> Outcome:
        """Calls the module with the attributes that earlier calls `stored`.

        A `remedy` means that Flax has no lasting place for new ones, and tells how to get one. Of `stored`,
        only those that are `lasting` outlive the caller then. Reading one that is `away` raises with its message.
        """
        lost = _lost.get(self.module, set()) - stored.keys() if remedy else set()
        reasons = {x: f"{self} reads {x}, which an earlier call could not keep. {remedy}" for x in lost}
        hidden = {name: namespaces.Hidden(reason) for name, reason in {**reasons, **(away or {})}.items()}
        run = functools.partial(self._call, arrays, stored, hidden, key, modes, method, arguments)
        outcome = _rewritten(run) if _may_have_a_loss(*arguments) else run()
        if outcome.arguments is not None:
            flax_arguments.update(arguments, outcome.arguments)
        if not remedy:
            return outcome
        if not (carried := [name for name in outcome.carried if name in lasting or name not in stored]):
            _lost.setdefault(self.module, set()).update(outcome.stored)
            return outcome
        leaves, spec = trees.flatten(arguments, calls.is_argument)

        def probe(arrays: Arrays, stored: Any, key: Any, leaves: list[Any]) -> None:
            again = self._call(arrays, stored, hidden, key, modes, method, trees.unflatten(spec, leaves))
            outcome.is_cache = again.is_cache

        if outcome.is_cache:  # Only a trace shows that for sure.
            jax.eval_shape(probe, arrays, dict(stored), key, leaves)
        if not outcome.is_cache:
            raise errors.StateError(f"{self} keeps {', '.join(carried)} for its next call. {remedy}")
        return outcome

    def _call(
        self, arrays: Arrays, stored: Any, hidden: Any, key: Any, modes: Modes, method: Method, arguments: Any
    ) -> Outcome:
        outcomes, state, by_train = list[Outcome](), ModuleState(self.module), set[str]()

        def run(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
            outcomes.append(outcome := Outcome())
            original, uses = Attributes(state), context.uses_of_keys
            given, spec = trees.flatten((args, kwargs), trees.is_tensor)
            inputs = [Input(x) for x in given if isinstance(x, Tensor)]
            try:
                with _in_modes(state, modes, by_train):
                    torch_attributes.put(state, {n: torch_attributes.unpack(x) for n, x in stored.items()})
                    torch_attributes.put(state, hidden)
                    ours = set(original.changed() if modes or stored or hidden else ())
                    before = Attributes(state) if ours else original
                    with jit_cache.reading() as reads:
                        result = bound(module, method)(*args, **kwargs)
            except BaseException:
                original.restore(original.changed())
                raise
            result = trees.map_leaves(lambda x: x, result, trees.is_tensor)  # It may be an attribute.
            outcome.drew = bool(context.keys) and context.uses_of_keys != uses
            _note_stored(outcome, before, reads, bool(stored))
            original.restore(ours | set(outcome.stored))
            after, after_spec = trees.flatten((args, kwargs), trees.is_tensor)
            if after_spec != spec or not identical(after, given) or any(x.was_written() for x in inputs):
                outcome.arguments = _as_arrays((args, kwargs), arguments)
            return result

        with calls.torch_scope(key=key), jit_cache.watching(self.module):
            result, written = pure.call_purely(self.module, (arrays,), run, None, arguments, {})
            outcome, written = outcomes[0], {name: x for name, x in written.items() if name not in by_train}
            outcome.result, outcome.written, outcome.stored, outcome.arguments = checks.leaving(
                (result, written, outcome.stored, outcome.arguments)
            )
        return outcome

    def load(self, arrays: Arrays, stored: Mapping[str, Any]) -> torch.nn.Module:
        state = ModuleState(self.module)
        state.checked(arrays)
        for entry in (state.entries[state.first_name[name]] for name in arrays):
            if (old := entry.tensor).is_meta:
                entry.put(like(old, torch.empty_like(old, device="cpu")))
        JittableModule(self.module).load_jax_state(arrays)
        state = ModuleState(self.module)
        first = next(iter(state.tensors().values()), torch.empty(0))

        def convert(array: jax.Array) -> torch.Tensor:
            tensor = calls.wrap_argument(array)
            return tensor if isinstance(first, Tensor) else tensor.to(first.device)

        torch_attributes.put(state, {n: torch_attributes.unpack(x, convert) for n, x in stored.items()})
        return self.module


def _may_have_a_loss(args: Any, kwargs: Any) -> bool:
    """By Hugging Face's convention. An object among the arguments could keep tensors of an inner trace."""
    is_plain = all(calls.is_argument(x) or isinstance(x, int | None) for x in (*args, *kwargs.values()))
    is_outermost = jax_core.staging_trace() is not None and context.scope is None
    return kwargs.get("labels") is not None and is_plain and is_outermost


def _rewritten(run: Callable[[], Outcome]) -> Outcome:
    """`run()` with the projection and the loss as one kernel. XLA drops the logits unless the caller uses them."""
    specs = []

    def flat() -> list[jax.Array]:
        leaves, spec = trees.flatten(run(), trees.is_array)
        specs.append(spec)
        return leaves

    closed = rewrite(jax.make_jaxpr(flat)(), gives_logits=True)
    return trees.unflatten(specs[0], jax.core.eval_jaxpr(closed.jaxpr, closed.consts))


@contextlib.contextmanager
def _in_modes(state: ModuleState, modes: Modes, written: set[str]) -> Iterator[None]:
    """Runs the modules' own `train()`, and adds the tensors that it wrote, as in merging an adapter, to `written`."""
    if not modes:
        yield
        return
    layers, held = dict(state.module.named_modules()), ModuleState(state.module).entries
    inputs = {name: Input(e.tensor) for name, e in held.items() if isinstance(e.tensor, Tensor)}
    trainable = [entry for entry in held.values() if entry.trainable]
    flags = {name: layer.training for name, layer in layers.items()}
    # What Flax set only on some layers is no business of the root's.
    modes = {n: (top if top or "" in modes else n, mode) for n, (top, mode) in modes.items() if n in layers}
    for top, mode in sorted(set(modes.values()), key=lambda x: (x[0], x == modes.get(x[0]))):
        state.modules[top].train(mode)
        flags |= {name: layers[name].training for name, choice in modes.items() if choice == (top, mode)}
    for name, layer in layers.items():
        layer.training = flags[name]
    written.update(name for name, x in inputs.items() if x.was_written())
    frozen = [entry for entry in trainable if not entry.trainable]
    for entry in frozen:
        entry.put(entry.tensor.detach())
    yield
    for entry in frozen:
        entry.put(entry.tensor)


def _note_stored(outcome: Outcome, before: Attributes, reads: jit_cache.Used, has_stored: bool) -> None:
    state = before.state
    changed = {n: x for n, x in before.changed().items() if not torch_attributes.is_recomputed(state, n)}
    new, old = tensors_in(changed), tensors_in([before.values.get(name) for name in changed])
    # Numbers that go with tensors, such as the length of a cache, must be kept in the same place.
    if not (has_stored or old or any(isinstance(x, Tensor) for x in new)):
        return
    for name in changed:
        owner, _, key = torch_attributes.place_of(state, name)
        outcome.carried += [name] * (id(owner) in reads and key in reads[id(owner)][1])
    read = context.scope.captured if context.scope else {}
    outcome.is_cache = not any(id(x) in read for x in old) and not any(
        isinstance(x, Tensor) and isinstance(value_of(x), values.Tracer) for x in new
    )
    outcome.stored = {name: torch_attributes.pack(x) for name, x in changed.items()}


def _as_arrays(tree: Any, original: Any) -> Any:
    """An object that came without arrays, as a new Hugging Face cache does, was not copied, and stays as it is."""
    own, pending = set(), [trees.flatten(original, calls.is_argument)[1]]
    for spec in pending:
        pending += spec.children if isinstance(spec, trees.Node) else ()
        own |= {id(spec.value)} if isinstance(spec, trees.Static) else set()
    return trees.map_leaves(
        lambda x: x if id(x) in own else array_of(x), tree, lambda x: id(x) in own or trees.is_tensor(x)
    )


def _statistics(state: ModuleState) -> Iterator[str]:
    for prefix, layer in state.modules.items():
        if is_norm(layer):
            yield from (qualified(prefix, name) for name, _ in layer.named_buffers(recurse=False))
        elif isinstance(layer, FlaxNNModule):
            yield from (qualified(prefix, name) for name in statistics_of(layer))


def forwarded(layer: Any, module: Any, name: str) -> Callable[..., Any] | None:
    """The torch module's own method `name` as a method of the Flax layer, if it has one."""
    if name.startswith("_") or hasattr(torch.nn.Module, name):
        return None
    if not inspect.isfunction(getattr(type(module), name, None)):
        return None

    @functools.wraps(type(layer).__call__)  # For its signature, from which a caller learns of `train`.
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self(*args, method=name, **kwargs)

    return types.MethodType(method, layer)
