"""The children and methods of a `FlaxNNModule`, against the same network in torch and against plain Flax."""

import contextlib
import copy
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import pytest
import torch
from flax import linen, nnx
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.flop_counter import FlopCounterMode
from torch.utils.module_tracker import ModuleTracker

import flaxbridge as fb
from tests.compare import assert_same
from tests.nn.models import ENV, LinenStack, NnxNet, NnxStack, torch_gradients, twins, wrapped

pytestmark = pytest.mark.usefixtures("full_precision")
KINDS = ["nnx", pytest.param("linen", marks=pytest.mark.slow)]


def assert_alike(module, native, x, call=lambda m, x: m(x)):
    found = []
    for model in (module, native):
        model.zero_grad()
        (y := call(model, given := x.clone().requires_grad_())).square().sum().backward()
        found.append([y, given.grad, torch_gradients(model)])
    assert_same(*found)


@pytest.mark.parametrize("kind", KINDS)
def test_a_child_is_called_as_in_torch(kind):
    module, native = twins(kind)
    assert_alike(module, native, torch.randn(5, 4), lambda m, x: m.blocks[-1](x))
    assert_alike(module, native, torch.randn(5, 3), lambda m, x: m.encode(x))
    assert (len(module.blocks), module.width, module.head.use_bias) == (2, 4, True)


@pytest.mark.parametrize("kind", KINDS)
def test_hooks_see_and_change_what_torchs_do(kind):
    (module, native), seen = twins(kind), {}
    for model in (module, native):
        log = seen[model] = []

        def keep(layer, args, y, log=log):
            y.retain_grad()
            log += [args[0], y]

        model.blocks[0].register_forward_hook(keep)
        model.blocks[0].up.register_forward_pre_hook(lambda _, args: args[0] * 2)
        model.head.register_full_backward_hook(lambda _, given, taken, log=log: log.extend(given))
    for x in torch.randn(2, 5, 3):
        assert_alike(module, native, x)
    assert_same(*([log, log[1].grad] for log in seen.values()))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_a_hook_may_change_a_shape_and_be_removed(kind):
    (module, native), x, columns = twins(kind), torch.randn(5, 3), [1]
    handles = [
        m.blocks[1].register_forward_hook(lambda _, args, y: y[:, : columns[0]]) for m in (module, native)
    ]
    for columns[0] in (1, 1, 4, 1):
        assert_alike(module, native, x)
    for handle in handles:
        handle.remove()
    assert_alike(module, native, x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "dtype", "rate"), [("linen", torch.float32, 0.5), ("nnx", torch.float64, 0.0)]
)
def test_hooks_on_every_child_change_nothing(kind, dtype, rate):
    """Dropout, statistics, and the gradient of a gradient."""
    module, x, called = wrapped(kind, rate).to(dtype), torch.randn(8, 3, dtype=dtype, requires_grad=True), []
    plain, found = copy.deepcopy(module), []
    for layer in module.modules():
        layer.register_forward_hook(lambda layer, *_: called.append(layer))
    for model in (module, plain):
        torch.manual_seed(1)
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        found.append([slope, model.state_dict(), [p.grad for p in model.parameters()]])
    assert_same(*found, rtol=1e-3, atol=1e-4)
    assert len(called) == len(set(called)) == 5


class Adapter(nn.Module):
    def __init__(self, base, extra):
        super().__init__()
        self.base, self.extra = base, extra

    def forward(self, x):
        return self.base(x) + self.extra(x)


@pytest.mark.parametrize("kind", KINDS)
def test_a_child_is_replaced_as_in_torch(kind):
    (module, native), head, x = twins(kind), nn.Linear(4, 7), torch.randn(5, 3)
    module.head, native.head = head, copy.deepcopy(head)
    assert_alike(module, native, x)
    assert {"head.weight", "head.bias"} == {name for name in module.state_dict() if "head" in name}
    with pytest.raises(fb.StateError, match=r"needs head\.bias.*replaced"):
        module.to_flax()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nnx", "linen"])
@pytest.mark.parametrize(
    "run",
    [lambda m: m, fb.compile, lambda m: pickle.loads(pickle.dumps(m))],
    ids=["plain", "compiled", "pickled"],
)
def test_replacements_of_other_widths_and_around_the_old_child(kind, run):
    (module, native), x = twins(kind), torch.randn(5, 3)
    new = nn.Linear(4, 9), nn.Linear(9, 4), nn.Linear(4, 6)
    for model in (module, native):
        model.blocks[0].up, model.blocks[0].down, extra = copy.deepcopy(new)
        model.blocks[1].up = Adapter(model.blocks[1].up, extra)
    module = run(module)
    for _ in range(2):
        assert_alike(module, native, x)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_a_child_has_its_statistics_and_mode(kind):
    module, norm, x = wrapped(kind), nn.BatchNorm1d(4, momentum=0.5), torch.randn(8, 4)
    child = module.norm if kind == "nnx" else module.BatchNorm_0
    assert_same([child(x), next(module.buffers())], [norm(x), norm.running_mean])
    norm.running_var.copy_(list(module.buffers())[1])
    assert_same(child.eval()(x), norm.eval()(x))


