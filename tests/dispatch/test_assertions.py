"""A condition that only guards a `raise` becomes a check in the program, and no other does."""

import contextlib
import runpy

import jax
import pytest
import torch

import flaxbridge as fb
from flaxbridge.interop import jax_jit, jax_view
from tests.compare import assert_same

GOOD, BAD = torch.tensor([1.0, 2.0]), torch.tensor([-1.0, 9.0])
# In files of their own, since pytest rewrites the asserts of this one.
PRELUDE = """
import contextlib, sys, torch

class Own(ValueError): pass

class Particular(ValueError):
    def __init__(self, a, b): super().__init__(a)

@contextlib.contextmanager
def quiet():
    with torch.no_grad():
        yield

@contextlib.contextmanager
def forgiving():
    try:
        yield
    except ValueError:
        pass

def check(x):
    if x.min() < 0: raise ValueError("inner")

def fn(x, n=5, text="given"):
"""
CHECKS = {
    "assert (x >= 0).all()": r"assert \(x >= 0\)",
    "assert x.min() > 0 and not (x > 9).any(), text": "^given",
    "assert 0 <= x.min() <= n, 'chain'": "^chain",
    "assert torch.allclose(x, x.abs()), 'close'": "^close",
    "if not torch.isfinite(x.log()).all():\n  raise ValueError(f'got {x.min().item()}')": "got {x.min",
    "if (x > 9).any() or (x\n  .lt(0)\n  .any()): raise Own('either {}')": "^either {}",
    "if n > 1 and x.max() >= n: raise IndexError": "raise IndexError",
    "if x.min() > 0:\n  pass\nelse:\n  why = 'low: %s' % x.tolist()\n  raise KeyError(why)": "low",
    "if x.min() > 0: return x * 2\nraise ValueError('after')": "^after",
    "if (x < 0).any().item(): raise TypeError('item')": "^item",
    "if not x.equal(x.abs()) or bool(x.sum() > 99): raise ValueError('equal')": "^equal",
    "if any(part < 0 for part in x): raise ValueError('any')": "^any",
    "torch._assert(x.min() > 0, 'torch')": "^torch",
    "torch._check((x > 0).all().item(), lambda: 'lazy')": "^lazy",
    "torch._check_tensor_all(x > 0, lambda: 'all')": "^all",
    "torch.distributions.Normal(x, x, validate_args=True)": "Expected parameter",
    "try: check(x)\nexcept (KeyError, TypeError): pass\nfinally: n = 0": "^inner",
    "with quiet(), torch.autocast('cpu'): check(x)": "^inner",
}
BRANCHES = [
    "if x.min() < 0: x = -x",
    "if x.min() < 0 and n > 9: raise ValueError",
    "if x.min() < 0: assert n",
    "assert x.min() > 0 or n",
    "assert n if x.min() > 0 else text",
    "if x.min() < 0:\n  x.zero_()\n  raise ValueError",
    "if x.min() < 0: raise ValueError(x.zero_())",
    "if x.min() < 0: raise ValueError(print(n))",
    "if x.min() < 0: raise Particular(1, 2)",
    "if [x.min(), 1] == [-1, 2]: raise ValueError",
    "if max(x[0], x[1]) is None: raise ValueError",
    "if (x.min() < 0 or n) is None: raise ValueError",
    "if x.min().item(): raise ValueError",
    "try: check(x)\nexcept (KeyError, ValueError): x = -x",
    "try: torch._assert(x.min() > 0, '')\nexcept AssertionError: x = -x",
    "try: torch.distributions.Normal(x, x, validate_args=True)\nexcept ValueError: x = -x",
    "try: check(x)\nfinally:\n  if isinstance(sys.exception(), ValueError): return x",
    "with contextlib.suppress(ValueError): check(x)",
    "with forgiving(): check(x)",
]


def source_of(body):
    return PRELUDE + "".join(f"    {line}\n" for line in [*body.splitlines(), "return x * 2"])


def function(body, folder):
    (folder / "model.py").write_text(source_of(body))
    return runpy.run_path(str(folder / "model.py"))["fn"]


def assert_checks(fn, message):
    compiled = jax_jit(fn)
    assert_same(compiled(GOOD), fn(GOOD))
    with pytest.raises((AssertionError, ValueError, LookupError, TypeError, RuntimeError)) as expected:
        fn(BAD)
    with pytest.raises(expected.type, match=message) as caught:
        compiled(BAD)
    assert caught.type is expected.type and "failed in a compiled program" in str(caught.value)


@pytest.mark.parametrize("body", CHECKS)
def test_the_program_raises_the_users_error(body, tmp_path):
    assert_checks(function(body, tmp_path), CHECKS[body])


@pytest.mark.parametrize("body", BRANCHES)
def test_any_other_branch_needs_the_value(body, tmp_path):
    with pytest.raises(fb.TracedValueError):
        jax.eval_shape(jax_view(function(body, tmp_path)), fb.to_jax(GOOD))


def test_code_without_source_needs_the_value():
    names = {}
    exec(source_of("assert x.min() > 0"), names)
    with pytest.raises(fb.TracedValueError):
        jax.eval_shape(jax_view(names["fn"]), fb.to_jax(GOOD))


def rewritten(x):
    assert torch.equal(x, x)
    assert not x.isnan().any()
    assert x.max() < 99 and (x > 0).all(), "negative"
    return x


def test_an_assert_that_pytest_has_rewritten():
    assert_checks(rewritten, "^negative")


def test_under_jit_a_handler_counts_only_inside_the_trace():
    def forgiving(x):
        with contextlib.suppress(AssertionError):
            return jax_view(rewritten)(x)

    with pytest.raises(fb.TracedValueError):
        jax.jit(forgiving)(fb.to_jax(GOOD))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="negative"):
        jax.block_until_ready(jax.jit(jax_view(rewritten))(fb.to_jax(BAD)))
