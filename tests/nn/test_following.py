"""No wrapper runs a stale program: modes, attributes and swapped layers, against plain torch and Flax."""

import copy
import dataclasses
import functools
import gc
import pickle
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import update_bn

import flaxbridge as fb
from flaxbridge.nn import TorchToLinen, TorchToNNX
from tests.compare import assert_same
from tests.nn.models import ENV, NnxNet, function_module, wrapped
from tests.program.test_extensions import TRACED
from tests.small_modules import Function

pytestmark = pytest.mark.usefixtures("full_precision")
KEY = jax.random.key(0)
call = nnx.jit(lambda layer, x: layer(x))

RUNS = {
    "eager": lambda m: m,
    "fb.compile": fb.compile,
    "torch.compile": lambda m: (
        torch.compiler.reset() or torch.compile(m, backend="aot_eager", fullgraph=True)
    ),
}


class Tunable(nn.Module):
    """Dropout with a rate of 1 draws nothing that shows."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Dropout(1.0))
        self.config, self.shifts, self.bias = types.SimpleNamespace(gain=1.0), [0.0], torch.zeros(())

    def forward(self, x):
        return (self.body(x) + x) * self.config.gain + self.shifts[0] + self.bias


def jitted(route, net, traces):
    """The module as a function of an array, under a jit of the user's."""

    def count(y):
        traces.append(route)
        return y

    if route == "jax_call":
        jm = fb.JittableModule(net)
        state, step = jm.jax_state(), jax.jit(lambda state, x: count(jm.jax_call(*state, x, rng=KEY)[0]))
    elif route == "by hand":

        def glue(state, x):
            with ENV:
                return count(torch.func.functional_call(net, ENV.j2t_iso(state), ENV.j2t_iso(x)).jax())

        state, step = fb.JittableModule(net).jax_state()[0], jax.jit(glue)
    elif route == "linen":
        layer = TorchToLinen(net)
        state = layer.init(KEY, jnp.ones(3))
        step = jax.jit(lambda state, x: count(layer.apply(state, x, rngs={"dropout": KEY})))
    else:
        state, step = TorchToNNX(net, rngs=nnx.Rngs(0)), nnx.jit(lambda layer, x: count(layer(x)))
    return lambda x: step(state, x)


@pytest.mark.parametrize("route", ["jax_call", "by hand", "linen", "nnx"])
@pytest.mark.sampled(cases=2)
def test_a_jit_of_the_users_follows_the_torch_module(route):
    net, x, traces = Tunable(), torch.randn(3), []
    step, array = jitted(route, net, traces), ENV.t2j_copy(x)
    changes = [
        lambda: None,
        net.eval,
        net.train,
        lambda: setattr(net.body[2], "p", 0.0),
        lambda: net.body.__setitem__(1, nn.Sigmoid()),
        lambda: net.body._modules.update({"1": nn.ReLU()}),
        lambda: net.body[0].register_forward_hook(lambda _, args, y: y + 1),
        lambda: setattr(net.config, "gain", 2.0),
        lambda: net.shifts.__setitem__(0, 3.0),
        lambda: net.bias.fill_(4.0),
    ]
    for change in changes:
        change()
        assert_same([step(array), step(array)], [net(x)] * 2)
    assert len(traces) == len(changes) - 1  # The first program served again after `train()`.
    net.unread, net.body[2].p = 1, 0.0
    net.eval().train()
    step(array)
    assert len(traces) == len(changes) - 1


def test_watching_keeps_no_module_alive():
    net = nn.Linear(3, 3)
    jitted("jax_call", net, [])(jnp.ones(3))
    gone = weakref.ref(net)
    del net
    gc.collect()
    assert gone() is None


def test_dynamo_still_traces_a_watched_module():
    class Noting(nn.Linear):
        def forward(self, x):
            self.width = len(x)
            return super().forward(x)

    net, x = Noting(3, 3), torch.randn(3)
    expected = net(x)
    assert_same(jitted("nnx", net, [])(ENV.t2j_copy(x)), expected)
    assert_same(torch.compile(net, backend="eager", fullgraph=True)(x), expected)


