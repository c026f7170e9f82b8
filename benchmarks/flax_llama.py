"""Llama written by hand in Flax, with its activations placed for FSDP and tensor parallelism."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, traverse_util

# Splits the first dimension over the batch axes, and if asked, the third over the model axis.
Place = Callable[..., jax.Array]


def _rotated(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = (jnp.arange(x.shape[1])[:, None] * 10000.0 ** (-jnp.arange(half) / half))[:, None]
    a, b = x[..., :half], x[..., half:]
    return jnp.concatenate(
        [a * jnp.cos(angles) - b * jnp.sin(angles), b * jnp.cos(angles) + a * jnp.sin(angles)], -1
    )


class Llama(linen.Module):
    config: Any
    place: Place

    @linen.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        """The mean next-token loss."""
        c = self.config

        def dense(name: str, x: jax.Array, width: int, split: bool = False) -> jax.Array:
            return self.place(linen.Dense(width, use_bias=False, name=name)(x), split)

        def norm(name: str, x: jax.Array) -> jax.Array:
            return self.place(linen.RMSNorm(c.rms_norm_eps, name=name)(x))

        x = self.place(linen.Embed(c.vocab_size, c.hidden_size, name="embed_tokens")(ids))
        for i in range(c.num_hidden_layers):
            h = norm(f"{i}_input_layernorm", x)
            q, k, v = (
                dense(f"{i}_{name}_proj", h, heads * c.head_dim, True).reshape(*ids.shape, heads, -1)
                for name, heads in zip(
                    "qkv", (c.num_attention_heads, *[c.num_key_value_heads] * 2), strict=True
                )
            )
            h = jax.nn.dot_product_attention(_rotated(q), _rotated(k), v, is_causal=True)
            x += dense(f"{i}_o_proj", h.reshape(*ids.shape, -1), c.hidden_size)
            h = norm(f"{i}_post_attention_layernorm", x)
            gate, up = (dense(f"{i}_{name}_proj", h, c.intermediate_size, True) for name in ("gate", "up"))
            x += dense(f"{i}_down_proj", linen.silu(gate) * up, c.hidden_size)
        logits = dense("lm_head", norm("norm", x), c.vocab_size, True)
        targets = self.place(jax.nn.one_hot(jnp.roll(ids, -1, axis=1), c.vocab_size), True)
        return -(self.place(jax.nn.log_softmax(logits), True) * targets).sum(-1)[:, :-1].mean()


def params_from_hugging_face(weights: Mapping[str, jax.Array]) -> dict[str, Any]:
    """The same weights, split in the same way, under this model's names."""
    flat = {}
    for name, array in weights.items():
        path = name.split(".")
        owner = f"{path[2]}_{path[-2]}" if path[1] == "layers" else path[-2]
        kind = "embedding" if owner == "embed_tokens" else "scale" if array.ndim == 1 else "kernel"
        flat[owner, kind] = array.T if kind == "kernel" else array
    return traverse_util.unflatten_dict(flat)
