"""What a compiled call does to its tensors besides computing with them: flags, hooks, attributes and `.grad`."""

import numpy as np
import pytest
import torch
from torch import nn

import flaxbridge as fb
from tests.compare import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:A compiled function")


def reads_an_attribute(net, x):
    return net(x) * getattr(x, "gain", 1.0)


def marks_its_argument(net, x):
    x.mark = True
    return net(x)


def marks_its_result(net, x):
    (y := net(x)).mark = True
    return y


def gives_out_a_leaf(net, x):
    points = x.clone().requires_grad_()
    return net(points), points


def freezes_a_weight(net, x):
    net.bias.requires_grad_(False)
    return net(x)


def tracks_a_used_argument(net, x):
    y = net(x)
    return y * x.requires_grad_()


def hooks_a_weight_once(net, x):
    if not hasattr(net, "is_hooked"):
        net.is_hooked = True
        net.weight.register_hook(lambda gradient: gradient / 2)
    return net(x)


def hooks_a_gradient(net, x):
    net.weight.register_post_accumulate_grad_hook(lambda weight: weight.grad.mul_(2) is None or None)
    return net(x)


def clears_a_gradient(net, x):
    net.weight.grad = None
    return net(x)


def leaves_grad_mode_off(net, x):
    y = net(x)
    torch.set_grad_enabled(False)
    return y


def freezes_for_a_while(net, x):
    net.requires_grad_(False)
    y = net(x)
    net.requires_grad_(True)
    return y * net(2 * x)


def takes_a_force(net, x):
    return torch.autograd.grad(net(x.requires_grad_()).sin().sum(), x, create_graph=True)[0]


REFUSED = [reads_an_attribute, marks_its_argument, marks_its_result, gives_out_a_leaf, freezes_a_weight]
REFUSED += [
    tracks_a_used_argument,
    hooks_a_weight_once,
    hooks_a_gradient,
    clears_a_gradient,
    leaves_grad_mode_off,
]
COMPILED = [freezes_for_a_while, takes_a_force]


class Model(nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.body = nn.Linear(3, 3), body

    def forward(self, x):
        return self.body(self.net, x)


def history(body, route):
    call, found = route(model := Model(body)), []
    for i in range(3):
        x = torch.linspace(0, 1 + i, 3)
        vars(x).update({"gain": 1.0 + i} if i else {})
        with torch.enable_grad():
            results, mode = call(x), torch.is_grad_enabled()
        results = results if isinstance(results, tuple) else (results,)
        results[0].sum().backward()
        tensors = x, *results, *model.parameters()
        gradients = [t.grad.clone() for t in tensors if t.is_leaf and t.grad is not None]
        found.append((mode, results, gradients, [(t.requires_grad, hasattr(t, "mark")) for t in tensors]))
    return found


def fullgraph(model):
    return fb.compile(model, fb.CompileOptions(fullgraph=True))


@pytest.mark.parametrize("route", [fb.compile, lambda model: fb.compile(lambda x: model(x))])
@pytest.mark.parametrize("body", REFUSED + COMPILED)
def test_each_call_is_as_in_torch(body, route):
    assert_same(history(body, route), history(body, lambda model: model))


@pytest.mark.parametrize("body", COMPILED)
def test_these_are_one_program(body):
    assert_same(history(body, fullgraph), history(body, lambda model: model))


@pytest.mark.parametrize("body", REFUSED)
def test_fullgraph_refuses_the_others(body):
    with pytest.raises(fb.StateError):
        history(body, fullgraph)


class Note:
    count = 0


RESULTS = {
    "an object": (lambda x: Note(), lambda note: setattr(note, "count", 5), lambda note: note.count),
    "an array": (lambda x: np.zeros(2), lambda array: array.fill(4), lambda array: array.sum()),
    "a set": (lambda x: set(), lambda members: members.add(1), len),
    "a function": (lambda x: lambda: x * 2, bool, lambda fn: fn().item()),
    "a generator": (lambda x: (x * i for i in range(3)), list, lambda items: sum(items).item()),
}


@pytest.mark.parametrize("name", RESULTS)
def test_each_call_returns_objects_of_its_own(name):
    make, change, read = RESULTS[name]
    fast = fb.compile(lambda x: (x + 1, make(x)))
    change(fast(torch.ones(()))[1])
    assert read(fast(x := torch.tensor(3.0))[1]) == read(make(x))
    assert fb.explain(fast, x).programs == (name == "an object")