def test_a_number_that_keeps_changing_is_followed_and_warned_of():
    net, x = Tunable().eval(), torch.randn(3)
    step = jitted("jax_call", net, [])
    with pytest.warns(UserWarning, match="Tunable.shifts keeps changing"):
        for net.shifts in [[float(i)] for i in range(9)]:
            assert_same(step(ENV.t2j_copy(x)), net(x))


class Backbone(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))

    def train(self, mode=True):
        super().train(mode)
        self[0].requires_grad_(False)
        self[1].eval()
        return self


def test_a_models_own_train_runs():
    net, x = Backbone(), torch.randn(8, 3)
    twin, array = copy.deepcopy(net), ENV.t2j_copy(x)
    parent, in_linen = nnx.Sequential(layer := TorchToNNX(net)), TorchToLinen(net)
    variables = in_linen.init(KEY, array)
    assert_same(call(nnx.clone(parent), array), copy.deepcopy(twin)(x))
    parent.train(), twin.train()
    assert_same([call(parent, array), in_linen.apply(variables, array, train=True)], [twin(x)] * 2)
    grads = nnx.jit(nnx.grad(lambda m: m(array).sum()))(layer)
    assert not grads["0"]["weight"][...].any() and grads["2"]["weight"][...].any()
    layer[1].train(), twin[1].train()
    assert_same([call(parent, array), layer[1].running_mean[...]], [twin(x), twin[1].running_mean])
    assert net[1].training and net[0].weight.requires_grad


@pytest.mark.parametrize("route", ["nnx.jit", "eager", "closed over", "split", "pickled"])
@pytest.mark.sampled
def test_the_last_mode_wins_for_a_torch_module(route):
    net, x, traces = nn.Sequential(nn.Dropout(1.0)).eval(), jnp.ones(2), []
    layer = TorchToNNX(net, rngs=nnx.Rngs(0))
    layer.train()
    if route == "pickled":
        net, layer = pickle.loads(pickle.dumps((net, layer)))
    graph, state = nnx.split(layer)
    counted = nnx.jit(lambda layer: traces.append(1) or layer(x))
    run = {
        "eager": lambda: layer(x),
        "closed over": jax.jit(lambda: layer(x, rngs=nnx.Rngs(0))),
        "split": functools.partial(jax.jit(lambda state: nnx.merge(graph, state, copy=True)(x)), state),
    }.get(route, lambda: counted(layer))
    steps = [(layer.train, 0), (net.eval, 1), (layer.train, 0), (net[0].eval, 1), (net.train, 0)]
    if route not in ("closed over", "split"):  # As in plain Flax, those keep the flags that they began with.
        steps += [
            (layer.eval, 1),
            (net.train, 0),
            (layer.eval, 1),
            (lambda: net.eval().train(), 0),
            (net.eval, 1),
        ]
        steps *= 3
    for i, (change, kept) in enumerate(steps):
        change()
        assert run()[0] == kept, i
        traces *= i != 19
    assert not traces  # The third round found all its programs.


@pytest.mark.parametrize("way", ["eager", "fb.compile", "torch.compile"])
@pytest.mark.sampled
def test_the_last_mode_wins_for_an_nnx_module(way):
    native, x = nnx.Sequential(dropout := nnx.Dropout(1.0, rngs=nnx.Rngs(0))), torch.ones(2)
    module = fb.FlaxNNModule(ENV, native)
    called = RUNS[way](nn.Sequential(module))
    steps = [
        (module.eval, 1),
        (native.train, 0),
        (native.eval, 1),
        (module.train, 0),
        (native.eval, 1),
        (module.layers[0].train, 0),
        (dropout.eval, 1),
        (lambda: (native.train(), module.eval()), 1),
        (lambda: native.set_attributes(deterministic=False), 0),
        (lambda: setattr(dropout, "deterministic", True), 1),
        (lambda: (setattr(dropout, "deterministic", False), module.eval()), 1),
    ]
    for i, (change, kept) in enumerate(steps):
        change()
        assert (called(x)[0], module.layers[0].training) == (kept, not kept), i
    native.train()
    assert all(layer.training for layer in module.modules())


