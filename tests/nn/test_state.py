"""State is never dropped between the frameworks."""

import copy
import pickle

import jax
import jax.numpy as jnp
import pytest
import torch
from flax import linen, nnx
from jax.sharding import PartitionSpec as P
from torch import nn
from torch.nn.utils import prune

import flaxbridge as fb
from flaxbridge.nn import TorchToLinen, TorchToNNX
from tests.compare import assert_same, gradients_of, weighted_sum
from tests.nn.models import ENV

pytestmark = pytest.mark.usefixtures("full_precision")
KEY = jax.random.key(0)
call = nnx.jit(lambda layer, x: layer(x))


class Loss(nnx.Variable):
    pass


class Sowing(nnx.Module):
    def __init__(self):
        self.gain, self.unused = nnx.Param(jnp.array(2.0)), nnx.Param(jnp.ones(()))

    def __call__(self, x):
        self.sow(Loss, "size", (y := x * self.gain).sum())
        self.sow(nnx.Intermediate, "seen", y)
        return y


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
def test_sown_values_come_from_nnx_as_from_linen():
    native, x = Sowing(), torch.tensor([1.0, 2.0])
    native(ENV.t2j_copy(x))
    module = fb.FlaxNNModule(ENV, native)
    y, sown = module(x, mutable=[Loss, "intermediates"])
    assert_same(sown, {"Loss": {"size": native.size.get_value()}, "intermediates": {"seen": (y,)}})
    sown["Loss"]["size"][0].backward()
    native(ENV.t2j_copy(x))
    assert_same([module(x), module.gain.grad], [y, x.sum()])
    torch.optim.AdamW(module.parameters()).step()
    assert (
        module.unused.grad is None and module.unused == 1 and list(module.state_dict()) == ["gain", "unused"]
    )


class Balanced(linen.Module):
    @linen.compact
    def __call__(self, x):
        y = linen.Dense(2)(x)
        self.variable("losses", "calls", jnp.zeros, ()).value += 1
        for _ in range(2):
            self.sow("losses", "size", y.sum(), reduce_fn=jnp.add, init_fn=lambda: 0.0)
        return y


@pytest.mark.parametrize("lift", [lambda x: x, linen.remat], ids=["plain", "remat"])
@pytest.mark.sampled
def test_a_sown_sum_is_that_of_one_call(lift):
    native, x = linen.Sequential([lift(Balanced)()]), torch.randn(2)
    module = pickle.loads(pickle.dumps(fb.FlaxNNModule(ENV, native, (x,))))
    variables = {"params": module.to_flax()["params"]}
    expected = native.apply(variables, ENV.t2j_copy(x), mutable="losses")[1]["losses"]["layers_0"]["size"]
    for calls in (2.0, 3.0):
        sown = module(x, mutable=["losses"])[1]["losses"]["layers_0"]
        assert_same([sown["size"], sown["calls"]], [expected, torch.tensor(calls)])
        sown["size"].backward()


def test_variables_among_a_jax_functions_parameters_get_their_updates():
    native, x = nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0)), torch.randn(4, 2)
    graph, state = nnx.split(native)
    module = fb.nn.JaxModule(lambda state, x: nnx.merge(graph, state)(x), state)
    module(x), native(ENV.t2j_copy(x))
    assert_same(module.to_jax()["mean"][...], native.mean[...])


@pytest.mark.parametrize("change", [lambda m: m.seen.append(1), lambda m: setattr(m, "shape", (2,))])
def test_a_flax_call_that_keeps_python_values_is_refused(change):
    class Keeping(nnx.Module):
        def __init__(self):
            self.seen, self.shape = [], None

        def __call__(self, x):
            return change(self) or x

    with pytest.raises(fb.StateError, match="changes the attribute"):
        fb.FlaxNNModule(ENV, Keeping())(torch.ones(2))


class Cache(nnx.Module):
    def __init__(self):
        self.rows, self.index, self.last = nnx.Cache(jnp.zeros((3, 2))), nnx.Cache(0), nnx.data(None)


