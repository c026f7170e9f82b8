import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax.sharding import PartitionSpec as P

from flaxbridge.ops.double_precision import allowing_64_bits, widest
from tests.ops.edge_cases import assert_same_gradients

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="Accelerators keep float32.")
X = np.float32([0.5, 1.25, 3.0])


@allowing_64_bits
def square(x):
    """In float32, the value and every derivative cancel to nothing."""
    x = widest(x)
    return ((x + 2.0**20) * (x + 2.0**20) - 2.0**40) - 2.0**21 * x


def total(x):
    return square(x).sum()


@pytest.mark.parametrize("outer", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (square, X**2),
        (jax.vmap(square), X**2),
        (jax.grad(total), 2 * X),
        (jax.grad(jax.checkpoint(total)), 2 * X),
        (jax.grad(lambda x: jax.lax.map(square, x).sum()), 2 * X),
        (lambda x: jax.jvp(square, (x,), (jnp.ones_like(x),))[1], 2 * X),
        (jax.hessian(total), 2 * np.eye(3)),
    ],
    ids=["value", "vmap", "grad", "remat", "scan", "jvp", "hessian"],
)
def test_64_bits_last_through_each_transformation(outer, fn, expected):
    result = outer(fn)(jnp.asarray(X))
    assert result.dtype == jnp.float32 and not jax.enable_x64.value
    np.testing.assert_array_equal(result, expected)


def test_an_export_with_a_symbolic_shape_keeps_them():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.float32)
    exported = jax.export.export(jax.jit(square), platforms=["cpu", "cuda"])(spec)
    np.testing.assert_array_equal(exported.call(X), X**2)


def test_an_explicit_sharding_is_kept():
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",))):
        x = jax.device_put(np.arange(8, dtype=np.float32), P("data"))
        gradient = jax.jit(jax.grad(total))(x)
    assert gradient.sharding.spec == P("data")
    np.testing.assert_array_equal(gradient, 2 * np.arange(8))


def bicubic(x):
    return F.grid_sample(x[None, None], x.view(1, 3, 6, 2) / 4, "bicubic", align_corners=False)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.linalg.svd(x).U.abs(),
        lambda x: torch.linalg.pinv(x + x.T, hermitian=True),
        lambda x: torch.polygamma(4, x),
        lambda x: torch.special.hermite_polynomial_he(x, 9),
        bicubic,
    ],
    ids=["svd", "pinv", "polygamma", "hermite", "bicubic"],
)
def test_ill_conditioned_operators_round_once(fn, env):
    x = (torch.randn(6, 6) * 2**10).round() / 2**9  # So that sums of two are exact.
    torch.testing.assert_close(fn(x.to("jax")).cpu(), fn(x.double()).float(), rtol=2e-7, atol=1e-12)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.linalg.svd(x).S,
        lambda x: torch.linalg.matrix_norm(x, "nuc"),
        lambda x: torch.linalg.svdvals(x).square(),
    ],
    ids=["svd", "nuclear norm", "svdvals"],
)
@pytest.mark.parametrize(
    "x", [torch.eye(3), torch.zeros(3, 3), 2 * torch.eye(4, 3)], ids=["eye", "0", "tall"]
)
def test_repeated_singular_values_have_a_gradient(fn, x):
    assert_same_gradients(lambda x: fn(x).sum(), x)