@pytest.mark.slow
def test_a_replaced_norm_and_dropout_get_no_flax_arguments():
    module, x = wrapped("linen"), torch.randn(8, 3)
    module.BatchNorm_0, before = nn.Identity(), copy.deepcopy(list(module.buffers()))
    assert_same([module(x), list(module.buffers())], [module.Dense_1(module.Dense_0(x).tanh()), before])
    module = wrapped("nnx", 1.0)
    module.dropout = nn.Identity()
    assert_same(module(x), wrapped("nnx")(x))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_a_child_outlives_its_wrapper_which_needs_no_collection(kind):
    (module, native), x = twins(kind), torch.randn(5, 4)
    block, gone = module.blocks[0], weakref.ref(module.head.kernel)
    copies = copy.deepcopy(block), pickle.loads(pickle.dumps(block))
    gc.disable()
    try:
        del module
        assert gone() is None
    finally:
        gc.enable()
    assert_same([layer(x) for layer in (block, *copies)], [native.blocks[0](x)] * 3)


class Scanned(linen.Module):
    @linen.compact
    def __call__(self, x):
        scan = linen.scan(
            lambda layer, x, _: (layer(x), None),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=2,
        )
        return scan(linen.Dense(3, name="layer"), x, None)[0]


@pytest.mark.parametrize(
    ("kind", "run"),
    [
        ("nnx", lambda m: m),
        ("linen", lambda m: m),
        ("nnx", fb.compile),
        ("nnx", lambda m: torch.compiler.reset() or torch.compile(m.forward, backend="aot_eager")),
    ],
    ids=["nnx", "linen", "fb.compile", "torch.compile"],
)
@pytest.mark.sampled
def test_global_hooks_see_and_change_the_children(kind, run):
    (module, native), x, seen = twins(kind), torch.randn(5, 3), {}
    calls, own = (
        {module: run(module), native: native},
        {*module.modules(), *native.modules()} - {module, native},
    )

    def halve(layer, args, y):
        if layer in own:
            seen.setdefault(isinstance(layer, type(module.head)), []).append(y.detach())
            return y / 2

    for hooks in (False, True, False):
        with register_module_forward_hook(halve) if hooks else contextlib.nullcontext():
            assert_alike(module, native, x, lambda m, x: calls[m](x))
    assert len(seen[True]) == 8
    assert_same(seen[True], seen[False])


@pytest.mark.slow
def test_a_global_hook_runs_once_for_a_linen_layer_with_statistics():
    module, seen = wrapped("linen"), []
    with register_module_forward_hook(lambda layer, *_: seen.append(layer)):
        module(torch.randn(4, 3))
    assert seen == [module.Dense_0, module.BatchNorm_0, module.Dense_1, module]


def test_a_hooked_child_still_updates_its_arguments():
    class Noting(nnx.Module):
        def __call__(self, x, losses, *, cache):
            losses.append(x.sum())
            cache["last"] = cache["last"] + x
            return x

    class Parent(nnx.Module):
        def __init__(self):
            self.inner = Noting()

        def __call__(self, x):
            losses, cache = [], {"last": x}
            return self.inner(x, losses, cache=cache) + sum(losses) + cache["last"]

    module, x = fb.FlaxNNModule(ENV, Parent()), torch.randn(3)
    module.inner.register_forward_hook(lambda *_: None)
    assert_same(module(x), Parent()(ENV.t2j_copy(x)))


