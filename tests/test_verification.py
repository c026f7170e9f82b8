"""`verify` passes what is right, and names the place of what is wrong."""

import copy

import pytest
import torch
from torch import nn

import flaxbridge as fb
from tests.compare import assert_same
from tests.small_modules import Function


def network(*middle):
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), *middle, nn.Linear(4, 2))


def test_a_right_module_passes_and_is_left_alone():
    model = network(
        nn.Dropout(0.5), Function(lambda x: x + torch.randn_like(x)), nn.TransformerEncoderLayer(4, 2, 8)
    )
    x = torch.randn(5, 3, requires_grad=True)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = fb.verify(model, x)
    assert report.ok and "dropout ran in eval mode" in str(report), report
    assert_same((model.state_dict(), torch.get_rng_state()), before)
    assert x.grad is None and model[0].weight.grad is None and model[2].training


def test_a_module_on_the_jax_device(env):
    assert fb.verify(fb.JittableModule(network().to("jax")), torch.randn(5, 3, device="jax"))


@pytest.mark.parametrize(
    ("wrong", "kind"),
    [(lambda x: x.sigmoid() * 1.01, "output"), (lambda x: x.detach().sigmoid() + x * 0, "gradient")],
)
@pytest.mark.sampled
def test_a_wrong_operator_is_found(wrong, kind):
    with fb.Environment() as env:
        env.override_op_definition(torch.ops.aten.sigmoid.default, wrong)
        report = fb.verify(network(nn.Sigmoid()), torch.randn(5, 3))
    assert not report and next(iter(report.differences)).startswith(kind)
    if kind == "output":
        assert (report.module, report.op) == ("2", "aten.sigmoid.default")


def test_a_wrong_integer_is_found():
    model, x = nn.Sequential(nn.Identity(), Function(lambda x: x * x % 7)), torch.tensor([100_003])
    with fb.Environment() as env:
        env.override_op_definition(torch.ops.aten.mul.Tensor, lambda a, b: a + b)
        report = fb.verify(model, x)
    assert (report.ok, report.module, report.op) == (False, "1", "aten.mul.Tensor")
    assert fb.verify(model, x).ok


def test_a_module_with_a_break_agrees():
    assert fb.verify(network(Function(lambda x: x * x.max().item())), torch.randn(5, 3)).ok


def test_a_module_that_cannot_be_compiled_is_reported():
    def plain_only(x):
        assert not isinstance(x, fb.Tensor)
        return x

    report = fb.verify(network(Function(plain_only)), torch.randn(5, 3))
    assert (report.ok, report.module, type(report.error)) == (False, "2", AssertionError)


def test_torchs_own_error_is_raised():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fb.verify(network(), torch.randn(5, 7))