def test_a_swapped_torch_layer_has_its_own_mode():
    net, x = nn.Sequential(nn.Dropout(1.0)), jnp.ones(2)
    layer = TorchToNNX(net, rngs=nnx.Rngs(0))
    layer.eval()
    found = [call(layer, x)]
    net[0] = nn.Dropout(1.0)
    found.append(call(layer, x))
    layer.eval()
    assert_same([*found, call(layer, x)], [x, x * 0, x])


def test_modes_reach_a_layer_that_has_replaced_a_child():
    net, x = nn.Sequential(nn.Identity(), nn.Identity()), jnp.ones(2)
    layer = TorchToNNX(net)
    layer[0], layer[1] = nnx.Sequential(layer[0], nnx.Dropout(1.0, rngs=nnx.Rngs(0))), nnx.relu
    assert_same([layer(x, deterministic=True), layer(x, train=False), call(layer, x)], [x, x, x * 0])
    net.eval()
    assert_same([call(layer, x), layer(x, train=True)], [x, x * 0])
    native, x = nnx.Sequential(nnx.Dropout(0.0, rngs=nnx.Rngs(0))), torch.ones(2)
    module = fb.FlaxNNModule(ENV, native)
    module.layers[0] = nn.Dropout(1.0)
    found = module.eval()(x)
    native.train()
    assert_same([found, module(x)], [x, x * 0])


def test_what_train_does_to_weights_is_done_once():
    class Merging(nn.Linear):
        merged = False

        def train(self, mode=True):
            if self.merged == mode:
                self.weight.data += -1 if mode else 1
                self.merged = not mode
            return super().train(mode)

        def forward(self, x):
            return super().forward(x) + (0 if self.merged else x.sum())

    net, x = Merging(2, 2), torch.randn(2)
    layer = TorchToNNX(net)
    layer.eval()
    assert_same([call(layer, ENV.t2j_copy(x)) for _ in range(2)], [copy.deepcopy(net).eval()(x)] * 2)
    assert not net.merged


def test_a_swapped_torch_layer_brings_its_weights():
    net, x = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2)), torch.randn(3)
    layer, in_linen, array = TorchToNNX(net), TorchToLinen(net), ENV.t2j_copy(x)
    variables, closed = in_linen.init(KEY, array), jax.jit(lambda x: layer(x))
    layer[0].bias[...] += 1
    call(layer, array), closed(array)
    net[1] = nn.Sequential(nn.Linear(3, 5))
    with pytest.raises(fb.StateError, match=r"other tensors for 1\.0\.bias"):
        closed(array)
    assert_same(call(layer, array), net[1](net[0](x) + 1))
    net[1] = nn.Linear(3, 5)
    with pytest.raises(ValueError, match=r"1\.weight of shape \(5, 3\).*new init"):
        in_linen.apply(variables, array)


def test_a_weight_that_is_frozen_or_unfrozen_later():
    net, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), torch.randn(2, 3)
    net[2].bias.requires_grad_(False)
    layer, gradients = TorchToNNX(net), nnx.jit(nnx.grad(lambda layer, x: layer(x).sum()))
    layer[0].weight[...] *= 2
    net[0].weight.data *= 2
    for change in (net.train, lambda: net[0].requires_grad_(False), net.requires_grad_):
        change()
        net.zero_grad()
        net(x).sum().backward()
        found = {".".join(path): g[...] for path, g in nnx.to_flat_state(gradients(layer, fb.to_jax(x)))}
        assert_same(found, {name: p.grad for name, p in sorted(net.named_parameters()) if p.grad is not None})


def test_kwargs_of_torch_code_swallow_no_mode():
    class Open(nn.Dropout):
        def forward(self, x, **kwargs):
            return super().forward(x)

    class Reading(nn.Module):
        def forward(self, x, **kwargs):
            return x * kwargs.get("deterministic", 0)

    x = jnp.ones(8)
    for net in (Open(1.0), Reading()):
        results = TorchToNNX(net)(x, deterministic=True), TorchToLinen(net).apply({}, x, deterministic=True)
        assert_same(results, [x] * 2)
    with pytest.raises(TypeError, match="training="):
        fb.JittableModule(Open(1.0)).jax_call({}, {}, x, deterministic=True)


