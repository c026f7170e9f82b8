"""A traced tensor stands in for the caller's, and code that could tell them apart still gets torch's result."""

import pytest
import torch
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
