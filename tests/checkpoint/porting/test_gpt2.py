"""Hugging Face's GPT-2 into one written in NNX, and back."""

import jax
import jax.numpy as jnp
import pytest
import torch
import transformers
from flax import nnx

from flaxbridge.checkpoint import compare_layers, port_to_flax, port_to_torch
from tests.checkpoint.porting.models import assert_same_bits, randomized
from tests.compare import relative_error

RENAME = {
    "transformer": "",
    "h": "blocks",
    "c_attn": ("query", "key", "value"),
    "attn.c_proj": "attn.out",
    "mlp.c_fc": "up",
    "mlp.c_proj": "down",
}


class Block(nnx.Module):
    def __init__(self, width, heads, rngs):
        self.ln_1 = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.attn = nnx.MultiHeadAttention(heads, width, decode=False, keep_rngs=False, rngs=rngs)
        self.ln_2 = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.up, self.down = nnx.Linear(width, 4 * width, rngs=rngs), nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x):
        x += self.attn(self.ln_1(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.down(nnx.gelu(self.up(self.ln_2(x))))


class GPT2(nnx.Module):
    def __init__(self, config, rngs):
        self.wte = nnx.Embed(config.vocab_size, config.n_embd, rngs=rngs)
        self.wpe = nnx.Embed(config.n_positions, config.n_embd, rngs=rngs)
        self.blocks = nnx.List([Block(config.n_embd, config.n_head, rngs) for _ in range(config.n_layer)])
        self.ln_f = nnx.LayerNorm(config.n_embd, epsilon=1e-5, rngs=rngs)

    def __call__(self, ids):
        x = self.wte(ids) + self.wpe(jnp.arange(ids.shape[1])[None])
        for block in self.blocks:
            x = block(x)
        return self.wte.attend(self.ln_f(x))


def tiny():
    config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=8, n_layer=2, n_head=2)
    return randomized(transformers.GPT2LMHeadModel(config))


def distilgpt2():
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


@pytest.mark.parametrize("load", [tiny, pytest.param(distilgpt2, marks=pytest.mark.pretrained)])
@pytest.mark.slow
def test_the_same_logits_and_the_same_bits_back(load):
    model = load()
    ids = torch.randint(model.config.vocab_size, (2, 9))
    ported = port_to_flax(model, nnx.eval_shape(lambda: GPT2(model.config, nnx.Rngs(0))), rename=RENAME)
    assert relative_error(jax.jit(GPT2.__call__)(ported, ids.numpy()), model(ids).logits) < 1e-5
    result = compare_layers(model, ported, ids, rename=RENAME)
    assert result.ok and "transformer.h.1.attn.c_proj" in result.errors, result
    back = port_to_torch(ported, transformers.GPT2LMHeadModel(model.config), rename=RENAME)
    assert_same_bits(back, model)
    assert back.lm_head.weight is back.transformer.wte.weight