@dataclasses.dataclass(frozen=True)
class Config:
    deterministic: bool = False


class FromConfig(linen.Module):
    config: Config

    @linen.compact
    def __call__(self, x):
        return linen.Dropout(1.0)(x, deterministic=self.config.deterministic)


class FromField(linen.Module):
    train: bool = True

    def __call__(self, x):
        return x * (not self.train)


class Inner(linen.Module):
    @linen.compact
    def __call__(self, x, deterministic=True):
        return linen.Dropout(1.0)(x, deterministic)


class PassesOn(linen.Module):
    @linen.compact
    def __call__(self, x, **kwargs):
        return Inner()(x, **kwargs)


class FromArgument(linen.Module):
    def __call__(self, x, deterministic=False):
        return x * deterministic


class ReadsKwargs(linen.Module):
    def __call__(self, x, **kwargs):
        return x * kwargs.get("deterministic", False)


class NnxFromConfig(nnx.Module):
    def __init__(self):
        self.config, self.dropout = Config(), nnx.Dropout(1.0)

    def __call__(self, x):
        return self.dropout(x, deterministic=self.config.deterministic)


class NnxFromArgument(NnxFromConfig):
    def __call__(self, x, deterministic=False):
        return self.dropout(x, deterministic=deterministic)


class NnxPassesOn(nnx.Module):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x, **kwargs):
        return self.inner(x, **kwargs)


class NnxFromAttribute(nnx.Module):
    def __init__(self):
        self.training = True

    def __call__(self, x):
        return x * (not self.training)


class NnxOptional(nnx.Module):
    def __call__(self, x, train=None):
        return x * (not train)


class NnxOffByDefault(nnx.Module):
    def __call__(self, x, train=False):
        return x * (not train)


SWITCHES = {
    "config": lambda: FromConfig(Config()),
    "config for inference": lambda: FromConfig(Config(deterministic=True)),
    "jitted": lambda: linen.jit(FromConfig)(Config()),
    "field": FromField,
    "a layer's field": lambda: linen.Sequential([linen.Dropout(1.0, deterministic=False)]),
    "passed on": PassesOn,
    "read from kwargs": ReadsKwargs,
    "nnx config": NnxFromConfig,
    "nnx argument": NnxFromArgument,
    "nnx passed on": lambda: NnxPassesOn(NnxFromArgument()),
    "nnx in a Sequential": lambda: nnx.Sequential(NnxPassesOn(NnxOffByDefault())),
    "nnx attribute": NnxFromAttribute,
    "nnx default of None": NnxOptional,
}


@pytest.mark.parametrize("name", SWITCHES)
def test_the_mode_reaches_flax_wherever_its_switch_is(name):
    x = torch.ones(4)
    module = fb.FlaxNNModule(ENV, SWITCHES[name](), (x,))
    assert_same([module.train()(x), module.eval()(x), module.train()(x)], [x * 0, x, x * 0])


def test_train_leaves_a_layer_that_no_flag_would_reach():
    class Frozen(linen.Module):
        @linen.compact
        def __call__(self, x):
            return Inner()(x)

    class NnxFrozen(NnxPassesOn):
        def __call__(self, x):
            return self.inner(x)

    x = torch.ones(4)
    for native in (linen.Sequential([Frozen()]), nnx.Sequential(NnxFrozen(NnxOffByDefault()))):
        assert_same(fb.FlaxNNModule(ENV, native, (x,)).train()(x), x)


@pytest.mark.parametrize(
    "fn",
    [
        lambda _, x, **kwargs: x * kwargs.get("deterministic", 0),
        lambda _, x, train=None: x * (not train),
        FromArgument().apply,
    ],
    ids=["kwargs", "default of None", "apply"],
)
def test_the_mode_reaches_a_jax_function(fn):
    module, x = fb.nn.JaxModule(fn, {}), torch.ones(4)
    assert_same([module.train()(x), module.eval()(x)], [x * 0, x])


