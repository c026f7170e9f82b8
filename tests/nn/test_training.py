"""Fifty steps in the other framework end where fifty native steps do."""

import copy
import functools

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from flax import nnx
from torch.utils.checkpoint import checkpoint

import flaxbridge as fb
from flaxbridge.nn import TorchToLinen, TorchToNNX
from tests.compare import assert_same, gradients_of, trace_number
from tests.nn.models import ENV, LinenNet, TorchNet, wrapped

STEPS, RATE, DECAY = 50, 1e-2, 0.1
ADAMW = optax.adamw(RATE, weight_decay=DECAY)


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def data(request, full_precision):
    jax.config.update("jax_enable_x64", request.param is torch.float64)
    x = torch.randn(STEPS, 8, 3, dtype=request.param)
    return x, x[..., :2].sin()


def in_torch(module, data):
    optimizer, losses = torch.optim.AdamW(module.parameters(), RATE, weight_decay=DECAY), []
    for x, y in zip(*data, strict=True):
        optimizer.zero_grad()
        losses.append((module(x) - y).square().mean())
        losses[-1].backward()
        optimizer.step()
    return losses


def in_nnx(module, data):
    @nnx.jit
    def step(module, optimizer, x, y):
        loss, grads = nnx.value_and_grad(lambda m: jnp.square(m(x) - y).mean())(module)
        optimizer.update(module, grads)
        return loss

    optimizer = nnx.Optimizer(module, ADAMW, wrt=nnx.Param)
    return [step(module, optimizer, *ENV.t2j_copy(batch)) for batch in zip(*data, strict=True)]


def in_linen(module, variables, data):
    """Updates `variables`."""

    @jax.jit
    def step(variables, state, x, y):
        def loss(params):
            out, updated = module.apply(variables | {"params": params}, x, train=True, mutable="batch_stats")
            return jnp.square(out - y).mean(), updated

        (value, updated), grads = jax.value_and_grad(loss, has_aux=True)(variables["params"])
        updates, state = ADAMW.update(grads, state, variables["params"])
        return updated | {"params": optax.apply_updates(variables["params"], updates)}, state, value

    state, losses = ADAMW.init(variables["params"]), []
    for batch in zip(*data, strict=True):
        updated, state, loss = step(variables, state, *ENV.t2j_copy(batch))
        variables.update(updated)
        losses.append(loss)
    return losses


def check(losses, native_losses, weights, native_weights):
    assert_same(losses, native_losses, atol=1e-4, rtol=0)
    assert sum(native_losses[-5:]) < sum(native_losses[:5]) / 2
    if jax.config.jax_enable_x64:
        assert_same(weights, native_weights, atol=1e-8, rtol=0)


@pytest.mark.sampled
def test_linen_under_torch_optim(data):
    module = wrapped("linen").to(data[0].dtype)
    variables = module.to_flax()
    check(in_torch(module, data), in_linen(LinenNet(), variables, data), module.to_flax(), variables)


@pytest.mark.sampled
def test_nnx_under_torch_optim(data):
    module = wrapped("nnx").to(data[0].dtype)
    native = module.to_flax()
    losses = in_torch(module, data), in_nnx(native, data)
    check(
        *losses,
        *(jax.tree.leaves(nnx.state(m, (nnx.Param, nnx.BatchStat))) for m in (module.to_flax(), native)),
    )


@pytest.mark.sampled
def test_torch_inside_nnx(data):
    native = TorchNet().to(data[0].dtype)
    layer = TorchToNNX(copy.deepcopy(native), rngs=nnx.Rngs(0))
    losses = in_nnx(nnx.Sequential(layer), data), in_torch(native, data)
    check(*losses, layer.to_torch().state_dict(), native.state_dict())


