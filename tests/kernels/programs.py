"""Lowered and compiled attention programs, for tests that read them."""

import re

import jax
import jax.numpy as jnp

from tests.kernels.oracle import assert_close, expected


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def for_cuda(attend, *inputs, argnums=(0, 1, 2)):
    def both(*inputs):
        return jax.value_and_grad(lambda *xs: attend(*xs).sum(), argnums)(*inputs)

    return jax.jit(both).trace(*inputs).lower(lowering_platforms=("cuda",)).as_text()


def assert_local_and_right(run, inputs, dtype, **options):
    compiled = run.lower(*inputs).compile()
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    results = compiled(*inputs)
    assert results[0].sharding.is_equivalent_to(inputs[0].sharding, 4)
    assert_close(results, expected(inputs, **options), dtype)
