"""Torch's own CUDA code and flaxbridge in one process."""

import contextlib
import copy
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
import torch
from flax import linen, nnx
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import flaxbridge as fb
from tests.compare import assert_same, gradients_of, twins
from tests.nn.models import function_module, wrapped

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
    with pytest.raises(RuntimeError, match=r"is on cpu.*argument x is on cuda"):
        on_cpu(x.cuda())


def test_a_flax_module_never_reads_stale_data_on_side_streams():
    """Every write and read sits behind queued work, and every value is overwritten right after its use."""
    n, streams = 512, [torch.cuda.Stream(), torch.cuda.Stream()]
    module = fb.FlaxNNModule(fb.default_env(), linen.Dense(n), (torch.zeros(1, n, device="cuda"),))
    x, cotangent = torch.empty(n, n, device="cuda", requires_grad=True), torch.empty(n, n, device="cuda")
    busy, matrix = torch.randn(3072, 3072, device="cuda"), jnp.ones((4096, 4096))
    # It holds JAX's stream up, and then takes whatever memory the last results have left.
    litter = jax.jit(lambda m: [(m @ m @ m)[:n, :n] + i for i in range(4)])
    wrong = torch.zeros(3, dtype=torch.int64, device="cuda")
    torch.cuda.synchronize()
    for step in range(1000):
        k, v, c = step % 13 + 1, step % 7 + 1, step % 5 + 1  # Small integers are exact in TF32.
        streams[step % 2].wait_stream(streams[1 - step % 2])
        with torch.cuda.stream(streams[step % 2]):
            busy @ busy
            module.kernel.data.fill_(k), module.bias.data.fill_(step), x.data.fill_(v)
            litter(matrix)
            y = module(x)
            module.kernel.data.fill_(-1), module.bias.data.fill_(-1), x.data.fill_(-1)
            busy @ busy
            cotangent.fill_(c)
            found = y, *torch.autograd.grad(y, (x, module.kernel), cotangent)
            cotangent.fill_(-1)
            busy @ busy
            expected = n * k * v + step, n * k * c, n * v * c
            wrong += torch.stack([(a != b).sum() for a, b in zip(found, expected, strict=True)])
            del y, found
            litter(matrix)
    torch.cuda.synchronize()
    assert wrong.tolist() == [0, 0, 0]


def test_a_flax_call_returns_while_the_card_is_still_busy():
    x, busy = torch.randn(8, 32, device="cuda"), torch.randn(8192, 8192, device="cuda")
    module = fb.FlaxNNModule(fb.default_env(), LinenNet(), (x,))
    for _ in range(4):
        module(x).sum().backward()
    for _ in range(25):
        busy @ busy
    queued = torch.cuda.current_stream().record_event()
    module(x).sum().backward()
    assert not queued.query()


def test_odd_cuda_tensors_cross_into_a_flax_module():
    module, base = function_module(lambda _, x: (x * 2, x > 0, x), torch.ones(1)), torch.randn(4, 6).cuda()
    odd = base.T, base[:, ::2], base[0].expand(2, 6), base.view(-1)[1:], base[:0], base[0, 0], base[:1].T
    odd += base.bfloat16().T, base.half(), torch.arange(3, device="cuda")
    results = [module(x) for x in odd]
    assert_same(results, [(x * 2, x > 0, x) for x in odd])
    assert all(y.is_cuda for result in results for y in result)
    with pytest.raises(OverflowError, match="enable_accuracy_mode"):
        module(torch.tensor([0, 2**40, 0], device="cuda"))


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_torchs_features_around_a_flax_module_on_cuda(kind, accuracy_mode):
    def use(module, x):
        torch.manual_seed(1)
        checkpoint(module, x, use_reentrant=False).square().sum().backward()
        (slope,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        slope.square().mean().backward()
        return gradients_of(module), module.state_dict()

    module, x = wrapped(kind), torch.randn(16, 3)
    on_cuda = copy.deepcopy(module).cuda()
    assert_same(
        use(on_cuda, x.cuda().requires_grad_()), use(module, x.requires_grad_()), atol=1e-3, rtol=1e-3
    )
    with torch.autocast("cuda", torch.bfloat16):
        assert on_cuda(x.detach().cuda()).dtype == torch.bfloat16


def test_jax_leaves_the_gpu_to_torch_with_no_setting():
    code = """
import os, warnings, torch, flaxbridge as fb
from flax import linen
warnings.filterwarnings("error", "JAX started")
x = torch.ones(2, 4, device="cuda")
fb.FlaxNNModule(fb.default_env(), linen.Dense(4), (x,))(x).sum().backward()
assert not [name for name in os.environ if name.startswith("XLA_PYTHON_CLIENT")]
# The program's temporary takes 16 GiB, and then torch asks for more than is left beside it.
hungry, x = fb.compile(lambda x: (torch.tanh(x @ x.T) @ x).sum()), torch.ones(2**16, 64, device="cuda")
for _ in range(2):
    assert hungry(x) == 2**38
    torch.empty(torch.cuda.mem_get_info()[0] + 2**33, dtype=torch.uint8, device="cuda")
"""
    environment = {
        k: v for k, v in os.environ.items() if not k.startswith(("XLA_PYTHON_CLIENT", "XLA_CLIENT"))
    }
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=120)


def test_a_compiled_module_on_cuda():
    model, jm = twins(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU()).cuda())
    x = torch.randn(4, 8, device="cuda")
    for module in (model, jm):
        module(x).square().mean().backward()
    assert_same([gradients_of(jm), jm.state_dict()], [gradients_of(model), model.state_dict()])
    with torch.autocast("cuda", torch.bfloat16):
        assert jm(x).dtype == model(x).dtype == torch.bfloat16 and jm(x).is_cuda


