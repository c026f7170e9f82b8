"""A traced tensor stands in for the caller's, and code that could tell them apart still gets torch's result."""

import functools

import jax
import optax
import pytest
import torch
from flax import nnx
from torch import nn

import flaxbridge as fb
from tests.compare import assert_same
from tests.program.test_extensions import COMPILED, TRACED, Net, X

pytestmark = pytest.mark.filterwarnings("error:A compiled function runs as Python")
WINDOW = torch.ones(2)
ON_A_SLICE = {
    "contiguous": lambda x: x.contiguous().add_(1),
    "reshape": lambda x: x.reshape(-1).mul_(2),
    "branch": lambda x: x * (2 if x.is_contiguous() else 3),
    "stft": lambda x: torch.stft(x, 2, 1, window=WINDOW, center=False, return_complex=True).real,
    "returned": lambda x: x.contiguous(),
}


@pytest.mark.parametrize("name", ON_A_SLICE)
@pytest.mark.parametrize("route", COMPILED)
def test_an_argument_with_gaps_or_repeats(route, name):
    def use(run):
        found = []
        for view in (lambda x: x[:, 1:], lambda x: x[:1].expand(3, 5)):
            base = (leaf := torch.arange(10.0).view(2, 5).requires_grad_()) * 1
            (y := run(view(base))).square().sum().backward()
            y.detach().add_(1)
            found += y, base, leaf.grad
        return found

    net = Net(lambda net, x: ON_A_SLICE[name](x))
    assert_same(use(COMPILED[route](net)), use(net))
    assert fb.explain(net, torch.ones(2, 5)[:, 1:]).programs == 1


@pytest.mark.parametrize("offset", [None, 1])
@pytest.mark.parametrize("route", COMPILED)
def test_as_strided_reads_the_memory_around_an_argument(route, offset):
    net, x = Net(lambda net, x: x.as_strided((3,), (1,), offset) * 1), torch.arange(12.0).view(3, 4)[1:, :2]
    assert_same(COMPILED[route](net)(x), net(x))


def by_is(net):
    skipped = [net.fc.weight]
    return lambda net, x: x * sum(all(p is not q for q in skipped) for p in net.parameters())


def by_an_attribute(net):
    net.held = type("Holder", (), {"one": net.fc.weight})()
    return lambda net, x: x * (net.fc.weight is net.held.one)


def by_a_key(net):
    gains = {net.fc.weight: 3}
    return lambda net, x: x * gains.get(net.fc.weight, 1)


def by_its_id(net):
    frozen = [id(net.fc.weight)]
    return lambda net, x: x * (id(net.fc.weight) in frozen)


def by_its_version(net):
    with torch.no_grad():
        net.fc.weight.mul_(2)
    return lambda net, x: x * net.fc.weight._version


@pytest.mark.parametrize("make", [by_is, by_an_attribute, by_a_key, by_its_id, by_its_version])
def test_code_that_recognises_a_weight(make):
    net = Net()
    net.fn = make(net)
    assert_same([COMPILED[mode](net)(X) for mode in ("jax", "export")], [net(X)] * 2)
    for route in TRACED.values():
        with pytest.raises(fb.StateError, match=r"recognises fc\.weight|_version"):
            route(net)(X)


@pytest.mark.parametrize("route", TRACED)
def test_comparing_two_of_the_modules_own_weights_needs_no_python(route):
    net = Net(lambda net, x: net.fc(x) * (net.fc.weight is net.other.weight) * (x is not None))
    net.other = nn.Linear(2, 2, bias=False)
    net.other.weight = net.fc.weight
    assert_same(TRACED[route](net)(X), net(X))


def test_code_that_remembers_its_last_argument():
    def remembering(net, x):
        net.last, net.total = x, net.total + 1 if x is getattr(net, "last", None) or x is net.first else x * 2
        return net.total

    def history(route):
        (net := Net(remembering)).first = None
        run = route(net)
        return [run(x) for x in (X.clone(), X.clone(), X.clone(), X, X, X.clone(), X, X)]

    assert_same(history(fb.compile), history(lambda net: net))


