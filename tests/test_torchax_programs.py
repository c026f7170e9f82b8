"""Programs in torchax's idioms, with only the import changed."""

import copy
import functools

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import flaxbridge as torchax
from flaxbridge import interop


@pytest.fixture(autouse=True)
def _enabled():
    torchax.enable_globally()
    yield
    torchax.disable_globally()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.width, self.head = 3, nn.Linear(3, 2)

    def forward(self, x):
        return self.head(x).tanh()

    def logits(self, x):
        return self.head(x)


def test_the_tensor_class_and_its_way_back():
    x = torch.arange(3.0, device="jax", requires_grad=True)
    assert type(x) is torchax.tensor.Tensor
    back = x.torch()
    assert type(back) is torch.Tensor and not back.requires_grad and back.tolist() == [0, 1, 2]


def test_a_seed_may_be_a_tensor():
    draws = []
    for seed in (5, torch.tensor(5, device="jax")):
        torchax.default_env().manual_seed(seed)
        draws.append(torch.rand(3, device="jax").tolist())
    assert draws[0] == draws[1]


def test_a_wrapper_offers_the_attributes_of_its_module():
    model, x = Net(), torch.ones(1, 3)
    wrapper = interop.JittableModule(model)
    assert wrapper.width == 3 and wrapper.head is model.head
    torch.testing.assert_close(wrapper.logits(x), model.logits(x))
    torch.testing.assert_close(wrapper.jittable_call("logits", x), model.logits(x))
    assert copy.deepcopy(wrapper).head is not model.head
    wrapper.make_jitted("logits")
    wrapper.head = wrapper.extra = other = nn.Identity()
    assert model.head is model.extra is other and "logits" not in vars(model)
    torch.testing.assert_close((wrapper(x), wrapper.logits(x)), (x.tanh(), x))
    with pytest.raises(AttributeError, match="depth"):
        _ = wrapper.depth


def test_a_state_dict_through_a_jitted_functional_call():
    model, x = Net(), torch.ones(1, 3)
    expected = model(x)
    model.to("jax")
    jitted = interop.jax_jit(lambda weights, x: torch.func.functional_call(model, weights, x))
    torch.testing.assert_close(jitted(model.state_dict(), x.to("jax")).cpu(), expected)
    states, fn = torchax.extract_jax(model, dedup_parameters=True)
    torch.testing.assert_close(torchax.to_torch(jax.jit(fn)(states, (jnp.ones((1, 3)),))).cpu(), expected)


def test_a_training_step_that_the_program_jits_itself():
    model, x, y = Net(), torch.randn(4, 3), torch.randn(4, 2)
    wrapper = interop.JittableModule(copy.deepcopy(model).to("jax"))
    optimizer, reference = (
        optax.sgd(0.1, momentum=0.9),
        torch.optim.SGD(model.parameters(), 0.1, momentum=0.9),
    )
    step = torchax.train.make_train_step(
        functools.partial(wrapper.functional_call, "forward"), F.mse_loss, optimizer
    )
    step = interop.jax_jit(step, kwargs_for_jax_jit={"donate_argnums": (0, 2)})
    weights, opt_state = wrapper.params, interop.call_jax(optimizer.init, wrapper.params)
    for _ in range(3):
        _, weights, opt_state = step(weights, wrapper.buffers, opt_state, x.to("jax"), y.to("jax"))
        reference.zero_grad()
        F.mse_loss(model(x), y).backward()
        reference.step()
    torch.testing.assert_close({name: w.cpu() for name, w in weights.items()}, dict(model.named_parameters()))


@pytest.mark.parametrize("transformation", [jax.jit, jax.remat, jax.vmap])
def test_a_viewed_transformation_gives_a_torch_function(transformation):
    x = torch.arange(3.0, device="jax", requires_grad=True)
    interop.torch_view(transformation)(torch.sin)(x).sum().backward()
    torch.testing.assert_close(x.grad.cpu(), torch.arange(3.0).cos())
    slope = interop.torch_view(jax.grad)(lambda x: x.sin().sum())
    torch.testing.assert_close(slope(x.detach()).cpu(), torch.arange(3.0).cos())
