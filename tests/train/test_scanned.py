import copy
import pickle

import jax
import pytest
import torch
from torch import nn

import flaxbridge as fb
from flaxbridge.train import ScannedModule
from tests.compare import assert_same


class Block(nn.Module):
    def __init__(self, index=0, gain=1.0):
        super().__init__()
        self.linear, self.norm, self.index, self.gain = nn.Linear(4, 4), nn.BatchNorm1d(4), index, gain
        self.helpers = {"squash": nn.Tanh(), "same": lambda x: x, "own": self.linear}

    def forward(self, x, shift=0.0, *, scale=1.0):
        squash, same, own = self.helpers.values()
        return x + self.norm(same(squash(own(x + shift)))) * scale * self.gain


@pytest.mark.parametrize("compiled", [False, True])
def test_it_is_the_layers_in_turn(compiled, accuracy_mode):
    shared, layers = nn.Parameter(torch.randn(4).double()), nn.ModuleList(Block(i).double() for i in range(3))
    for layer in layers:
        layer.linear.bias = shared
    scanned = ScannedModule(layers)
    x, shift = torch.randn(5, 4).double(), torch.randn(4).double().requires_grad_()
    expected = x
    for layer in layers:
        expected = layer(expected, shift, scale=0.5)
    out = (fb.JittableModule(scanned) if compiled else scanned)(x, shift, scale=0.5)
    assert_same(out, expected)
    got = torch.autograd.grad(
        out.square().sum(), [shift, scanned.layer.linear.bias, scanned.layer.linear.weight]
    )
    wanted = torch.autograd.grad(expected.square().sum(), [shift, shared, *(m.linear.weight for m in layers)])
    assert_same(got, (*wanted[:2], torch.stack(wanted[2:])))
    assert_same(scanned.unstack().state_dict(), layers.state_dict())
    assert [layer.index for layer in scanned.unstack()] == [0, 1, 2]


def test_the_program_is_the_same_at_any_depth_and_follows_the_policy():
    def program(depth, policy=None):
        jm = fb.JittableModule(ScannedModule([Block() for _ in range(depth)], policy))
        params, buffers = jm.jax_state()
        loss = jax.grad(lambda params, x: jm.jax_call(params, buffers, x)[0].sum())
        return jax.jit(loss).lower(params, jax.numpy.ones((2, 4))).as_text()

    shallow, everything = program(2), program(2, jax.checkpoint_policies.everything_saveable)
    assert shallow.count("\n") == program(30).count("\n")
    assert shallow.count("dot_general") > everything.count("dot_general")


def test_each_layer_draws_its_own_mask():
    jm = fb.JittableModule(pickle.loads(pickle.dumps(ScannedModule([nn.Dropout(0.5) for _ in range(3)]))))
    out = jm(torch.ones(4000))
    assert (out != 0).float().mean() == pytest.approx(1 / 8, abs=0.03)
    assert not torch.equal(out, jm(torch.ones(4000)))
    assert jm.eval()(torch.ones(4000)).eq(1).all()


def test_autocast_may_change_the_dtype_in_the_first_layer():
    layers, x = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), torch.randn(2, 4)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(fb.JittableModule(ScannedModule(layers))(x), layers(x), rtol=0.03, atol=0.02)


def test_layers_that_differ_are_refused():
    x = torch.ones(2, 4)
    with pytest.raises(ValueError, match=r"weight.*\(4, 4\).*layer 0.*\(5, 4\).*layer 1"):
        ScannedModule([nn.Linear(4, 4), nn.Linear(4, 5)])
    with pytest.raises(ValueError, match="`module_list`"):
        ScannedModule([])
    with pytest.raises(ValueError, match=r"share linear\.weight"):
        ScannedModule([block := Block(), block, copy.deepcopy(block)])
    with pytest.raises(ValueError, match=r"Block\.gain differs"):
        fb.JittableModule(ScannedModule([Block(gain=1.0), Block(gain=2.0)]))(x)
    with pytest.raises(TypeError, match=r"first argument.*\(2, 4\).*\(2, 5\)"):
        fb.compile(ScannedModule([nn.Linear(4, 5)]), fb.CompileOptions(fullgraph=True))(x)


def test_hooks_and_attributes_of_weights_are_kept_or_refused():
    def layers(*gains):
        found = [nn.Linear(2, 2) for _ in gains]
        for layer, (in_hook, on_weight) in zip(found, gains, strict=True):
            layer.weight.gain = on_weight
            layer.register_forward_hook(lambda m, args, y, k=in_hook: y * k * getattr(m.weight, "gain", 1))
        return found

    stack, x = fb.train.ScannedModule(alike := layers((2, 3), (2, 3))), torch.randn(2)
    assert_same([stack(x), fb.compile(stack)(x)], [nn.Sequential(*alike)(x)] * 2)
    with pytest.raises(ValueError, match="the hooks of the layer differ"):
        fb.train.ScannedModule(layers((2, 3), (4, 3)))
    with pytest.raises(ValueError, match="attributes of weight differ"):
        fb.train.ScannedModule(layers((2, 3), (2, 4)))
