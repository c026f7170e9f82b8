"""`FlaxNNModule` against plain Flax."""

import copy

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from flax import linen, nnx, traverse_util
from torch import nn

import flaxbridge as fb
from tests.compare import assert_same, gradients_of

ENV = fb.default_env()


class LinenNet(linen.Module):
    rate: float = 0.0

    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.5)(linen.Dense(4, use_bias=False)(x))
        return linen.Dense(2)(linen.Dropout(self.rate, deterministic=not train)(linen.tanh(x)))


class NnxNet(nnx.Module):
    def __init__(self, rate=0.0):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(3, 4, use_bias=False, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)])
        self.norm, self.dropout = nnx.BatchNorm(4, momentum=0.5, rngs=rngs), nnx.Dropout(rate, rngs=rngs)

    def encode(self, x):
        return self.layers[0](x)

    def __call__(self, x):
        return self.layers[1](self.dropout(nnx.tanh(self.norm(self.encode(x)))))


def wrapped(kind, rate=0.0):
    if kind == "nnx":
        return fb.FlaxNNModule(ENV, NnxNet(rate))
    return fb.FlaxNNModule(ENV, LinenNet(rate), (torch.zeros(1, 3),))


def train_in_torch(module, x):
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        module(x).square().mean().backward()
        optimizer.step()


@pytest.fixture(autouse=True)
def _full_precision():
    jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(params=["plain", "jax", "compiled"])
def place(request):
    """Gives the module and its input as the test should call them."""
    ways = {
        "plain": lambda m, x: (m, x),
        "jax": lambda *a: ENV.to_xla(a),
        "compiled": lambda m, x: (fb.JittableModule(m), x),
    }
    return ways[request.param]


def test_linen_trains_as_under_optax(place):
    module, x = wrapped("linen"), torch.randn(8, 3)
    variables, array = module.to_flax(), ENV.t2j_copy(x)

    def loss(params, stats):
        y, stats = LinenNet().apply({"params": params, **stats}, array, True, mutable=["batch_stats"])
        return jnp.square(y).mean(), stats

    params = variables.pop("params")
    for _ in range(3):
        grads, variables = jax.grad(loss, has_aux=True)(params, variables)
        params = optax.apply_updates(params, jax.tree.map(lambda g: -0.1 * g, grads))
    called, data = place(module, x)
    train_in_torch(called, data)
    assert_same(module.to_flax(), {"params": params, **variables})
    assert_same(called.eval()(data), LinenNet().apply({"params": params, **variables}, array, False))


def test_nnx_trains_as_under_optax(place):
    native, x = NnxNet(), torch.randn(8, 3)
    module, array = fb.FlaxNNModule(ENV, native), ENV.t2j_copy(x)
    optimizer = nnx.Optimizer(native, optax.sgd(0.1), wrt=nnx.Param)
    for _ in range(3):
        optimizer.update(native, nnx.grad(lambda m: jnp.square(m(array)).mean())(native))
    called, data = place(module, x)
    train_in_torch(called, data)
    weights = [jax.tree.leaves(nnx.state(m, (nnx.Param, nnx.BatchStat))) for m in (module.to_flax(), native)]
    assert_same(*weights)
    native.eval()
    assert_same([called.eval()(data), module.to_flax()(array)], [native(array)] * 2)


def test_names_follow_flax():
    from_linen, from_nnx = wrapped("linen"), wrapped("nnx")
    assert set(dict(from_linen.named_parameters())) == set(
        traverse_util.flatten_dict(from_linen.to_flax()["params"], sep=".")
    )
    assert set(dict(from_linen.named_buffers())) == {
        "batch_stats.BatchNorm_0.mean",
        "batch_stats.BatchNorm_0.var",
    }
    assert {"layers.0.kernel", "norm.scale"} < set(dict(from_nnx.named_parameters()))
    assert set(dict(from_nnx.named_buffers())) == {"norm.mean", "norm.var"}


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_dropout_follows_torchs_seed_and_mode(kind, place):
    module, x = place(wrapped(kind, 0.5), torch.randn(16, 3))
    torch.manual_seed(1)
    first, second = module(x), module(x)
    torch.manual_seed(1)
    assert torch.equal(module(x), first) and not torch.equal(first, second)
    assert torch.equal(module.eval()(x), module(x))


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_a_mixed_model_is_one_jax_program(kind):
    model, x = nn.Sequential(nn.Linear(3, 3), wrapped(kind)), torch.randn(8, 3)
    jm = fb.JittableModule(copy.deepcopy(model))

    def loss(params, buffers):
        y, buffers = jm.jax_call(params, buffers, ENV.t2j_copy(x))
        return jnp.square(y).mean(), buffers

    grads, buffers = jax.jit(jax.grad(loss, has_aux=True))(*jm.jax_state())
    model(x).square().mean().backward()
    assert_same([grads, buffers], [gradients_of(model), dict(model.named_buffers())])


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_dropout_in_a_mixed_model_follows_the_key(kind):
    jm = fb.JittableModule(wrapped(kind, 0.5))
    state, x = jm.jax_state(), jax.random.normal(jax.random.key(0), (16, 3))
    call = jax.jit(lambda key: jm.jax_call(*state, x, rng=key)[0])
    first, second, third = (call(jax.random.key(seed)) for seed in (0, 1, 0))
    assert (first == third).all() and (first != second).any()
    with pytest.raises(fb.StateError, match="rng=key"):
        call(None)


