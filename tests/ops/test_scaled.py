"""Float8 matmuls, against the same sums in float64."""

import copy
import dataclasses
import importlib.util

import jax
import pytest
import torch
import torch.nn.functional as F

import flaxbridge as fb
from tests.compare import assert_same, gradients_of, relative_error
from tests.routes import OURS, USERS

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def operands(by_rows):
    scales = (torch.rand(shape if by_rows else ()) + 0.5 for shape in ((32, 1), (1, 16)))
    return torch.randn(32, 48).to(E5M2), torch.randn(16, 48).to(E4M3).T, *scales


def exactly(a, b, scale_a, scale_b):
    return (a.double() * scale_a) @ (b.double() * scale_b)


@pytest.mark.parametrize("route", OURS[:4] + USERS[:1])
@pytest.mark.parametrize(("by_rows", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_scales_of_matrices_and_of_rows(route, by_rows, dtype):
    given, bias = operands(by_rows), torch.randn(16).bfloat16()
    found = route(lambda *xs: torch._scaled_mm(*xs, out_dtype=dtype), *given, bias)
    assert found.dtype == dtype
    # A GPU's float8 units add with 14 bits.
    assert relative_error(found, exactly(*given) + bias) < max(torch.finfo(dtype).eps, 2**-12)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_float8_result_is_torchs(device):
    def product(a, b, one, scale):
        return torch._scaled_mm(a, b, one, one, scale_result=scale, out_dtype=E4M3).float()

    a, b = (torch.randint(-4, 5, (32, 32), device=device).to(E4M3) for _ in range(2))
    given = a, b.T, torch.ones((), device=device), torch.full((), 2.0, device=device)
    assert_same(fb.compile(product)(*given), product(*given))


def test_the_functional_form_and_its_refusal_of_blocks():
    def product(kind):
        return lambda a, b, s, t: F.scaled_mm(a, b, s, kind, t, kind, output_dtype=torch.float32)

    given = operands(by_rows=True)
    assert relative_error(fb.compile(product(F.ScalingType.RowWise))(*given), exactly(*given)) < 2**-12
    with fb.default_env() as env, pytest.raises(NotImplementedError, match="no scales for blocks"):
        product(F.ScalingType.BlockWise1x128)(*env.to_xla(given))


def test_bad_operands_raise(env):
    a, b, scale_a, scale_b = env.to_xla(operands(by_rows=True))
    with pytest.raises(RuntimeError, match="Invalid scaling configuration"):
        torch._scaled_mm(a, b, scale_b, scale_a)
    with pytest.raises(RuntimeError, match="Float8"):
        torch._scaled_mm(a.float(), b, scale_a, scale_b)


@pytest.mark.gpu
def test_it_runs_on_the_float8_units():
    def product(a, b, scale):
        return torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.bfloat16)

    matrix = jax.ShapeDtypeStruct((1024, 1024), "float8_e4m3fn")
    lowered = jax.jit(fb.interop.jax_view(product)).lower(matrix, matrix, jax.numpy.ones(()))
    assert "__cublas$lt$matmul$f8" in lowered.compile({"xla_gpu_enable_triton_gemm": False}).as_text()


@pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="the extra `libraries` has torchao")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("recipe", ["tensorwise", pytest.param("rowwise", marks=pytest.mark.slow)])
def test_torchaos_float8_training(recipe, device):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig.from_recipe_name(recipe)
    model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 32, bias=False))
    ours = convert_to_float8_training(copy.deepcopy(model.to(device)), config=config)
    ours = fb.compile(ours, fb.CompileOptions(fullgraph=True))
    plain = convert_to_float8_training(model, config=dataclasses.replace(config, emulate=device == "cpu"))
    x = torch.randn(2, 16, 32, device=device)
    for net in (ours, plain):
        with torch.autocast(device, torch.bfloat16):
            loss = net(x).float().square().sum()
        loss.backward()
    # Where a bfloat16 is rounded the other way, a float8 may be too.
    bound = 1e-2 if device == "cpu" else 5e-2
    assert all(relative_error(x, gradients_of(plain)[name]) < bound for name, x in gradients_of(ours).items())
    assert fb.explain(ours, x).operators["_scaled_mm"] == 2
