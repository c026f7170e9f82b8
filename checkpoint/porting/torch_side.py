"""A torch model as a list of layers, each with its kind and its own tensors."""

from __future__ import annotations

import collections
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from flaxbridge.base import arrays
from flaxbridge.base.compat import torch_modules
from flaxbridge.checkpoint.porting.names import join
from flaxbridge.interop import JittableModule
from flaxbridge.tensor.tensor import Tensor, exact_array

# A kind is named after the Flax layer that does the same.
_KINDS: dict[str, Any] = {
    "Linear": nn.Linear,
    "Conv": nn.Conv1d | nn.Conv2d | nn.Conv3d,
    "ConvTranspose": nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d,
    "Embed": nn.Embedding,
    "BatchNorm": nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm,
    "InstanceNorm": nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d,
    "LayerNorm": nn.LayerNorm,
    "GroupNorm": nn.GroupNorm,
    "RMSNorm": nn.RMSNorm,
    "MultiHeadAttention": nn.MultiheadAttention,
    "LSTMCell": nn.LSTM | nn.LSTMCell,
    "GRUCell": nn.GRU | nn.GRUCell,
    "SimpleCell": nn.RNN | nn.RNNCell,
}
_CONTAINERS = (list, set, dict, collections.OrderedDict)
CHANNELS_FIRST = ("Conv", "ConvTranspose", "BatchNorm", "GroupNorm", "InstanceNorm")


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    name: str
    module: Any
    kind: str | None
    """None for a container or a layer of the user's own."""
    tensors: dict[str, torch.Tensor]

    def __str__(self) -> str:
        return f"{self.name or 'the model'} ({type(self.module).__name__})"

    @property
    def widths(self) -> tuple[int, int]:
        """The numbers of inputs and outputs of a linear layer."""
        return self.module.weight.shape[:: 1 if is_conv1d_of_transformers(self.module) else -1]


def unwrapped(module: Any) -> nn.Module:
    """The model inside wrappers that add a level to its names."""
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"Expected a torch.nn.Module, not a {type(module).__name__}. Layouts follow from the types of its "
            "layers, so load a state dict into its model first."
        )
    if isinstance(module, JittableModule):
        return unwrapped(module._flaxbridge_compiled.model)
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = torch_modules.child_slots(module).get("_orig_mod")
    return module if compiled is None else unwrapped(compiled)


def layers_of(module: nn.Module, name: str = "") -> Iterator[Layer]:
    """Every layer under each name that it has."""
    module = unwrapped(module)
    kind = _kind(module)
    whole = kind == "MultiHeadAttention"
    tensors: dict[str, torch.Tensor] = dict(module.named_parameters(recurse=whole, remove_duplicate=False))
    if buffers := dict(module.named_buffers(recurse=False, remove_duplicate=False)):
        saved = module.state_dict().keys() - {"num_batches_tracked"}
        tensors |= {key: buffer for key, buffer in buffers.items() if key in saved}
    yield Layer(name, module, kind, tensors)
    # Not named_children, which gives a layer that is used twice only once.
    for key, child in () if whole else torch_modules.child_slots(module).items():
        if child is not None:
            yield from layers_of(child, join(name, key))


def is_conv1d_of_transformers(module: nn.Module) -> bool:
    """A linear layer that keeps its weight as (in, out)."""
    return any(cls.__name__ == "Conv1D" for cls in type(module).__mro__) and hasattr(module, "nf")


def _kind(module: nn.Module) -> str | None:
    if is_conv1d_of_transformers(module):
        return "Linear"
    return next((kind for kind, types in _KINDS.items() if isinstance(module, types)), None) or _own_norm(
        module
    )


def epsilon_of(module: nn.Module) -> float | None:
    if isinstance(module, nn.RMSNorm) and module.eps is None:
        # Torch takes that of the dtype in which it computes, which for 16-bit floats is float32.
        is_double = module.weight is not None and module.weight.dtype == torch.float64
        return torch.finfo(torch.float64 if is_double else torch.float32).eps
    return next(
        (getattr(module, n) for n in ("eps", "variance_epsilon", "epsilon") if hasattr(module, n)), None
    )


