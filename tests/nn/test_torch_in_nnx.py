"""`TorchToNNX` against plain torch."""

import contextlib
import copy

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest
import torch
from flax import nnx
from torch import nn

from flaxbridge.checkpoint import port_to_flax, port_to_torch
from flaxbridge.nn import TorchToNNX
from tests.compare import assert_same, gradients_of
from tests.nn.models import ENV, TorchNet, wrapped
from tests.small_modules import Function

pytestmark = pytest.mark.usefixtures("full_precision")
call = nnx.jit(lambda layer, x: layer(x))


def named(state):
    return {".".join(path): variable[...] for path, variable in nnx.to_flat_state(state)}


def test_variables_have_torchs_names_and_the_right_kinds():
    model = TorchNet()
    model.head.bias.requires_grad_(False)
    layer = TorchToNNX(model, rngs=nnx.Rngs(0))
    _, params, statistics, _, rest = nnx.split(layer, nnx.Param, nnx.BatchStat, nnx.RngState, ...)
    assert_same(named(params), {n: p for n, p in model.named_parameters() if p.requires_grad})
    assert_same(named(statistics), dict(model.body.named_buffers("body")))
    assert set(named(rest)) == {"gain", "head.bias"} and layer.body[0].weight.shape == (4, 3)
    assert set(named(nnx.state(TorchToNNX(wrapped("nnx")), nnx.BatchStat))) == {"norm.mean", "norm.var"}


def test_a_tied_weight_is_one_variable(tied_model):
    grads = nnx.jit(nnx.grad(lambda m: m(jnp.ones(1)).sum()))(TorchToNNX(tied_model))
    assert {name: g.item() for name, g in named(grads).items()} == {"0.weight": 6}


def test_gradients_and_statistics_under_remat():
    model, x = TorchNet(), torch.randn(8, 3)
    layer = TorchToNNX(copy.deepcopy(model), rngs=nnx.Rngs(0))
    grads = nnx.jit(nnx.grad(nnx.remat(lambda m, x: jnp.square(m(x)).mean())))(layer, ENV.t2j_copy(x))
    model(x).square().mean().backward()
    assert_same([named(grads), layer.to_torch().state_dict()], [gradients_of(model), model.state_dict()])


def test_dropout_follows_the_stream_and_the_mode():
    model, x = nn.Dropout(0.5), jnp.ones(64)
    layer, twin, other = (TorchToNNX(model, rngs=nnx.Rngs(dropout=seed)) for seed in (0, 0, 1))
    first = call(layer, x)
    assert (first == twin(x)).all() and (first != call(layer, x)).any() and (first != call(other, x)).any()
    assert (nnx.view(layer, deterministic=True)(x) == 1).all()
    layer.eval()
    assert (jax.jit(layer.__call__)(x) == 1).all() and model.training
    with pytest.raises(ValueError, match=r"rngs=nnx.Rngs\(0\)"):
        TorchToNNX(model)(x)
    assert not TorchToNNX(model)(x, rngs=nnx.Rngs(0)).all()


def test_each_layer_keeps_its_mode_until_flax_sets_it():
    model, x = TorchNet(0.5), torch.randn(8, 3)
    model.body[1].eval(), model.body[3].eval()
    layer = TorchToNNX(model, rngs=nnx.Rngs(0))
    assert_same(call(layer, ENV.t2j_copy(x)), model(x))
    layer.train()
    layer.set_attributes(deterministic=True)
    y = call(layer, ENV.t2j_copy(x))
    assert not model.body[1].training and model.head.training
    model.body[1].train()
    assert_same([y, layer.body[1].running_mean[...]], [model(x), model.body[1].running_mean])


def test_a_stack_under_vmap_and_scan():
    models, x = [nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)) for _ in range(2)], torch.randn(4, 3)
    layers = [TorchToNNX(model) for model in models]
    states = jax.tree.map(lambda *a: jnp.stack(a), *map(nnx.state, layers))
    stack, array = nnx.merge(nnx.graphdef(layers[0]), states), ENV.t2j_copy(x)
    each = nnx.jit(nnx.vmap(lambda m, x: m(x), in_axes=(0, None)))(stack, array)
    chained = nnx.scan(lambda x, m: m(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(array, stack)
    assert_same([each, chained], [torch.stack([m(x) for m in models]), models[1](models[0](x))])
    assert_same(stack[1].running_var[...], torch.stack([m[1].running_var for m in models]))


def test_methods_and_containers():
    model, x = TorchNet(), torch.randn(2, 3)
    layer, array = TorchToNNX(model), ENV.t2j_copy(x)
    assert_same(
        [layer.encode(array, scale=2.0), layer(array, 2.0, method="encode")], [model.encode(x, 2.0)] * 2
    )
    assert jax.tree.structure(copy.deepcopy(layer)) == jax.tree.structure(layer) and "head" in repr(layer)
    assert not hasattr(layer, "decode")


def test_orbax_restores_into_an_abstract_layer(tmp_path):
    trained, fresh = TorchNet(), TorchNet()
    graph, state = nnx.split(nnx.eval_shape(lambda: TorchToNNX(fresh, rngs=nnx.Rngs(0))))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(TorchToNNX(trained, rngs=nnx.Rngs(0))))
        checkpointer.wait_until_finished()
        state = checkpointer.restore(tmp_path / "state", state)
    nnx.replace_by_pure_dict(state, nnx.to_pure_dict(state))
    assert nnx.merge(graph, state).to_torch() is fresh
    assert_same(fresh.state_dict(), trained.state_dict())


def test_porting_moves_the_variables_as_they_are():
    trained, fresh = (nn.Sequential(TorchNet(), nn.Linear(2, 2)) for _ in range(2))
    trained(torch.randn(4, 3))
    layer = port_to_flax(trained, TorchToNNX(copy.deepcopy(fresh), rngs=nnx.Rngs(0)))
    assert_same(port_to_torch(layer, fresh).state_dict(), trained.state_dict())


def test_wrong_use_says_what_is_wrong():
    with pytest.raises(TypeError, match=r"instance of a torch\.nn\.Module"):
        TorchToNNX(nn.Linear)
    with pytest.raises(TypeError, match=r"nnx.Rngs\(0\)"):
        TorchToNNX(nn.Linear(1, 1), rngs=0)
    with pytest.raises(ValueError, match=r"member 'rngs'.*Rename"):
        TorchToNNX(nn.ModuleDict({"rngs": nn.Linear(1, 1)}))


def test_a_weights_hook_gets_the_sum_over_its_calls():
    net, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
    net.weight.register_hook(lambda gradient: gradient.clamp(max=1.5))
    with jax.checking_leaks():
        gradient = nnx.jit(nnx.grad(lambda layer: (layer(x.numpy()) + layer(x.numpy())).sum()))(
            TorchToNNX(net)
        )
    (net(x) + net(x)).sum().backward()
    assert_same(gradient.weight[...], net.weight.grad)


@pytest.mark.parametrize("draws", [False, True])
def test_control_flow_needs_a_stream_only_if_it_draws(draws):
    def branch(x):
        return torch.cond(x.sum() > 0, lambda x: x * 2, torch.rand_like if draws else torch.neg, (x,))

    with pytest.raises(ValueError, match="has no stream") if draws else contextlib.nullcontext():
        assert nnx.jit(lambda layer, x: layer(x))(TorchToNNX(Function(branch)), jnp.ones(1)) == 2
