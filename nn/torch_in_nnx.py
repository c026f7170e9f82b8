"""`TorchToNNX`: a torch module as an NNX module."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import flax
import jax
import torch
from flax import nnx

from flaxbridge.base import errors
from flaxbridge.base.compat import flax_modules, torch_modules
from flaxbridge.dispatch.state.snapshots import Snapshot
from flaxbridge.nn import ties, torch_state
from flaxbridge.nn.torch_state import TorchModel
from flaxbridge.program.functionalize import ModuleState, qualified
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import copy_to_array


class Buffer(nnx.Variable):
    """A torch buffer that is no running statistic, or a frozen parameter."""


class Stored(nnx.Cache):
    """What the torch code has stored in a plain attribute."""


_TYPES = {"params": nnx.Param, "batch_stats": nnx.BatchStat, "buffers": Buffer}
_RESERVED = frozenset({"rngs", "deterministic", "use_running_average", "set_view", "to_torch"})


_latest: weakref.WeakKeyDictionary[TorchModel, tuple[Snapshot, Sources]] = weakref.WeakKeyDictionary()


class Sources:
    """The submodule, key and tensor that each variable was made from."""

    def __init__(self, state: ModuleState) -> None:
        self.tensors = state.tensors()
        self.places = {name: (e.places[0][0], e.places[0][2]) for name, e in state.entries.items()}

    def __deepcopy__(self, memo: Any) -> Sources:
        return self

    @classmethod
    def of(cls, model: TorchModel, known: Sources | None) -> Sources:
        """The same object for as long as no layer with tensors is swapped, since Flax compares it."""
        snapshot, latest = _latest.get(model, (None, known))
        if snapshot is None or latest is None or not snapshot.holds():
            now = cls(state := ModuleState(model.module))
            latest = latest if latest is not None and latest.places == now.places else now
            slots = [
                (*torch_modules.module_slots(m), torch_modules.child_slots(m)) for m in state.modules.values()
            ]
            if context.scope is None:  # Traced code sees copies of these dicts.
                _latest[model] = Snapshot(d for dicts in slots for d in dicts if isinstance(d, dict)), latest
        return known if known is not None and (known is latest or known.places == latest.places) else latest


class Layer(nnx.Module):
    """The variables and the mode of one torch submodule."""

    # The torch layers' own modes when Flax last set the flag, or None if it never has.
    _seen: frozenset[tuple[str, bool]] | None = frozenset()
    # The submodule whose `train()` or `eval()` that was.
    _origin = _name = ""

    def __init__(self, model: TorchModel, name: str) -> None:
        layer = _submodule(model.module, name)
        self._flag = torch_state.flag_of(layer)
        setattr(self, self._flag, not layer.training)
        self._torch, self._name, self._origin, self._seen = model, name, "", None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == vars(self).get("_flag") and "_name" in vars(self):
            self._origin, self._seen = "", frozenset(self._governed(self._torch.module, self._name))

    def _governed(self, root: torch.nn.Module, name: str) -> Iterator[tuple[str, bool]]:
        """The modes of the torch layer, and of those below it that have no `Layer` of their own."""
        if (layer := _submodule(root, name)) is not None:
            yield name, layer.training
            for key, child in layer.named_children():
                if not isinstance(vars(self).get(key), Layer):
                    yield from ((n, m.training) for n, m in child.named_modules(prefix=qualified(name, key)))

    def _layers(self, name: str = "") -> Iterator[tuple[str, Layer]]:
        yield name, self
        for key, child in list(vars(self).items()):
            if isinstance(child, Layer):
                yield from child._layers(qualified(name, key))

    def train(self, **attributes: Any) -> None:
        super().train(**attributes)
        self.set_attributes(_origin=self._name)

    def eval(self, **attributes: Any) -> None:
        super().eval(**attributes)
        self.set_attributes(_origin=self._name)

    def set_view(self, deterministic: bool | None = None, use_running_average: bool | None = None) -> None:
        """What `nnx.view` calls."""
        if (value := deterministic if self._flag == "deterministic" else use_running_average) is not None:
            setattr(self, self._flag, value)

    def __getitem__(self, index: int | str) -> Any:
        if str(index) not in vars(self):
            raise IndexError(f"No variable or submodule with variables is named {index!r}.")
        return vars(self)[str(index)]


class TorchToNNX(flax_modules.PreparedForSplit, Layer):
    """A torch module as an NNX module, for NNX's transformations, optimizers and checkpoints.

    Its tensors are copied into variables under torch's names (`layer.fc.weight`, `layer[0].bias`): trainable
    parameters as `nnx.Param`, running statistics as `nnx.BatchStat`, and the rest as other variables. It starts
    in the torch module's mode, and follows `train()`, `eval()` and `nnx.view`. Tensors that the module stores on
    `self` go into `layer.stored`.

    Args:
        torch_module: the module. It changes only in `to_torch()`.
        rngs: dropout and other draws use its "dropout" stream, or else its default one.

    Example:
        layer = TorchToNNX(torch.nn.Linear(8, 4), rngs=nnx.Rngs(0))
        grads = nnx.grad(lambda m: m(jnp.ones((2, 8))).sum())(layer)
    """

    _sources: Sources | None = None
    # False inside a `FlaxNNModule`, whose variables are fixed.
    _may_grow = True

    def __init__(
        self, torch_module: torch.nn.Module, *, rngs: nnx.Rngs | nnx.RngStream | None = None
    ) -> None:
        super().__init__(model := TorchModel(torch_module, "TorchToNNX"), "")
        stream = _stream_of(rngs)
        self.rngs = nnx.data(None if stream is None else stream.fork())
        self._fill(Sources.of(model, None), {})

    def _fill(self, sources: Sources, kept: dict[str, nnx.Variable]) -> None:
        module = self._torch.module
        self._sources, self._names = sources, tuple(sources.tensors)
        for name, collection in self._torch.collections().items():
            owner, _, key = name.rpartition(".")
            tensor = sources.tensors[name]
            make = functools.partial(_variable, collection, tensor)
            variable = kept[name] if name in kept else ties.share_in_nnx(self, module, name, tensor, make)
            _attach(self._grown(owner), key, variable)
        # A submodule without variables follows its parent, unless its mode is its own.
        for name, layer in module.named_modules():
            if (
                torch_state.is_norm(layer)
                or layer.training != _submodule(module, name.rpartition(".")[0]).training
            ):
                self._grown(name)

    def _follow(self) -> None:
        """Makes new variables for the torch layers that were swapped in."""
        old = self._sources
        if old is None or (new := Sources.of(self._torch, old)) is old:
            return
        if context.tracing():
            swapped = {name for name, _ in old.places.items() ^ new.places.items()}
            raise errors.StateError(
                f"{self._torch} has other tensors for {', '.join(sorted(swapped))} than its layer has. Call the "
                "layer once outside the transformation, which makes new variables, and pass it in anew."
            )
        variables = {name: self._nearest(name) for name in self._names}
        found = {k: x for name, x in variables.items() for k in (old.places[name], id(old.tensors[name]))}
        for name, layer in reversed(list(self._layers())):
            for key, child in list(vars(layer).items()):
                now = _submodule(self._torch.module, qualified(name, key))
                is_gone = isinstance(child, Layer) and (
                    now is None or torch_state.flag_of(now) != child._flag
                )
                if is_gone or qualified(name, key) in variables:
                    delattr(layer, key)
        matches = ((n, k) for n, tensor in new.tensors.items() for k in (new.places[n], id(tensor)))
        self._fill(new, {name: found[k] for name, k in matches if k in found})

    def _grown(self, name: str) -> Layer:
        if not name:
            return self
        owner, _, key = name.rpartition(".")
        if not isinstance(vars(parent := self._grown(owner)).get(key), Layer):
            _attach(parent, key, Layer(self._torch, name))
        return parent[key]

    def _nearest(self, name: str) -> Any:
        """The variable or layer with this name, or else its closest ancestor."""
        node: Any = self
        for key in name.split("."):
            if not isinstance(child := vars(node).get(key), Layer | nnx.Variable):
                break
            node = child
        return node

    def _arrays(self) -> torch_state.Arrays:
        return {name: self._nearest(name)[...] for name in self._names}

    def _stored(self) -> dict[str, Any]:
        found = vars(self).get("stored")
        return {name: x.get_value() for name, x in found.items()} if isinstance(found, dict) else {}

    def _modes(self) -> torch_state.Modes:
        """Flax's choice holds for a torch layer until that layer's own mode changes."""
        return {
            name: (layer._origin, not getattr(layer, layer._flag))
            for top, layer in self._layers()
            if layer._seen is not None
            for name, own in layer._governed(self._torch.module, top)
            if (name, not own) not in layer._seen
        }

    def _remedy(self) -> str | None:
        """What to do so that the layer can take new variables; None if it can."""
        try:
            self._names = self._names
        except flax.errors.TraceContextError:
            return "Pass the layer as an argument of the transformed function, such as one under nnx.jit."
        return None if self._may_grow else "Inside a FlaxNNModule it has to be a buffer."

    def __call__(self, /, *args: Any, method: str = "forward", rngs: Any = None, **kwargs: Any) -> Any:
        """Calls the torch module, or its `method`, on arrays. `rngs` replaces the stream for this call."""
        self._follow()
        stream = self.rngs if rngs is None else _stream_of(rngs)
        # The stream's next key. It advances only if the module draws, so that inference changes no state.
        key = jax.random.key(0) if stream is None else nnx.clone(stream)()
        modes = self._modes() | self._torch.take_modes(method, kwargs)
        arrays, stored, remedy = self._arrays(), self._stored(), self._remedy()
        if self._sources is not None:
            ties.refuse_untied(self._torch, self._sources.tensors, arrays)
        outcome = self._torch.call(
            arrays, stored, key, modes, method, (args, kwargs), remedy=remedy, lasting=stored
        )
        if outcome.drew and stream is not None:
            stream()
        elif outcome.drew:
            raise ValueError(
                f"{self._torch} draws random numbers, but has no stream. Pass rngs=nnx.Rngs(0), or "
                "nnx.Rngs(dropout=0), to TorchToNNX or to this call. For inference, call eval()."
            )
        if added := [name for name in outcome.written if name not in self._names]:
            raise ValueError(f"{self._torch} got {', '.join(added)} after it was wrapped. Wrap it again.")
        for name, array in outcome.written.items():
            self._nearest(name).set_value(array)
        if outcome.stored and remedy is None:
            if not stored:
                _attach(self, "stored", nnx.data({}))
            self.stored: dict[str, Stored] = {name: Stored(None) for name in outcome.stored} | self.stored
        for name, value in outcome.stored.items():
            if remedy is None or name in stored:
                self.stored[name].set_value(value)
        return outcome.result

    def _before_split(self) -> None:
        # A transformation must get the new variables as its inputs, so this can't wait for the call.
        if not context.tracing():
            self._follow()

    def __getattr__(self, name: str) -> Any:
        model = vars(self).get("_torch")
        return torch_state.forwarded(self, model and model.module, name) or object.__getattribute__(
            self, name
        )

    def to_torch(self) -> torch.nn.Module:
        """Copies today's variables into the torch module, in place, and returns that module."""
        self._follow()
        return self._torch.load(self._arrays(), self._stored())


def _variable(collection: str, tensor: torch.Tensor) -> nnx.Variable:
    return _TYPES[collection](copy_to_array(tensor))


def _submodule(root: Any, name: str) -> Any:
    """None if there is none. TorchScript modules lack `get_submodule`."""
    for key in name.split(".") if name else ():
        children = {} if root is None else torch_modules.child_slots(root)
        root = children[key] if key in children else None  # noqa: SIM401
    return root


def _stream_of(rngs: Any) -> nnx.RngStream | None:
    if isinstance(rngs, nnx.Rngs):
        return rngs["dropout"] if "dropout" in rngs or "default" in rngs else None
    if rngs is None or isinstance(rngs, nnx.RngStream):
        return rngs
    raise TypeError(f"rngs takes an nnx.Rngs, such as nnx.Rngs(0), but got {rngs!r}.")


def _attach(layer: Layer, key: str, value: Any) -> None:
    if key in _RESERVED or key in vars(layer) or (key.startswith("_") and hasattr(TorchToNNX, key)):
        raise ValueError(f"The torch module has a member {key!r}, a name that TorchToNNX needs. Rename it.")
    setattr(layer, key, value)
