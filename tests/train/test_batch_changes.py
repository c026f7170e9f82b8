"""What a step's code does to its batch reaches the caller, as in a torch loop."""

import functools

import jax.numpy as jnp
import optax
import pytest
import torch
from torch import nn

import flaxbridge as fb
from tests.compare import assert_same
from tests.program.test_extensions import Net

SGD = optax.sgd(0.1)


def in_place(net, batch):
    return net.fc(batch["x"].mul_(0.5))


def a_state(net, batch):
    y = net.fc(batch["x"] + batch["state"])
    batch["state"].copy_(y.detach())
    return y


def replaced(net, batch):
    batch["x"] = batch["x"].repeat(1, 2)[:, :2].double().float() * 2
    batch["state"] = batch["state"][:, :1]
    return net.fc(batch["x"])


def removed_and_added(net, batch):
    batch["seen"] = [batch.pop("state", batch["x"]) + 1, "text"]
    return net.fc(batch["x"])


def torch_step(net):
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def step(batch, label):
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(net(batch), label)).backward()
        optimizer.step()
        return loss

    return step


def our_step(net, **options):
    jm = fb.JittableModule(fb.default_env().to_xla(net))
    forward = functools.partial(jm.functional_call, "forward")
    step = fb.train.make_train_step(forward, nn.functional.mse_loss, SGD, **options)
    return lambda batch, label: step(jm.params, jm.buffers, SGD.init(fb.to_jax(jm.params)), batch, label)[0]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("code", [in_place, a_state, replaced, removed_and_added])
def test_the_caller_sees_changes_to_the_batch(code, accumulate):
    def history(step):
        first = torch.arange(8.0).view(4, 2) / 8
        batch = {"x": first, "state": torch.ones(4, 2), "other": (other := torch.ones(4))}
        losses = [step(batch, torch.zeros(4, 2)) for _ in range(2)]
        assert batch["other"] is other and type(batch["x"]) is torch.Tensor
        return losses, first, batch

    assert_same(history(our_step(Net(code), accumulate=accumulate)), history(torch_step(Net(code))))


def test_a_tensor_that_is_both_input_and_label():
    def history(step):
        x = torch.ones(4, 2)
        return step({"x": x}, x), x

    assert_same(history(our_step(Net(in_place))), history(torch_step(Net(in_place))))


def test_a_write_to_an_input_that_overlaps_the_label_raises():
    tokens = torch.ones(4, 3)
    with pytest.raises(fb.StateError, match="shares memory"):
        our_step(Net(in_place))({"x": tokens[:, :-1]}, tokens[:, 1:])
    assert (tokens == 1).all()


def test_an_array_in_a_batch_is_a_value():
    batch = {"x": (x := jnp.ones((4, 2)))}
    our_step(Net(in_place))(batch, x)
    assert batch["x"] is x and (x == 1).all()


def test_value_and_grad_replaces_an_entry_and_leaves_its_tensor_alone(env):
    def loss(weights, batch, log):
        weights["w"], batch["x"] = weights["w"] * 2, batch["x"] / 255
        log.append(batch.pop("y") + 1)
        return (weights["w"] * batch["x"]).sum()

    def history(value_and_grad, device):
        w, x, log = torch.ones(2, device=device), torch.ones(2, device=device), []
        weights, batch = {"w": w}, {"x": x, "y": x + 1}
        return value_and_grad(weights, batch, log), weights, batch, log, w, x

    def in_torch(weights, *rest):
        value = loss({"w": weights["w"].requires_grad_()}, *rest)
        return value, {"w": torch.autograd.grad(value, weights["w"])[0]}

    assert_same(history(fb.interop.jax_value_and_grad(loss), "jax"), history(in_torch, "cpu"))


def test_a_batch_that_refuses_the_write_costs_no_weights():
    with torch.inference_mode():
        x = torch.ones(4, 2)
    with pytest.raises(RuntimeError, match="inference tensor"):
        our_step(net := Net(in_place))({"x": x}, torch.zeros(4, 2))
    torch_step(expected := Net(in_place))({"x": torch.ones(4, 2)}, torch.zeros(4, 2))
    assert_same(net.fc.weight, expected.fc.weight)


def test_columns_of_one_table_and_a_key_that_a_buffer_has_too():
    def code(net, batch):
        net.step = net.step + 1
        return in_place(net, batch)

    def history(make_step):
        (net := Net(code)).register_buffer("step", torch.zeros(()))
        table = torch.ones(4, 4)
        return make_step(net)({"x": table[:, :2], "step": 0}, table[:, 2:]), table, net.step

    assert_same(history(our_step), history(torch_step))
