"""`shard_module` gives a meta model the first values that it would have had, or refuses."""

import pytest
import torch
from torch import nn

from flaxbridge.train import shard_module
from tests.meshes import make_mesh


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(64, 64), nn.Linear(64, 64)


class ByFunction(Base):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.head.bias)


class ThroughData(Base):
    def __init__(self):
        super().__init__()
        self.apply(self._init)

    def _init(self, module):
        if isinstance(module, nn.Linear):
            module.bias.data.zero_()


class Scaled(Base):
    def __init__(self):
        super().__init__()
        self.head.bias.data *= 0


class Indexed(Base):
    def __init__(self):
        super().__init__()
        self.head.bias.data[:] = 0


class Replaced(Base):
    def __init__(self):
        super().__init__()
        self.head.bias = nn.Parameter(torch.zeros(64))


class OwnBuffer(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("positions", torch.arange(4))


def written_afterwards():
    nn.init.zeros_((model := Base()).head.bias)
    return model


def repeat(model):
    model.head.bias.data.zero_()
    if hasattr(model, "positions"):
        model.positions = torch.arange(4)


@pytest.mark.parametrize(
    "make", [ByFunction, ThroughData, Scaled, Indexed, Replaced, OwnBuffer, written_afterwards]
)
@pytest.mark.sampled
def test_values_from_outside_the_initializers_are_asked_for(make):
    with torch.device("meta"):
        model = make()
    with pytest.raises(ValueError, match="init=fn"):
        shard_module(model, make_mesh(x=4))
    assert all(p.is_meta and type(p) is nn.Parameter and p.requires_grad for p in model.parameters())
    shard_module(model, make_mesh(x=4), init=repeat)
    assert not model.head.bias.cpu().any() and model.head.weight.cpu().std() > 0.05
    assert [b.tolist() for b in model.buffers()] == [b.tolist() for b in make().buffers()]


class TiedToEmbedding(Base):
    def __init__(self):
        super().__init__()
        self.head.weight = self.embedding.weight


class TiedToHead(Base):
    def __init__(self):
        super().__init__()
        self.embedding.weight = self.head.weight


class Resets(Base):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.empty(4))
        self.embedding.requires_grad_(False)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.ones_(self.scale), self.head.bias.data.zero_()


def transformer():
    return nn.Sequential(nn.Transformer(64, 2, 1, 1, 64, batch_first=True), nn.GRU(64, 64), nn.BatchNorm1d(4))


@pytest.mark.parametrize("make", [Base, TiedToEmbedding, TiedToHead, Resets, transformer])
@pytest.mark.sampled
def test_ordinary_models_start_as_in_torch(make):
    with torch.device("meta"):
        model = make()
    got = shard_module(model, make_mesh(x=4)).state_dict()
    for name, expected in make().state_dict().items():
        size = got[name].cpu().float().abs().mean().item()
        assert size == pytest.approx(expected.float().abs().mean().item(), rel=0.3), name


def test_a_mask_that_no_checkpoint_holds_is_not_left_blank():
    layer = nn.Linear(4, 4, device="meta")
    layer.register_buffer("mask", torch.ones(4, dtype=torch.bool, device="meta"), persistent=False)
    with pytest.raises(ValueError, match="mask, which no state dict holds"):
        shard_module(layer, make_mesh(fsdp=4), init=lambda layer: None)
    assert shard_module(layer, make_mesh(fsdp=4), init=lambda layer: layer.mask.fill_(True)).mask.all()


def test_an_integer_that_nothing_initialises_is_refused():
    layer = nn.Linear(4, 4, device="meta")
    layer.register_buffer("order", torch.arange(4, device="meta"))
    with pytest.raises(ValueError, match="Nothing gives a value to order"):
        shard_module(layer, make_mesh(fsdp=4))
    assert layer.weight.is_meta
