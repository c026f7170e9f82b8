"""A weight that torch code closes over, where a JAX function calls that code back."""

import copy

import jax
import jax.numpy as jnp
import pytest
import torch
from flax import nnx
from torch import nn

import flaxbridge as fb
from flaxbridge.interop import call_jax, fori_loop, wrap_jax_jit
from tests.compare import assert_same
from tests.small_modules import Function

X = torch.ones(3, 2)
# Each with plain torch's way to the same result.
CALLS = {
    "fori_loop": (lambda f, x: fori_loop(0, 2, lambda i, x: f(x), x), lambda f, x: f(f(x))),
    "vmap": (lambda f, x: wrap_jax_jit(f, jax.vmap)(x), lambda f, x: f(x)),
    "map": (lambda f, x: call_jax(jax.lax.map, f, x), lambda f, x: f(x)),
}


def gradients(call, layer, device="cpu"):
    layer, x = copy.deepcopy(layer).to(device), X.to(device).clone().requires_grad_()
    call(lambda x: layer(x).tanh(), x).square().sum().backward()
    return x.grad, layer.weight.grad, layer.bias.grad


@pytest.mark.parametrize("name", CALLS)
def test_it_gets_its_gradient_in_a_compiled_call(name):
    (ours, plain), layer = CALLS[name], nn.Linear(2, 2)
    assert_same(
        gradients(fb.compile(ours, fb.CompileOptions(fullgraph=True)), layer), gradients(plain, layer)
    )


def test_it_gets_its_gradient_in_an_eager_loop(env):
    (ours, plain), layer = CALLS["fori_loop"], nn.Linear(2, 2)
    assert_same(gradients(ours, layer, "jax"), gradients(plain, layer))


@pytest.mark.parametrize("name", ["vmap", "map"])
def test_any_other_eager_call_raises_if_that_gradient_is_asked_for(env, name):
    (ours, plain), layer = CALLS[name], nn.Linear(2, 2)
    with pytest.raises(NotImplementedError, match="closes over weights"):
        gradients(ours, layer, "jax")
    x = X.to("jax").requires_grad_()
    assert_same(*(torch.autograd.grad(call(layer.to("jax"), x).sum(), x) for call in (ours, plain)))
    ours(lambda x: x * torch.no_grad()(layer)(x), x).sum().backward()
    layer.requires_grad_(False)
    assert_same(gradients(ours, layer, "jax"), gradients(plain, layer, "jax"))


class Layer(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fc, self.fn = nn.Linear(2, 2), fn

    def forward(self, x, shared=None):
        return self.fc(x) * self.fn(shared)


def test_scanned_layers_that_close_over_a_weight():
    scale = nn.Parameter(torch.tensor(2.0))
    stack = fb.train.ScannedModule([layer := Layer(lambda _: scale), copy.deepcopy(layer)])
    assert_same(*(torch.autograd.grad(call(X).sum(), scale) for call in (fb.compile(stack), stack)))


def replaces(shared):
    shared["count"] = shared["count"] + 1
    return shared["count"]


@pytest.mark.parametrize("change", [replaces, lambda shared: shared["count"].add_(1).clone()])
def test_scanned_layers_that_change_a_shared_argument(change):
    def history(call):
        return call(X, shared := {"count": torch.zeros(())}), shared

    stack = fb.train.ScannedModule([Layer(change), Layer(change)])
    assert_same(history(fb.compile(stack)), history(stack))
    with pytest.raises(fb.StateError, match="all the layers share"):
        jax.jit(fb.interop.jax_view(lambda x: stack(x, {"count": x.sum()})))(jnp.ones(2))
    mesh = {"mesh": jax.make_mesh((1,), ("a",)), "in_specs": jax.P(), "out_specs": jax.P()}
    with pytest.raises(fb.StateError, match="writes to an argument"):
        fb.interop.jax_shard_map(change, mesh)({"count": torch.zeros(())})


def test_flax_code_in_torch_that_closes_over_a_weight():
    layer = nn.Linear(2, 2)
    module = fb.nn.JaxModule(lambda scale, x: fb.interop.call_torch(layer, x) * scale, jnp.ones(()))
    assert_same(y := module(X), layer(X))
    with pytest.raises(NotImplementedError, match="closes over weights"):
        y.sum().backward()
    layer.requires_grad_(False)
    for _ in range(3):
        assert_same(module(X), layer(X))
        layer.weight.add_(1)


@pytest.mark.parametrize("order", [1, -1])
def test_a_wrapped_module_that_closes_over_anothers_weight(order):
    embedding = nn.Linear(2, 2)
    layers = [fb.nn.TorchToNNX(x) for x in (embedding, Layer(lambda _: embedding.bias))][::order]
    with pytest.raises(fb.StateError, match="trains Linear's bias"):
        nnx.grad(lambda layers: layers[1](layers[0](jnp.ones(2))).sum())(layers)


def test_no_grad_stops_the_gradient_of_an_array_that_jax_code_closes_over():
    def loss(scale):
        return (
            fb.interop.call_torch(torch.no_grad()(lambda x: call_jax(lambda x: x * scale, x)), scale) + scale
        )

    assert jax.grad(loss)(jnp.ones(())) == 1


def test_dynamo_leaves_scanned_layers_and_jax_functions_alone():
    stack = fb.train.ScannedModule([Layer(lambda _: 2)])
    model = nn.Sequential(stack, Function(fb.interop.j2t_autograd(jnp.sin)))
    assert_same(torch.compile(model, backend="eager")(X), model(X))
