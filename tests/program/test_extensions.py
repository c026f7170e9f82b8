"""Torch's ways to change what an operator does: modes, tensor subclasses, and hooks on its graph."""

import copy
import functools

import jax
import optax
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import flaxbridge as fb
from tests.compare import assert_same

X = torch.ones(1, 2)


class Net(nn.Module):
    def __init__(self, fn=lambda net, x: net.fc(x).tanh(), weight=nn.Parameter):
        super().__init__()
        self.fn, self.fc = fn, nn.Linear(2, 2, bias=False)
        self.fc.weight = weight(torch.tensor([[0.3, 0.1], [-0.2, 0.9]]))

    def forward(self, x):
        return self.fn(self, x)


def compiled(net, **options):
    torch.compiler.reset()
    return fb.compile(net, fb.CompileOptions(**options))


def on_jax(net):
    def run(x):
        with fb.default_env():
            return net.to("jax")(x.to("jax"))

    return run


def under_jit(net):
    jm = fb.JittableModule(net)
    call = jax.jit(lambda state, x: jm.jax_call(*state, x)[0])
    return lambda x: call(jm.jax_state(), fb.to_jax(x))


def in_a_step(net):
    jm, sgd = fb.JittableModule(net), optax.sgd(0.0)
    step = fb.train.make_train_step(
        functools.partial(jm.functional_call, "forward"), lambda y, _: (y.sum(), y), sgd
    )
    return lambda x: step(jm.params, jm.buffers, sgd.init(fb.to_jax(jm.params)), x, None)[0][1]


COMPILED = {mode: functools.partial(compiled, mode=mode) for mode in ("jax", "export", "dynamo")}
TRACED = {"fullgraph": functools.partial(compiled, fullgraph=True), "jit": under_jit, "step": in_a_step}
ROUTES = COMPILED | TRACED | {"eager": on_jax}


class ScalesFunctions(TorchFunctionMode):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * self.factor if func is nn.functional.linear else result


class ScalesOperators(TorchDispatchMode):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * self.factor if func is torch.ops.aten.tanh.default else result


@pytest.mark.parametrize("mode", [ScalesFunctions, ScalesOperators])
@pytest.mark.parametrize("route", ROUTES)
def test_a_mode_around_the_call_applies_once_and_only_there(route, mode):
    def history(run):
        found = []
        for factor in (2, 3):
            with mode(factor):
                found.append(run(X))
            found.append(run(X))
        return found

    assert_same(history(ROUTES[route](Net())), history(Net()))


@pytest.mark.parametrize("route", ["jax", "export", "jit"])
def test_a_mode_inside_the_call(route):
    def scaled(net, x):
        with ScalesOperators(2):
            return net.fc(x).tanh()

    assert_same(ROUTES[route](Net(scaled))(X), Net(scaled)(X))


def test_the_flop_counter_counts_a_compiled_call():
    def count(run):
        run(X)
        with FlopCounterMode(display=False) as counter:
            run(X).sum().backward()
        return counter.get_total_flops()

    assert count(compiled(Net())) == count(Net()) > 0


def test_the_flop_counter_allows_torch_code_inside_flax():
    module = fb.FlaxNNModule(fb.default_env(), fb.nn.TorchToNNX(Net()))
    with FlopCounterMode(display=False):
        module(X).sum().backward()
    (net := Net())(X).sum().backward()
    assert_same(module.fc.weight.grad, net.fc.weight.grad)


class Marked(torch.Tensor):
    pass


