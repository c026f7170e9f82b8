"""What a custom `autograd.Function` is told about the gradients that exist."""

import jax
import jax.numpy as jnp
import pytest
import torch

import flaxbridge as fb
from tests.compare import assert_same
from tests.program.test_extensions import TRACED, Net, X


class Asking(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, y):
        return x * y

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = 5 if ctx.needs_input_grad[1] else 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, gradient * 7 if ctx.needs_input_grad[1] else None


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_call_knows_which_inputs_need_a_gradient(fullgraph):
    def history(fn):
        found = []
        for needs in (False, True):
            x, y = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=needs)
            fn(x, y).sum().backward()
            found += x.grad, y.grad, fn(x.detach(), y.detach()).requires_grad
        ones = torch.ones(3, 2)
        return found, torch.func.grad(lambda y: torch.func.vmap(fn)(ones, y).sum())(ones)

    fast = fb.compile(lambda x, y: Asking.apply(x, y), fb.CompileOptions(fullgraph=fullgraph))
    assert_same(history(fast), history(Asking.apply))


class Optional(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, count):
        ctx.set_materialize_grads(False)
        return tuple(x * (i + 2) for i in range(count))

    @staticmethod
    def backward(ctx, *gradients):
        return sum(10**i if x is None else x for i, x in enumerate(gradients)), None


@pytest.mark.parametrize(("count", "used"), [(2, [0]), (3, [0, 2]), (3, [0, 1, 2]), (5, [3])])
def test_a_missing_gradient_is_none(count, used):
    def loss(x):
        results = Optional.apply(x, count)
        return sum(results[i].sum() for i in used)

    (expected,) = torch.autograd.grad(loss(x := torch.ones(2, requires_grad=True)), x)
    assert_same(jax.jit(jax.grad(fb.interop.jax_view(loss)))(jnp.ones(2)), expected)
    results = fb.compile(lambda x: Optional.apply(x, count))(x)
    assert_same(torch.autograd.grad(sum(results[i].sum() for i in used), x)[0], expected)


def test_too_many_optional_gradients_raise():
    with pytest.raises(NotImplementedError, match="5 results, of which 2"):
        jax.grad(fb.interop.jax_view(lambda x: sum(Optional.apply(x, 5)[:2]).sum()))(jnp.ones(2))


class Recomputing(torch.autograd.Function):
    """It is given a layer's weights, and runs the layer again to find their gradients."""

    @staticmethod
    def forward(ctx, layer, x, *weights):
        ctx.layer, ctx.x, ctx.weights = layer, x, weights
        return layer(x).tanh()

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            y = ctx.layer(x := ctx.x.detach().requires_grad_()).tanh()
        return None, *torch.autograd.grad(y, (x, *ctx.weights), gradient, allow_unused=True)


def test_a_backward_that_runs_a_layer_again():
    net = Net(lambda net, x: Recomputing.apply(net.fc, net.fc(x), *net.fc.parameters()))
    (expected,), jm = torch.autograd.grad(net(X).sum(), net.fc.weight), fb.JittableModule(net)
    assert_same(torch.autograd.grad(TRACED["fullgraph"](net)(X).sum(), net.fc.weight)[0], expected)
    found = jax.jit(jax.grad(lambda params: jm.jax_call(params, {}, X.numpy())[0].sum()))(jm.jax_state()[0])
    assert_same(found["fc.weight"], expected)
