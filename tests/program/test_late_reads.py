"""Python's state that a gradient hook or a custom `backward` reads, and that changes before the backward pass."""

import jax
import jax.numpy as jnp
import pytest
import torch

import flaxbridge as fb
from tests.compare import assert_same
from tests.program.test_extensions import TRACED, Net, X

pytestmark = pytest.mark.filterwarnings("error:A compiled function runs as Python")
FACTOR = 2


def hooked(x, hook):
    (x := x * 1).register_hook(hook)
    return x * 1


def a_class():
    class Scaled(torch.autograd.Function):
        scale = torch.tensor(1.0)
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: gradient * Scaled.scale)

    return Net(lambda net, x: Scaled.apply(net.fc(x))), lambda: setattr(Scaled, "scale", torch.tensor(5.0))


def an_attribute():
    (net := Net(lambda net, x: hooked(net.fc(x), lambda gradient: gradient * net.scale))).scale = 1
    return net, lambda: setattr(net, "scale", 5)


def a_buffer():
    net = Net(lambda net, x: hooked(net.fc(x), lambda gradient: gradient * net.scale))
    net.register_buffer("scale", torch.ones(()))
    return net, lambda: net.scale.fill_(5)


def a_modules_hook():
    net, scales = Net(), {"fc": 1}
    net.fc.register_full_backward_pre_hook(lambda module, gradients: (gradients[0] * scales["fc"],))
    return net, lambda: scales.update(fc=5)


def gradient(case, wrap, *, changes=True):
    net, change = case()
    y = wrap(net)(X.clone().requires_grad_())
    change() if changes else None
    return torch.autograd.grad(y.sum(), net.fc.weight)


@pytest.mark.parametrize("case", [a_class, an_attribute, a_buffer, a_modules_hook])
def test_a_change_between_the_passes(case):
    assert_same(gradient(case, fb.compile), gradient(case, lambda net: net))
    assert_same(*(gradient(case, wrap, changes=False) for wrap in (TRACED["fullgraph"], lambda net: net)))
    with pytest.raises(fb.StateError, match=r"Since a compiled call, .* has changed"):
        gradient(case, TRACED["fullgraph"])


def a_loops_variable(net, x):
    x = net.fc(x)
    for scale in (2, 3):
        x = hooked(x, lambda gradient: gradient * scale)  # noqa: B023
    return x


def a_removed_hook(net, x):
    with (x := net.fc(x)).register_hook(lambda gradient: gradient * 3):
        return x * 1


def a_tensor_that_is_written(net, x):
    scale = x * 2
    y = hooked(net.fc(x), lambda gradient: gradient * scale)
    scale += 1
    return y


@pytest.mark.parametrize("code", [a_loops_variable, a_tensor_that_is_written])
def test_a_change_later_in_the_call(code):
    assert_same(*(gradient(lambda: (Net(code), tuple), wrap) for wrap in (fb.compile, lambda net: net)))
    for wrap in TRACED.values():
        with pytest.raises(fb.StateError, match="after it has set up a gradient hook"):
            wrap(Net(code))(X)


def harmless(net, x):
    masks, x = {}, net.fc(x)
    for i in range(2):
        masks[i] = x.detach() + i
        x = hooked(x, lambda gradient, i=i: gradient * masks[i] * FACTOR)
    return x


def test_what_the_call_makes_and_a_constant_leave_one_program():
    expected = gradient(lambda: (Net(harmless), tuple), lambda net: net)
    assert_same(gradient(lambda: (Net(harmless), tuple), fb.compile), expected)
    assert fb.explain(Net(harmless), X).python is None


def test_a_modules_own_tensors_under_jax():
    def code(net, x):
        net.mask = x * 2
        return hooked(net.fc(x), lambda gradient: gradient * net.mask * net.fc.weight[0].detach())

    jm = fb.JittableModule(Net(code))
    found = jax.jit(jax.grad(lambda params: jm.jax_call(params, {}, jnp.ones((1, 2)))[0].sum()))
    assert_same(
        found(jm.jax_state()[0])["fc.weight"], gradient(lambda: (Net(code), tuple), lambda net: net)[0]
    )


@pytest.mark.parametrize("route", ["flax", "compiled"])
def test_what_a_jax_derivative_reads_is_followed(route):
    identity, scale = jax.custom_vjp(lambda x: x), [1.0]
    identity.defvjp(lambda x: (x, None), lambda _, gradient: (gradient * scale[0],))
    call = fb.nn.JaxModule(lambda _, x: identity(x), {})
    call = call if route == "flax" else fb.compile(lambda x: fb.interop.call_jax(identity, x))
    for scale[0] in (1.0, 2.0, 3.0):
        assert torch.autograd.grad(call(x := torch.ones((), requires_grad=True)), x)[0] == scale[0]


def test_arguments_and_tuples_on_ctx_leave_one_program():
    class Masked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, mask, sizes):
            ctx.mask, ctx.sizes = mask, sizes
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.mask * ctx.sizes[0], None, None

    (net := Net(lambda net, x: Masked.apply(net.fc(x), x, net.sizes))).sizes = 2, 3
    assert fb.explain(net, X).python is None
    y = fb.compile(net)(x := X.clone())
    x += 1
    with pytest.raises(fb.StateError, match="has changed"):
        y.sum().backward()


def only_a_shape(net, x):
    (x := net.fc(x)).register_hook(lambda gradient: gradient / x.shape[1])
    x = x.tanh()
    return x


@pytest.mark.parametrize("code", [a_removed_hook, only_a_shape])
def test_a_removed_hook_and_a_variable_whose_shape_stays(code):
    assert_same(
        *(gradient(lambda: (Net(code), tuple), wrap) for wrap in (TRACED["fullgraph"], lambda net: net))
    )
