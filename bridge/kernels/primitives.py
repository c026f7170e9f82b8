"""Kernels as JAX primitives, whose code is chosen when the program is compiled.

A traced array has no device. Only the lowering knows whether the program is for a GPU, for several devices or for
export. Each kernel is a function `run(target, *arrays, **options)`, which is plain JAX code for the default `Target`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec as P

from flaxbridge.base.compat import jax_core
from flaxbridge.kernels import nvidia

Function = Callable[..., Any]
_TRITON_TYPES = "float16", "bfloat16", "float32"


@dataclasses.dataclass(frozen=True)
class Target:
    platform: str = "cpu"
    capability: tuple[int, ...] = ()
    """Of the GPU, if it runs our Triton programs."""
    is_split: bool = False
    """The compiler may yet divide this part of the program among devices."""

    def one_part(self) -> Target:
        return dataclasses.replace(self, is_split=False)


def target_of(context: Any) -> Target:
    device, count = jax_core.lowering_device(context), jax_core.lowering_target(context)[1]
    if device is None:
        return Target()
    return Target(device.platform, nvidia.triton_capability(device), count > 1)


def check_backend(kernel: str, backend: str | None, names: Sequence[str], *arrays: Array) -> None:
    """Raises unless the back end exists, and can serve these floating-point operands."""
    if backend is not None and backend not in names:
        raise ValueError(
            f"The {kernel} back end {backend!r} does not exist. Use one of {list(names)}, or None."
        )
    if backend == "triton":
        reason = nvidia.refusal(jax.local_devices(backend=jax_core.default_platform())[0])
        if reason is None and not fits_triton(*arrays):
            reason = "it takes float16, bfloat16 and float32, of sizes that are known and not zero"
        if reason is not None:
            raise ValueError(
                f"The {kernel} back end 'triton' can't serve this call: {reason}. "
                "Pass backend=None to have one chosen."
            )


def fits_triton(*arrays: Array) -> bool:
    return not is_symbolic(*arrays) and all(x.dtype.name in _TRITON_TYPES and x.size for x in arrays)


def is_symbolic(*arrays: Array) -> bool:
    return any(jax.export.is_symbolic_dim(size) for x in arrays for size in x.shape)


def varying_like(arrays: Any, others: Any) -> Any:
    """Inside `shard_map`, mark each of `arrays` as varying over every axis that one of `others` does."""

    def varying(array: Array) -> frozenset[Any]:
        return jax.typeof(array).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(others)))

    def mark(array: Array) -> Array:
        missing = tuple(axes - varying(array))
        # Its gradient is a sum, in float32: XLA's CPU compiler aborts on a bfloat16 one in a partly manual mesh.
        return lax.pcast(widen(array), missing, to="varying").astype(array.dtype) if missing else array

    return jax.tree.map(mark, arrays)


def widen(array: Array) -> Array:
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    return array.astype(jnp.promote_types(array.dtype, jnp.float32)) if is_float else array


def with_auto_axes(fn: Function, spec: P, *arrays: Any) -> Any:
    """`fn(*arrays)`. If they are split along Explicit axes, the result is split as `spec` says."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays)]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return fn(*arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=spec)(*arrays)


def _primitive(name: str, run: Function, types: Function, *, several: bool) -> Primitive:
    """`types(*arrays, **options)` gives the shape and dtype of the result, or a list of them if `several`."""
    primitive = Primitive(name)
    primitive.multiple_results = several

    def abstract(*avals: Any, **options: Any) -> Any:
        def aval(shape: Any, dtype: Any) -> Any:
            whole = avals[0].sharding.update(spec=P())
            return avals[0].update(shape=shape, dtype=jnp.dtype(dtype), weak_type=False, sharding=whole)

        found = types(*avals, **options)
        return [aval(*result) for result in found] if several else aval(*found)

    def lower(context: Any, *operands: Any, **options: Any) -> Any:
        fn = functools.partial(run, target_of(context), **options)
        return mlir.lower_fun(fn, multiple_results=several)(context, *operands)

    def batch(operands: Sequence[Array], axes: Sequence[int | None], **options: Any) -> Any:
        def one(mapped: dict[int, Array]) -> Any:
            return primitive.bind(*(mapped.get(i, x) for i, x in enumerate(operands)), **options)

        results = lax.map(
            one, {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}
        )
        return results, [0] * len(results) if several else 0

    primitive.def_impl(functools.partial(jax_core.apply_primitive, primitive))
    primitive.def_abstract_eval(abstract)
    mlir.register_lowering(primitive, lower)
    jax_core.lower_with_devices(primitive)
    batching.primitive_batchers[primitive] = batch
    return primitive


def derived_plainly(name: str, run: Function, types: Function) -> Function:
    """A kernel with a list of results, whose derivatives are those of its plain code."""
    primitive = _primitive(name, run, types, several=True)

    def differentiate(primals: Sequence[Array], tangents: Sequence[Any], **options: Any) -> Any:
        moving = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

        def plain(moved: dict[int, Array]) -> Any:
            return list(run(Target(), *(moved.get(i, x) for i, x in enumerate(primals)), **options))

        return jax.jvp(plain, [{i: primals[i] for i in moving}], [moving])

    ad.primitive_jvps[primitive] = differentiate
    return lambda *arrays, **options: primitive.bind(*varying_like(arrays, arrays), **options)


def bilinear(name: str, run: Function, types: Function, left: Function, right: Function) -> Function:
    """A kernel that is linear in each of its first two operands, and has no derivative in the others.

    `left(cotangent, b, *others, **options)` is the first one's gradient, and `right(cotangent, a, ...)` the second's.
    """
    primitive = _primitive(name, run, types, several=False)

    def differentiate(primals: Sequence[Array], tangents: Sequence[Any], **options: Any) -> Any:
        (a, b, *others), (da, db, *_) = primals, tangents
        result = primitive.bind(*primals, **options)
        pairs = [pair for pair in ((da, b), (a, db)) if not any(isinstance(x, ad.Zero) for x in pair)]
        terms = [primitive.bind(*pair, *others, **options) for pair in pairs]
        return result, functools.reduce(lax.add, terms) if terms else jnp.zeros_like(result)

    def transpose(cotangent: Any, a: Any, b: Any, *others: Array, **options: Any) -> list[Any]:
        gradients = [None] * (2 + len(others))
        if not isinstance(cotangent, ad.Zero):
            place, pull, known = (0, left, b) if ad.is_undefined_primal(a) else (1, right, a)
            gradients[place] = pull(cotangent, known, *others, **options)
        return gradients

    ad.primitive_jvps[primitive] = differentiate
    ad.primitive_transposes[primitive] = transpose
    return lambda *arrays, **options: primitive.bind(*varying_like(arrays, arrays), **options)