def test_a_mode_given_by_the_caller_or_the_module_wins():
    module, x = wrapped("linen"), torch.randn(4, 3)
    assert_same([module(x, False), module(x, train=False)], [copy.deepcopy(module).eval()(x)] * 2)
    native = NnxNet(0.5)
    native.eval()
    from_nnx = fb.FlaxNNModule(ENV, native)
    assert not from_nnx.training
    assert_same(from_nnx(x), native(ENV.t2j_copy(x)))


def test_methods_pytrees_and_static_arguments():
    class Model(linen.Module):
        def setup(self):
            self.apply_ = linen.Embed(
                5, 2, embedding_init=linen.with_partitioning(linen.initializers.normal(), ("x", None))
            )

        def __call__(self, ids):
            return self.apply_(ids)

        def pair(self, batch, *, repeat):
            return {"rows": jnp.tile(self(batch["ids"]), repeat), "top": batch["ids"].max(), "name": "pair"}

    ids = torch.tensor([1, 4])
    variables = Model().init(jax.random.key(0), ENV.t2j_copy(ids))
    module = fb.FlaxNNModule(ENV, Model(), variables=variables)
    result = module({"ids": ids}, repeat=2, method="pair")
    assert_same(
        result["rows"], Model().apply(variables, {"ids": ENV.t2j_copy(ids)}, repeat=2, method="pair")["rows"]
    )
    assert (result["top"].dtype, result["top"].item(), result["name"]) == (torch.int64, 4, "pair")
    assert list(module.state_dict()) == ["apply_.embedding"]
    assert jax.tree.structure(module.to_flax()) == jax.tree.structure(variables)
    assert wrapped("nnx")(torch.ones(1, 3), method="encode").shape == (1, 4)


def test_per_sample_gradients_with_torch_func():
    module, x = wrapped("linen").eval(), torch.randn(4, 3)
    loss = lambda params, x: torch.func.functional_call(module, params, (x[None],)).square().sum()  # noqa: E731
    each = torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(module.named_parameters()), x)
    module(x[2:3]).square().sum().backward()
    assert_same({name: g[2] for name, g in each.items()}, gradients_of(module))


def test_python_numbers_in_variables_are_state_and_other_changes_are_refused():
    class Counter(nnx.Module):
        def __init__(self):
            self.count, self.gain, self.calls = nnx.Variable(0), nnx.Param(1.5), 0

        def __call__(self, x, untracked=False):
            self.count.set_value(self.count.get_value() + 1)
            self.calls += untracked
            self.sow(nnx.Intermediate, "seen", x)
            return x * self.count.get_value() * self.gain.get_value()

    module = fb.FlaxNNModule(ENV, Counter())
    assert [module(torch.ones(())).item() for _ in range(2)] == [1.5, 3.0] and module.gain.requires_grad
    with pytest.raises(fb.StateError, match=r"attribute calls.*nnx.Variable"):
        module(torch.ones(()), untracked=True)


def test_sown_values_are_not_state():
    class Sowing(linen.Module):
        @linen.compact
        def __call__(self, x):
            self.sow("losses", "size", x.sum())
            return x * self.param("gain", linen.initializers.ones, ())

    module = fb.FlaxNNModule(ENV, Sowing(), (torch.ones(2),))
    assert module(torch.ones(2)).tolist() == [1, 1] and list(module.state_dict()) == ["gain"]


def test_a_variable_may_be_named_value():
    module = fb.FlaxNNModule(ENV, linen.MultiHeadDotProductAttention(2), (torch.zeros(1, 3, 4),))
    assert {"query.kernel", "value.kernel"} < set(module.state_dict())
    module = fb.FlaxNNModule(ENV, nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(0)))
    assert {"query.kernel", "value.kernel"} < set(module.state_dict())


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_state_dict_and_checkpoint_round_trip(kind, tmp_path):
    module, fresh, x = wrapped(kind), wrapped(kind), torch.randn(4, 3)
    train_in_torch(module, x)
    fb.save_checkpoint(module.state_dict(), tmp_path, 3)
    fresh.load_state_dict(fb.load_checkpoint(tmp_path, framework="torch"))
    assert torch.equal(fresh.eval()(x), module.eval()(x))


def test_wrong_use_says_what_is_wrong():
    with pytest.raises(TypeError, match="sample_args"):
        fb.FlaxNNModule(ENV, LinenNet())
    with pytest.raises(TypeError, match="first argument is the environment"):
        fb.FlaxNNModule(LinenNet(), (torch.zeros(1, 3),))
    with pytest.raises(TypeError, match="Linen or NNX"):
        fb.FlaxNNModule(ENV, nn.Linear(2, 2))
    with pytest.raises(TypeError, match="all collections"):
        fb.FlaxNNModule(ENV, LinenNet(), variables=wrapped("linen").to_flax()["params"])
    with pytest.raises(AttributeError, match="no method 'decode'"):
        wrapped("nnx")(torch.ones(1, 3), method="decode")
