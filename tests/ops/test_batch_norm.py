import pytest
import torch
import torch.nn.functional as F

from tests.compare import assert_same_error
from tests.ops.layer_checks import assert_like_torch, learned


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("norm", [F.batch_norm, F.instance_norm])
def test_running_statistics(norm, training):
    def step(x, mean, variance, weight, bias):
        return norm(x, mean, variance, weight, bias, training), mean, variance

    assert_like_torch(step, learned(4, 3, 5), torch.randn(3), torch.rand(3) + 1, learned(3), learned(3))


def test_running_statistics_carry_no_gradient():
    def step(x, mean, variance):
        F.batch_norm(x, mean, variance, training=True)
        return x * mean * variance

    assert_like_torch(step, learned(4, 3), torch.zeros(3), torch.ones(3))


def test_wrong_number_of_channels_raises():
    assert_same_error(F.batch_norm, torch.ones(2, 3), torch.zeros(1), torch.ones(1), match="3 elements")
