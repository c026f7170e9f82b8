import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from flaxbridge.nn.attention import dot_product_attention
from tests.kernels.oracle import assert_close, normal
from tests.meshes import make_mesh

pytestmark = pytest.mark.usefixtures("full_precision")


def flat(tree):
    return [np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(part)]) for part in tree]


@pytest.mark.parametrize(("batch", "backend"), [((), None), ((2, 3), None), ((2,), "blockwise")])
@pytest.mark.sampled
def test_linen_layer_with_its_own_masks(batch, backend):
    x = normal(0, *batch, 10, 16)
    keys = np.arange(10) % 4 < 3
    mask = linen.combine_masks(
        linen.make_causal_mask(x[..., 0]), linen.make_attention_mask(x[..., 0] ** 0, keys)
    )
    plain = linen.MultiHeadDotProductAttention(num_heads=2)
    ours = plain.clone(attention_fn=functools.partial(dot_product_attention, backend=backend))
    variables = jax.jit(plain.init)(jax.random.key(0), x)

    def run(layer):
        out, pull = jax.vjp(lambda variables, x: layer.apply(variables, x, mask=mask), variables, x)
        return out, *pull(x)

    assert_close(*(flat(jax.jit(run, static_argnums=0)(layer)) for layer in (ours, plain)), "float32")


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.sampled
def test_nnx_layer_with_grouped_heads(decode):
    x = normal(0, 2, 4, 16)

    def run(**options):
        layer = nnx.MultiHeadAttention(4, 16, num_kv_heads=2, decode=decode, rngs=nnx.Rngs(0), **options)
        if not decode:
            return [layer(x, is_causal=True)]
        layer.init_cache(x.shape)
        return [layer(x[:, i : i + 1]) for i in range(4)]

    assert_close(run(attention_fn=dot_product_attention), run(), "float32")


@pytest.mark.parametrize("shape", [(6,), (2, 5, 6), (3, 1, 5, 6), (2, 1, 2, 5, 6)])
@pytest.mark.sampled
def test_a_bias_broadcasts_over_batch_axes(shape):
    inputs = normal(0, 2, 3, 5, 2, 8), normal(1, 2, 3, 6, 2, 8), normal(2, 2, 3, 6, 2, 4), normal(3, *shape)
    assert_close([dot_product_attention(*inputs)], [linen.dot_product_attention(*inputs)], "float32")


REAL = np.array([[0, 0, 1, 1, 1, 0], [0] * 6], bool)
PADDED = REAL[:, None, :, None] & REAL[:, None, None, :]
MASKS = {
    "padding": PADDED,
    "keys": REAL[:, None, None, :],
    "queries": REAL[:, None, :, None],
    "heads": np.random.default_rng(0).random((1, 4, 6, 6)) < 0.2,
}


@pytest.mark.parametrize("backend", [None, "blockwise"])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.sampled(cases=2)
def test_a_query_without_keys_gets_the_mean_of_the_values(mask, causal, backend):
    inputs = normal(0, 2, 6, 4, 8), normal(1, 2, 6, 2, 8), normal(2, 2, 6, 2, 8), normal(3, 1, 4, 6, 6)

    def run(attend):
        out, pull = jax.vjp(functools.partial(attend, mask=MASKS[mask], is_causal=causal), *inputs)
        return out, *pull(inputs[0])

    both = functools.partial(dot_product_attention, backend=backend), nnx.dot_product_attention
    assert_close(*(jax.jit(run, static_argnums=0)(attend) for attend in both), "float32")


@pytest.mark.slow
@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, "x"), jax.P(None, None, "x")])
@pytest.mark.parametrize("in_context", [True, False])
def test_queries_without_keys_on_a_mesh(spec, in_context):
    inputs = normal(0, 2, 6, 4, 8), normal(1, 2, 6, 2, 8), normal(2, 2, 6, 2, 8)
    expected, mesh = nnx.dot_product_attention(*inputs, mask=PADDED), make_mesh(x=2)
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        sharded = jax.device_put(inputs, jax.NamedSharding(mesh, spec))
        attend = functools.partial(dot_product_attention, mask=PADDED)
        results = [attend(*sharded), jax.jit(attend)(*sharded)]
    assert_close(results, [expected] * 2, "float32")
    assert results[1].sharding.is_equivalent_to(sharded[0].sharding, 4)


def test_a_query_without_keys_has_dropout():
    zeros, identity = jnp.zeros((1, 64, 1, 1)), jnp.eye(64)[None, :, None]
    options = {"mask": np.zeros((), bool), "dropout_rate": 0.5, "dropout_rng": jax.random.key(0)}
    weights = np.asarray(jax.jit(lambda: dot_product_attention(zeros, zeros, identity, **options))()) * 64
    assert set(np.unique(weights)) == {0, 2}


def test_dtypes_follow_flax():
    x = normal(0, 2, 5, 2, 8)
    assert dot_product_attention(x, x, x, dtype=jnp.bfloat16).dtype == jnp.bfloat16
    assert dot_product_attention(x.astype(jnp.bfloat16), x, x).dtype == jnp.float32


def test_precision_reaches_the_products():
    x = normal(0, 2, 5, 2, 8)
    text = jax.jit(functools.partial(dot_product_attention, precision="high")).lower(x, x, x).as_text()
    assert text.count("[HIGH, HIGH]") == 2


@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout(broadcast):
    zeros, identity = jnp.zeros((2, 32, 3, 1)), jnp.broadcast_to(jnp.eye(32)[:, None], (2, 32, 3, 32))
    attend = functools.partial(dot_product_attention, zeros, zeros, identity, dropout_rate=0.5)
    weights = np.asarray(attend(dropout_rng=jax.random.key(0), broadcast_dropout=broadcast)) * 32
    assert set(np.unique(weights)) == {0, 2}
    assert weights.mean() == pytest.approx(1, abs=0.1)
    assert (weights[0] == weights[1]).all() == (weights[:, :, 0] == weights[:, :, 1]).all() == broadcast
    np.testing.assert_array_equal(attend(deterministic=True), 1 / 32)
    with pytest.raises(ValueError, match="dropout_rng"):
        attend()


def test_what_needs_the_weights_is_refused():
    x, key = normal(0, 2, 5, 8), jax.random.key(0)
    layer = linen.MultiHeadDotProductAttention(num_heads=2, attention_fn=dot_product_attention)
    with pytest.raises(NotImplementedError, match="sow_weights"):
        layer.init(key, x, sow_weights=True)
    einsums = dict.fromkeys(
        ["qk_attn_weights_einsum_cls", "attn_weights_value_einsum_cls"], lambda: jnp.einsum
    )
    with pytest.raises(NotImplementedError, match="qk_attn_weights_einsum"):
        layer.clone(**einsums).init(key, x)


def test_shapes_that_do_not_fit():
    x = normal(0, 2, 3, 5, 2, 8)
    with pytest.raises(ValueError, match="same batch axes"):
        dot_product_attention(x, x.swapaxes(0, 1), x.swapaxes(0, 1))
    with pytest.raises(ValueError, match="mask must broadcast"):
        dot_product_attention(x, x, x, mask=np.ones((3, 2, 1, 5, 5)))
