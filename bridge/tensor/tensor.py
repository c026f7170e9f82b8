"""`Tensor`: a torch tensor whose values are a JAX array."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from flaxbridge.base import arrays, dtypes, errors, trees, wide
from flaxbridge.base.compat import jax_core, torch_autograd, torch_compiler, torch_modes, torch_tensor
from flaxbridge.ops import sizes
from flaxbridge.tensor import addresses, checks, meshes, pending, subclasses, symbols, values
from flaxbridge.tensor.context import context
from flaxbridge.tensor.layout import MARKER, Layout
from flaxbridge.tensor.storage import Detach, Storage, View
from flaxbridge.tensor.values import Value


@functools.cache
def _dispatch() -> Any:
    """The package that runs a tensor's operators. It builds tensors, so it is imported late."""
    import flaxbridge.dispatch.environment

    return flaxbridge.dispatch


class Tensor(torch.Tensor):
    """A tensor on the "jax" device. Autograd, views, in-place writes and `torch.optim` work on it.

    Example:
        with flaxbridge.default_env():
            x = torch.ones(2, 3, device="jax")
            (x + 1).jax()  # a jax.Array of shape (2, 3)
    """

    _view: View
    _layout: Layout

    def __new__(cls, elem: Array, env: Any = None, requires_grad: bool = False) -> Tensor:
        if not isinstance(elem, jax.Array):
            raise TypeError(
                f"flaxbridge.Tensor wraps a jax.Array, not {type(elem).__name__}. "
                'Move a torch tensor with env.to_xla(tensor), or with .to("jax") inside `with env:`.'
            )
        _dispatch().state.by_hand.start()
        return cls.wrap(elem).requires_grad_(requires_grad)  # type: ignore[return-value]

    def __init__(self, elem: Array, env: Any = None, requires_grad: bool = False) -> None:
        pass

    @staticmethod
    def wrap(array: Array, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor over `array`, without a copy. It has `dtype` if the array is how JAX code carries that."""
        if isinstance(array, values.Tracer) and sizes.symbolic(*array.shape) and not symbols.active():
            raise TypeError(
                f"Torch code can't take an array of the symbolic shape {array.shape}. For dynamic sizes, use "
                "flaxbridge.export.save(model, args, path, dynamic_shapes=...), or pass a program from "
                "torch.export.export to flaxbridge.export.exported_program_to_jax."
            )
        if dtype is not None and dtypes.is_narrowed(dtype) and dtypes.canonical(dtype) == array.dtype:
            array = checks.widened(array, dtypes.jax_dtype(dtype))
        elif getattr(array, "weak_type", False):
            array = wide.astype(array, array.dtype)
        return from_value(array, Layout.contiguous(array.shape, dtypes.torch_dtype(array.dtype)))

    @classmethod
    @torch_compiler.hidden_from_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for other in types if len(types) > 1 else ():
            if not issubclass(other, torch.Tensor):
                return NotImplemented
            if not other.__module__.startswith("torch."):
                subclasses.refuse_foreign(other)
        return _dispatch().functions.run_function(func, args, kwargs or {})

    @classmethod
    @torch_compiler.hidden_from_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _dispatch().operators.run_operator(func, args, kwargs or {})

    def jax(self) -> Array:
        """The values as a `jax.Array`, without a copy. Later writes to the tensor don't change it.

        With JAX's x64 off, a 64-bit tensor gives a copy in 32 bits, and an integer that doesn't fit raises.
        """
        pending.settle()
        if isinstance(array := exact_array(self), values.Tracer):
            return checks.leaving(array)
        with jax_core.eagerly():
            return checks.narrowed(array)

    @property
    def jax_device(self) -> Any:
        """The JAX device that holds the values, or their sharding if they are on several."""
        return values.concrete(value_of(self)).device

    def apply_jax(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`fn(array, *args, **kwargs)` with its result as tensors; `backward()` goes through it."""
        return _dispatch().calls.call_jax(fn, self, *args, **kwargs)

    def apply_jax_(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
        """Overwrites the values with `fn(array, *args, **kwargs)`, unseen by autograd, as `.data` would."""
        with torch.no_grad():
            new = self.apply_jax(fn, *args, **kwargs)
            if new._layout.shape == self._layout.shape and new.dtype == self.dtype:
                bridged(self)._view.write(value_of(new), relocate=True)
            else:
                self.data = new
        return self

    def shard_(self, sharding: Any) -> Tensor:
        """Lays the values out over devices, in place. Takes a `Sharding`, or a `PartitionSpec` under a mesh."""
        bridged(self)._view.write(meshes.constrain(array_of(self), sharding), relocate=True)
        return self

    def alias_key(self) -> Hashable:
        """Equal for tensors that are the same view of the same storage."""
        return id(self._view.storage), self._layout

    # What follows reads a tensor's memory in torch, and a bridge tensor has none.

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        source = bridged(self)
        return from_view(source._view.detached(is_data=True), source._layout)

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        assign_data(self, other)

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """A NumPy copy of the values. bfloat16 and the 8-bit floats come as JAX's NumPy dtypes.

        In torch a write to it would reach the tensor, so without `force` it is read-only.
        """
        if self.requires_grad and torch.is_grad_enabled() and not force:
            raise RuntimeError(
                "Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead."
            )
        array = arrays.to_numpy(to_host(self))
        if not force:
            array.flags.writeable = False
            _dispatch().state.numpy_memory.note_copy(self, array)
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A tensor on the jax device can't share its memory with NumPy.")
        return np.array(self.numpy(), dtype, copy=copy)

    def tolist(self) -> Any:
        host = to_host(self)
        with torch_modes.plain_torch():
            return host.tolist()

    def data_ptr(self) -> int:
        if not addresses.caller_saves_files():
            raise errors.AddressError('A tensor on the jax device has no address. Use .jax() or .to("cpu").')
        return addresses.of_copy(self, to_host(self))

    def untyped_storage(self) -> Any:
        return addresses.memory_of(self) if addresses.caller_saves_files() else super().untyped_storage()

    def share_memory_(self) -> NoReturn:
        raise RuntimeError('A tensor on the jax device can\'t live in shared memory. Use .to("cpu") first.')

    def __dlpack__(self, **options: Any) -> Any:
        # A copy, since the consumer may write to it and a JAX array must never change.
        if options.get("copy") is False:
            raise BufferError("A tensor on the jax device can only be exported as a copy.")
        return jnp.copy(self._exportable()).__dlpack__(**{**options, "copy": None})

    def __dlpack_device__(self) -> Any:
        return self._exportable().__dlpack_device__()

    def _exportable(self) -> Any:
        if self.requires_grad:
            raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
        return values.concrete(value_of(self))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        suffix = ", device='jax'" + ", requires_grad=True" * self.requires_grad + ")"
        if self._is_unreadable():
            return f"tensor(<traced>, size={self._layout.shape}, dtype={self.dtype}{suffix}"
        host = to_host(self)
        with torch_modes.plain_torch():
            return repr(host)[:-1] + suffix

    def __format__(self, spec: str) -> str:
        if self.dim() or (self._is_unreadable() and not spec):
            return object.__format__(self, spec)
        return format(self.item(), spec)

    def _is_unreadable(self) -> bool:
        return context.reader is None and isinstance(self._view.storage.value, values.Tracer)

    def __copy__(self) -> Tensor:
        return _bridge_twin(self, self.data)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        if not self.is_leaf:
            raise RuntimeError(
                "Only Tensors created explicitly by the user (graph leaves) support the deepcopy protocol "
                "at the moment."
            )
        source = bridged(self)
        result = from_view(source._view.copied(memo).detached(), source._layout)
        memo[id(self)] = _bridge_twin(self, result)
        vars(result).update(copy.deepcopy(user_attributes(self), memo))
        if self.grad is not None and not isinstance(self, torch.nn.Parameter):
            result.grad = copy.deepcopy(self.grad, memo)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        # As a plain tensor, so that the file opens with weights_only=True and without flaxbridge.
        return _plain_twin(self, to_host(self)).__reduce_ex__(protocol)

    # Last, since its name hides the module from the rest of the class body.
    def torch(self) -> torch.Tensor:
        """The values as a plain CPU tensor, outside the autograd graph."""
        return self.detach().cpu()


def from_view(view: View, layout: Layout) -> Tensor:
    root = view.storage.layout
    tensor = torch_tensor.make_wrapper(
        Tensor,
        layout.shape,
        layout.strides,
        layout.offset,
        dtype=layout.dtype,
        device=MARKER,
        storage_size=math.prod(root.shape) * root.dtype.itemsize,
    )
    torch_tensor.refuse_address(tensor)  # A compiled extension would follow a null pointer.
    tensor._view = view
    tensor._layout = layout
    return tensor


def from_value(value: Value, layout: Layout) -> Tensor:
    return from_view(View(Storage(value, layout)), layout)


def rebind(tensor: Tensor, view: View, layout: Layout) -> None:
    """Points an existing tensor at another view."""
    tensor._view.storage.check_writable()
    torch_tensor.set_metadata(tensor, from_view(view, layout))
    tensor._view, tensor._layout = view, layout


def on_jax_device(tensor: torch.Tensor) -> bool:
    """Also true of the wrappers that `torch.func` puts around a bridge tensor."""
    if isinstance(tensor, Tensor):
        return True
    return torch_autograd.in_func_transform() and isinstance(torch_autograd.func_unwrapped(tensor), Tensor)


def is_traced(x: Any) -> bool:
    """Whether it is a tensor that belongs to a trace."""
    return isinstance(x, Tensor) and x._view.storage.trace is not None


def layout_of(tensor: torch.Tensor) -> Layout:
    return tensor._layout if isinstance(tensor, Tensor) else Layout.of(tensor)


def from_plain(tensor: torch.Tensor, layout: Layout | None = None) -> Tensor:
    """A copy of a plain tensor, on the device where the current environment keeps its arrays."""
    with torch_modes.plain_torch():
        return from_value(context.environment.place(tensor), layout or Layout.of(tensor).of_copy())


def bridged(tensor: torch.Tensor) -> Tensor:
    """The bridge tensor that stands for `tensor` here: itself, a traced stand-in or a read-only copy."""
    serial = tensor._view.serial if isinstance(tensor, Tensor) else -1
    innermost = scope = context.scope
    while scope is not None and serial < scope.first_serial:
        if id(tensor) in scope.substitutes:
            return scope.substitutes[id(tensor)]
        if scope.stand_in_for is not None and (found := scope.stand_in_for(tensor)) is not None:
            return found
        scope.captured[id(tensor)] = tensor
        scope = scope.parent
    if context.baked is not None and scope is None and (serial < 0 or tensor._view.storage.trace is None):  # type: ignore[attr-defined]
        context.baked[id(tensor)] = tensor
    if isinstance(tensor, Tensor):
        return tensor
    if innermost is not None and id(tensor) in innermost.copies:
        return innermost.copies[id(tensor)]
    result = from_plain(tensor, Layout.of(tensor))
    result._view.storage.read_only = True
    if innermost is not None:
        innermost.copies[id(tensor)] = result
    return result


def value_of(tensor: torch.Tensor) -> Value:
    source = bridged(tensor)
    storage = source._view.storage
    if (
        storage.trace is not None
        and jax_core.current_trace() is None
        and isinstance(storage.value, values.Tracer)
    ):
        raise errors.escaped()
    return source._view.read()


def array_of(tensor: torch.Tensor) -> Array:
    """The tensor's values for our own JAX code of the running trace to use."""
    return values.stage(value_of(tensor))


def abstract(leaf: Any) -> Any:
    """A hashable stand-in with all that a trace sees of a tensor or an array."""
    # Reading a view would compile a program for its shape.
    if isinstance(leaf, torch.Tensor) and (not isinstance(leaf, Tensor) or leaf._view.storage.has_rare_shape):
        return jax.core.ShapedArray(tuple(leaf.shape), dtypes.jax_dtype(leaf.dtype))
    return jax.typeof(array_of(leaf) if isinstance(leaf, Tensor) else leaf)


def exact_array(tensor: torch.Tensor) -> Array:
    """The tensor's values in its own dtype, with a lazy constant computed now."""
    return values.evaluate(value_of(tensor))


def for_jax(tree: Any, convert: Callable[[Any], Array] = array_of) -> Any:
    """The tree with each tensor as the array that the user's JAX code gets."""
    pending.settle()
    leaves, spec = trees.flatten(tree, trees.is_tensor)
    trees.expose_to_jax(spec)
    return trees.unflatten(spec, checks.leaving(trees.map_once(convert, leaves)))


def as_array(tensor: torch.Tensor) -> Array:
    """A bridge tensor's own array, or a copy of a plain tensor on the environment's device."""
    return array_of(tensor) if isinstance(tensor, Tensor) else context.environment.place(tensor)


def copy_to_array(tensor: torch.Tensor) -> Array:
    """An array for the user's JAX code that shares no memory with the tensor, so that it may be donated."""
    array = checks.narrowed(as_array(tensor))
    return jnp.copy(array) if isinstance(tensor, Tensor) else array


def to_host(tensor: Tensor) -> torch.Tensor:
    """A plain CPU copy, outside autograd."""
    return arrays.array_to_host(values.concrete(value_of(tensor)))


def user_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    ours = "_view", "_layout", "_host_memory", torch_tensor.PARAMETER_FLAG
    return {k: v for k, v in vars(tensor).items() if k not in ours}


def copy_kind(tensor: torch.Tensor, twin: torch.Tensor) -> None:
    """Gives `twin` the user's attributes and class of `tensor`, and makes it a parameter if that is one."""
    vars(twin).update(user_attributes(tensor))
    if not isinstance(tensor, torch.nn.Parameter):
        return
    if type(twin) in (torch.Tensor, torch.nn.Parameter):
        twin.__class__ = subclasses.off_jax(type(tensor))
        return
    torch_tensor.mark_parameter(twin)
    if isinstance(twin, Tensor):
        twin.__class__ = subclasses.on_jax(Tensor, type(tensor))


def _bridge_twin(tensor: torch.Tensor, twin: Tensor) -> Tensor:
    copy_kind(tensor, twin)
    twin.requires_grad_(tensor.requires_grad)
    return twin


def _plain_twin(tensor: Tensor, plain: torch.Tensor) -> torch.Tensor:
    with torch_modes.plain_torch():
        twin = torch.nn.Parameter(plain, False) if isinstance(tensor, torch.nn.Parameter) else plain.detach()
        copy_kind(tensor, twin)
        return twin.requires_grad_(tensor.requires_grad)


def assign_data(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """`tensor.data = other` where either is a bridge tensor. The tensor moves to the other's device."""
    if not isinstance(other, torch.Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(other).__name__}")
    if tensor.requires_grad and not dtypes.is_inexact(other.dtype):
        raise RuntimeError(
            "data set to a tensor that requires gradients must be floating point or complex dtype"
        )
    if isinstance(tensor, Tensor) and (isinstance(other, Tensor) or context.tracing()):
        source = bridged(other)
        view = source._view.detached()
        old = value_of(tensor)
        if values.carries_gradient(old) and old.aval == getattr(value_of(source), "aval", old.aval):
            view = source._view.then(Detach(old))
        rebind(tensor, view, source._layout)
        view.storage.note_data_write()
        return
    if context.tracing():
        raise errors.outside_write()
    grad = tensor.grad if tensor.is_leaf else None
    if isinstance(tensor, Tensor):
        torch_tensor.become(tensor, _plain_twin(tensor, other))
    else:
        torch_tensor.become(tensor, _bridge_twin(tensor, other.data))  # type: ignore[arg-type]
    if grad is not None and grad.shape == other.shape:
        tensor.grad = grad.detach().to(other)
