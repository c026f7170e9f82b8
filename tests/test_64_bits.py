"""int64 and float64 are exact with JAX's x64 off."""

import copy
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from flax import nnx
from torch import nn

import flaxbridge as fb
from flaxbridge.interop import call_jax, j2t_autograd, jax_jit, jax_view
from tests import routes
from tests.compare import assert_same, gradients_of
from tests.meshes import AXIS_TYPES, make_mesh

IDS, ONE = torch.tensor([100_000, 3, 77_777, 2**31 - 1]), torch.tensor([1.0, 2.0])
INSIDE = {
    "hash": (lambda x: x * 65_537 % 1_000, IDS),
    "sums": (lambda x: (x.cumsum(0) + x.int().sum() + x.prod()) % 1009, IDS),
    "bits": (lambda x: ((x << 31) ^ (x << 20)) >> 40, IDS),
    "constants": (lambda x: (x + torch.arange(2**40, 2**40 + 4, device=x.device)) // 2**20, IDS),
    "sorted": (lambda x: (x * x).sort().indices + (x * x).argmax(), IDS),
    "written": (lambda x: (x * 1).mul_(x).view(2, 2).t()[0].div(2**33, rounding_mode="floor"), IDS),
    "as an index": (lambda x: x.float()[x * 2**33 % 3], IDS),
    "from floats": (lambda x: (x * 2.0**40).long() % 1001, ONE),
    "to floats": (lambda x: (x * 2**20) * x.float(), IDS),
    "double": (lambda x: ((x.double() + 1e-9 - x.double()) * 1e9).float(), ONE),
    "matmul": (lambda x: ((x.double() + 1e-9) @ x.double() - 5).mul(1e9).float(), ONE),
    "viewed": (lambda x: x.double().view(torch.int64) >> 52, ONE),
}


@pytest.mark.parametrize("route", routes.OURS + routes.USERS)
@pytest.mark.sampled
def test_the_inside_is_exact(route):
    def everything(ids, one):
        return torch.cat([fn(ids if x is IDS else one).flatten().float() for fn, x in INSIDE.values()])

    torch.testing.assert_close(route(everything, IDS, ONE), everything(IDS, ONE), rtol=1e-7, atol=1e-6)
    assert not jax.enable_x64.value


@pytest.mark.parametrize("route", routes.OURS)
def test_arguments_and_results_are_exact(route):
    stamps, tiny = torch.tensor([1_700_000_000_123_456_789, -(2**62)]), torch.tensor([1 + 2.0**-40]).double()
    assert torch.equal(route(lambda x: x + 1, stamps), stamps + 1)
    assert torch.equal(route(lambda x: x * 1e200 + 2.0**600, tiny), tiny * 1e200 + 2.0**600)


@pytest.mark.parametrize("route", routes.USERS)
def test_an_integer_that_does_not_fit_raises_on_its_way_out(route):
    with pytest.raises((RuntimeError, ValueError), match=r"does not fit.*enable_accuracy_mode"):
        route(lambda x: x * x, IDS)


def _doubled(x):
    d = x.double()
    return ((d + 1e-9 - d) * 1e9 * d.sin() * (x.long() * 2**40 % 7)).float()


def _summed(fn):
    return lambda x: fn(x).sum()


def _looped(fn):
    return lambda x: jax.lax.scan(lambda c, _: (jax.checkpoint(fn)(c) + x, None), x, length=2)[0]


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(_summed(f)),
        lambda f: jax.vmap(jax.jit(jax.grad(f))),
        lambda f: jax.jit(jax.hessian(_summed(f))),
        lambda f: jax.grad(_summed(_looped(f))),
        lambda f: jax.grad(lambda x: jax.lax.cond(x[0] > 0, f, jnp.cos, x).sum()),
        lambda f: lambda x: jax.export.deserialize(jax.export.export(jax.jit(f))(x).serialize()).call(x),
    ],
    ids=["grad", "vmap", "hessian", "scan", "cond", "export"],
)
@pytest.mark.sampled
def test_under_the_users_transformations(transform):
    x = jnp.array([1.5, 2.5, 3.5, 4.5])
    expected = transform(lambda x: jnp.sin(x) * (x.astype(int) * 2 % 7))(x)  # 2**40 % 7 is 2.
    np.testing.assert_allclose(transform(jax_view(_doubled))(x), expected, rtol=1e-5, atol=1e-5)


@AXIS_TYPES
def test_on_a_mesh(axis_type):
    with jax.set_mesh(make_mesh(axis_type, x=4)):
        ids, fn = jax.device_put(IDS.int().numpy(), jax.P("x")), INSIDE["hash"][0]
        assert_same(jax.jit(jax_view(fn))(ids), fn(IDS))
        per_shard = jax.shard_map(jax_view(fn), in_specs=jax.P("x"), out_specs=jax.P("x"))
        assert_same(jax.jit(per_shard)(ids), fn(IDS))


