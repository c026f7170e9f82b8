"""Lets the last call of `train()` or `eval()` decide, whichever framework it is made in.

Such a call may leave its own module as it was, and still overrule the other framework's. So the calls are heard.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from flax import nnx

from flaxbridge.dispatch.state import jit_cache, namespaces
from flaxbridge.nn.flax_modes import nnx_nodes
from flaxbridge.nn.torch_replaced import submodule
from flaxbridge.tensor.context import context

_listeners: dict[type, weakref.WeakSet[Any]] = {}


def listen(listener: Any, cls: type[torch.nn.Module | nnx.Module]) -> None:
    """From now on, `listener._hear` gets the layers and the arguments of each call that sets modes in a `cls`."""
    if cls not in _listeners:
        _listeners[cls] = listeners = weakref.WeakSet[Any]()
        original = getattr(cls, name := "train" if cls is torch.nn.Module else "set_attributes")

        @functools.wraps(original)
        def heard(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(module, *args, **kwargs)
            if not torch.compiler.is_dynamo_compiling() and not _is_for_one_call(module):
                layers = [module] if cls is torch.nn.Module else listeners and nnx_nodes(module).values()
                for each in list(listeners):
                    each._hear(layers, args, kwargs)
            return result

        setattr(cls, name, heard)
    _listeners[cls].add(listener)


def _is_for_one_call(module: Any) -> bool:
    return context.scope is not None or vars(module) is not namespaces.shared_namespace(module)


class Choices(torch.nn.Module):
    """The modes that Flax has chosen for a torch module's layers. As a module, it is watched for the user's jit."""

    def __init__(self, root: torch.nn.Module) -> None:
        super().__init__()
        self.root = (root,)  # No child.
        self.standing: dict[int, set[tuple[str, bool]]] = {}
        """By the id of the layer: its name, and each mode that Flax has chosen since torch last did."""
        self.overruled: dict[tuple[str, bool], bool] = {}

    def choose(self, choices: Iterable[tuple[str, bool]]) -> None:
        listen(self, torch.nn.Module)
        for choice in choices:
            self.standing.setdefault(id(submodule(self.root[0], choice[0])), set()).add(choice)
            if self.overruled.get(choice):
                self.overruled[choice] = False

    def lapsed(self) -> set[tuple[str, bool]]:
        with jit_cache.watching():
            return {choice for choice, is_overruled in self.overruled.items() if is_overruled}

    def _hear(self, layers: list[torch.nn.Module], args: Any, kwargs: Any) -> None:
        (layer,) = layers
        for choice in sorted(self.standing.pop(id(layer), ())):
            if submodule(self.root[0], choice[0]) is layer:
                self.overruled[choice] = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"standing": {}})
        self.choose(choice for choices in state["standing"].values() for choice in choices)