def _own_norm(module: nn.Module) -> str | None:
    """Many models write their own norm. It counts as the standard one if it is seen to compute that."""
    shapes = (
        {name: parameter.shape for name, parameter in module.named_parameters()}
        if ("Norm" in type(module).__name__)
        else {}
    )
    if not ({"weight"} <= shapes.keys() <= {"weight", "bias"} and len(shapes["weight"]) == 1):
        return None
    size, epsilon = shapes["weight"], epsilon_of(module) or 0.0
    x = torch.arange(2.0 * size[0], dtype=torch.float32, device="cpu").cos().view(1, 2, -1) * 8 + 5
    weights = {name: x[0, row] for row, name in enumerate(shapes)}
    given = {id(parameter): weights[name] for name, parameter in module.named_parameters()}
    try:
        y = stand_in(module, lambda t: given[id(t)] if id(t) in given else t.cpu(), {}, hooks=False).forward(
            x
        )
    except (TypeError, ValueError, IndexError, RuntimeError):
        return None  # It takes other inputs, so it is another layer.
    for kind, norm in ("RMSNorm", nn.functional.rms_norm), ("LayerNorm", nn.functional.layer_norm):
        expected = norm(x, size, weights["weight"], eps=epsilon) + weights.get("bias", 0)
        if (
            isinstance(y, torch.Tensor)
            and y.shape == x.shape
            and torch.allclose(y.float(), expected, atol=1e-3)
        ):
            return kind
    return None


def standard_class(module: nn.Module) -> type | None:
    """The library's class that the layer is or extends."""
    homes = "torch.nn.modules.", "transformers.pytorch_utils"
    found = next(cls for cls in type(module).__mro__ if cls.__module__.startswith(homes))
    return None if found is nn.Module else found


def _is_own_code(attribute: str) -> bool:
    """A module keeps here its forward hooks, or a forward that was set on it."""
    return attribute == "forward" or attribute.startswith("_forward_")


def is_plain(module: nn.Module) -> bool:
    """Whether a call runs the library's code and no other."""
    has_own_code = any(value for key, value in vars(module).items() if _is_own_code(key))
    return type(module) is standard_class(module) and not has_own_code


def stand_in(
    module: nn.Module, value: Callable[[torch.Tensor], torch.Tensor], twins: dict[int, Any], *, hooks: bool
) -> nn.Module:
    """A copy in float32 and eval mode, with `value(tensor)` for each tensor. `twins` gets the copies by id.

    `deepcopy` would copy the weights and all that a hook refers to, and it refuses tensors with a history.
    """
    inside = list(module.modules())
    twins |= {id(part): object.__new__(type(part)) for part in inside}

    def copied(x: Any) -> Any:
        if isinstance(x, torch.Tensor) and id(x) not in twins:
            new = value(x)
            twins[id(x)] = new.float() if new.is_floating_point() else new
        elif isinstance(x, types.MethodType):
            owner = copied(x.__self__)
            if owner is x.__self__ and isinstance(owner, nn.Module):  # A hook that records in a layer above.
                state = {k: v.copy() if type(v) in _CONTAINERS else v for k, v in vars(owner).items()}
                owner = object.__new__(type(owner))
                vars(owner).update(state)
            return types.MethodType(x.__func__, owner)
        elif type(x) is functools.partial:
            return functools.partial(copied(x.func), *copied(x.args), **copied(x.keywords))
        elif type(x) in _CONTAINERS:
            return type(x)(map(copied, x.items() if isinstance(x, dict) else x))
        elif type(x) is tuple:
            return tuple(map(copied, x))
        elif isinstance(x, torch.Generator):
            return x.clone_state()
        elif isinstance(x, torch.dtype) and x.is_floating_point:
            return torch.float32
        return twins.get(id(x), x)

    for part in inside:
        state = copied(vars(part)) | {"training": False, "_compiled_call_impl": None}
        if not hooks:
            state |= {key: collections.OrderedDict() for key in state if _is_own_code(key)}
        # Accelerate's forward only moves the inputs to the device that the layer was on.
        if not hooks or "_hf_hook" in state:
            state.pop("forward", None)
        if isinstance(part, nn.RMSNorm):
            state["eps"] = epsilon_of(part)
        vars(twins[id(part)]).update(state)
    return twins[id(module)]


def read(tensor: torch.Tensor) -> np.ndarray:
    return (
        np.asarray(exact_array(tensor))
        if isinstance(tensor, Tensor)
        else arrays.to_numpy(tensor.detach().cpu())
    )
