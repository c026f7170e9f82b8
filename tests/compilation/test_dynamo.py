"""`torch.compile(backend="flaxbridge")`, and what Python sees of a graph's results after a break."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import flaxbridge as fb
from flaxbridge.compilation import dynamo
from tests.compare import assert_same, gradients_of


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that ran on JAX."""
    torch.compiler.reset()
    found, run = [], dynamo._Graph.run
    monkeypatch.setattr(dynamo._Graph, "run", lambda self, *inputs: found.append(self) or run(self, *inputs))
    return found


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.left, self.right = (nn.Linear(3, 3) for _ in range(3))

    def forward(self, x):
        h = checkpoint(self.stem, x, use_reentrant=False).tanh()
        h = self.left(h) if x.sum() > 0 else self.right(h).cos()
        return h[h > h.mean()].square().sum()


def test_a_model_that_branches_on_its_data_trains(graphs):
    model = Router()
    twin = copy.deepcopy(model)
    fast = torch.compile(twin, backend="flaxbridge")
    for x in (torch.rand(4, 3), -torch.rand(4, 3), torch.rand(5, 3)):
        losses = []
        for module in (model, fast):
            module.zero_grad()
            losses.append(module(x))
            losses[-1].backward()
        assert_same((losses[1], gradients_of(twin)), (losses[0], gradients_of(model)))
    assert len(set(graphs)) >= 3


@torch.compiler.disable
def triple(x):
    x.mul_(3)


def views_of_an_input(x):
    x.add_(1)
    first = x.t()[0]
    y = x * 2
    triple(first)
    return first + 1, y, x.clone()


def views_of_a_result(x):
    y = (x.t() * 2).add_(1)
    flat, row = y.t().view(-1), y[1]
    triple(row)
    return flat * 1, y.t().view(-1), y.stride()


def no_inputs_and_a_lasting_grad_mode(x):
    counts = torch.arange(3.0) + 1
    torch.set_grad_enabled(False)
    torch._dynamo.graph_break()
    result = x * counts
    torch.set_grad_enabled(True)
    return result * x, result.requires_grad, type(counts)


@pytest.mark.parametrize("fn", [views_of_an_input, views_of_a_result, no_inputs_and_a_lasting_grad_mode])
def test_state_crosses_a_graph_break(fn, graphs):
    def run(f):
        leaf = torch.arange(6.0).view(2, 3).requires_grad_()
        results = f(x := leaf * 1)
        return results, x, results[0].requires_grad and torch.autograd.grad(results[0].sum(), leaf)

    assert_same(run(torch.compile(fn, backend="flaxbridge")), run(fn))
    assert len(graphs) == 2


def test_a_whole_training_step_around_a_module_that_is_compiled_already(graphs):
    def train(compile_step, compile_layer):
        torch.manual_seed(0)
        model, x = nn.Sequential(compile_layer(nn.Linear(3, 3)), nn.Linear(3, 3)), torch.randn(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @compile_step
        def step(x):
            loss = (model(x) - x).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        return torch.tensor([step(x), step(x)]), model.state_dict()

    assert_same(train(torch.compile(backend="flaxbridge"), fb.compile), train(lambda f: f, lambda m: m))
    assert graphs
