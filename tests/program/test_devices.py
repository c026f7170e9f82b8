"""A compiled call's results are on the devices where torch has them."""

import pytest
import torch

import flaxbridge as fb
from tests.compare import assert_same

DEVICES = ["jax", pytest.param("cuda", marks=pytest.mark.gpu)]
MODES = ["jax", "export", "dynamo"]
# Each with whether it is one program.
CASES = {
    "a result": (lambda x: (x * 2).cpu(), False),
    "computed from it": (lambda x: {"logged": x.to("cpu", torch.float64).sum(), "kept": x + 1}, False),
    "there and back": (lambda x: x.cpu().cumsum(0).to(x.device) * x, True),
    "read by Python": (lambda x: x * x.long().cpu().tolist()[0], True),
}


def devices_of(tree):
    return torch.utils._pytree.tree_map(lambda x: x.device, tree)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("mode", MODES)
def test_a_move_to_the_cpu(env, name, device, mode):
    (fn, is_program), x = CASES[name], torch.ones(3, device=device, requires_grad=True)
    fast = fb.compile(fn, fb.CompileOptions(mode=mode))
    for _ in range(2):
        found, expected = fast(x), fn(x)
        assert devices_of(found) == devices_of(expected)
        assert_same(found, expected)
    assert mode != "jax" or (fb.explain(fast, x).python is None) == is_program


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", MODES)
def test_a_hook_collects_on_the_cpu(env, mode, device):
    model, kept = torch.nn.Sequential(torch.nn.Linear(3, 3)).to(device), []
    model[0].register_forward_hook(lambda module, args, out: kept.append(out.detach().cpu()))
    fast = fb.compile(model, fb.CompileOptions(mode=mode))
    for _ in range(3):
        assert_same(fast(torch.randn(2, 3, device=device)), kept[-1])
    assert [(type(x), x.device) for x in kept] == [(torch.Tensor, torch.device("cpu"))] * 3


@pytest.mark.parametrize("device", ["cpu", DEVICES[1]])
def test_the_code_sees_its_tensors_where_they_are(device):
    def fn(x):
        made = torch.ones(3, device=x.device) + torch.arange(3).type(x.type())
        return x * made, x.device, x.is_cuda, x.is_cpu, x.get_device(), x.type(), made.device == x.device

    fast, x = fb.compile(fn), torch.ones(3, device=device)
    found, expected = fast(x), fn(x)
    assert torch.equal(found[0], expected[0]) and found[1:] == expected[1:]
    assert fb.explain(fast, x).python is None


MADE_ON_THE_CPU = {
    "factories": lambda x: (torch.arange(3), torch.tensor([1.0, 2.0]) * 2, torch.zeros(2, 3).T, x * 2),
    "a placeholder": lambda x: (x.sum() + torch.tensor(1.0), torch.tensor(0.0), torch.ones(2).cpu()),
    "moved": lambda x: (y := torch.arange(3), y.to(x.device), y.to(x), y.type_as(x), y.to(x.device).sum()),
    "asked": lambda x: (y := torch.ones(3), y.to(x.device) if y.device != x.device else y, y.new_tensor([1])),
    "an index": lambda x: (x[torch.tensor([0, 2])], x.new_tensor([1]), torch.tensor(1, device=x.device)),
    "written": lambda x: (torch.zeros(3).copy_(x.detach()), torch.ones_like(x).mul_(torch.tensor(2))),
    "drawn": lambda x: (
        torch.rand(3) * 0,
        torch.as_tensor(torch.ones(2)),
        torch.ones(2).to("cpu", torch.int8),
    ),
}


@pytest.mark.parametrize("device", ["cpu", DEVICES[1]])
@pytest.mark.parametrize("name", MADE_ON_THE_CPU)
def test_what_a_factory_makes_is_on_the_cpu(name, device):
    fn, x = MADE_ON_THE_CPU[name], torch.ones(3, device=device, requires_grad=True)
    fast = fb.compile(fn, fb.CompileOptions(fullgraph=True))
    for _ in range(2):
        found, expected = fast(x), fn(x)
        assert devices_of(found) == devices_of(expected)
        assert_same(found, expected)
        found[0].detach().add_(1)


def test_fullgraph_refuses_a_result_on_another_device(env):
    with pytest.raises(fb.StateError, match="moves a tensor to cpu"):
        fb.compile(CASES["a result"][0], fb.CompileOptions(fullgraph=True))(torch.ones(3, device="jax"))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_code_that_moves_its_input_to_the_gpu(mode):
    class Model(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.to(self.weight.device))

    def to_gpu(x):
        return x.cuda() * 2

    model, x, options = Model(3, 2).cuda(), torch.randn(2, 3), fb.CompileOptions(mode=mode)
    for fn in (model, to_gpu):
        fast = fb.compile(fn, options)
        for _ in range(2):
            torch.testing.assert_close(fast(x), fn(x))
    with pytest.raises(RuntimeError, match="device"):
        fb.compile(torch.nn.Linear(3, 2).cuda(), options)(x)