class Decoder(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(2, 2, rngs=nnx.Rngs(0))

    def __call__(self, x, cache, extra):
        cache.rows[...] = cache.rows[...].at[cache.index.get_value()].set(self.linear(x))
        cache.index.set_value(cache.index.get_value() + 1)
        previous, cache.last = cache.last, x
        extra["sum"] = extra["sum"] + x
        return cache.rows[...].sum(0) * extra["index"].get_value() + (
            0 if previous is None else previous
        ), cache


def test_arguments_get_their_updates():
    native, xs = Decoder(), torch.randn(3, 2)
    module, caches = fb.FlaxNNModule(ENV, native), (Cache(), Cache())
    extras = [
        {"index": caches[0].index, "sum": torch.zeros(2)},
        {"index": caches[1].index, "sum": jnp.zeros(2)},
    ]
    for x in xs:
        y, returned = module(x, caches[0], extras[0])
        assert_same(y, native(ENV.t2j_copy(x), caches[1], extras[1])[0])
    assert returned is caches[0] and extras[0]["index"] is caches[0].index
    assert isinstance(caches[0].rows[...], jax.Array)
    assert_same([caches[0].rows[...], extras[0]["sum"]], [caches[1].rows[...], extras[1]["sum"]])


def test_a_cache_fills_in_a_compiled_model_too():
    native, caches = Decoder(), (Cache(), Cache())
    compiled, gain = fb.compile(fb.FlaxNNModule(ENV, native)), nnx.Variable(jnp.ones(()))
    caches[0].index.set_value(jnp.array(0))
    for x in torch.randn(3, 2):
        y = compiled(x, caches[0], {"index": gain, "sum": x})[0]
        assert_same(y, native(array := ENV.t2j_copy(x), caches[1], {"index": gain, "sum": array})[0])


def test_torch_code_updates_its_arguments_too():
    class Writing(nn.Module):
        def forward(self, x, total, history):
            total.get_value().add_(x)
            history.append(x * 2)
            return x

    total, history, x = nnx.Variable(jnp.ones(2)), [], jnp.arange(2.0)
    TorchToNNX(Writing())(x, total, history)
    TorchToLinen(Writing()).apply({}, x, total, history)
    assert_same([total[...], history], [1 + 2 * x, [2 * x] * 2])


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.memory = nn.Linear(2, 2), None

    def encode(self, x):
        self.memory = self.linear(x)

    def decode(self, x):
        return x * self.memory


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("previous", None)
        self.seen, self.calls = [], 0

    def reset(self):
        self.previous, self.seen, self.calls = None, [], 0

    def forward(self, x):
        self.previous = x if self.previous is None else self.previous * x
        self.seen.append(x)
        self.calls += 1
        return self.previous + sum(self.seen) / self.calls


def test_a_stored_tensor_is_there_for_the_next_method():
    net, x = Coder(), torch.randn(2)
    twin, array = copy.deepcopy(net), ENV.t2j_copy(x)
    twin.encode(x)
    (expected := twin.decode(x)).sum().backward()

    def both(layer):
        layer.encode(array)
        return layer.decode(array).sum()

    grads = nnx.jit(nnx.grad(both))(layer := TorchToNNX(net))
    assert_same([grads["linear"]["weight"][...], layer.decode(array)], [twin.linear.weight.grad, expected])
    in_linen = TorchToLinen(net)
    variables = in_linen.init(KEY, array, method="encode")
    grads = jax.jit(jax.grad(lambda variables: in_linen.apply(variables, method=both)))(variables)
    assert_same(grads["params"]["linear"]["weight"], twin.linear.weight.grad)
    _, stored = in_linen.apply(variables, array, method="encode", mutable=["stored"])
    assert_same(in_linen.apply(variables | stored, array, method="decode"), expected)
    with pytest.raises(ValueError, match=r'reads memory.*mutable=\["stored"\]'):
        in_linen.apply(variables, array, method="decode")
    assert net.memory is None
    assert_same(layer.to_torch().decode(x), expected)


def test_a_tensor_that_another_wrapper_in_the_model_has_stored_is_not_missed():
    class Both(nnx.Module):
        def __init__(self, net):
            self.first, self.second = TorchToNNX(net), TorchToNNX(net)

    net, x = Coder(), jnp.ones(2)
    both, other_model = Both(net), TorchToNNX(net)
    other_model.encode(x)
    for layer in (both.first, both.second):
        layer.encode(x)
        assert_same(layer.decode(x), other_model.decode(x))
    with pytest.raises(ValueError, match="reads memory, which another TorchToNNX layer has stored"):
        nnx.jit(lambda both: both.first.decode(x))(both)


def test_a_stored_tensor_is_the_layers_attribute():
    net, x = nn.Sequential(Coder()), torch.randn(2)
    layer, array = TorchToNNX(net), ENV.t2j_copy(x)
    layer[0].encode(array)
    assert_same(layer[0].memory, net[0].linear(x))
    layer[0].memory = array
    assert_same(layer[0].decode(array), x * x)
    running = TorchToNNX(Running())
    first = running(array)
    running.seen, running.calls = [], 0
    assert_same(running(array), first - array + array**2)


def test_a_stored_tensor_in_linen_belongs_to_the_torch_module():
    net, x = Coder(), jnp.ones(2)

    class Twice(linen.Module):
        @linen.compact
        def __call__(self, x):
            TorchToLinen(net).encode(x)
            return TorchToLinen(net).decode(x)

    def lifted(layer):
        layer.encode(x)
        linen.remat(lambda layer: layer.encode(x * 2))(layer)
        return layer.decode(x)

    assert_same(Twice().init_with_output(KEY, x)[0], net.linear(torch.ones(2)))
    variables = (layer := TorchToLinen(net)).init(KEY, x, method="encode")
    assert_same(layer.apply(variables, method=lifted, mutable=["stored"])[0], net.linear(torch.ones(2) * 2))
    with pytest.raises(ValueError, match="reads memory"):
        layer.apply(variables, method=lifted)


def test_a_weights_gradient_hook_runs_in_flax():
    net, x = nn.Linear(2, 2, bias=False), torch.randn(2)
    net.weight.register_hook(torch.triu)
    net(x).sum().backward()
    array, layer = ENV.t2j_copy(x), TorchToLinen(net)
    in_nnx = nnx.jit(nnx.grad(lambda m: m(array).sum()))(TorchToNNX(net))
    in_linen = jax.grad(jax.jit(lambda v: layer.apply(v, array).sum()))(layer.init(KEY, array))
    assert_same(jax.tree.leaves([in_nnx, in_linen]), [net.weight.grad] * 2)


def test_state_in_attributes_lasts_from_call_to_call():
    net, twin, xs = Running(), Running(), torch.randn(3, 2)
    layer, in_linen, stored = TorchToNNX(net), TorchToLinen(net), {}
    for x in xs:
        y, stored = in_linen.apply(stored, array := ENV.t2j_copy(x), mutable=["stored"])
        assert_same([y, call(layer, array)], [twin(x)] * 2)
    layer.reset(), twin.reset()
    assert_same(layer(array), twin(x))
    assert (net.previous, net.seen, net.calls) == (None, [], 0)
    with pytest.raises(fb.StateError, match=r'for its next call. Pass mutable=\["stored"\]'):
        in_linen.apply({}, array)
    with pytest.raises(fb.StateError, match="Pass the layer as an argument"):
        jax.jit(lambda x: layer(x))(array)


def test_a_cache_of_constants_and_a_recomputed_weight_need_no_state():
    class Rotary(nn.Module):
        length = 0

        def forward(self, x):
            if len(x) > self.length:
                self.length, self.table = len(x), torch.arange(len(x)).cos()
            return x * self.table[: len(x)]

    net = nn.Sequential(Rotary(), nn.Linear(3, 3))
    prune.l1_unstructured(net[1], "weight", 0.5)
    x = torch.randn(3)
    layer, in_linen, array = TorchToNNX(net), TorchToLinen(net), ENV.t2j_copy(x)
    variables = in_linen.init(KEY, array)
    results = [jax.jit(lambda x: layer(x))(array), *(in_linen.apply(variables, array) for _ in range(2))]
    assert_same(results, [net(x)] * 3)


def tied():
    first, second = nn.Linear(2, 2, bias=False), nn.Sequential(nn.Tanh(), nn.Linear(2, 2, bias=False))
    second[1].weight = first.weight
    return first, second


class Pair(nnx.Module):
    def __init__(self, first, second):
        self.first, self.second = TorchToNNX(first), TorchToNNX(second)

    def __call__(self, x):
        return self.second(self.first(x))


@pytest.mark.parametrize("modules", [tied, lambda: [nn.Linear(2, 2, bias=False)] * 2], ids=["tied", "twice"])
@pytest.mark.sampled
def test_a_weight_tied_across_two_wrappers_stays_one(modules):
    (first, second), x = modules(), torch.randn(2)
    second(first(x)).sum().backward()
    array, pair, other = ENV.t2j_copy(x), Pair(first, second), Pair(first, second)
    assert_same(jax.tree.leaves(nnx.jit(nnx.grad(lambda m: m(array).sum()))(pair)), [first.weight.grad])
    assert len(jax.tree.leaves(nnx.state(nnx.List([pair, other])))) == 2
    for lift in (lambda x: x, linen.remat):
        parent = linen.Sequential([lift(TorchToLinen)(first), TorchToLinen(second)])
        grads = jax.grad(lambda v, parent=parent: parent.apply(v, array).sum())(parent.init(KEY, array))
        assert_same(jax.tree.leaves(grads), [first.weight.grad])


def test_a_variable_shared_by_two_nnx_modules_is_one_parameter():
    first, second = (nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    second.kernel, x = first.kernel, torch.randn(2)
    model = nn.Sequential(fb.FlaxNNModule(ENV, first), fb.FlaxNNModule(ENV, second))
    model(x).sum().backward()
    grads = nnx.grad(lambda m: m(ENV.t2j_copy(x)).sum())(nnx.Sequential(first, second))
    assert_same([p.grad for p in model.parameters()], jax.tree.leaves(grads))
    assert fb.FlaxNNModule(ENV, first).kernel is not model[0].kernel


def test_a_layer_shared_by_two_nnx_modules_has_one_state():
    norm, x = nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0)), torch.randn(4, 2)
    model = nn.Sequential(*(fb.FlaxNNModule(ENV, nnx.Sequential(norm)) for _ in range(2)))
    model(x).sum().backward(), norm(norm(ENV.t2j_copy(x)))
    assert_same(list(model.buffers()), [norm.mean[...], norm.var[...]])
    assert len(list(model.parameters())) == 2


