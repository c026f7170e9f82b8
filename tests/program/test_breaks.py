"""Code that needs its tensors' values in Python, against plain torch."""

import copy
import inspect
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import flaxbridge as fb
from tests.programs_run import programs_run

DEVICES = ["cpu", "jax", pytest.param("cuda", marks=pytest.mark.gpu)]


def branch(h):
    if h.sum() > 0:
        return h.sin()
    return h.cos() * 2


def item(h):
    return h / h.abs().max().item()


def as_list(h):
    return torch.stack([h[:, i] for i in h.argmax(1).tolist()])


def masked(h):
    return h[h > 0].cumsum(0)


def nonzero(h):
    return h[(h[:, 0] > 0).nonzero()[:, 0]]


def experts(h):
    chosen, out = h.argmax(1), torch.zeros_like(h)
    for i in chosen.unique().tolist():
        (rows,) = torch.where(chosen == i)
        out.index_add_(0, rows, h[rows] * (i + 1))
    return out


def until_small(h):
    while h.norm() > 1:
        h = h / 2
    return h


def through_numpy(h):
    return h * float(h.detach().cpu().numpy().max())


def in_a_checkpoint(h):
    return checkpoint(lambda h: branch(h * 3 - 1), h, use_reentrant=False)


def caught(h):
    try:
        return h * (1 + h[0, 0].item())
    except Exception:  # noqa: BLE001
        return h


def in_a_message(h):
    return h * len(f"{h.argmax()}" * int(f"{h.argmax()}"))


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.norm, self.linear, self.middle = nn.BatchNorm1d(4), nn.Linear(4, 4), middle

    def forward(self, x):
        return self.middle(self.linear(self.norm(x) + x))


