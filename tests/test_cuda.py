"""Torch's own CUDA code and flaxbridge in one process."""

import contextlib
import copy

import jax
import jax.numpy as jnp
import pytest
import torch
from flax import linen, nnx
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import flaxbridge as fb
from tests.compare import assert_same, gradients_of, twins

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _flaxbridge_was_used():
    with fb.default_env():
        nn.Linear(2, 2).to("jax")(torch.ones(2, device="jax")).sum().backward()


@pytest.mark.parametrize("inside_env", [False, True])
def test_plain_backward_and_a_pinned_loader(inside_env):
    with fb.default_env() if inside_env else contextlib.nullcontext():
        model, x = nn.Linear(4, 1).cuda(), torch.randn(32, 4)
        for (batch,) in DataLoader(TensorDataset(x), 8, pin_memory=True, num_workers=0 if inside_env else 1):
            assert batch.is_pinned()
            model(batch.to("cuda", non_blocking=True)).sum().backward()
    assert type(model.weight.grad) is torch.Tensor and model.weight.grad.is_cuda
    assert_same(model.weight.grad[0], x.sum(0))


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        return linen.Dense(1)(linen.relu(linen.BatchNorm(not train)(linen.Dense(64)(x))))


def nnx_net():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(32, 64, rngs=rngs), nnx.BatchNorm(64, rngs=rngs), nnx.Linear(64, 1, rngs=rngs)
    )


def copies_during(work):
    """The names of the memory copies that the card makes, whichever framework asks for them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return {event.name for event in profile.events() if "memcpy" in event.name.lower()}


def touches_host(copies):
    return any("HtoD" in name or "DtoH" in name for name in copies)


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_a_flax_module_trains_on_cuda_with_no_copy_through_the_host(kind):
    env, x = fb.default_env(), torch.randn(256, 32, device="cuda")
    target = x[:, :1] * 2
    module = (
        fb.FlaxNNModule(env, LinenNet(), (x,)) if kind == "linen" else fb.FlaxNNModule(env, nnx_net()).cuda()
    )
    optimizer, losses = torch.optim.Adam(module.parameters(), 1e-2, fused=True), []

    def train():
        for _ in range(30):
            losses.append(nn.functional.mse_loss(module(x), target))
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()

    train()
    assert touches_host(copies_during(lambda: env.j2t_copy(fb.to_jax(x)))), (
        "the profiler must see JAX's copies"
    )
    assert not touches_host(copies := copies_during(train)), copies
    assert all(p.grad.is_cuda for p in module.parameters()) and losses[-1] < losses[0] / 10


def test_a_flax_module_gives_the_same_gradients_on_cuda(accuracy_mode):
    x = torch.randn(16, 32)
    on_cpu = fb.FlaxNNModule(fb.default_env(), LinenNet(), (x,))
    on_cuda = copy.deepcopy(on_cpu).cuda()
    on_cpu(x).square().mean().backward()
    on_cuda(x.cuda()).square().mean().backward()
    assert_same([gradients_of(on_cuda), on_cuda.state_dict()], [gradients_of(on_cpu), on_cpu.state_dict()])
    with pytest.raises(RuntimeError, match=r"is on cpu.*input 0 is on cuda"):
        on_cpu(x.cuda())


def test_a_compiled_module_on_cuda():
    model, jm = twins(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU()).cuda())
    x = torch.randn(4, 8, device="cuda")
    for module in (model, jm):
        module(x).square().mean().backward()
    assert_same([gradients_of(jm), jm.state_dict()], [gradients_of(model), model.state_dict()])
    with torch.autocast("cuda", torch.bfloat16):
        assert jm(x).dtype == model(x).dtype == torch.bfloat16 and jm(x).is_cuda


def test_crossings_wait_for_work_queued_on_a_side_stream():
    busy, slow = torch.randn(4096, 4096, device="cuda"), jax.jit(lambda a, m: a + (m @ m).sum() * 0)
    matrix, totals = jnp.ones((4096, 4096)), []
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(1 << 20, device="cuda")
        for step in range(50):
            busy @ busy
            tensor.fill_(step)
            array = fb.to_jax(tensor)
            tensor.fill_(-1)
            totals.append(fb.to_torch(slow(array, matrix)).mean())
        assert torch.stack(totals).tolist() == list(range(50))


def test_torch_attention_reaches_cudnn():
    q = torch.randn(2, 4, 256, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def loss(q):
        return nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True).float().square().sum()

    compiled = jax.jit(jax.grad(fb.interop.jax_view(loss))).lower(fb.to_jax(q)).compile()
    loss(q).backward()
    assert compiled.as_text().count('custom_call_target="__cudnn$fmha') == 2
    assert (fb.to_torch(compiled(fb.to_jax(q))) - q.grad).norm() < 2e-2 * q.grad.norm()