def test_torch_inside_linen(data):
    native = TorchNet().to(data[0].dtype)
    layer = TorchToLinen(copy.deepcopy(native))
    variables = jax.jit(layer.init)(jax.random.key(0), ENV.t2j_copy(data[0][0]))
    losses = in_linen(layer, variables, data), in_torch(native, data)
    check(*losses, layer.to_torch(variables).state_dict(), native.state_dict())


@pytest.mark.sampled
def test_torch_in_nnx_in_torch(data):
    native = TorchNet().to(data[0].dtype)
    module = fb.FlaxNNModule(ENV, TorchToNNX(copy.deepcopy(native), rngs=nnx.Rngs(0)))
    losses = in_torch(module, data), in_torch(native, data)
    check(*losses, module.to_flax().to_torch().state_dict(), native.state_dict())


@pytest.mark.sampled
def test_torch_in_linen_in_torch(data):
    native = TorchNet().to(data[0].dtype)
    layer = TorchToLinen(copy.deepcopy(native))
    module = fb.FlaxNNModule(ENV, layer, (data[0][0],))
    losses = in_torch(module, data), in_torch(native, data)
    check(*losses, layer.to_torch(module.to_flax()).state_dict(), native.state_dict())


@pytest.mark.slow
def test_wrappers_nest_with_modes_dropout_and_torchs_transforms(full_precision):
    native, x = TorchNet(0.5), torch.randn(16, 3)
    inner = fb.FlaxNNModule(ENV, TorchToNNX(copy.deepcopy(native), rngs=nnx.Rngs(0)))
    module = fb.FlaxNNModule(ENV, TorchToLinen(inner), (x,))
    assert not torch.equal(copy.deepcopy(module)(x), copy.deepcopy(module)(x))
    module.eval(), native.eval()
    checkpoint(module, x, use_reentrant=False).sum().backward()
    native(x).sum().backward()
    assert_same(gradients_of(module), gradients_of(native))
    assert_same(inner(x, method="encode"), native.encode(x))
    assert_same(
        *(torch.func.vmap(torch.func.grad(lambda x, m=m: m(x[None]).sum()))(x) for m in (module, native))
    )


class Rematerialised(nnx.Module):
    def __init__(self):
        keys = jax.random.split(jax.random.key(0), 3)
        self.first = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        self.stack = nnx.vmap(lambda key: nnx.Linear(2, 2, rngs=nnx.Rngs(key)))(keys)

    def __call__(self, x):
        x = nnx.jit(lambda layer, x: layer(x))(self.first, x)
        return nnx.scan(nnx.remat(lambda x, layer: layer(x)), out_axes=nnx.Carry)(x, self.stack)


def test_weights_that_a_transformation_hands_back_are_not_written():
    module, x = fb.FlaxNNModule(fb.default_env(), Rematerialised()), torch.ones(1, 2)
    (loss := module(x).sum()).backward()
    assert not any(weight._version for weight in module.parameters())
    jm, sgd = fb.JittableModule(module), optax.sgd(1.0)
    assert_same(jm.jax_call(*jm.jax_state(), x.numpy())[0].sum(), loss)
    step = fb.train.make_train_step(
        functools.partial(jm.functional_call, "forward"), lambda y, _: y.sum(), sgd
    )
    weights = step(jm.params, jm.buffers, sgd.init(fb.to_jax(jm.params)), x, None)[1]
    assert_same(weights, {name: weight - weight.grad for name, weight in module.named_parameters()})


def test_a_step_traces_a_flax_module_once():
    jm, sgd = fb.JittableModule(fb.FlaxNNModule(ENV, nnx.Linear(2, 2, rngs=nnx.Rngs(0)))), optax.sgd(1.0)
    traces = {}

    def loss(y, _):
        number = trace_number()
        traces[number] = None
        return y.sum()

    step = fb.train.make_train_step(functools.partial(jm.functional_call, "forward"), loss, sgd)
    for _ in range(3):
        step(jm.params, jm.buffers, sgd.init(fb.to_jax(jm.params)), torch.ones(1, 2), None)
    assert len(traces) == 1