@pytest.mark.parametrize("kind", ["torch", "flax"])
def test_dropout_follows_the_cuda_generator(kind):
    module = fb.compile(nn.Dropout()) if kind == "torch" else wrapped("nnx", 0.5).cuda()
    x, state, found = torch.randn(64, 3, device="cuda"), torch.get_rng_state(), []
    for seed in (1, 2, 1):
        torch.cuda.manual_seed(seed)
        found.append(module(x))
    assert torch.equal(found[0], found[2]) and not torch.equal(found[0], found[1])
    assert not torch.equal(module(x), module(x)) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("way", ["compiled", "gradient", "eager"])
def test_deterministic_algorithms(way):
    rows, index = torch.randn(2**18, 8, device="cuda"), torch.randint(4, (2**18,), device="cuda")
    table = torch.zeros(4, 8, device="cuda", requires_grad=True)
    add, pick = fb.compile(torch.index_add), fb.compile(torch.index_select)
    run = {
        "compiled": lambda: add(table, 0, index, rows),
        "gradient": lambda: torch.autograd.grad(pick(table, 0, index), table, rows)[0],
        "eager": lambda: fb.default_env().to_xla(table).index_add(0, index, rows),
    }[way]

    def distinct():
        return len({str(run().tolist()) for _ in range(8)})

    assert distinct() > 1
    torch.use_deterministic_algorithms(True)
    try:
        assert distinct() == 1
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_cuda_graph_refuses_a_compiled_call():
    fast, x = fb.compile(nn.Linear(4, 4).cuda()), torch.ones(4, device="cuda")
    expected = fast(x)
    for given in (x, torch.ones(2, 4, device="cuda")):  # The second is not compiled yet.
        with pytest.raises(RuntimeError, match="can't capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            fast(given)
    assert torch.equal(fast(x), expected)


def test_results_are_torchs_own_memory_and_a_written_one_keeps_its_gradient():
    def fn(x, scale):
        y = (x @ x).tanh()
        return y, (y * y * scale).sum(), x[:0]

    x, fast = (torch.randn(512, 512, device="cuda") / 32).requires_grad_(), fb.compile(fn)
    expected = torch.autograd.grad(fn(x, torch.tensor(2.0))[1], x)
    for written in (False, True):
        y, loss, empty = fast(x, torch.tensor(2.0))
        assert y.untyped_storage().resizable() and empty.shape == (0, 512) and empty.is_cuda
        if written:
            y.detach().zero_()
        assert_same(torch.autograd.grad(loss, x), expected, atol=1e-4, rtol=1e-4)


def test_a_check_of_values_on_cuda():
    fast = fb.compile(lambda scale: torch.distributions.Normal(0.0, scale, validate_args=True).entropy())
    scale = torch.ones(2, device="cuda")
    assert_same(fast(scale), torch.distributions.Normal(0.0, scale).entropy())
    with pytest.raises(ValueError, match="Expected parameter"):
        fast(-scale).tolist()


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


def test_torch_attention_reaches_a_fused_kernel():
    q = torch.randn(2, 4, 256, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def loss(q):
        return nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True).float().square().sum()

    compiled = jax.jit(jax.grad(fb.interop.jax_view(loss))).lower(fb.to_jax(q)).compile()
    loss(q).backward()
    assert compiled.as_text().count('custom_call_target="__gpu$xla.gpu.ptx') == 3
    assert (fb.to_torch(compiled(fb.to_jax(q))) - q.grad).norm() < 2e-2 * q.grad.norm()


def test_a_checked_training_call_does_not_wait_and_its_failure_comes_with_the_next():
    model, busy = fb.compile(torch.nn.Embedding(4, 2).cuda()), torch.randn(8192, 8192, device="cuda")
    good, bad = torch.tensor([[1, 2], [1, 4]], device="cuda").unbind()
    for _ in range(4):
        model(good).sum().backward()
    for _ in range(25):
        busy @ busy
    queued = torch.cuda.current_stream().record_event()
    model(bad).sum().backward()
    assert not queued.query()
    torch.cuda.synchronize()
    with pytest.raises(IndexError, match="4 in an embedding of 4 rows"):
        model(good)
    assert model(good).isfinite().all()
    with torch.no_grad():
        model(good)
        with pytest.raises(IndexError):
            model(bad)


def test_a_batch_from_the_cpu_does_not_take_a_jitted_step_there():
    layer = fb.nn.TorchToNNX(nn.Linear(4, 2), rngs=nnx.Rngs(0))
    batch = fb.to_jax(torch.ones(3, 4))
    assert batch.device.platform == "cpu" and fb.to_torch(batch).is_cpu
    assert nnx.jit(lambda layer, x: layer(x))(layer, batch).device.platform == "gpu"


def test_cpu_tensors_reach_a_mesh_of_gpus():
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (jax.sharding.AxisType.Auto,))
    specs = {"mesh": mesh, "in_specs": jax.P("x"), "out_specs": jax.P("x")}
    x = torch.randn(jax.device_count(), 3, requires_grad=True)
    y = fb.interop.jax_jit(fb.interop.jax_shard_map(torch.sin, specs))(x)
    y.sum().backward()
    torch.testing.assert_close((y, x.grad), (x.sin(), x.cos()))
    ids = torch.full((jax.device_count(),), 2**40)
    assert torch.equal(fb.interop.jax_jit(fb.interop.jax_shard_map(torch.neg, specs))(ids), -ids)
