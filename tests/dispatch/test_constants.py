import pytest
import torch
import torch.nn.functional as F

import flaxbridge as fb
from tests import routes
from tests.harness.checks import (
    assert_conforms,
    assert_same_gradients,
    assert_same_on_every_route,
    assert_same_values,
)

CASES = [
    lambda x: -torch.log(1 - torch.sigmoid(x) + 1e-8),
    lambda x: -torch.log(torch.ones_like(x) - torch.sigmoid(x) + torch.tensor(1e-8)),
    lambda x: -torch.log(1e-8 + (torch.sigmoid(x) - 1).neg_()),
    lambda x: (x / 7 + 2.0**23) - 2.0**23,
    lambda x: torch.log(torch.tanh(-x) + 1 + 1e-9),
    lambda x: (x - 20) * 1e30 * 1e30,
    lambda x: (x - 20) / (x * 1e-25) / (x * 1e-25),
    lambda x: x * torch.log(1 - torch.linspace(0, 1, 2, device=x.device) + 1e-8),
    lambda x: x * torch.log(1 - torch.eye(2, device=x.device) + 1e-8)[0],
    lambda x: torch.log((1 - torch.sigmoid(x).cfloat() + 1e-8).abs()),
]


def everything(x):
    return torch.cat([fn(x) for fn in CASES])


@pytest.mark.parametrize("route", routes.OURS + routes.USERS)
@pytest.mark.sampled
def test_constants_are_not_merged(route):
    x = torch.full((2,), 20.0)
    assert everything(x).isfinite().all()
    torch.testing.assert_close(route(everything, x), everything(x))


def test_nor_in_the_backward_pass():
    assert_same_on_every_route(CASES[0], torch.tensor([20.0, 0.5]))


def test_nor_the_divisors_of_a_gradient():
    def divergence(p, q):
        return p * torch.log(p / (q + 1e-20) + 1e-20)

    assert_same_gradients(divergence, torch.zeros(2), torch.zeros(2))


@pytest.mark.parametrize(
    "fn",
    [
        lambda y: y.softmax(-1),
        lambda y: y.transpose(0, 1).contiguous().log_softmax(-1),
        lambda y: (y - y.amax(-1, keepdim=True)).exp(),
    ],
    ids=["softmax", "log_softmax", "by hand"],
)
@pytest.mark.sampled
def test_a_masked_row_survives_a_scale_before_its_softmax(fn):
    x, mask = torch.randn(4, 16, 16), (torch.arange(16)[:, None] % 2) * torch.finfo().min
    assert_conforms(lambda x, mask: fn((x + mask) * 0.35), x.requires_grad_(), mask, only=["jit", "jax_grad"])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.binary_cross_entropy(x.sigmoid(), torch.zeros_like(x), reduction="none"),
        lambda x: torch.log(1 - x.tanh() ** 2 + 1e-8),
        lambda x: torch.log(1 + (-x).expm1() + 1e-8),
    ],
    ids=["sigmoid", "tanh", "expm1"],
)
@pytest.mark.sampled
def test_a_result_that_a_half_type_rounds_to_its_limit_has_no_slope(fn):
    assert_same_gradients(fn, torch.tensor([7.0, 8.0]).bfloat16())


def test_erf_stays_within_its_limits():
    x = torch.linspace(3, 6, 4000)
    assert_same_values(lambda x: (1 - x.erf()).sqrt().isfinite(), x)


@pytest.mark.parametrize("route", routes.OURS[:2])
def test_a_subnormal_epsilon_still_guards(route):
    def guarded(x):
        return torch.cat([x / (x + 1e-40), x * x.clamp(min=1e-45).log(), (x < 1e-40).float()])

    torch.testing.assert_close(route(guarded, torch.zeros(2)), guarded(torch.zeros(2)))


def test_attention_with_huge_scores_stays_finite():
    def attend(x):
        return torch.nn.functional.scaled_dot_product_attention(x * 1e5, x * 1e5, x, scale=0.3)

    x = torch.randn(2, 2, 8, 4)
    torch.testing.assert_close(fb.compile(attend)(x), attend(x))