class Scale(linen.Module):
    gain: float = 1.0

    def __call__(self, x):
        return x * self.gain


@pytest.mark.parametrize("way", ["fb.compile", "eager", "torch.compile", "jax.jit"])
@pytest.mark.parametrize("kind", ["linen", "nnx", "equinox"])
@pytest.mark.sampled(cases=1)
def test_an_attribute_that_is_set_in_torch_is_followed(kind, way):
    x = torch.ones(4)
    if kind == "linen":
        module = fb.FlaxNNModule(ENV, Scale(), (x,))
        layer, name, value = module, "gain", 0.0
    elif kind == "nnx":
        module = fb.FlaxNNModule(ENV, nnx.Sequential(nnx.Dropout(0.0, rngs=nnx.Rngs(0))))
        layer, name, value = module.layers[0], "rate", 1.0
    else:
        dropout = pytest.importorskip("equinox").nn.Dropout(0.0)
        module = fb.nn.JaxModule(lambda p, x, key: p["dropout"](x, key=key), {"dropout": dropout})
        layer, name, value = module.dropout, "p", 1 - 1e-7
    model, given = nn.Sequential(module), jnp.ones(4) if way == "jax.jit" else x
    called = jitted("jax_call", model, []) if way == "jax.jit" else RUNS[way](model)
    found = [called(given), called(given)]
    setattr(layer, name, value)
    assert_same([*found, called(given)], [x, x, x * 0])
    with pytest.raises(TypeError, match="can't be a tensor"):
        setattr(layer, name, torch.ones(()))


def test_the_last_value_of_an_attribute_wins():
    native, x = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), torch.ones(4)
    module = fb.FlaxNNModule(ENV, native)
    native.rate = 0.25
    module.rate = 1.0
    assert_same(module(x), x * 0)
    native.rate = 0.0
    assert_same(module(x), x)


@pytest.mark.parametrize("kind", ["linen", "nnx"])
@pytest.mark.parametrize("run", [lambda m: m, fb.JittableModule], ids=["plain", "compiled"])
@pytest.mark.sampled
def test_a_child_has_a_mode_of_its_own(kind, run):
    module, x = wrapped(kind), torch.randn(8, 3)
    called, norm = run(module), module.norm if kind == "nnx" else module.BatchNorm_0
    called(x)
    before, expected = copy.deepcopy(module.state_dict()), copy.deepcopy(module).eval()(x)
    norm.eval()
    assert_same([called(x), module.state_dict()], [expected, before])
    module.eval(), norm.train()
    assert_same(called(x), copy.deepcopy(module).train()(x))


@pytest.mark.parametrize(
    "flax_module",
    [lambda: nnx.BatchNorm(3, rngs=nnx.Rngs(0)), lambda: linen.Sequential([linen.BatchNorm()])],
    ids=["nnx", "linen"],
)
@pytest.mark.sampled
def test_update_bn_recomputes_the_statistics(flax_module):
    batches, norm = torch.randn(3, 8, 3) + 2, nn.BatchNorm1d(3)
    module = fb.FlaxNNModule(ENV, flax_module(), (batches[0],))
    module(batches[0] * 5)
    for model in (module.eval(), norm):
        update_bn(batches, model)
    mean, variance = module.buffers()
    assert_same([mean, variance], [norm.running_mean, norm.running_var * 7 / 8])  # Flax's variance is biased.
    expected = mean * 0.99 + batches[0].mean(0) * 0.01
    pickle.loads(pickle.dumps(module)).train()(batches[0]), module.train()(batches[0])
    assert_same(mean, expected)


@pytest.mark.parametrize(
    "run", [lambda m: m, lambda m: fb.JittableModule(nn.Sequential(m))], ids=["plain", "compiled"]
)
@pytest.mark.sampled
def test_changes_to_the_nnx_module_are_followed(run):
    native, x = NnxNet(), torch.randn(8, 3)
    module, array = fb.FlaxNNModule(ENV, native), ENV.t2j_copy(x)
    called = run(module)
    changes = [
        lambda: None,
        lambda: setattr(native.dropout, "rate", 1.0),
        native.eval,
        lambda: native.layers.__setitem__(1, nnx.Linear(4, 5, rngs=nnx.Rngs(1))),
    ]
    kept = module.norm.scale
    for change in changes:
        change()
        assert_same([called(x), called(x)], [native(array), native(array)])
    assert module.norm.scale is kept and not module.training


