"""Notices changes to the Flax module that a `FlaxNNModule` was made of, and to what its code reads."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from flaxbridge.base import errors, trees
from flaxbridge.base.compat import flax_modules
from flaxbridge.dispatch.state import places
from flaxbridge.dispatch.state.jax_code import Outside
from flaxbridge.dispatch.state.refusal import outline
from flaxbridge.dispatch.state.snapshots import Snapshot
from flaxbridge.nn.flax_modes import Path, nnx_nodes
from flaxbridge.program.trace import Staged


class Probe:
    """Lets the guards of a compiled model around the wrapper see when the Flax module changes."""

    def __init__(self, original: Original | None, configs: list[Any]) -> None:
        self.original, self.configs, self.version, self._snapshot = (
            original,
            configs,
            0,
            Snapshot((), configs),
        )

    def poll(self) -> tuple[Any, ...]:
        if not self._snapshot.holds():
            self.version, self._snapshot = self.version + 1, Snapshot((), self.configs)
        return self.version, self.original.poll() if self.original else 0, *flax_modules.interceptors()

    @property
    def _flaxbridge_polled(self) -> list[Any]:
        return self.original.containers if self.original else []


jax.tree_util.register_pytree_node(Probe, lambda x: (x.configs, x.poll()), lambda *_: None)  # type: ignore[arg-type]
places.STATES[Probe] = places.Kind(lambda x: {"": x.poll()})


def traced(outside: Outside, model: Any, arguments: trees.Spec, stage: Callable[[], Staged]) -> Staged:
    """`stage()`. Code that changes what it reads is traced twice, to tell set-up from what every call needs."""
    roots = *model.code(), *flax_modules.interceptors()
    first, effects = outside.watched(roots, arguments, stage)
    if not effects.moving():
        return first
    second, effects = outside.watched(roots, arguments, stage)
    if moving := effects.moving():
        effects.undo()
        if outline(first.jaxpr) != outline(second.jaxpr):
            raise errors.StateError(
                f"{model.name} changes {min(moving)}, and computes something else each time. Its Python code "
                "runs only when it is traced. Keep state in a Flax variable, and use jax.random."
            )
    return second


class Original:
    """Notices changes to the NNX module that was wrapped. It lets go of the weights once the user has."""

    def __init__(self, module: nnx.Module) -> None:
        self.owner: Any = weakref.ref(module)
        self.module: Any = object.__new__(type(module))
        object.__setattr__(self.module, "__dict__", vars(module))
        self.version = self.followed = 0
        self.nodes = self.present_nodes()
        self._watch()

    def present_nodes(self) -> dict[Path, Any]:
        return nnx_nodes(self.module, nnx.Pytree | nnx.Variable)

    def _watch(self) -> None:
        nodes = self.present_nodes().values()
        dicts = [vars(x) for x in nodes if isinstance(x, nnx.Pytree)]
        self.containers = dicts + [x for d in dicts for x in d.values() if type(x) in (list, dict)]
        self.containers += [flax_modules.metadata_of(x) for x in nodes if isinstance(x, nnx.Variable)]
        self._snapshot = Snapshot(self.containers)

    def poll(self) -> int:
        """A number that grows whenever an attribute of a layer may have changed."""
        if not self._snapshot.holds():
            self.version += 1
            self._watch()
        return self.version

    def let_go(self, hollow: Any) -> None:
        """Goes on with a copy that has no weights, and in it those layers that the user still holds."""
        paths = {id(x): path for path, x in self.nodes.items()}
        layers = [weakref.ref(x) for path, x in self.nodes.items() if path and isinstance(x, nnx.Pytree)]
        self.module, self.owner, self.containers, self._snapshot = hollow, None, [], Snapshot(())
        self.nodes = self.present_nodes()
        living = (x for ref in layers if ref() is not None for _, x in nnx.iter_graph(ref()))
        held = {id(self.nodes[paths[id(x)]]): x for x in living if _is_node(x) and id(x) in paths}
        for attributes in (vars(x) for x in self.nodes.values() if isinstance(x, nnx.Pytree)):
            attributes |= trees.map_leaves(lambda x: held.get(id(x), x), attributes, _is_node)
        self.nodes = self.present_nodes()
        self._watch()


def _is_node(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def identity(nodes: Mapping[Path, Any], path: Path) -> Any:
    """What a tensor was made from: the nearest variable or layer, and the rest of its path."""
    size = next(n for n in range(len(path), -1, -1) if path[:n] in nodes)
    return id(nodes[path[:size]]), path[size:]
