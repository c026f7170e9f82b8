"""Lines from published models that must not stop a trace."""

import copy

import jax
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import flaxbridge as fb
from tests.compare import assert_same, gradients_of

WHOLE = fb.CompileOptions(fullgraph=True)


class Converting(nn.Module):
    def __init__(self, convert):
        super().__init__()
        self.layers, self.convert = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), convert

    def forward(self, x):
        self.layers = self.convert(self.layers, x)
        return self.layers(x.to(self.layers[0].weight.dtype))[0, 1]


def assert_trains_alike(model, options=None):
    twin = copy.deepcopy(model)
    fast = fb.compile(twin, options)
    for x in torch.randn(2, 4, 3):
        outputs = fast(x), model(x)
        sum(outputs).backward()
        assert_same(*outputs)
        assert_same([gradients_of(twin), twin.state_dict()], [gradients_of(model), model.state_dict()])


@pytest.mark.parametrize(
    "convert", [lambda m, x: m.to(x.dtype), lambda m, x: m.to(x.device).float()], ids=["dtype", "device"]
)
def test_converting_a_module_to_what_it_is_does_nothing(convert):
    model = Converting(convert)
    assert_trains_alike(model, WHOLE)
    jm, x = fb.JittableModule(copy.deepcopy(model)), torch.randn(4, 3)
    assert_same(jax.jit(jm.jax_call)(*jm.jax_state(), fb.default_env().t2j_copy(x))[0], model(x))


def test_converting_a_module_to_another_dtype_lasts():
    assert_trains_alike(Converting(lambda m, x: m.double()))


def joined_ctc_loss(logits, labels, lengths):
    targets = labels.masked_select(labels > 0)
    return F.ctc_loss(logits.log_softmax(-1), targets, torch.tensor([7, 6, 7]), lengths)


def test_ctc_loss_takes_targets_that_a_mask_selects():
    fast = fb.compile(joined_ctc_loss, WHOLE)
    for labels in (
        [[1, 2, 2], [3, -100, -100], [-100, 1, 3]],
        [[0, 0, 0], [1, 2, 3], [0, 0, 0]],
        [[0] * 3] * 3,
    ):
        logits, labels = torch.randn(7, 3, 4, requires_grad=True), torch.tensor(labels)
        losses = [fn(logits, labels, (labels > 0).sum(1)) for fn in (fast, joined_ctc_loss)]
        assert_same(*([loss, torch.autograd.grad(loss, logits)] for loss in losses))
    for fn in (fast, joined_ctc_loss):
        with pytest.raises(RuntimeError, match="targets"):
            fn(logits, labels + 1, torch.tensor([3, 2, 3]))


def test_a_selections_layout_needs_no_size():
    def total(x):
        kept = x[x > 0]
        return kept.sum() if kept.layout == torch.strided and not kept.is_sparse else None

    x = torch.randn(5)
    assert_same(fb.compile(total, WHOLE)(x), total(x))


def test_a_hook_is_noticed_on_a_module_that_reflects_on_itself():
    class Reflecting(nn.Module):
        def forward(self, x):
            return x * vars(self).get("scale", 2)

    model, x = Reflecting(), torch.randn(3)
    jm = fb.JittableModule(nn.Sequential(model))
    call, array = jax.jit(lambda x: jm.jax_call({}, {}, x)[0]), fb.default_env().t2j_copy(x)
    assert_same(call(array), model(x))
    model.register_forward_hook(lambda module, args, result: result + 1)
    assert_same(call(array), model(x))