@pytest.mark.parametrize("route", ["jax", "export"])
def test_the_grad_of_a_tensor_that_requires_none(route):
    net, x = Net(lambda net, x: x * (1 if x.grad is None else x.grad)), torch.ones(2)
    (fast := COMPILED[route](net))(x)
    x.grad = torch.full((2,), 3.0)
    assert_same(fast(x), net(x))


@pytest.mark.parametrize("route", COMPILED)
def test_a_sparse_gradient(route):
    table = nn.Embedding(3, 2, sparse=True)
    COMPILED[route](table)(torch.tensor([1])).sum().backward()
    assert table.weight.grad.is_sparse and table.weight.grad.to_dense().sum(1).tolist() == [0, 2, 0]


def test_the_codes_own_except_gets_a_failed_check():
    def factor(matrix):
        try:
            return torch.linalg.cholesky(matrix)
        except RuntimeError:
            return torch.linalg.cholesky(matrix + 3 * torch.eye(2))

    def reraising(matrix):
        try:
            return torch.linalg.cholesky(matrix)
        except RuntimeError as error:
            raise ValueError("singular") from error

    fast = fb.compile(factor)
    for matrix in (torch.eye(2), -torch.eye(2), 2 * torch.eye(2), -2 * torch.eye(2)):
        assert_same(fast(matrix), factor(matrix))
    assert not fb.explain(reraising, torch.eye(2)).breaks


@pytest.mark.parametrize("route", ["jax", "jit"])
def test_a_method_of_tensors_that_is_replaced_later(route, monkeypatch):
    net = Net(lambda net, x: net.fc(x).relu())
    (run := (COMPILED | TRACED)[route](net))(X)
    monkeypatch.setattr(torch.Tensor, "relu", lambda x: x * 2, raising=False)
    assert_same(run(X), net(X))


def gradient_by_jax_call(net):
    params, buffers = (jm := fb.JittableModule(net)).jax_state()
    return jax.jit(jax.grad(lambda params: jm.jax_call(params, buffers, fb.to_jax(X))[0].sum()))(params)[
        "fc.weight"
    ]


def gradient_by_nnx(net):
    return nnx.grad(lambda layer: layer(fb.to_jax(X)).sum())(fb.nn.TorchToNNX(net))["fc"]["weight"][...]


def gradient_by_a_step(net):
    (params, buffers), sgd = (jm := fb.JittableModule(net)).jax_state(), optax.sgd(-1.0)
    step = fb.train.make_train_step(
        functools.partial(jm.functional_call, "forward"), lambda y, _: y.sum(), sgd
    )
    return step(params, buffers, sgd.init(params), X, None)[1]["fc.weight"] - jm.jax_state()[0]["fc.weight"]


def gradient_by_backward(net, route=lambda net: net):
    net.zero_grad()
    route(net)(X).sum().backward()
    return net.fc.weight.grad


BY_JAX = [gradient_by_jax_call, gradient_by_nnx, gradient_by_a_step]
ALIASES = {"itself": lambda w: w, "a view": lambda w: w.T[1:], "detached": lambda w: w.detach()[1]}


@pytest.mark.parametrize("name", ALIASES)
@pytest.mark.parametrize("gradient", BY_JAX)
def test_a_weight_that_the_code_also_keeps_in_a_list(gradient, name):
    net = Net(lambda net, x: (net.kept[0] * x).sin() * (net.fc(x) if name == "detached" else 1))
    net.kept = [ALIASES[name](net.fc.weight)]
    assert_same(gradient(net), gradient_by_backward(net))
    params, _ = (jm := fb.JittableModule(net)).jax_state()
    params["fc.weight"] += 1
    found = jm.jax_call(params, {}, fb.to_jax(X))[0]
    jm.load_jax_state(params)
    assert_same(found, net(X))


