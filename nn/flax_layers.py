"""The children of a `FlaxNNModule`. They hold its tensors, and what is set on them is passed on to Flax's layers."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import jax
import torch
from flax import nnx

from flaxbridge.base import trees
from flaxbridge.base.compat import torch_modules
from flaxbridge.dispatch.state import places
from flaxbridge.dispatch.state.snapshots import Snapshot
from flaxbridge.nn.flax_modes import Path, nnx_nodes

_OWN = {*torch_modules.MODULE_INTERNALS, "training"}


class Statistics(torch_modules.BatchNormBase):
    """Holds the `mean` and `var` of a Flax batch norm, and is found by code that looks for torch's.

    Its `momentum` has torch's meaning. None averages over all batches, as `swa_utils.update_bn` has it do.
    """

    __module__, __qualname__ = "flaxbridge.nn", "FlaxNNModule._Statistics"  # For pickles.
    momentum: Any = "Flax's"
    __init__, extra_repr, forward = (
        torch.nn.Module.__init__,
        torch.nn.Module.extra_repr,
        torch.nn.Module.forward,
    )
    _load_from_state_dict = torch.nn.Module._load_from_state_dict

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "momentum" and value is None:
            self.register_buffer(
                "batches", self.tensors()[0].new_zeros((), dtype=torch.long), persistent=False
            )
        elif name == "momentum":
            torch_modules.module_slots(self)[1].pop("batches", None)

    def __getattr__(self, name: str) -> Any:
        if name == "num_features":
            raise AttributeError(
                "A Flax batch norm has no num_features, and can't be converted to one of torch's, such as "
                "SyncBatchNorm. Convert the torch layers only."
            )
        return super().__getattr__(name)

    def tensors(self) -> list[torch.Tensor]:
        # If the Flax module is itself the batch norm, the wrapper holds them.
        buffers = torch_modules.module_slots(vars(self).get("_holder", self))[1]
        return [buffers["mean"], buffers["var"]]

    def reset_running_stats(self) -> None:
        for tensor, value in zip(self.tensors(), (0, 1), strict=True):
            tensor.fill_(value)
        self.momentum = self.momentum

    def average(self, before: list[torch.Tensor]) -> None:
        """After a call that left one batch's statistics."""
        count = self.get_buffer("batches").add_(1)
        for tensor, old in zip(self.tensors(), before, strict=True):
            tensor.copy_(old + (tensor - old) / count)


def settings_of(root: torch.nn.Module, model: Any, is_set: bool) -> tuple[Any, Any, list[Statistics]]:
    """`Settings.modes`, `Settings.assigned`, and the norms that average over all batches."""
    modes, assigned, averaging = [], _assigned(root, (), model.fields), []
    holders = {(): (root, is_set)}
    for place, path, start in model.layers:
        parent, is_set = holders[place[:-1]]
        layer: Any = torch_modules.child_slots(parent).get(place[-1])
        if type(layer) not in (torch.nn.Module, Statistics):
            raise TypeError(
                f"{'.'.join(place)} only stands for a layer of {model.name}, so it can't be replaced or removed. "
                "Swap the layer in the Flax module."
            )
        if any(torch_modules.hook_slots(layer)):
            _run_hooks(layer, place)
        differs = layer.training != (parent.training if is_set else start)
        holders[place] = layer, is_set or differs
        if path is None:
            continue
        modes += [(path, layer.training)] * differs
        averaging += [layer] * (type(layer) is Statistics and layer.momentum is None and layer.training)
        if len(vars(layer)) > len(_OWN):
            assigned += _assigned(layer, path, {name for name in vars(layer) if name[0] != "_"} - _OWN)
    return tuple(sorted(modes, key=lambda x: len(x[0]))), tuple(assigned), averaging


def _assigned(layer: torch.nn.Module, path: Path, names: Any) -> list[Any]:
    values = {name: getattr(layer, name) for name in sorted(names & vars(layer).keys())}
    if type(layer) is Statistics and not isinstance(momentum := values.pop("momentum", ""), str):
        values["momentum"] = 0.0 if momentum is None else 1 - momentum
    parts = {name: trees.flatten(value, trees.is_tensor) for name, value in values.items()}
    return [(path, name, spec) for name, (tensors, spec) in parts.items() if not tensors]


def _run_hooks(layer: torch.nn.Module, place: Path) -> None:
    """Those that make a weight for each call, as pruning's do."""
    before, *others = torch_modules.hook_slots(layer)
    if any(others) or not all(isinstance(hook, torch_modules.WEIGHT_HOOKS) for hook in before.values()):
        raise NotImplementedError(
            f"A hook on {'.'.join(place)} would never run, since the Flax module's call is one program. Put it on "
            "the FlaxNNModule or on a parameter, or sow the value in Flax and ask for it with mutable=."
        )
    for hook in before.values():
        hook(layer, ())


class Probe:
    """Lets the guards of a compiled model around the wrapper see when the Flax module changes."""

    def __init__(self, original: Original | None, configs: list[Any]) -> None:
        self.original, self.configs, self.version, self._snapshot = (
            original,
            configs,
            0,
            Snapshot((), configs),
        )

    def poll(self) -> tuple[int, int]:
        if not self._snapshot.holds():
            self.version, self._snapshot = self.version + 1, Snapshot((), self.configs)
        return self.version, self.original.poll() if self.original else 0

    @property
    def _flaxbridge_polled(self) -> list[Any]:
        return self.original.containers if self.original else []


jax.tree_util.register_pytree_node(Probe, lambda x: (x.configs, x.poll()), lambda *_: None)  # type: ignore[arg-type]
places.STATES[Probe] = places.Kind(lambda x: {"": x.poll()})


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
        dicts = [vars(x) for x in self.present_nodes().values() if isinstance(x, nnx.Pytree)]
        self.containers = dicts + [x for d in dicts for x in d.values() if type(x) in (list, dict)]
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
