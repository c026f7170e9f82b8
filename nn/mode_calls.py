"""Lets the last call of `train()` or `eval()` decide, whichever framework it is made in.

Such a call may leave its own module as it was, and still overrule the other framework's. So the calls are heard.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from flax import nnx

from flaxbridge.base import patching
from flaxbridge.dispatch.state import jit_cache, namespaces
from flaxbridge.nn.flax_modes import nnx_nodes
from flaxbridge.nn.torch_replaced import submodule
from flaxbridge.tensor.context import context

_listeners: dict[type, weakref.WeakSet[Any]] = {
    torch.nn.Module: weakref.WeakSet(),
    nnx.Module: weakref.WeakSet(),
}


def listen(listener: Any, cls: type[torch.nn.Module | nnx.Module]) -> None:
    """While it lives, `listener._hear` gets the layers and the arguments of each call that sets modes in a `cls`."""
    if listener not in _listeners[cls]:
        _listeners[cls].add(listener)
        _PATCHES[cls].__enter__()
        weakref.finalize(listener, _PATCHES[cls].__exit__)


def _patch(cls: type, name: str, undo: contextlib.ExitStack) -> None:
    @functools.wraps(original := getattr(cls, name))
    def heard(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(module, *args, **kwargs)
        if not torch.compiler.is_dynamo_compiling() and not _is_for_one_call(module):
            layers = [module] if cls is torch.nn.Module else nnx_nodes(module).values()
            for listener in list(_listeners[cls]):
                listener._hear(layers, args, kwargs)
        return result

    undo.enter_context(patching.replaced(cls, name, heard))


_PATCHES = {
    cls: patching.Shared(functools.partial(_patch, cls, name))
    for cls, name in ((torch.nn.Module, "train"), (nnx.Module, "set_attributes"))
}


def _is_for_one_call(module: Any) -> bool:
    return context.scope is not None or vars(module) is not namespaces.shared_namespace(module)


class Choices(torch.nn.Module):
    """The modes that Flax has chosen for a torch module's layers. As a module, it is watched for the user's jit."""

    def __init__(self, root: torch.nn.Module) -> None:
        super().__init__()
        self.root = (root,)  # No child.
        self.layers: dict[tuple[str, bool], int] = {}
        """For a name and a mode that Flax has chosen, the id of the layer that had the name."""
        self.names: dict[int, set[str]] = {}
        self.overruled: dict[tuple[str, bool], bool] = {}
        self.swaps = 0

    def choose(self, choices: Iterable[tuple[str, bool]]) -> None:
        listen(self, torch.nn.Module)
        for choice in choices:
            layer = self._id_of(choice[0])
            self.names.setdefault(layer, set()).add(choice[0])
            if self.layers.setdefault(choice, layer) != layer:
                self.layers[choice], self.swaps = layer, self.swaps + 1
            if self.overruled.get(choice):
                self.overruled[choice] = False

    def lapsed(self) -> set[tuple[str, bool]]:
        """The choices after which torch has set the layer's mode, or has swapped the layer."""
        with jit_cache.watching():
            overruled, _ = self.overruled, self.swaps
        return {x for x, layer in self.layers.items() if overruled.get(x) or layer != self._id_of(x[0])}

    def _id_of(self, name: str) -> int:
        return id(submodule(self.root[0], name))

    def _hear(self, layers: list[torch.nn.Module], args: Any, kwargs: Any) -> None:
        for name in self.names.get(id(layers[0]), ()):
            self.overruled.update(
                {x: True for x in ((name, False), (name, True)) if self.layers.get(x) == id(layers[0])}
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"layers": {}, "names": {}, "overruled": {}})
        self.choose(state["layers"])
        self.overruled = state["overruled"]