@pytest.mark.parametrize("route", ["jit", "step"])
def test_a_written_buffer_that_has_an_alias(route):
    def make(keep):
        net = Net(lambda net, x: (net.count.add_(1), net.fc(x) * net.part)[1])
        net.register_buffer("count", torch.ones(2))
        keep(net, "part", net.count[1:])
        return net

    assert_same(TRACED[route](make(setattr))(X), make(setattr)(X))
    with pytest.raises(fb.StateError, match="count shares its memory with part"):
        TRACED[route](make(nn.Module.register_buffer))(X)


@pytest.mark.parametrize("gradient", BY_JAX)
def test_weights_that_are_tied_only_by_their_memory_do_not_drift_apart(gradient):
    net = Net(lambda net, x: net.fc(x) @ net.back)
    net.back = nn.Parameter(net.fc.weight.T)
    assert_same(TRACED["jit"](net)(X), net(X))
    with pytest.raises(fb.StateError, match="shares its memory with"):
        gradient(net)
    net.back, net.fc.weight = (nn.Parameter(x) for x in torch.randn(2, 4).chunk(2, 1))
    assert_same(gradient(net), gradient_by_backward(net))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_layers_weights_move_to_jax_and_back(env):
    net = torch.jit._script.script(nn.Linear(2, 2))
    with env:
        assert all(isinstance(x, fb.Tensor) for x in net.to("jax").parameters())
        assert all(type(x) is nn.Parameter for x in net.cpu().parameters())


def clamps_an_operand(net, x):
    y = (h := net.fc(x)) * h
    h.data.clamp_(-0.1, 0.1)
    return y


def scales_a_result(net, x):
    (y := net.fc(x).exp()).data.mul_(2)
    return y


def rounds_an_operand(net, x):
    y = (h := net.fc(x)).sin()
    h.data = h.data.round()
    return y


@pytest.mark.parametrize("fn", [clamps_an_operand, scales_a_result, rounds_an_operand])
def test_a_write_through_data_to_what_the_backward_pass_reads(fn):
    assert_same(gradient_by_backward(Net(fn), fb.compile), gradient_by_backward(Net(fn)))
    for gradient in BY_JAX:
        with pytest.raises(fb.StateError, match=r"writes through \.data"):
            gradient(Net(fn))
    assert_same(TRACED["jit"](Net(fn))(X), Net(fn)(X))


@pytest.mark.parametrize("gradient", BY_JAX)
def test_a_write_through_data_before_the_use_is_traced(gradient):
    def straight_through(net, x):
        h = net.fc(x)
        h.data = h.data.sign()
        h.data.mul_(2)
        return h * h

    assert_same(gradient(Net(straight_through)), gradient_by_backward(Net(straight_through)))


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("route", ["jax", "jit", "step"])
def test_an_lru_cache_keeps_nothing_of_a_trace(route, size):
    table = functools.lru_cache(size)(lambda length, device: torch.arange(length, device=device) * 2.0)
    twice = functools.lru_cache(size)(lambda x: x * 2)
    net = Net(lambda net, x: twice(net.fc(x)) + table(2, "cpu"))
    found = (COMPILED | TRACED)[route](net)(X)
    assert type(net(X)) is torch.Tensor
    assert_same(found, net(X))


def test_an_lru_cache_that_freezes_a_weight():
    def history(route):
        first = functools.cache(lambda net: net.fc.weight.detach().clone())
        run = route(net := Net(lambda net, x: x @ first(net)))
        before = run(X)
        nn.init.ones_(net.fc.weight)
        return before, run(X)

    assert_same(history(fb.compile), history(lambda net: net))
    with pytest.raises(fb.StateError, match="in the cache of"):
        history(TRACED["jit"])


def test_set_up_that_adds_a_hook_under_the_users_jit():
    def setting_up(net, x):
        if not hasattr(net, "is_set_up"):
            net.is_set_up, _ = True, net.fc.register_forward_hook(lambda *_: None)
        return (1 - net.fc(x) + 1e-6).abs() + (1 - x + 1e-6)

    assert_same(gradient_by_jax_call(Net(setting_up)), gradient_by_backward(Net(setting_up)))
