import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flaxbridge.kernels import attention
from tests.kernels.oracle import assert_close, both_passes, expected, operands

IDS = np.arange(64)[None] // 16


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


@pytest.mark.parametrize("backend", ["blockwise"], indirect=True)
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"window": (3, 3)},
        {"kv_lengths": np.array([20])},
        {"q_segment_ids": IDS, "kv_segment_ids": IDS},
        {"mask": np.tri(64, dtype=bool)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_hidden_blocks_are_skipped(backend, options):
    """A block that is computed multiplies its values by 0, which lets a NaN through."""
    q, k, v = operands(batch=1, q_len=64)
    v[:, 48:] = np.nan
    out, d_q, *_ = both_passes(backend="blockwise", **options)(q, k, v)
    assert np.isfinite(out[:, :32]).all()
    assert np.isfinite(d_q[:, :32]).all()
