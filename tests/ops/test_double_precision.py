import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax.sharding import PartitionSpec as P

from flaxbridge.ops.double_precision import allowing_64_bits, widest
from tests.compare import assert_same_error
from tests.ops.edge_cases import assert_same_gradients, assert_same_values, named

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


def chain(*shapes):
    return [torch.randn(shape) for shape in shapes]


def multi_dot(*factors):
    return torch.linalg.multi_dot(factors)


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 9), (9, 3), (3, 8), (8, 4)],
        [(9,), (9, 3), (3, 8)],
        [(2, 9), (9, 3), (3,)],
        [(9,), (9, 3), (3,)],
        [(2, 0), (0, 3), (3, 4)],
        [(2, 2)] * 60,
    ],
    ids=["matrices", "row", "column", "scalar", "empty", "long"],
)
def test_a_chain_of_products_and_its_gradients_round_once(shapes, env):
    def results(**where):
        inputs = [x.to(**where).requires_grad_() for x in factors]
        product = multi_dot(*inputs)
        return [x.cpu().float() for x in (product, *torch.autograd.grad(product.sum(), inputs))]

    factors = chain(*shapes)
    torch.testing.assert_close(results(device="jax"), results(dtype=torch.float64), rtol=2e-7, atol=1e-12)


@pytest.mark.parametrize(
    "factors",
    [chain((2, 3), (4, 2), (2, 2)), chain((2, 3), (3,), (3, 2)), chain((2, 2, 3), (3, 3), (3, 2))],
    ids=["sizes", "inner vector", "batch"],
)
def test_a_bad_chain_raises_torchs_error(factors):
    assert_same_error(multi_dot, *factors)


def test_a_chain_follows_autocast(env):
    with torch.autocast("cpu"):
        factors = chain((2, 3), (3, 3), (3, 2))
        torch.testing.assert_close(multi_dot(*(x.to("jax") for x in factors)).cpu(), multi_dot(*factors))


@pytest.mark.parametrize("driver", ["gels", "gelsy", "gelsd"])
@pytest.mark.parametrize("autocast", [False, True])
def test_least_squares_with_a_gradient_gives_torchs_fields(driver, autocast, env):
    def fields(device):
        with torch.autocast("cpu", enabled=autocast):
            result = torch.linalg.lstsq(a.to(device).requires_grad_(), b.to(device), driver=driver)
        return [(x.cpu(), x.requires_grad) for x in result]

    a, b = chain((9, 3), (9, 2))
    torch.testing.assert_close(fields("jax"), fields("cpu"))


@pytest.mark.parametrize(
    "transform",
    [torch.func.jacrev, torch.func.jacfwd, lambda fn: torch.func.hessian(lambda x: fn(x).sum())],
    ids=["jacrev", "jacfwd", "hessian"],
)
@named(chain=lambda x: multi_dot(x, x.T, x), lstsq=lambda x: torch.linalg.lstsq(x, x.sin()).solution)
def test_functions_that_jax_differentiates_take_torchs_transforms(fn, transform):
    assert_same_values(transform(fn), torch.eye(4, 3) + torch.rand(4, 3) / 4)