class Transformed(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(2, name="head")(Scanned()(linen.remat(linen.Dense)(3, name="first")(x)))


@pytest.mark.slow
def test_global_hooks_on_a_model_with_scan_and_remat():
    x = torch.randn(4, 3)
    plain = copy.deepcopy(module := fb.FlaxNNModule(ENV, Transformed(), (x,)))
    plain(x).sum().backward()
    with FlopCounterMode(display=False), ModuleTracker():
        module(x).sum().backward()
    assert_same(*([p.grad for p in model.parameters()] for model in (module, plain)))
    for register in (register_module_forward_hook, nn.modules.module.register_module_full_backward_hook):
        with register(lambda *_: None), pytest.raises(NotImplementedError, match="can't run for first"):
            module(x)


class Tied(nnx.Module):
    def __init__(self):
        self.embed, self.act = nnx.Embed(5, 3, rngs=nnx.Rngs(0)), nnx.relu

    def __call__(self, ids):
        return self.embed.attend(self.act(self.embed(ids)))


@pytest.mark.slow
def test_what_torch_cannot_take_over_is_refused():
    module = fb.FlaxNNModule(ENV, Scanned(), (x := torch.ones(3),))
    module.layer.register_forward_hook(print)
    with pytest.raises(NotImplementedError, match="layer has a hook, but it runs under"):
        module(x)
    module, ids, seen = fb.FlaxNNModule(ENV, Tied()), torch.tensor([1, 4]), []
    module.embed.register_forward_pre_hook(lambda _, args: seen.extend(args))
    assert_same([module(ids), seen], [Tied()(ENV.t2j_copy(ids)), [ids]])
    with pytest.raises(TypeError, match="its own act"):
        module.act = nn.GELU()
    module.embed = nn.Embedding(5, 3)
    with pytest.raises(fb.StateError, match=r"needs embed\.embedding"):
        module(ids)
    module = fb.FlaxNNModule(ENV, nnx.Sequential(*[nnx.Linear(3, 3, rngs=nnx.Rngs(0))] * 2))
    module.layers[0] = nn.Identity()
    with pytest.raises(NotImplementedError, match="another name"):
        module(x)
    with pytest.raises(KeyError, match="no layer at 1"):
        list(fb.FlaxNNModule(ENV, nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), nnx.relu)).layers)
    module = fb.FlaxNNModule(ENV, NnxNet())
    del module.norm
    with pytest.raises(TypeError, match="norm was removed"):
        module(torch.ones(2, 3))


def attention():
    return nnx.MultiHeadAttention(2, 4, decode=True, rngs=nnx.Rngs(0))


def test_init_cache_creates_buffers():
    native, x = attention(), torch.randn(2, 3, 4)
    module, array = fb.FlaxNNModule(ENV, attention()), ENV.t2j_copy(x)
    assert module.init_cache(x.shape) is native.init_cache(x.shape)
    for i in range(2):
        assert_same(module(x[:, i : i + 1]), native(array[:, i : i + 1]))
    assert_same(module.cached_key, native.cached_key[...])


@pytest.mark.slow
def test_a_childs_cache_is_made_again_and_survives_a_change_to_the_nnx_module():
    native, kept = (nnx.Sequential(attention(), nnx.Dropout(0.0, rngs=nnx.Rngs(0))) for _ in range(2))
    module = fb.FlaxNNModule(ENV, kept)
    for batch in (2, 2, 1):
        array = ENV.t2j_copy(x := torch.randn(batch, 3, 4))
        module.layers[0].init_cache(x.shape), native.layers[0].init_cache(x.shape)
        for i in range(3):
            kept.layers[1].broadcast_dims = (i,)
            assert_same(module(x[:, i : i + 1]), native(array[:, i : i + 1]))
    assert kept.layers[0].cached_key is None
    assert pickle.loads(pickle.dumps(module)).to_flax().layers[0].cache_index[...] == 3
    with pytest.raises(fb.StateError, match="creates variables"):
        jax.jit(fb.interop.jax_view(lambda: module.layers[0].init_cache((5, 3, 4))))()


@pytest.mark.slow
def test_linen_layers_are_found_without_a_sample():
    (first, native), x = twins("linen"), torch.randn(5, 3)
    module = fb.FlaxNNModule(ENV, LinenStack(), variables=first.to_flax())
    assert_same([module.stem(x), module.blocks[0](h := native.stem(x))], [h, native.blocks[0](h)])
    assert module.head.features == 2 and "(head): Dense()" in str(module)
    with pytest.raises(TypeError, match="only in a call"):
        module.blocks[1].up(h)
    assert_same(module.blocks[0].up(h), native.blocks[0].up(h))


class Remembering(linen.Module):
    @linen.compact
    def init_cache(self, size):
        self.variable("cache", "total", jnp.zeros, size).value = jnp.zeros(size)

    def __call__(self, x):
        self.put_variable("cache", "total", total := self.get_variable("cache", "total") + x)
        return total


@pytest.mark.slow
def test_a_linen_method_creates_a_collection():
    module = fb.FlaxNNModule(ENV, Remembering(), variables={})
    for size in (2, 3):
        module.init_cache(size)
        assert [module(torch.ones(size)).tolist() for _ in range(2)] == [[1] * size, [2] * size]
    assert list(module.state_dict()) == ["cache.total"]


def test_properties_are_read_with_todays_weights():
    class Properties:
        classes = property(lambda self: self.head.out_features)
        total = property(lambda self: self.head.bias[...].sum())

    class Net(Properties, NnxStack):
        pass

    class Wide(linen.Dense):
        width = property(lambda self: 2 * self.features)

    module = fb.FlaxNNModule(ENV, Net(nnx.Rngs(0)))
    nn.init.ones_(module.head.bias)
    assert (module.classes, module.total) == (2, 2)
    assert fb.FlaxNNModule(ENV, Wide(3), (torch.ones(1),)).width == 6
