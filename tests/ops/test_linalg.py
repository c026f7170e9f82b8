import jax
import pytest
import torch
from torch import linalg

import flaxbridge as fb
from tests.harness.checks import assert_conforms, assert_same_error, assert_same_gradients, assert_same_values
from tests.ops.inputs import NAN, named

pytestmark = pytest.mark.usefixtures("accuracy_mode")

SINGULAR = torch.tensor([[1.0, 2, 3], [2, 4, 6], [1, 0, 1]], dtype=torch.float64)


@named(
    inv=linalg.inv,
    solve=lambda a: linalg.solve(a, a),
    lu_factor=linalg.lu_factor,
    cholesky=linalg.cholesky,
    checked=lambda a: linalg.inv_ex(a, check_errors=True),
    svd=lambda a: linalg.svd(a * NAN),
)
@pytest.mark.sampled
def test_a_failed_factorization_raises_eagerly(fn):
    assert_same_error(fn, SINGULAR)


def test_a_failed_factorization_gives_what_the_ex_form_does_when_unchecked(unchecked):
    results = jax.jit(fb.interop.jax_view(lambda a: (linalg.inv(a), linalg.cholesky(a))))(
        fb.default_env().t2j_copy(SINGULAR)
    )
    inverse, factor = fb.to_torch(results)
    assert not inverse.isfinite().all()
    torch.testing.assert_close(factor[:, 0], linalg.cholesky_ex(SINGULAR).L[:, 0], check_dtype=False)


def test_info_names_the_place_of_the_failure():
    a = torch.diag_embed(1 - torch.eye(6, 5, dtype=torch.float64))
    assert_same_values(lambda a: (linalg.cholesky_ex(a).info, linalg.inv_ex(a).info), a)


@named(
    cholesky=linalg.cholesky,
    upper=lambda a: linalg.cholesky(a, upper=True),
    eigvalsh=lambda a: linalg.eigvalsh(a, "U"),
)
@pytest.mark.sampled
def test_only_one_triangle_is_read(fn):
    a = torch.randn(3, 3, dtype=torch.complex128) + 9 * torch.eye(3)
    assert_same_values(fn, a)
    assert_same_gradients(fn, a)


@named(det=linalg.det, logdet=lambda a: linalg.slogdet(a)[1], solve=lambda a: linalg.solve(a, a[0]))
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.sampled
def test_gradients_do_not_depend_on_strides(fn, transposed):
    assert_same_gradients(lambda a: fn(a.mT if transposed else a), torch.randn(4, 4, dtype=torch.float64))


@pytest.mark.parametrize("hermitian", [False, True])
@pytest.mark.sampled
def test_ldl_of_indefinite_matrices_has_lapacks_pivots(hermitian):
    a = torch.randn(8, 7, 7, dtype=torch.complex128)
    a = a + (a.mH if hermitian else a.mT)
    packed, pivots = linalg.ldl_factor(a, hermitian=hermitian)
    assert (pivots < 0).any()
    assert_same_values(lambda a: linalg.ldl_factor(a, hermitian=hermitian), a)
    assert_same_values(
        lambda *args: linalg.ldl_solve(*args, hermitian=hermitian), packed, pivots, a[..., :2] + 1
    )


def test_rank_deficient_least_squares():
    a = torch.cat([SINGULAR, SINGULAR])
    assert_same_values(lambda a, b: linalg.lstsq(a, b, driver="gelsd"), a, torch.randn(6, 2).double())
    assert_same_gradients(linalg.pinv, a)


@pytest.mark.parametrize("shape", [(5, 3), (3, 5)], ids=["tall", "wide"])
@pytest.mark.sampled
def test_gels_takes_columns_of_any_scale_and_refuses_a_low_rank(shape):
    def gels(a, b):
        return linalg.lstsq(a, b, driver="gels")

    a, b = torch.randn(shape, dtype=torch.float64), torch.randn(shape[0], 2, dtype=torch.float64)
    scales = torch.tensor([1e-12, 1, 1e12] if shape[1] == 3 else [1.0])
    assert_same_values(gels, torch.stack([a * scales, a * 0]), b.expand(2, -1, -1))
    a[1], a[:, 1] = 0, 0
    assert_same_error(gels, a, b, match="does not have full rank")


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.sampled
def test_a_failed_cholesky_leaves_a_partial_factor_that_can_be_masked(upper):
    def masked(a):
        factor, info = linalg.cholesky_ex(a, upper=upper)
        return factor * (info == 0)[:, None, None]

    a = torch.stack([torch.tensor([[4.0, 2, 1], [2, -1, 0], [1, 0, 3]]), torch.eye(3) + 1]).double()
    assert_same_values(lambda a: linalg.cholesky_ex(a, upper=upper)[0][:, :2, :2], a)
    assert_same_values(masked, a)
    assert_same_gradients(masked, a)


