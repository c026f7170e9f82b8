"""The fused kernels, called with the arguments that torch's own layers give them."""

import pytest
import torch
from torch import nn

from flaxbridge.interop import jax_jit
from tests.compare import assert_same

CAUSAL = torch.ones(3, 3, dtype=torch.bool).triu(1)
PADDING = torch.tensor([[False, False, False], [False, False, True]])


def check(monkeypatch, name, call):
    kernel, seen = getattr(torch, name), []
    monkeypatch.setattr(torch, name, lambda *args: seen.append(args) or kernel(*args))
    with torch.no_grad():
        call()
        assert_same(jax_jit(kernel)(*seen[0]), kernel(*seen[0]))


def randomised(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    return module.eval()


@pytest.mark.parametrize(
    ("options", "masks"),
    [({}, (None, PADDING)), ({"norm_first": True, "activation": "gelu"}, (CAUSAL, PADDING))],
)
def test_encoder_layer(monkeypatch, options, masks):
    layer = randomised(nn.TransformerEncoderLayer(4, 2, 6, batch_first=True, **options))
    check(monkeypatch, "_transformer_encoder_layer_fwd", lambda: layer(torch.randn(2, 3, 4), *masks))


@pytest.mark.parametrize(
    "options", [{"attn_mask": CAUSAL}, {"average_attn_weights": False}, {"need_weights": False}]
)
def test_multi_head_attention(monkeypatch, options):
    layer, x = randomised(nn.MultiheadAttention(4, 2, batch_first=True)), torch.randn(2, 3, 4)
    check(monkeypatch, "_native_multi_head_attention", lambda: layer(x, x, x, **options))
