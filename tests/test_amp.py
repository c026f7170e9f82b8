"""`fb.amp.autocast` against torch's CPU autocast."""

import jax
import jax.numpy as jnp
import pytest
import torch
from torch.testing._internal.autocast_test_lists import AutocastCPUTestLists

import flaxbridge as fb
from flaxbridge.amp import autocast
from flaxbridge.interop import jax_jit, jax_view
from tests.compare import assert_same

LISTS = vars(AutocastCPUTestLists(torch.device("cpu")))
OWNERS = {"torch": torch, "nn": torch._C._nn, "methods": torch.Tensor}
CASES = [
    pytest.param(getattr(OWNERS[group.partition("_")[0]], name), rest, id=f"{group}-{name}")
    for group, cases in LISTS.items()
    for name, *rest in cases
]


def dtypes_of(result):
    return [x.dtype for x in jax.tree.leaves(result)]


@pytest.mark.parametrize(("op", "rest"), CASES)
def test_result_dtypes_on_torchs_lists(op, rest, env):
    # An entry has its arguments, in some lists a second set for float16, and perhaps keywords or a dtype.
    arguments = [x for x in rest if isinstance(x, tuple)]
    kwargs = next((x for x in rest if isinstance(x, dict)), {})
    for dtype, args in ((torch.bfloat16, arguments[0]), (torch.float16, arguments[-1])):
        with torch.autocast("cpu", dtype):
            expected = dtypes_of(op(*args, **kwargs))
        moved, found = env.to_xla(args), []
        with autocast("jax", dtype):
            # Torch's dispatcher decides the dtypes, so tracing shows them without the cost of compiling.
            jax.eval_shape(lambda: found.extend(dtypes_of(op(*moved, **kwargs))))  # noqa: B023
        assert found == expected


def product(x):
    return x @ x


@pytest.mark.parametrize("fn", [product, jax_jit(product)], ids=["eager", "compiled"])
def test_blocks_nest_and_are_restored_after_an_exception(fn, env):
    x = torch.ones(2, 2, device="jax")
    with autocast("jax"):
        with pytest.raises(KeyError), autocast("jax", torch.float16, env):
            assert fn(x).dtype == torch.float16
            raise KeyError
        for off in (None, torch.float32):
            with autocast("jax", off):
                assert fn(x).dtype == torch.float32
        assert fn(x).dtype == torch.bfloat16
    assert fn(x).dtype == torch.float32
    assert autocast("jax")(fn)(x).dtype == torch.bfloat16


def test_a_function_under_jax_jit_is_traced_again_inside_the_block():
    fn, x = jax.jit(jax_view(product)), jnp.ones((2, 2))
    assert fn(x).dtype == jnp.float32
    with autocast("jax"):
        assert fn(x).dtype == jnp.bfloat16
    assert fn(x).dtype == jnp.float32


@pytest.mark.parametrize("wrap", [lambda module: module, fb.JittableModule], ids=["eager", "compiled"])
def test_training_gives_torchs_loss_and_float32_gradients(wrap, env):
    layer, x = torch.nn.Linear(4, 3), torch.randn(5, 4)

    def step(module, x, block):
        module.zero_grad()
        with block:
            loss = torch.nn.functional.mse_loss(module(x), x[:, :3])
        loss.backward()
        return loss, layer.weight.grad

    expected = step(layer, x, torch.autocast("cpu"))
    layer.zero_grad()
    assert_same(step(wrap(layer.to("jax")), x.to("jax"), autocast("jax")), expected, rtol=2e-2, atol=2e-3)


def test_bad_input():
    with pytest.raises(TypeError, match="device first"), autocast(torch.float16):
        pass
    with pytest.raises(ValueError, match=r"not torch\.int8"), autocast("jax", torch.int8):
        pass