def inputs(count):
    return [torch.randn(5, 4) + (-1) ** (i // 2) * 3 * torch.arange(4.0) for i in range(count)]


def step(model, x):
    x = x.clone().requires_grad_()
    model.zero_grad()
    (out := model(x)).square().sum().backward()
    found = [out, x.grad, *(p.grad for p in model.parameters()), *model.buffers()]
    return [t.detach().cpu().clone() for t in found]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "middle",
    [branch, item, as_list, masked, nonzero, experts, until_small, through_numpy, in_a_checkpoint, caught],
)
@pytest.mark.sampled(cases=6)
def test_values_gradients_and_buffers_follow_torch(middle, device):
    model, batches = Net(middle).double(), [x.double() for x in inputs(3)]
    with fb.default_env():
        fast = fb.compile(copy.deepcopy(model).to(device))
        for x in batches * 2:
            torch.testing.assert_close(step(fast, x.to(device)), step(model, x))


def test_a_value_in_a_string_is_the_real_one():
    fast = fb.compile(in_a_message)
    for x in inputs(3):
        torch.testing.assert_close(fast(x), in_a_message(x))


@pytest.mark.parametrize("mode", ["export", "dynamo"])
@pytest.mark.parametrize("middle", [branch, experts])
@pytest.mark.sampled
def test_the_other_modes_take_breaks(middle, mode):
    model = Net(middle)
    fast = fb.compile(copy.deepcopy(model), fb.CompileOptions(mode=mode))
    for x in inputs(3):
        torch.testing.assert_close(step(fast, x), step(model, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("fn", [branch, in_a_checkpoint])
def test_each_path_is_one_program_that_is_kept(fn):
    fast, x = fb.compile(fn), torch.ones(3, requires_grad=True)
    with programs_run() as run:
        for sign in (1, -1, -1, 1, 1, -1):
            torch.testing.assert_close(fast(sign * x), fn(sign * x))
    assert len(run) == 6 and len(set(run)) == 2


def test_a_miss_writes_once_and_repeats_effects_once():
    seen = []

    def fn(x, count):
        count += 1
        seen.append(x + 1)
        return branch(x)

    fast, count = fb.compile(fn), torch.zeros(())
    for sign in (1, -1, 1, -1):
        fast(sign * torch.ones(3), count)
    assert count == 4 and [x[0].item() for x in seen] == [2, 0, 2, 0]


def test_a_donated_argument_outlives_a_miss(env):
    fast = fb.interop.jax_jit(branch, {"donate_argnums": 0})
    for sign in (1.0, -1.0, 1.0):
        torch.testing.assert_close(
            fast(torch.full((3,), sign).to("jax")).cpu(), branch(torch.full((3,), sign))
        )


def test_a_random_branch_keeps_its_odds():
    fast, x = fb.compile(lambda x: x + 1 if torch.rand(()) < 0.9 else x), torch.zeros(())
    with programs_run() as run:
        taken = sum(fast(x).item() for _ in range(1000))
    assert 865 < taken < 935 and len(run) == 1000


def test_a_random_branch_that_needs_python_keeps_its_odds(capsys):
    def fn(x):
        if torch.rand(()) < 0.1:
            print("rare")
        return x

    fast = fb.compile(fn)
    for _ in range(1000):
        fast(torch.zeros(()))
    assert 65 < capsys.readouterr().out.count("rare") < 135


def test_many_reads_that_never_change_stay_one_program():
    def layer_drop(x):
        for _ in range(24):
            x = x if torch.rand(()) < 0.0 else x.sin()
        return x

    fast, x = fb.compile(layer_drop), torch.ones(3)
    with programs_run() as run:
        torch.testing.assert_close([fast(x), fast(x)], [layer_drop(x)] * 2)
    assert len(run) == 2 and len(set(run)) == 1


def test_an_error_on_one_path_is_raised_on_that_path_alone():
    def fn(x):
        if (count := int((x < 0).sum())) > 0:
            x = x.reshape(count + 7)
        return x * 2

    fast, x = fb.compile(fn), torch.ones(3)
    for _ in range(3):
        with pytest.raises(RuntimeError, match=r"shape '\[10\]' is invalid"):
            fast(-x)
    with programs_run() as run:
        torch.testing.assert_close(fast(x), 2 * x)
    assert len(run) == 1


def test_a_check_behind_a_wrong_guess_is_not_raised():
    fast = fb.compile(lambda x, i: x[i] if i.max() < 3 else x)
    x = torch.arange(3.0)
    assert fast(x, torch.tensor([1])).tolist() == [1]
    assert fast(x, torch.tensor([7])).tolist() == [0, 1, 2]
    with pytest.raises(IndexError):
        fast(x, torch.tensor([-7]))


class Logging(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = (nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))

    def forward(self, x):
        h = self.body(x)
        self.scale = h.abs().max().item()
        if self.scale > 0.5 and (h > 0).any():
            h = h / self.scale
        return self.head(h)[x[:, 0] != 0]


def test_around_a_value_that_keeps_changing_the_children_are_compiled():
    model = Logging()
    fast = fb.compile(copy.deepcopy(model))
    with programs_run() as run:
        for x in inputs(6):
            torch.testing.assert_close(step(fast, x), step(model, x))
            assert fast.scale == pytest.approx(model.scale)
    assert len(run) >= 11 and len(set(run)) <= 3

    report, first = fb.explain(fast, x), inspect.getsourcelines(Logging.forward)[1]
    assert [(file, line - first) for file, line, _ in report.breaks] == [(__file__, n) for n in (2, 3, 5)]
    assert report.programs == 2 and f"{__file__}:{first + 2}" in report.python


def test_the_modules_that_a_function_calls_are_compiled_around_its_break():
    model = nn.Sequential(nn.Linear(4, 2**15), nn.Tanh())
    fast = fb.compile(lambda x: item(model(x)))
    with programs_run() as run:
        for x in inputs(5):
            torch.testing.assert_close(fast(x), item(model(x)))
    assert run[-1] is run[-2]


def test_explain_lists_each_break_and_leaves_no_mark():
    model, x = Net(lambda h: nonzero(branch(F.dropout(h)))), torch.randn(5, 4)
    state = torch.get_rng_state()
    report = fb.explain(model, x)
    lines = [inspect.getsourcelines(fn)[1] + 1 for fn in (branch, nonzero)]
    assert [(file, line) for file, line, _ in report.breaks] == [(__file__, line) for line in lines]
    assert "if h.sum() > 0" in str(report) and report.programs == 1 and report.python is None
    assert model.norm.num_batches_tracked == 0 and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("mode", ["jax", "export", "dynamo"])
@pytest.mark.parametrize("make", [lambda fn: fn, Net], ids=["function", "module"])
@pytest.mark.sampled
def test_fullgraph_refuses_a_break_at_its_line(make, mode):
    options, x = fb.CompileOptions(mode=mode, fullgraph=True), torch.ones(5, 4)
    with pytest.raises(fb.TracedValueError, match=r"test_breaks.py:\d+:\s+if h.sum\(\) > 0"):
        fb.compile(make(branch), options)(x)
    whole = make(torch.sin)
    torch.testing.assert_close(fb.compile(whole, options)(x), whole(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_call_meets_the_same_steps_twice(reentrant):
    fast = fb.compile(branch)
    for sign in (1.0, -1.0, 1.0):
        x = torch.full((3,), sign, requires_grad=True)
        fast(-x)
        checkpoint(fast, x, use_reentrant=reentrant).sum().backward()
        torch.testing.assert_close(x.grad, torch.autograd.grad(branch(x).sum(), x)[0])


def test_torch_func_takes_a_call_with_a_break():
    fast = fb.compile(lambda x: branch(x).sum())
    for x in (torch.ones(3), -torch.ones(3)):
        fast(x)
        torch.testing.assert_close(torch.func.grad(fast)(x), torch.func.grad(lambda x: branch(x).sum())(x))


def test_a_backward_method_may_read_values():
    class Normalised(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, g: g / g.abs().max().item())

    model = Net(Normalised.apply)
    fast = fb.compile(copy.deepcopy(model))
    for x in inputs(2):
        torch.testing.assert_close(step(fast, x), step(model, x))


def test_what_only_plain_tensors_can_do_runs_as_python_with_one_warning():
    def fn(x):
        assert not isinstance(x, fb.Tensor)
        return x + 1

    fast, x = fb.compile(fn), torch.ones(3)
    with pytest.warns(UserWarning, match=r"runs as Python.*AssertionError at .*test_breaks.py"):
        torch.testing.assert_close(fast(x), x + 1)
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(fast(x), x + 1)


def test_the_lengths_of_ctc_loss_are_no_break():
    def loss(scores, lengths):
        return F.ctc_loss(scores.log_softmax(-1), torch.ones(1, 2, dtype=torch.long), lengths, lengths // 2)

    assert not fb.explain(loss, torch.randn(4, 1, 3), torch.tensor([4])).breaks


def test_a_sparse_argument_runs_as_python():
    adjacency, x = torch.eye(3).to_sparse(), torch.randn(3, 2)
    torch.testing.assert_close(fb.compile(torch.sparse.mm)(adjacency, x), x)
    assert "sparse" in fb.explain(torch.sparse.mm, adjacency, x).python
