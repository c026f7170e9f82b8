"""Layers that carry a state or bring their own gradient, on shards of a batch."""

import jax
import pytest
import torch
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from torch import nn

import flaxbridge as fb
from flaxbridge.interop import jax_shard_map, jax_view
from tests.compare import assert_same, gradients_of
from tests.meshes import make_mesh, sharded

pytestmark = pytest.mark.usefixtures("full_precision")


class Scale(torch.autograd.Function):
    """Its gradients are not the true ones, so that using them shows."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return 2 * gradient * weight, 3 * (gradient * x).sum((0, 1))


class Constant(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return torch.ones(gradient.shape)


class Custom(nn.Linear):
    def forward(self, x):
        y = Scale.apply(super().forward(x), self.bias)
        (hooked := y * self.bias).register_hook(lambda gradient: gradient * 2)
        return (hooked + Constant.apply(y),)


LAYERS = {
    "custom functions": lambda: Custom(3, 3),
    "lstm": lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, proj_size=2),
    "gru": lambda: nn.GRU(3, 4, batch_first=True),
    "rnn": lambda: nn.RNN(3, 4, batch_first=True),
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("inside", [False, True], ids=["gradient outside", "gradient inside"])
def test_values_and_gradients_are_those_of_the_whole_batch(name, check_vma, inside):
    layer, x, mesh = LAYERS[name](), torch.randn(8, 5, 3), make_mesh(data=4)
    jm = fb.JittableModule(layer)

    def local(params, x):
        return (jm.jax_call(params, {}, x)[0][0] ** 2).sum()

    def total(params, x):
        return jax.lax.psum(local(params, x), "data")

    def both(params, x):
        loss, gradients = jax.value_and_grad(local)(params, x)
        return jax.lax.psum(loss, "data"), gradients if check_vma else jax.lax.psum(gradients, "data")

    on_shards = jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=check_vma)
    step = on_shards(both) if inside else jax.value_and_grad(on_shards(total))
    with jax.set_mesh(mesh):
        found = jax.jit(step)(jm.jax_state()[0], sharded(fb.to_jax(x), mesh, P("data")))
    (expected := layer(x)[0].square().sum()).backward()
    assert_same(found, (expected, gradients_of(layer)), rtol=1e-4, atol=1e-4)


def test_results_of_which_only_some_are_shared_are_refused():
    class Both(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, weight: (x + weight, weight * 2))
        backward = staticmethod(lambda ctx, first, second: (first, first + 2 * second))

    specs = {
        "mesh": make_mesh(AxisType.Auto, data=4),
        "in_specs": (P("data"), P()),
        "out_specs": (P("data"), P()),
    }
    results = jax_shard_map(Both.apply, specs)
    with pytest.raises(NotImplementedError, match="count once for each shard"):
        jax.grad(jax_view(lambda w: results(torch.ones(4), w)[0].sum()))(jax.numpy.ones(1))