def test_gradcheck_passes():
    x = torch.randn(1, 1, 3, 4, dtype=torch.float64, requires_grad=True)
    attention = jax_jit(lambda x: F.scaled_dot_product_attention(x, x, x.tanh()).max(-1).values)
    for fn in (attention, j2t_autograd(jax.nn.softplus)):
        assert torch.autograd.gradcheck(fn, x) and torch.autograd.gradgradcheck(fn, x)


def test_the_users_jax_code_sees_its_own_setting(env):
    seen = []

    def fn(ids):
        seen.append((ids.dtype, jnp.zeros(1).dtype))
        return ids + 1

    ids = IDS[:3].to("jax")
    for call in (call_jax, jax_jit(call_jax)):
        assert_same(call(fn, ids), IDS[:3] + 1)
        with pytest.raises(OverflowError, match="does not fit"):
            call(fn, ids * ids)
    assert set(seen) == {(np.dtype("int32"), np.dtype("float32"))}


@pytest.mark.parametrize("device", ["cpu", "jax", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("whole_step", [True, False])
@pytest.mark.sampled
def test_a_double_model_trains_in_double(env, device, whole_step):
    model, x = nn.Linear(3, 3).double(), torch.randn(4, 3).double()
    jm, twin = fb.JittableModule(copy.deepcopy(model).to(device)), torch.optim.Adam(model.parameters(), 1e-9)
    weights, adam, on_device = jm.params, optax.adam(1e-9), x.to(device)
    step = fb.train.make_train_step(functools.partial(jm.functional_call, "forward"), F.mse_loss, adam)
    state, optimizer = adam.init(fb.to_jax(weights)), fb.train.OptaxOptimizer(jm.parameters(), adam)
    for _ in range(3):
        twin.zero_grad()
        F.mse_loss(model(x), x).backward()
        twin.step()
        if whole_step:
            _, weights, state = step(weights, {}, state, on_device, on_device)
        else:
            optimizer.zero_grad()
            F.mse_loss(jm(on_device), on_device).backward()
            optimizer.step()
    assert_same(weights, dict(model.named_parameters()), rtol=0, atol=1e-14)


class _Congruential(nn.Linear):
    """Its integer must wrap at 32 bits, and its float must not round."""

    def __init__(self):
        super().__init__(1, 1)
        self.register_buffer("seed", torch.tensor([12_345], dtype=torch.int32))
        self.register_buffer("one", torch.ones(1, dtype=torch.float64))

    def forward(self, x):
        self.seed.mul_(1_664_525)
        return super().forward(x) * (self.seed % 7 + (self.one + 2.0**-40 - 1) * 2**40).float()


def test_a_step_on_arrays_keeps_the_dtypes_of_the_modules_buffers():
    model, sgd, x = _Congruential(), optax.sgd(0.0), torch.ones(1)
    jm = fb.JittableModule(copy.deepcopy(model))
    step = fb.train.make_train_step(functools.partial(jm.functional_call, "forward"), lambda y, _: y, sgd)
    weights, buffers = jm.jax_state()
    for _ in range(2):
        loss, weights, _ = step(weights, buffers, sgd.init(weights), x, None)
        assert_same([loss, buffers["seed"]], [model(x)[0], model.seed])


def test_a_double_flax_model():
    wrapped, twin = (
        fb.FlaxNNModule(fb.default_env(), nnx.Linear(3, 2, rngs=nnx.Rngs(0))).double(),
        nn.Linear(3, 2).double(),
    )
    twin.load_state_dict({"weight": wrapped.kernel.T, "bias": wrapped.bias})
    x = torch.randn(4, 3, dtype=torch.float64)
    assert_same(wrapped(x), twin(x), rtol=0, atol=1e-14)
    for model in (wrapped, twin):
        model(x).square().sum().backward()
    assert_same(gradients_of(wrapped)["kernel"].T, twin.weight.grad, rtol=0, atol=1e-13)


def test_a_checkpoint_keeps_all_bits(env, tmp_path):
    state = {"ids": IDS * 2**20, "x": torch.tensor([1 + 2.0**-40], dtype=torch.float64)}
    fb.save_checkpoint(env.to_xla(state), tmp_path, 0)
    assert_same(fb.load_checkpoint(tmp_path, like=env.to_xla(state)), state, rtol=0, atol=0)


def test_a_changing_integer_does_not_compile_a_training_step_each_time(recwarn):
    offsets, sgd, weights = itertools.count(2**40), optax.sgd(0.0), {"w": jnp.ones(())}
    step = fb.train.make_train_step(lambda w, _, x: w["w"] * ((x + next(offsets)) % 64), lambda y, _: y, sgd)
    for count in range(8):
        loss, weights, _ = step(weights, {}, sgd.init(weights), torch.tensor(0), None)
        assert loss == count
    assert not [w for w in recwarn if "recompiled" in str(w.message)]
