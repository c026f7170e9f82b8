"""GPT-2 written by hand in Flax with cuDNN attention: the peer that the bridge is measured against."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen, traverse_util


class Block(linen.Module):
    heads: int
    dtype: Any

    @linen.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        h = linen.LayerNorm(1e-5, self.dtype, name="ln_1")(x)
        qkv = linen.Dense(3 * width, dtype=self.dtype, name="attn_c_attn")(h)
        q, k, v = (part.reshape(*x.shape[:2], self.heads, -1) for part in jnp.split(qkv, 3, axis=-1))
        implementation = "cudnn" if jax.default_backend() == "gpu" else "xla"
        h = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation)
        x += linen.Dense(width, dtype=self.dtype, name="attn_c_proj")(h.reshape(x.shape))
        h = linen.LayerNorm(1e-5, self.dtype, name="ln_2")(x)
        h = linen.gelu(linen.Dense(4 * width, dtype=self.dtype, name="mlp_c_fc")(h))
        return x + linen.Dense(width, dtype=self.dtype, name="mlp_c_proj")(h)


class GPT2(linen.Module):
    vocabulary: int
    positions: int
    width: int
    layers: int
    heads: int
    dtype: Any = jnp.bfloat16

    @linen.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        """The mean next-token loss."""
        tokens = linen.Embed(self.vocabulary, self.width, dtype=self.dtype, name="wte")
        places = linen.Embed(self.positions, self.width, dtype=self.dtype, name="wpe")
        x = tokens(ids) + places(jnp.arange(ids.shape[1]))
        for layer in range(self.layers):
            x = Block(self.heads, self.dtype, name=f"h_{layer}")(x)
        logits = tokens.attend(linen.LayerNorm(1e-5, self.dtype, name="ln_f")(x)).astype(jnp.float32)
        # The last position has no target. Masking it keeps the logits whole, where a slice would copy them.
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(ids, -1, axis=1))
        return losses[:, :-1].mean()


def params_from_hugging_face(weights: Mapping[str, jax.Array]) -> dict[str, Any]:
    """The same weights under this model's names, so that the losses can be compared."""
    flat = {}
    for name, array in weights.items():
        *path, kind = name.removeprefix("transformer.").split(".")
        owner = (f"h_{path[1]}", "_".join(path[2:])) if path[0] == "h" else tuple(path)
        if kind == "weight":
            kind = "embedding" if path[0] in ("wte", "wpe") else "scale" if array.ndim == 1 else "kernel"
        flat[*owner, kind] = array
    return traverse_util.unflatten_dict(flat)
