"""`fb.explain` on each front end."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import flaxbridge as fb
from tests.compare import assert_same
from tests.nn.models import wrapped


def test_one_program_is_described_and_not_run():
    model, x = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout()), torch.ones(7, 3)
    state = torch.get_rng_state()
    report = fb.explain(model, x)
    assert (report.programs, report.breaks, report.kernels, report.recompiled) == (1, [], [], None)
    assert report.operators["addmm"] == 1 and "float32[7, 5]" in report.saved and "1 x addmm" in str(report)
    assert model[1].num_batches_tracked == 0 and torch.equal(state, torch.get_rng_state())
    with torch.no_grad():
        assert fb.explain(model, x).saved_bytes == 0
    assert fb.explain(wrapped("linen"), x).saved_bytes > 0


def test_it_names_the_attention_kernel():
    q = torch.ones(1, 2, 4, 8)
    assert fb.explain(F.scaled_dot_product_attention, q, q, q).kernels == ["reference_attention"]


def test_it_says_why_the_call_was_recompiled():
    fast, x = fb.compile(nn.Dropout()), torch.ones(2)
    fast(x)
    assert (
        fb.explain(fast, torch.ones(3)).recompiled
        == "argument 'input' (from float32[2] to float32[3]) changed"
    )
    assert fb.explain(fast.eval(), torch.ones(3)).recompiled == "Dropout.training changed"
    with torch.no_grad():
        assert "because grad mode changed" in str(fb.explain(fast, torch.ones(3)))


def branching(x):
    x = x.sin()
    return x * 2 if x.sum() > 0 else x


@pytest.mark.parametrize(
    ("mode", "device", "programs"), [("jax", "cpu", 1), ("dynamo", "cpu", 2), ("dynamo", "jax", 1)]
)
def test_a_break_has_its_place(mode, device, programs):
    torch.compiler.reset()
    fast, x = fb.compile(branching, fb.CompileOptions(mode=mode)), torch.ones(2)
    moved = fb.default_env().to_xla(x) if device == "jax" else x
    report = fb.explain(fast, moved)
    ((file, line, reason),) = report.breaks
    assert (file, line, report.programs) == (__file__, inspect.getsourcelines(branching)[1] + 2, programs)
    assert reason and f"{file}:{line}" in str(report)
    assert_same([fast(moved), fast(-moved)], [branching(x), branching(-x)])


def test_torch_compile_takes_tensors_on_the_jax_device():
    torch.compiler.reset()
    x = fb.default_env().to_xla(torch.ones(2))
    assert_same(torch.compile(branching, backend="flaxbridge")(x), branching(torch.ones(2)))