def test_matrix_exp_of_small_and_large_norms_in_one_batch():
    a = torch.randn(3, 4, 4, dtype=torch.float64)
    a = (a - a.mT) * torch.tensor([0, 1, 1000.0])[:, None, None]
    assert_same_values(linalg.matrix_exp, a)
    assert_same_gradients(linalg.matrix_exp, a)


@pytest.mark.skipif(not hasattr(torch.linalg, "polar"), reason="This release of torch has neither function.")
@pytest.mark.parametrize("a", [torch.eye(3), torch.tensor([[2.0, 1, 0], [1, 3, 1], [0, 1, 4]])])
def test_polar_and_hermitian_root_with_and_without_repeated_eigenvalues(a):
    assert_conforms(lambda a: (*torch.linalg.polar(a), torch.linalg.matrix_sqrth(a)), a)


def test_unpacking_pivots_out_of_range():
    assert_same_error(
        torch.lu_unpack, torch.eye(2), torch.tensor([3, 1], dtype=torch.int32), match="between 1"
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("shape", [(3, 3), (2, 3, 5), (1, 4), (0, 2)])
@pytest.mark.sampled(cases=1)
def test_qr_gradients_of_square_and_wide_matrices(shape, dtype):
    a = torch.randn(shape, dtype=dtype)
    assert_same_gradients(lambda a: torch.cat(linalg.qr(a), -1), a)


def test_the_qr_gradient_does_not_suffer_from_a_small_last_pivot():
    a = torch.tensor([[3.0, 6, 1, -2], [4, 8.001, 5, 7]])
    assert_same_gradients(lambda a: torch.cat(linalg.qr(a), -1), a)


@pytest.mark.parametrize("shape", [(1000, 3), (3, 1000)], ids=["tall", "wide"])
@named(pinv=linalg.pinv, lstsq=lambda a: linalg.lstsq(a, a[:, :2]).solution)
@pytest.mark.sampled
def test_a_pseudoinverse_gradient_needs_no_square_of_the_long_side(fn, shape):
    a = torch.randn(shape, dtype=torch.float64)
    gradient = jax.grad(fb.interop.jax_view(lambda a: fn(a).sum()))
    assert "[1000,1000]" not in str(jax.make_jaxpr(gradient)(fb.default_env().t2j_copy(a)))
    assert_same_gradients(fn, a)


@pytest.mark.parametrize("mode", ["default", "accuracy"])
@named(
    svd=lambda x: linalg.svd(x).U.abs(),
    eigh=lambda x: linalg.eigh(x + x.T).eigenvectors.abs(),
    pinv=lambda x: linalg.pinv(x + x.T, hermitian=True),
    householder_product=lambda x: linalg.householder_product(x, x[0]),
)
@pytest.mark.sampled(cases=1)
def test_functions_that_magnify_rounding(fn, mode):
    assert_conforms(fn, (2 * torch.randn(6, 6)).requires_grad_(), mode=mode)


@named(
    svd=lambda x: linalg.svd(x).S,
    nuclear_norm=lambda x: linalg.matrix_norm(x, "nuc"),
    svdvals=lambda x: linalg.svdvals(x).square(),
)
@pytest.mark.parametrize(
    "x", [torch.eye(3), torch.zeros(3, 3), 2 * torch.eye(4, 3)], ids=["eye", "0", "tall"]
)
@pytest.mark.sampled
def test_repeated_singular_values_have_a_gradient(fn, x):
    with jax.enable_x64(False):
        assert_same_gradients(lambda x: fn(x).sum(), x)


@pytest.mark.parametrize("driver", ["gels", "gelsy", "gelsd"])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.sampled
def test_least_squares_with_a_gradient_gives_torchs_fields(driver, autocast, env):
    def fields(device):
        with torch.autocast("cpu", enabled=autocast):
            result = linalg.lstsq(a.to(device).requires_grad_(), b.to(device), driver=driver)
        return [(x.cpu(), x.requires_grad) for x in result]

    a, b = torch.randn(9, 3), torch.randn(9, 2)
    with jax.enable_x64(False):
        torch.testing.assert_close(fields("jax"), fields("cpu"))


@pytest.mark.parametrize(
    "transform",
    [torch.func.jacrev, torch.func.jacfwd, lambda fn: torch.func.hessian(lambda x: fn(x).sum())],
    ids=["jacrev", "jacfwd", "hessian"],
)
@named(
    chain=lambda x: linalg.multi_dot([x, x.T, x]),
    lstsq=lambda x: linalg.lstsq(x, x.sin()).solution,
    householder_product=lambda x: linalg.householder_product(x, x[0] / 2),
)
@pytest.mark.sampled(cases=1)
def test_torchs_transforms(fn, transform):
    with jax.enable_x64(False):
        assert_same_values(transform(fn), torch.eye(4, 3) + torch.rand(4, 3) / 4)
