import jax
import jax.numpy as jnp

from flaxbridge.kernels import attention
from tests.kernels.oracle import assert_close, both_passes, expected, operands


def test_a_long_sequence_needs_little_memory():
    def loss(q, k, v, key):
        return attention(q, k, v, causal=True, dropout_rate=0.1, dropout_key=key).sum()

    x = jax.ShapeDtypeStruct((1, 16384, 4, 64), jnp.float32)
    compiled = jax.jit(jax.grad(loss, (0, 1, 2))).lower(x, x, x, jax.random.key(0)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 400e6


def test_blocks_of_the_default_size():
    inputs = operands(batch=1, q_len=1031, heads=1)
    options = {"causal": True, "window": (600, 0)}
    assert_close(both_passes(backend="blockwise", **options)(*inputs), expected(inputs, **options), "float32")