class Doubling(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            return result * 2 if func is nn.functional.linear else result


class Scaled(nn.Parameter):
    gain = 3


@pytest.mark.parametrize("route", ["jax", "export"])
def test_a_compiled_call_asks_a_subclass(route):
    (fast := ROUTES[route](Net()))(X)
    assert type(fast(X.as_subclass(Marked))) is Marked
    assert_same(ROUTES[route](Net(weight=Doubling))(X), Net(weight=Doubling)(X))


@pytest.mark.parametrize("route", [*TRACED, "eager"])
def test_a_subclass_that_cannot_be_asked_is_refused(route):
    with pytest.raises(TypeError, match="Doubling is a subclass"):
        ROUTES[route](Net(weight=Doubling))(X)
    if route != "jit":  # A crossing takes only the values.
        with pytest.raises(TypeError, match="Marked is a subclass"):
            ROUTES[route](Net())(X.as_subclass(Marked))


@pytest.mark.parametrize("route", ROUTES)
def test_a_weight_keeps_its_class_and_its_attributes(route):
    def asking(net, x):
        weight = net.fc.weight
        return net.fc(x) * getattr(weight, "gain", 1) * getattr(weight, "own", 1) + isinstance(weight, Scaled)

    nets = Net(asking, Scaled), Net(asking, Scaled)
    run = ROUTES[route](nets[0])
    for value in (2, 5):
        nets[0].fc.weight.own = nets[1].fc.weight.own = value
        assert_same(run(X), nets[1](X))


def test_a_weights_class_survives_the_way_to_jax_and_back(env):
    weight = (net := Net(weight=Scaled)).fc.weight
    with env:
        net.to("jax")(X.to("jax")).sum().backward()
        assert isinstance(copy.deepcopy(net).fc.weight, Scaled) and isinstance(weight.grad, fb.Tensor)
        assert net.cpu().fc.weight is weight and type(weight) is Scaled


@pytest.mark.parametrize("route", ["jax", "eager", "jit"])
def test_an_object_with_its_own_torch_function_gets_the_call(route):
    class Twice:
        def __init__(self, tensor):
            self.tensor = tensor

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func(*(x.tensor * 2 if isinstance(x, cls) else x for x in args))

    net = Net(lambda net, x: torch.add(net.fc(x), Twice(x)))
    assert_same(net(X), ROUTES[route](net)(X))


@pytest.mark.parametrize("route", COMPILED | TRACED)
def test_a_comparison_of_types_takes_torchs_branch(route):
    def comparing(net, x):
        y = net.fc(x) * (2 if type(x) is torch.Tensor else 1)
        y = y + (type(net.fc.weight) in (nn.Parameter,)) + (type([x]) is torch.Tensor)
        assert isinstance(y, torch.Tensor) and y.ndim == 2, net.__class__.__name__
        return y * (isinstance(list, type) and torch.Tensor is not list)

    assert_same(ROUTES[route](Net(comparing))(X), Net(comparing)(X))
    assert "type" not in globals()


def test_a_comparison_with_our_class_and_one_of_the_attribute():
    assert under_jit(Net(lambda net, x: x.sum() * (type(x) is fb.Tensor)))(X) == 2
    net = Net(lambda net, x: x.sum() * (x.__class__ is torch.Tensor))
    assert compiled(net)(X) == 2
    with pytest.raises(fb.StateError, match="Use isinstance"):
        under_jit(net)(X)


def rounds_what_is_saved(net, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.round(), lambda t: t):
        return net.fc(x).square()


def hooks_a_node(net, x):
    node = (y := net.fc(x).sin()).grad_fn
    node.register_hook(lambda inputs, _: (inputs[0] * 2,))
    return y


def hooks_a_node_before_it_runs(net, x):
    (y := net.fc(x).sin()).grad_fn.register_prehook(lambda outputs: (outputs[0] * 2,))
    return y


@pytest.mark.parametrize("fn", [rounds_what_is_saved, hooks_a_node, hooks_a_node_before_it_runs])
def test_hooks_on_torchs_graph_run_or_are_refused(fn):
    def gradient(route):
        route(net := Net(fn))(X).sum().backward()
        return net.fc.weight.grad

    assert_same([gradient(COMPILED[mode]) for mode in ("jax", "export")], [gradient(lambda net: net)] * 2)
    for route in TRACED.values():
        with pytest.raises(fb.StateError, match=r"saved_tensors_hooks|grad_fn"):
            route(Net(fn))(X)


def test_a_custom_backward_that_gives_none():
    class Stop(torch.autograd.Function):
        forward, backward = staticmethod(lambda ctx, x: x * 2), staticmethod(lambda ctx, gradient: None)

    net, x = Net(lambda net, x: Stop.apply(net.fc(x)) + x), X.clone().requires_grad_()
    compiled(net, fullgraph=True)(x).sum().backward()
    assert net.fc.weight.grad is None and x.grad.tolist() == [[1, 1]]
    assert compiled(Net(lambda net, x: Stop.apply(net.fc(x))))(X).requires_grad


def test_looking_at_grad_fn_keeps_the_program():
    def looking(net, x):
        if (y := net.fc(x)).grad_fn is not None:
            y.register_hook(lambda gradient: gradient * 2)
        return y

    assert fb.explain(Net(looking), X).programs == 1


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_encoders_fast_path_is_followed(monkeypatch):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval()
    fast, x, padding = compiled(encoder), torch.randn(1, 2, 4), torch.tensor([[False, True]])
    for enabled in (True, False):
        monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", enabled)
        with torch.no_grad():
            assert_same(fast(x, src_key_padding_mask=padding), encoder(x, src_key_padding_mask=padding))