def test_a_tie_that_cannot_be_kept_raises():
    (first, second), x = tied(), jnp.ones(2)
    with pytest.raises(fb.StateError, match="Transform a parent of both"):
        linen.Sequential([TorchToLinen(first), linen.remat(TorchToLinen)(second)]).init(KEY, x)
    with pytest.raises(fb.StateError, match="separate copies of Linear's weight"):
        nnx.grad(lambda m: m(x).sum())(nnx.Sequential(TorchToNNX(first), TorchToNNX(first)))


@pytest.mark.parametrize(("momentum", "check_vma"), [(0.1, True), (None, False)])
@pytest.mark.sampled
def test_sync_batch_norm_uses_the_whole_batch(momentum, check_vma):
    net = nn.Sequential(nn.Conv1d(3, 4, 1, bias=False), nn.SyncBatchNorm(4, momentum=momentum))
    layer, x = TorchToLinen(copy.deepcopy(net)), torch.randn(4, 3, 2)
    variables = layer.init(KEY, array := ENV.t2j_copy(x))
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=(P("data"), P()), check_vma=check_vma)
    def apply(variables, x):
        return layer.apply(variables, x, mutable=["batch_stats"])

    def loss(params):
        y, updated = apply(variables | {"params": params}, array)
        return (y * jnp.cos(jnp.arange(y.size) + 1.0).reshape(y.shape)).sum(), (y, updated)

    grads, (y, updated) = jax.jit(jax.grad(loss, has_aux=True))(variables["params"])
    weighted_sum(expected := net(x)).backward()
    assert_same([y, layer.to_torch(updated).state_dict()], [expected, net.state_dict()])
    assert_same({f"{i}.{name}": g for i in grads for name, g in grads[i].items()}, gradients_of(net))


def test_a_linen_call_with_nothing_mutable_changes_no_buffer():
    class Counter(linen.Module):
        @linen.compact
        def __call__(self, x):
            count = self.variable("state", "count", jnp.zeros, ())
            if self.is_mutable_collection("state") and not self.is_initializing():
                count.value += 1
            return x + count.value

    module = fb.FlaxNNModule(fb.default_env(), Counter(), (x := torch.zeros(()),))
    assert [module(x), module(x, mutable=False), module(x)] == [1, 1, 2]