class Gain(linen.Module):
    config: types.SimpleNamespace

    def __call__(self, x):
        return x * self.config.gain


def test_a_flax_config_is_followed_inside_a_compiled_model_and_a_jit():
    config, x = types.SimpleNamespace(gain=2.0), torch.ones(3)
    model = nn.Sequential(fb.FlaxNNModule(ENV, Gain(config), (x,)))
    compiled, step = fb.compile(model), jitted("jax_call", model, [])
    for config.gain in (2.0, 3.0):
        assert_same([model(x), compiled(x), compiled(x), step(jnp.ones(3))], [x * config.gain] * 4)


@pytest.mark.parametrize("run", RUNS)
def test_an_interceptor_applies_only_inside_its_block(run):
    def double(method, args, kwargs, context):
        return method(*args, **kwargs) * 2

    module = fb.FlaxNNModule(ENV, linen.Dense(2), (x := torch.randn(3),))
    call, expected = RUNS[run](nn.Sequential(module)), linen.Dense(2).apply(module.to_flax(), fb.to_jax(x))
    for _ in range(2):
        assert_same(call(x), expected)
        with linen.intercept_methods(double):
            assert_same(call(x), expected * 2)


def test_a_variables_metadata_is_followed():
    class Gained(nnx.Module):
        def __init__(self):
            self.weight = nnx.Param(jnp.ones(2), gain=2)

        def __call__(self, x):
            return x * self.weight * self.weight.gain

    module, x = fb.FlaxNNModule(ENV, net := Gained()), torch.ones(2)
    for gain in (2, 3):
        net.weight.set_metadata("gain", gain)
        assert_same(module(x), net(fb.to_jax(x)))


def test_a_dropped_nnx_module_is_freed_and_the_layers_still_held_are_followed():
    linear, dropout = nnx.Linear(3, 3, rngs=nnx.Rngs(0)), nnx.Dropout(0.0, rngs=nnx.Rngs(0))
    module, x = fb.FlaxNNModule(ENV, nnx.Sequential(dropout, linear)), torch.randn(3)
    gone, expected = weakref.ref(linear.kernel[...]), linear(ENV.t2j_copy(x))
    del linear
    gc.collect()
    before = list(module.parameters())
    assert_same(module(x), expected)
    assert gone() is None
    dropout.rate = 1.0
    assert not module(x).any() and all(a is b for a, b in zip(module.parameters(), before, strict=True))


def test_what_is_set_on_a_child_is_passed_on():
    module, native, x = wrapped("nnx"), NnxNet(1.0), torch.randn(8, 3)
    module(x)
    module.dropout.rate = 1.0
    assert_same(module(x), native(ENV.t2j_copy(x)))
    dense = fb.FlaxNNModule(ENV, linen.Sequential([linen.Dense(2)]), (x,))
    prune.l1_unstructured(layer := dense.layers_0, "kernel", 0.5)
    for _ in range(2):
        layer.kernel_orig.data += 1
        assert_same(y := dense(x), x @ (layer.kernel_orig * layer.kernel_mask))
        y.sum().backward()


GAIN = 2.0


@pytest.mark.parametrize(
    "way", ["eager", *(pytest.param(x, marks=pytest.mark.slow) for x in ("fb.compile", "torch.compile"))]
)
@pytest.mark.parametrize("kind", ["function", "linen", "nnx"])
def test_flax_code_follows_globals_and_closures(kind, way, monkeypatch):
    shift, x = jnp.zeros(2), torch.ones(2)

    class Scaled(nnx.Module):
        def __call__(self, x):
            return x * GAIN + shift

    module = {
        "function": lambda: fb.nn.JaxModule(lambda _, x: x * GAIN + shift, {}),
        "linen": lambda: function_module(lambda _, x: x * GAIN + shift, x),
        "nnx": lambda: fb.FlaxNNModule(ENV, nnx.Sequential(Scaled())),
    }[kind]()
    module(x)
    called = RUNS[way](nn.Sequential(module))
    found = [called(x), called(x)]
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    found.append(called(x))
    shift += 2
    assert_same([*found, called(x)], [x * 2, x * 2, x * 3, x * 5])


