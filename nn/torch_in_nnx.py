"""`TorchToNNX`: a torch module as an NNX module."""

from __future__ import annotations

from typing import Any

import jax
import torch
from flax import nnx

from flaxbridge.nn import torch_state
from flaxbridge.nn.torch_state import TorchModel


class Buffer(nnx.Variable):
    """A torch buffer that is no running statistic, or a frozen parameter."""


_TYPES = {"params": nnx.Param, "batch_stats": nnx.BatchStat, "buffers": Buffer}
_RESERVED = frozenset({"rngs", "deterministic", "use_running_average", "set_view", "to_torch"})


class Layer(nnx.Module):
    """The variables and the mode of one torch submodule."""

    def __init__(self, layer: torch.nn.Module) -> None:
        # The two flags that `train()` and `eval()` set, as Flax's own norms and dropout have them.
        self._flag = "use_running_average" if torch_state.is_norm(layer) else "deterministic"
        setattr(self, self._flag, not layer.training)

    def set_view(self, deterministic: bool | None = None, use_running_average: bool | None = None) -> None:
        """What `nnx.view` calls."""
        if (value := deterministic if self._flag == "deterministic" else use_running_average) is not None:
            setattr(self, self._flag, value)

    def __getitem__(self, index: int | str) -> Any:
        if str(index) not in vars(self):
            raise IndexError(f"No variable or submodule with variables is named {index!r}.")
        return vars(self)[str(index)]


class TorchToNNX(Layer):
    """A torch module as an NNX module, for NNX's transformations, optimizers and checkpoints.

    Its tensors are copied into variables under torch's names (`layer.fc.weight`, `layer[0].bias`): trainable
    parameters as `nnx.Param`, running statistics as `nnx.BatchStat`, and the rest as other variables. It starts
    in the torch module's mode, and follows `train()`, `eval()` and `nnx.view`.

    Args:
        torch_module: the module. It changes only in `to_torch()`.
        rngs: dropout and other draws use its "dropout" stream, or else its default one.

    Example:
        layer = TorchToNNX(torch.nn.Linear(8, 4), rngs=nnx.Rngs(0))
        grads = nnx.grad(lambda m: m(jnp.ones((2, 8))).sum())(layer)
    """

    def __init__(
        self, torch_module: torch.nn.Module, *, rngs: nnx.Rngs | nnx.RngStream | None = None
    ) -> None:
        self._torch = model = TorchModel(torch_module, "TorchToNNX")
        super().__init__(model.module)
        stream = _stream_of(rngs)
        self.rngs = nnx.data(None if stream is None else stream.fork())
        arrays, modes = model.arrays(), model.modes()
        for name, collection in model.collections().items():
            owner, _, key = name.rpartition(".")
            _attach(self._grown(owner), key, _TYPES[collection](arrays[name]))
        # A submodule without variables follows its parent, unless its mode is its own.
        for name, layer in model.module.named_modules():
            if torch_state.is_norm(layer) or modes[name] != modes[name.rpartition(".")[0]]:
                self._grown(name)
        self._names = tuple(arrays)

    def _grown(self, name: str) -> Layer:
        if not name:
            return self
        owner, _, key = name.rpartition(".")
        if not isinstance(vars(parent := self._grown(owner)).get(key), Layer):
            _attach(parent, key, Layer(self._torch.module.get_submodule(name)))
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

    def __call__(self, /, *args: Any, method: str = "forward", rngs: Any = None, **kwargs: Any) -> Any:
        """Calls the torch module, or its `method`, on arrays. `rngs` replaces the stream for this call."""
        stream = self.rngs if rngs is None else _stream_of(rngs)
        # The stream's next key. It advances only if the module draws, so that inference changes no state.
        key = jax.random.key(0) if stream is None else nnx.clone(stream)()
        layers = {name: self._nearest(name) for name in self._torch.modes()}
        modes = {name: not getattr(layer, layer._flag) for name, layer in layers.items()}
        result, written, drew = self._torch.call(self._arrays(), key, modes, method, args, kwargs)
        if drew and stream is not None:
            stream()
        elif drew:
            raise ValueError(
                f"{self._torch} draws random numbers, but has no stream. Pass rngs=nnx.Rngs(0), or "
                "nnx.Rngs(dropout=0), to TorchToNNX or to this call. For inference, call eval()."
            )
        if added := [name for name in written if name not in self._names]:
            raise ValueError(f"{self._torch} got {', '.join(added)} after it was wrapped. Wrap it again.")
        for name, array in written.items():
            self._nearest(name).set_value(array)
        return result

    def __getattr__(self, name: str) -> Any:
        model = vars(self).get("_torch")
        return torch_state.forwarded(self, model and model.module, name) or object.__getattribute__(
            self, name
        )

    def to_torch(self) -> torch.nn.Module:
        """Copies today's variables into the torch module, in place, and returns that module."""
        return self._torch.load(self._arrays())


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
