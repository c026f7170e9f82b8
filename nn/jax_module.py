"""`JaxModule`: any JAX function and its pytree as an ordinary torch module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from flax import nnx

from flaxbridge.base import gpu_memory, trees
from flaxbridge.nn.flax_calls import Calls, type_of
from flaxbridge.nn.flax_layers import Layer, tensor_near
from flaxbridge.nn.jax_models import FunctionModel
from flaxbridge.tensor.tensor import copy_to_array


class JaxModule(Layer):
    """`apply_fn(params, *args, **kwargs)` as a torch module, which works as a `FlaxNNModule` does.

    The float arrays of `params` become `nn.Parameter`s named by their path, its other arrays become buffers, and
    all else in it is static. If the function has a parameter named `key` or `rng` that the call leaves out, it gets
    a new key from torch's generator.

    Args:
        apply_fn: a pure JAX function.
        params: any pytree, such as a dict or an Equinox module. Its arrays are copied to the CPU.

    Example:
        mlp = JaxModule(lambda model, x: jax.vmap(model)(x), eqx.nn.MLP(4, 2, 16, 2, key=key))
        mlp(torch.randn(8, 4)).sum().backward()
    """

    __module__ = "flaxbridge.nn"  # For pickles.

    def __init__(self, apply_fn: Callable[..., Any], params: Any) -> None:
        super().__init__()
        if not callable(apply_fn):
            raise TypeError(
                f"JaxModule takes a function and then its pytree, but got a {type(apply_fn).__name__}."
            )
        if trees.flatten(params, lambda x: isinstance(x, nnx.Module))[0]:
            raise TypeError("A call of an NNX module may change its variables. Wrap it with FlaxNNModule.")
        if torch.cuda.is_available():
            gpu_memory.start_jax()
        given = trees.flatten(params, trees.is_tensor)[0]
        params = trees.map_leaves(copy_to_array, params, trees.is_tensor) if given else params
        model = FunctionModel([apply_fn], params)
        tensors = [tensor_near(array, given) for array in model.leaves.take(params)]
        self.training = model.starts_training
        self._start(Calls(model, list(map(type_of, tensors))))
        self._hold({slot.path: x for slot, x in zip(model.slots, tensors, strict=True)})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start(self._programs)

    def to_jax(self) -> Any:
        """The pytree, with copies of today's weights."""
        return self._programs.model.build(self._arrays(), self._settings(None)[0]._replace(paused=()))
