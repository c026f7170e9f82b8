"""Entering and leaving environments, their settings, and operators of the user's own."""

import threading

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F

import flaxbridge as fb
from flaxbridge.interop import call_jax, jax_view


def knows_jax():
    try:
        return isinstance(torch.ones(1, device="jax"), fb.Tensor)
    except RuntimeError:
        return False


def test_the_block_is_reentrant_and_for_one_thread():
    seen = []
    with fb.default_env():
        with fb.default_env(), fb.Environment():
            thread = threading.Thread(target=lambda: seen.append(knows_jax()))
            thread.start()
            thread.join()
        assert knows_jax() and type(torch.ones(1) + 1) is torch.Tensor
    assert seen == [False] and not knows_jax()


def test_plain_tensors_with_lazy_values_are_untouched():
    def compute():
        x, z = torch.ones(3, requires_grad=True), torch.tensor([[1 + 2j, 3j], [1j, 2]])
        (zero,) = torch.autograd.grad(x.sgn().sum(), x)
        return (
            torch.isclose(zero, x).tolist(),
            torch.linalg.pinv(z.conj()).tolist(),
            z.conj().imag.sum().item(),
        )

    expected = compute()
    with fb.default_env():
        assert compute() == expected


@pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")
@pytest.mark.parametrize("fn", [lambda x: F.linear(x, torch.ones(5, 4)), lambda x: x @ x.transpose(1, 2)])
def test_plain_nested_tensors_are_untouched(fn):
    x = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)])
    expected = fn(x).to_padded_tensor(0.0)
    with fb.default_env():
        assert torch.equal(fn(x).to_padded_tensor(0.0), expected)


def test_switching_globally_and_temporarily():
    assert fb.enable_globally() is fb.enable_globally() is fb.default_env()
    with fb.disable_temporarily():
        assert not knows_jax()
        with fb.default_env():
            assert knows_jax()
    assert knows_jax()
    with fb.default_env():
        fb.disable_globally()
        assert knows_jax()
    assert not knows_jax() and not torch.overrides.has_torch_function([torch.ones(1)])


def test_a_key_and_a_mesh_for_one_block(env):
    key, mesh, draws = jax.random.key(3), jax.sharding.Mesh(jax.devices("cpu"), ("x",)), []
    for _ in range(2):
        with env.override_property(prng=key, mesh=mesh):
            assert env.prng_key == key and env.mesh is env._mesh is mesh
            draws.append([torch.rand(2, device="jax").tolist() for _ in range(2)])
    assert draws[0] == draws[1] and draws[0][0] != draws[0][1] and env.mesh is None
    with pytest.raises(TypeError, match="prng, mesh"), env.override_property(rng=key):
        pass


def test_jax_device_places_arrays(env):
    device = jax.devices("cpu")[2]
    with fb.jax_device(device):
        made = [torch.ones(2).to("jax"), torch.ones(2, device="jax"), torch.tensor([1], device="jax")]
    assert all(tensor.jax().devices() == {device} for tensor in made)
    with pytest.raises(ValueError, match="no device 'tpu'"):
        fb.jax_device("tpu")


def test_cuda_can_mean_jax():
    with fb.Environment() as env:
        env.config.treat_cuda_as_jax_device = True
        made = [torch.ones(1).cuda(), torch.ones(1, device="cuda:0"), torch.nn.Linear(1, 1).to("cuda").weight]
    assert all(isinstance(tensor, fb.Tensor) for tensor in made)


@pytest.mark.parametrize(
    ("switch", "dtype", "precision"),
    [(fb.enable_accuracy_mode, jnp.int64, "HIGHEST"), (fb.enable_performance_mode, jnp.int32, "DEFAULT")],
)
def test_modes_set_width_and_precision(env, switch, dtype, precision):
    switch()
    assert torch.arange(2, device="jax").jax().dtype == dtype
    assert (
        f"[{precision}, {precision}]"
        in jax.jit(jax_view(torch.mm)).lower(*jnp.ones((2, 2, 2), "float32")).as_text()
    )


@pytest.mark.parametrize(
    ("setting", "expected"), [("highest", "[HIGHEST, HIGHEST]"), ("high", "[HIGH, HIGH]")]
)
def test_precision_follows_torch_by_default(setting, expected):
    torch.set_float32_matmul_precision(setting)
    try:
        assert expected in jax.jit(jax_view(torch.mm)).lower(*jnp.ones((2, 2, 2))).as_text()
    finally:
        torch.set_float32_matmul_precision("highest")


@torch.library.custom_op("flaxbridge_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def test_a_missing_operator_is_named_and_can_be_defined():
    with fb.Environment() as env:
        x = torch.ones(2, device="jax")
        with pytest.raises(
            fb.MissingOperatorError, match=r"override_op_definition\(torch.ops.flaxbridge_tests.double"
        ):
            jax.jit(jax_view(double))(jnp.ones(2))
        env.override_op_definition(
            torch.ops.flaxbridge_tests.double.default, lambda x: call_jax(jnp.add, x, x)
        )
        assert double(x).tolist() == [2, 2]
        assert jax.grad(jax_view(lambda x: double(x).sum()))(jnp.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("op", "call"),
    [
        (torch.ops.aten.sin.default, torch.sin),
        (torch.ops.aten.sin, lambda x: x.clone().sin_()),
        (torch.ops.aten.linear.default, lambda x: F.linear(x, x[None])),
        (F.softsign, F.softsign),
    ],
)
def test_an_override_replaces_an_operator_or_a_function(op, call):
    compiled = fb.interop.jax_jit(call)
    with fb.Environment() as env:
        x = torch.ones(1, device="jax")
        assert compiled(x).item() != 42
        env.override_op_definition(op, lambda x, *rest: x + 41)
        assert call(x).item() == compiled(x).item() == 42 != call(x.cpu()).item()


def test_an_override_may_call_its_operator_and_may_be_a_view():
    with fb.Environment() as env:
        env.override_op_definition(torch.ops.aten.neg.default, lambda x: x.neg() + 1)
        env.override_op_definition(torch.ops.aten.t.default, lambda x: call_jax(jnp.flip, x), is_view_op=True)
        x = torch.arange(3.0, device="jax")
        x.t()[0] = 9
        assert (-x).tolist() == [1, 0, -8]


def test_debug_switches(capsys):
    with fb.Environment() as env:
        x = torch.ones(2, device="jax")
        env.config.debug_print_each_op_operands = env.config.debug_accuracy_for_each_op = True
        assert (x + torch.ones(2)).tolist() == [2, 2]
        assert "aten.add.Tensor ('torch.float32[2]', 'torch.float32[2]')" in capsys.readouterr().out
        env.override_op_definition(torch.ops.aten.cos.default, torch.sin)
        with pytest.raises(AssertionError, match=r"aten.cos.default differs"):
            x.cos()
        env.config.debug_mixed_tensor = True
        assert (x + torch.tensor(1.0)).tolist() == [2, 2]
        with pytest.raises(RuntimeError, match="mixes tensors"):
            x + torch.ones(2)
        env.config.allow_mixed_math_with_scalar_tensor = False
        with pytest.raises(RuntimeError, match="mixes tensors"):
            x + torch.tensor(1.0)
