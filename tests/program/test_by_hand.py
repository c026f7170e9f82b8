"""A module that a jitted function calls by itself, on tensors that it has made of its arrays."""

import random

import jax
import jax.numpy as jnp
import pytest
import torch

import flaxbridge as fb
from tests.small_modules import Function

ENV, ONES = fb.default_env(), jnp.ones(2)


def jitted(fn, wrap=ENV.j2t_iso):
    @jax.jit
    def run(x):
        with ENV:
            return ENV.t2j_iso(fn(wrap(x)))

    return run


@pytest.mark.parametrize("wrap", [ENV.j2t_iso, fb.interop.torch_view, fb.Tensor])
def test_what_it_reads_is_followed(wrap):
    scale = [2]
    run = jitted(Function(lambda x: x * scale[0]), wrap)
    first, scale[0] = run(ONES)[0], 3
    assert (first, run(ONES)[0]) == (2, 3)
    torch.nn.Identity()(ONES)
    assert torch.nn.Module._call_impl.__module__ == torch.nn.Module.__module__


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize("module", [Counting(), Function(lambda x: x * random.random())])
def test_a_counter_or_a_draw_raises(module):
    with pytest.raises(fb.StateError, match=r"changes (Counting\.calls|random's state)"):
        jitted(module)(ONES)


def test_the_jitted_function_may_use_what_the_call_keeps():
    class Cache:
        seen = 0

    class Keeping(torch.nn.Module):
        def forward(self, x, cache):
            cache.seen += 1
            self.extra = x + cache.seen
            return x * 2

    def fn(x):
        kept, cache = [], Cache()
        with module.register_forward_hook(lambda module, args, y: kept.append(y)):
            module(module(x, cache), cache)
        return kept[0] + kept[1] + module.extra

    module = Keeping()
    assert jitted(fn)(ONES).tolist() == fn(torch.ones(2)).tolist() == [10, 10]
