"""Torch's checks of values raise from compiled code."""

import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from flax import nnx
from torch import nn
from torch.utils.checkpoint import checkpoint

import flaxbridge as fb
from flaxbridge.interop import gradient_checkpoint, jax_jit, jax_shard_map, jax_value_and_grad, jax_view
from tests import routes
from tests.compare import assert_same
from tests.meshes import AXIS_TYPES, make_mesh

X, GOOD, BAD = torch.arange(12.0).reshape(4, 3), torch.tensor([1, 2, 1, 2]), torch.tensor([1, 2, 4, 0])
FROM_A_CALLBACK = jax.errors.JaxRuntimeError, ValueError


def _write(x, i):
    x = x.long()
    x[i] = 1
    return x


def _assert(x, i):
    torch._assert_async((i < 4).all(), "too {big}")
    return x + 1


def _lookup(x, i):
    return F.embedding(i, x)


CASES = {
    "embedding": _lookup,
    "write": _write,
    "label": lambda x, i: F.cross_entropy(x, i),
    "division": lambda x, i: x.long().T // i,
    "cholesky": lambda x, i: torch.linalg.cholesky(torch.diag(i.float())),
    "assert": _assert,
}
MORE = {
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "index": lambda x, i: x.long()[i],
    "past 32 bits": lambda x, i: x[(i // 4) * 2**32],
    "index_add": lambda x, i: x[:, 0].index_add(0, i, x[:, 1]),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "remainder": lambda x, i: 7 % i,
    "inverse": lambda x, i: torch.linalg.inv(torch.diag(i.float())[None]),
    "probabilities": lambda x, i: F.binary_cross_entropy(i / 3, i / 8),
    "fill": lambda x, i: x.byte().masked_fill(x > 3, i.max() * 100),
    "count": lambda x, i: x.repeat_interleave(i, 0, output_size=6),
    "distribution": lambda x, i: torch.distributions.Normal(0.0, i.float(), validate_args=True).entropy(),
}


def _same_error(route, fn, error=None):
    assert_same(route(fn, X, GOOD).to(fn(X, GOOD).dtype), fn(X, GOOD))
    with pytest.raises((IndexError, RuntimeError, ValueError)) as in_torch:
        fn(X, BAD)
    with pytest.raises(error or in_torch.type, match=error and in_torch.type.__name__):
        route(fn, X, BAD)


@pytest.mark.parametrize("route", routes.OURS)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled
def test_our_programs_raise_torchs_error(route, name):
    _same_error(route, CASES[name])


@pytest.mark.parametrize("name", MORE)
@pytest.mark.sampled
def test_more_checks(name):
    _same_error(lambda fn, *xs: jax_jit(fn)(*xs), MORE[name])


@pytest.mark.parametrize("route", routes.USERS)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled
def test_the_users_jit_raises(route, name):
    _same_error(route, CASES[name], FROM_A_CALLBACK)


def test_the_first_failure_is_named_with_its_value_and_line():
    def fn(x, i):
        return x[i - 1].sum() + x[i + 5].sum() + (7 // i).sum()

    with pytest.raises(IndexError, match=r"index 9 is out of bounds(?s:.*)x\[i \+ 5\]"):
        jax_jit(fn)(X, BAD)
    with pytest.raises(RuntimeError, match=r"too \{big\}"):
        jax_jit(_assert)(X, BAD)


def _looping(x, i):
    return torch.while_loop(lambda n, y: n < 2, lambda n, y: (n + 1, y[i]), (torch.tensor(0), x))[1]


class _Lookup(nn.Module):
    def forward(self, x, i):
        return x[i]


def _sharded(x, i):
    options = {"mesh": make_mesh(jax.sharding.AxisType.Auto, d=4), "in_specs": (jax.P(), jax.P("d"))}
    return jax_shard_map(_lookup, options | {"out_specs": jax.P("d")})(x, i)


INNER = {
    "checkpoint": lambda x, i: checkpoint(_lookup, x, i, use_reentrant=False),
    "gradient_checkpoint": gradient_checkpoint(_lookup),
    "value_and_grad": lambda x, i: jax_value_and_grad(lambda x, i: x[i].sum())(x, i)[1],
    "cond": lambda x, i: torch.cond(x.sum() > 0, _lookup, lambda x, i: x[i + 9], (x, i)),
    "while_loop": lambda x, i: _looping(x.detach(), i),
    "scanned": fb.train.ScannedModule([_Lookup(), _Lookup()]),
    "shard_map": _sharded,
}


@pytest.mark.parametrize("name", INNER)
@pytest.mark.sampled
def test_a_check_leaves_an_inner_trace_with_no_callback(env, name):
    fn, x = jax_jit(lambda x, i: INNER[name](x, i)), X.to("jax").requires_grad_()
    assert fn(x, GOOD.to("jax")).isfinite().all()
    with pytest.raises(IndexError):
        fn(x, BAD.to("jax")).cpu()
    (program,) = fb.explain(fn, x, GOOD.to("jax")).jaxprs
    assert not program.effects and "unless_failed" not in str(program)


def test_under_torch_func():
    fn = torch.func.vmap(jax_jit(_lookup), (None, 0))
    assert_same(fn(X, GOOD.expand(2, 4)), X[GOOD].expand(2, 4, 3))
    with pytest.raises(IndexError):
        fn(X, torch.stack([GOOD, BAD]))


@AXIS_TYPES
def test_a_gradient_alone_raises_on_a_mesh(axis_type):
    gradient = jax.jit(jax.grad(jax_view(CASES["label"])))
    with jax.set_mesh(make_mesh(axis_type, x=4)):
        x, good, bad = (jax.device_put(t.numpy(), jax.P("x")) for t in (X, GOOD, BAD))
        assert_same(gradient(x, good), torch.func.grad(CASES["label"])(X, GOOD))
        with pytest.raises(FROM_A_CALLBACK, match="Target 4 is out of bounds"):
            np.asarray(gradient(x, bad))


def test_the_users_jit_gets_one_callback_and_none_for_constant_positions(env):
    def callbacks(fn):
        return jax.jit(jax_view(fn)).lower(*fb.to_jax((X, GOOD))).as_text().count("stablehlo.custom_call")

    assert callbacks(lambda x, i: x[i][i] + x.gather(0, i[:, None])) == 1
    assert callbacks(lambda x, i: x[torch.arange(4).flip(0)].argmax()) == 0
    with fb.Environment() as unchecked:
        unchecked.config.check_traced_values = False
        assert callbacks(_lookup) == 0


def test_an_export_has_no_callback_and_gives_nan():
    exported = jax.export.export(jax.jit(jax_view(lambda x, i: x[i].long().float())))(*fb.to_jax((X, GOOD)))
    loaded = jax.export.deserialize(exported.serialize())
    assert_same(loaded.call(*fb.to_jax((X, GOOD))), X[GOOD])
    assert jnp.isnan(loaded.call(*fb.to_jax((X, BAD)))).all()


@pytest.mark.parametrize("kind", ["arrays", "cpu", "jax", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("policy", [None, jax.checkpoint_policies.nothing_saveable], ids=["plain", "remat"])
@pytest.mark.sampled
def test_a_failed_training_step_changes_nothing(env, kind, policy):
    model = nn.Sequential(nn.Embedding(4, 3), nn.BatchNorm1d(3))
    jm, adam = fb.JittableModule(model if kind == "arrays" else model.to(kind)), optax.adam(0.1)
    weights, buffers = jm.jax_state() if kind == "arrays" else (jm.params, jm.buffers)
    model_fn, state = functools.partial(jm.functional_call, "forward"), adam.init(fb.to_jax(weights))
    step = fb.train.make_train_step(model_fn, F.cross_entropy, adam, policy)
    _, weights, state = step(weights, buffers, state, GOOD, GOOD)
    before = copy.deepcopy(fb.to_torch((weights, dict(buffers), state)))
    with pytest.raises(IndexError, match="index out of range"):
        loss, weights, state = step(weights, buffers, state, BAD, GOOD)
        float(loss)  # An accelerator reports the failure once the step has ended.
        step(weights, buffers, state, GOOD, GOOD)
    assert_same((weights, dict(buffers), state), before, rtol=0, atol=0)
    assert np.isfinite(float(step(weights, buffers, state, GOOD, GOOD)[0]))


class _Reordered(torch.autograd.Function):
    """Only its backward pass reads the index."""

    @staticmethod
    def forward(context, x, i):
        context.save_for_backward(i)
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient.index_select(0, *context.saved_tensors), None


def test_a_custom_backward_raises_torchs_error_and_changes_no_weight(env):
    def loss(x, i):
        return (_Reordered.apply(x, i) * X).sum()

    weights, sgd = {"x": X.to("jax").requires_grad_()}, optax.sgd(1.0)
    step = fb.train.make_train_step(lambda w, _, i: loss(w["x"], i), lambda out, _: out, sgd)
    _, weights, state = step(weights, {}, sgd.init(fb.to_jax(weights)), GOOD, None)
    with pytest.raises(IndexError):
        step(weights, {}, state, BAD, None)[0].cpu()
    assert_same(weights["x"], X - X[GOOD])
    with pytest.raises(IndexError):
        jax_jit(loss)(weights["x"], BAD.to("jax")).backward()
    with pytest.raises(FROM_A_CALLBACK, match="index out of range"):
        np.asarray(jax.jit(jax.grad(jax_view(loss)))(*fb.to_jax((X, BAD))))


def test_a_check_of_the_gradient_itself_raises_from_the_backward_pass():
    def loss(x):
        (y := x * 1).register_hook(
            lambda gradient: torch._assert_async(gradient.isfinite().all(), "infinite")
        )
        return y.sqrt().sum()

    jax_jit(loss)((X + 1).requires_grad_()).backward()
    with pytest.raises(FROM_A_CALLBACK, match="infinite"):
        jax_jit(loss)(X.clone().requires_grad_()).backward()
    weights, sgd = {"x": fb.default_env().to_xla(X + 1).requires_grad_()}, optax.sgd(1.0)
    step = fb.train.make_train_step(lambda w, _, scale: loss(w["x"] * scale), lambda out, _: out, sgd)
    _, weights, state = step(weights, {}, sgd.init(fb.to_jax(weights)), torch.ones(()), None)
    before = weights["x"].detach().cpu()
    with pytest.raises(FROM_A_CALLBACK, match="infinite"):
        step(weights, {}, state, torch.zeros(()), None)
    assert_same(weights["x"], before)
    assert step(weights, {}, state, torch.ones(()), None)[0].isfinite()


def test_batch_norms_counter_costs_no_callback():
    jm = fb.JittableModule(nn.BatchNorm1d(3))
    assert "callback" not in jax.jit(jm.jax_call).lower(*jm.jax_state(), fb.to_jax(X)).as_text()


class _Hashing(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(4, 3), nn.BatchNorm1d(3)

    def forward(self, i):
        return self.norm(self.table(i)), i * 2**31 % 1_000


@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_torch_layers_in_flax_are_checked_and_exact(kind):
    model, (good, bad) = _Hashing(), fb.to_jax((GOOD, BAD))
    if kind == "nnx":
        call = functools.partial(nnx.jit(lambda layer, i: layer(i)), fb.nn.TorchToNNX(model))
    else:
        layer = fb.nn.TorchToLinen(model)
        variables = layer.init(jax.random.key(0), good)
        call = jax.jit(lambda i: layer.apply(variables, i, mutable=True)[0])
    assert_same(call(good), model(GOOD))
    assert call(good)[1].dtype == jnp.int32
    with pytest.raises(FROM_A_CALLBACK, match="4 in an embedding"):
        jax.block_until_ready(call(bad))


def test_a_check_outlives_an_array_that_is_dropped():
    def fn(x, i):
        rows = x[i]
        assert rows.sum().jax().shape == ()
        return rows.long()

    with pytest.raises(FROM_A_CALLBACK, match="out of bounds"):
        routes.under_jit(fn, X, BAD)
