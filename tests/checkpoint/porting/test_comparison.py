import jax
import pytest
import torch
from flax import linen, nnx
from torch import nn

from flaxbridge.checkpoint import compare_layers, port_to_flax
from tests.checkpoint.porting.models import KEY, NET_NAMES, LinenNet, TorchNet, assert_same_bits, randomized


@pytest.fixture
def ported():
    model, x = randomized(TorchNet()).train(), torch.randn(2, 3, 5, 5)
    shapes = jax.eval_shape(lambda: LinenNet().init(KEY, x.movedim(1, -1).numpy(), False))
    return model, port_to_flax(model, shapes, rename=NET_NAMES), x


def test_equal_models_agree_and_are_left_as_they_were(ported):
    model, variables, x = ported
    before = TorchNet()
    before.load_state_dict(model.state_dict())
    result = compare_layers(model, LinenNet().bind(variables), x, rename=NET_NAMES)
    assert result.ok and result.layer is None and list(result.errors) == ["conv", "norm", "fc", ""]
    assert model.training
    assert_same_bits(model, before)


@pytest.mark.parametrize(
    ("module", "layer", "note"),
    [
        (LinenNet(epsilon=0.1), "norm", "epsilon is 1e-05 in torch and 0.1 in Flax"),
        (LinenNet(activation=linen.gelu), "fc", "between norm and there"),
    ],
)
def test_the_first_layer_that_differs_is_named(ported, module, layer, note):
    model, variables, x = ported
    result = compare_layers(model, (module, variables), x, rename=NET_NAMES)
    assert not result and result.layer == layer and note in str(result)


def test_flattening_in_another_order_is_found():
    model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.Flatten(), nn.Linear(9, 2))
    rngs = nnx.Rngs(0)
    other = nnx.Sequential(
        nnx.Conv(2, 3, 1, rngs=rngs), lambda x: x.reshape(1, -1), nnx.Linear(9, 2, rngs=rngs)
    )
    x = torch.randn(1, 2, 3)
    assert compare_layers(model, port_to_flax(model, other, sample_args=x.mT), x).ok
    other.layers[2].kernel[...] = jax.numpy.asarray(model[2].weight.detach().numpy().T)
    assert compare_layers(model, other, x).layer == "2"
    assert type(other.layers[0]) is nnx.Conv


def test_a_difference_after_the_last_layer_and_a_nan():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.randn(3, 2)
    other = port_to_flax(model, nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.relu))
    assert compare_layers(model, other, x.numpy()).layer == ""
    other.layers[0].bias[...] *= float("nan")
    assert compare_layers(model, other, x).layer == "0"


def test_a_recurrent_layer_that_takes_time_first():
    layer, x = nn.LSTM(2, 3), torch.randn(4, 1, 2)
    other = port_to_flax(layer, nnx.RNN(nnx.OptimizedLSTMCell(2, 3, rngs=nnx.Rngs(0))))
    assert compare_layers(layer, other, x, flax_args=(x.transpose(0, 1),))
    assert not compare_layers(layer, other, x)


def test_variables_alone_cannot_run(ported):
    with pytest.raises(TypeError, match=r"module\.bind"):
        compare_layers(*ported)


def test_an_error_that_creeps_past_the_bound_is_not_blamed_on_a_sound_layer():
    model = nn.Sequential(nn.Linear(1, 1), nn.Identity(), nn.Linear(1, 1), nn.Linear(1, 1))
    for layer, bias in (model[0], 0.0), (model[2], 0.0), (model[3], -0.5):
        layer.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.tensor([bias])})
    first, *rest = (nnx.Linear(1, 1, rngs=nnx.Rngs(0)) for _ in range(3))
    other = port_to_flax(model, nnx.Sequential(first, lambda x: x * 1.00007, *rest))

    result = compare_layers(model, other, torch.ones(1, 1))  # The last bias doubles the relative error.
    assert result.layer == "3" and "already 7e-05 at 2" in str(result) and "its weights" not in str(result)
    assert "between 0 and there" in str(compare_layers(model, other, torch.ones(1, 1), tolerance=1e-5))

    model[2].bias.data -= 0.5
    result = compare_layers(model, port_to_flax(model, other), torch.ones(1, 1))
    assert result.layer == "2" and "between 0 and there" in str(result)