def test_python_state_that_a_flax_call_would_freeze_is_refused():
    calls = [0]

    def count():
        calls[0] += 1
        return calls[0]

    for fn in (
        lambda _, x: x * np.random.rand(),
        lambda _, x: x * np.random.rand(2),
        lambda _, x: x * count(),
    ):
        with pytest.raises(fb.StateError, match="computes something else each time"):
            fb.nn.JaxModule(fn, {})(torch.ones(()))
    # Linen runs an initialiser at each call, for its shape.
    drawn = function_module(
        lambda m, x: x * m.param("w", lambda _: jnp.array(np.random.rand(2))), torch.ones(2)
    )
    assert_same(drawn(torch.ones(2)), drawn.w)

    class Counting(nn.Module):
        def forward(self, x):
            calls[0] += 1
            return x * calls[0]

    with pytest.raises(fb.StateError, match="would be frozen"):
        fb.FlaxNNModule(ENV, TorchToNNX(Counting()))(torch.ones(()))


class AroundTorch(linen.Module):
    net: torch.nn.Module

    @linen.compact
    def __call__(self, x):
        return TorchToLinen(self.net)(x)


AROUND_TORCH = {
    "nnx": lambda net: fb.FlaxNNModule(ENV, TorchToNNX(net)),
    "linen": lambda net: fb.FlaxNNModule(ENV, AroundTorch(net), (torch.ones(1),)),
    "function": lambda net: fb.nn.JaxModule(lambda _, x: fb.interop.call_torch(net, x), {}),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", AROUND_TORCH)
def test_torch_inside_flax_inside_torch_follows_every_change(name, compiled):
    module, x = AROUND_TORCH[name](net := torch.nn.LeakyReLU(1.0)), -torch.ones(1)
    call = fb.compile(torch.nn.Sequential(module)) if compiled else module
    for net.negative_slope in (1.0, 2.0, 3.0, 1.0):
        assert_same(call(x), net(x))


@pytest.mark.parametrize("compiled", [False, True])
def test_torch_code_in_a_function_that_was_jitted_before(compiled):
    net, x = torch.nn.LeakyReLU(1.0), -torch.ones(1)
    (jitted := jax.jit(fb.interop.jax_view(net)))(x.numpy())
    module = fb.nn.JaxModule(lambda _, x: jitted(x), {})
    call = fb.compile(torch.nn.Sequential(module)) if compiled else module
    for net.negative_slope in (1.0, 2.0, 3.0):
        assert_same(call(x), net(x))


def test_a_compiled_child_and_a_jit_inside_an_eager_call_are_followed():
    net, other, x = torch.nn.LeakyReLU(1.0), torch.nn.LeakyReLU(1.0), -torch.ones(1)
    inner = fb.interop.j2t_autograd(jax.jit(fb.interop.jax_view(other)))
    call = fb.interop.jax_view(torch.nn.Sequential(fb.compile(net), Function(inner)))
    call(x.numpy())
    jitted = jax.jit(call)
    for changed in (net, other, net, other):
        assert_same(jitted(x.numpy()), other(net(x)))
        changed.negative_slope += 1


@pytest.mark.parametrize("route", TRACED)
def test_what_flax_code_reads_is_followed_inside_any_trace(route):
    class Scaling(nnx.Module):
        def __init__(self):
            self.weight, self.dropout = nnx.Param(jnp.ones(())), nnx.Dropout(0.0, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.dropout(x) * self.weight * scale[0]

    scale = [1.0]
    call = TRACED[route](nn.Sequential(fb.FlaxNNModule(ENV, Scaling())))
    for scale[0] in (1.0, 2.0, 3.0, 4.0):
        assert call(torch.ones(())) == scale[0]
