"""The children of `TorchToNNX`, called and replaced, and first values that are not copies; against plain torch."""

import copy

import jax
import jax.numpy as jnp
import pytest
import torch
import transformers
from flax import nnx
from torch import nn
from torch.utils.checkpoint import checkpoint

import flaxbridge as fb
from flaxbridge.nn import TorchToNNX
from tests.checkpoint.test_pretrained import TEXT
from tests.compare import assert_same
from tests.nn.test_following import Backbone
from tests.nn.test_state import Coder
from tests.program.test_extensions import Net

pytestmark = pytest.mark.usefixtures("full_precision")
call = nnx.jit(lambda layer, x: layer(x))
X = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))


def tied():
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    net[2].weight = net[0].weight
    return net


def test_children_are_called_with_the_wrappers_variables_and_modes():
    net, x = Backbone().extend([nn.Dropout(0.5)]), fb.to_jax(X)
    net[2].weight = net[0].weight
    layer = TorchToNNX(copy.deepcopy(net), rngs=nnx.Rngs(0))
    layer[0].weight[...] *= 2
    net[0].weight.data *= 2
    assert_same([call(layer[1], x), layer[1].running_mean[...]], [net[1](X), net[1].running_mean])
    layer.train(), net.train()
    assert_same(
        nnx.jit(lambda m: [child(x) for child in list(m)[:3]])(layer), [child(X) for child in list(net)[:3]]
    )
    assert (layer[-1](x) != layer[-1](x)).any() and (layer[3](x, deterministic=True) == x).all()
    assert layer[2].weight is layer[0].weight and layer[2].in_features == 3 and len(layer) == 4
    layer[3].p = 1.0
    assert not layer[3](x).any()
    with pytest.raises(fb.StateError, match=r"no variable for Backbone's 2\.weight"):
        call(layer[2], x)
    with pytest.raises(AttributeError, match="would not see"):
        layer[2].weight = nnx.Param(x)


def test_a_childs_methods_store_in_the_wrapper():
    net, x = nn.ModuleDict({"coder": Coder()}), torch.randn(2)
    layer = TorchToNNX(copy.deepcopy(net))
    layer.coder.encode(fb.to_jax(x)), net.coder.encode(x)
    assert_same(layer["coder"].decode(fb.to_jax(x)), net.coder.decode(x))


def test_replaced_children_train_and_a_tie_survives():
    net, x = tied(), fb.to_jax(X)
    layer = TorchToNNX(copy.deepcopy(net))
    layer[0], layer[1] = nnx.Linear(3, 3, rngs=nnx.Rngs(0)), nnx.relu
    layer[2] = nnx.LoRA(3, 2, 3, base_module=layer[2], b_initializer=nnx.initializers.ones, rngs=nnx.Rngs(0))
    kernel, a = (fb.to_torch(w[...]).cpu().requires_grad_() for w in (layer[0].kernel, layer[2].lora_a))
    (expected := net[2](hidden := (X @ kernel).relu()) + hidden @ a @ torch.ones(2, 3)).sum().backward()
    grads = nnx.jit(nnx.grad(lambda m: m(x).sum()))(layer)
    found = grads["0"]["kernel"], grads["2"]["lora_a"], grads["2"]["base_module"]["weight"]
    assert_same([layer(x), *(g[...] for g in found)], [expected, kernel.grad, a.grad, net[2].weight.grad])
    assert len(jax.tree.leaves(grads)) == 6
    with pytest.raises(ValueError, match="no place for the Linear that has replaced 0"):
        layer.to_torch()
    with pytest.raises(TypeError, match="Wrap it in TorchToNNX"):
        layer[0] = nn.Linear(3, 3)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", [Checkpointed, nn.Sequential])
def test_a_replacement_keeps_its_state_and_follows_the_mode(kind):
    net, x, rngs = kind(nn.BatchNorm1d(3), nn.Identity(), nn.Dropout(0.5)), fb.to_jax(X), nnx.Rngs(0)
    layer = TorchToNNX(copy.deepcopy(net), rngs=rngs)
    layer[1] = nnx.Sequential(nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    layer[0], layer[2] = nnx.Sequential(layer[0]), nnx.Sequential(layer[2])
    twin = nnx.clone(layer[1])
    for _ in range(2):
        y, expected = call(layer, x), twin(fb.to_jax(net[0](X).detach()))
        assert_same(y, jnp.where(y == 0, 0, 2 * expected))
        assert 0 < (y != 0).sum() < (expected != 0).sum()
    layer.eval(), twin.eval(), net.eval()
    assert_same(call(layer, x), twin(fb.to_jax(net[0](X).detach())))


def test_a_parent_that_would_bypass_the_replacement_raises():
    class Reading(nn.Sequential):
        def forward(self, x):
            return self[0](x.to(self[0].weight.dtype)) if x.ndim == 1 else x @ self[0].weight

    layer = TorchToNNX(Reading(nn.Linear(3, 3)))
    layer[0] = jnp.sin
    assert_same(layer(fb.to_jax(X[0])), X[0].sin())
    with pytest.raises(fb.StateError, match=r"reads 0\.weight itself"):
        layer(fb.to_jax(X))


class Passing(nnx.Module):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


@pytest.mark.slow
def test_a_wrapped_block_fills_the_cache_and_a_wrapped_head_keeps_its_tie():
    net = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, tie_word_embeddings=True)).eval()
    layer, ids = TorchToNNX(net), torch.tensor([[3, 4, 5]])
    layer.model.layers[0], layer.lm_head = Passing(layer.model.layers[0]), Passing(layer.lm_head)

    def last(model, ids):
        return model(ids[:, 2:], past_key_values=model(ids[:, :2]).past_key_values).logits

    assert layer.config is net.config
    assert_same(nnx.jit(last)(layer, fb.to_jax(ids)), net(ids).logits[:, 2:])
    hidden = torch.randn(8)
    assert_same(nnx.jit(lambda m: m.lm_head(fb.to_jax(hidden)))(layer), net.lm_head(hidden))


class Custom(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        nn.init.normal_(self.weight)


def test_a_meta_model_has_shapes_and_gets_values():
    with torch.device("meta"):
        net, custom = tied(), Custom()
    abstract = nnx.eval_shape(lambda: (TorchToNNX(net, rngs=nnx.Rngs(0)), TorchToNNX(custom)))
    assert [x.shape for x in jax.tree.leaves(nnx.state(abstract, nnx.Param))] == [
        (3,),
        (3, 3),
        (3,),
        (3,),
        (3, 3),
    ]
    layer = TorchToNNX(net, rngs=nnx.Rngs(0))
    assert 0.3 < abs(layer[0].weight[...]).max() <= 3**-0.5 and net[0].weight.is_meta
    restored = nnx.merge(nnx.graphdef(abstract[0]), nnx.state(layer))
    assert_same(restored(fb.to_jax(X)), layer.to_torch()(X))
    with pytest.raises(ValueError, match=r"Custom.__init__ initialises"):
        TorchToNNX(custom)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=r"Custom.__init__ initialises"):
        nnx.jit(lambda: TorchToNNX(custom))().weight[...].block_until_ready()


def ensemble(build):
    return nnx.vmap(lambda key: TorchToNNX(build(), rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 2)
    )


def assert_drawn_apart(weights, bound):
    assert (weights[0] != weights[1]).all() and abs(weights[...]).max() <= bound


@pytest.mark.slow
def test_the_members_of_an_ensemble_differ_however_the_module_was_made():
    template = nn.Linear(3, 1)
    for build in (lambda: nn.Linear(3, 1), lambda: copy.deepcopy(template), lambda: template):
        members = ensemble(build)
        assert_drawn_apart(members.weight, 3**-0.5), assert_drawn_apart(members.bias, 3**-0.5)


@pytest.mark.slow
def test_an_ensemble_of_cloned_layers_and_one_that_is_built_under_jit():
    members = ensemble(
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 2)
    )
    assert_drawn_apart(members.layers[1].linear1.weight, 0.5)
    assert (members.layers[1].norm1.weight[...] == 1).all()
    net, keys = nn.Linear(3, 3), jax.random.split(jax.random.key(0), 2)
    build = nnx.jit(lambda key: TorchToNNX(net, rngs=nnx.Rngs(key)))
    assert_same(build(keys[0]).weight[...], net.weight)
    assert_same(nnx.vmap(build)(keys).weight[...], ensemble(lambda: net).weight[...])


@pytest.mark.slow
def test_an_ensemble_keeps_trained_weights_or_raises():
    trained, keys = nn.Linear(32, 32), jax.random.split(jax.random.key(0), 2)
    trained.weight.data *= 4
    twice = torch.stack([trained.weight] * 2).detach()

    def loaded():
        (net := nn.Linear(3, 3)).load_state_dict(nn.Linear(3, 3).state_dict())
        return net

    for build in (lambda: trained, lambda: copy.deepcopy(trained), loaded, Custom):
        with pytest.raises(ValueError, match=r"To keep them in all members, pass rngs=nnx.Rngs\(dropout=key"):
            ensemble(build)
    assert nnx.eval_shape(lambda: ensemble(lambda: trained)).weight.shape == (2, 32, 32)
    wrap = nnx.vmap(lambda rngs: TorchToNNX(trained, rngs=rngs))
    assert_same(wrap(nnx.Rngs(dropout=keys)).weight[...], twice)
    assert_same(
        nnx.vmap(lambda key: TorchToNNX(trained, rngs=nnx.Rngs(0, dropout=key)))(keys).weight[...], twice
    )
    frozen = copy.deepcopy(trained).requires_grad_(False)
    for layers in ((trained, nn.Linear(4, 3, device="meta")), (frozen, nn.Linear(4, 3))):
        members = ensemble(lambda layers=layers: nn.Sequential(*layers))
        assert_same(members[0].weight[...], twice), assert_drawn_apart(members[1].weight, 0.5)


def test_importing_adds_no_hook_to_torch():
    hooks = {name: x for name, x in vars(nn.modules.module).items() if name.endswith("_registration_hooks")}
    assert not [x for found in hooks.values() for x in found.values() if "flaxbridge" in x.__module__]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_an_ensemble_of_hugging_face_models(device):
    def build():
        with torch.device(device):
            return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT))

    members, ids = ensemble(build), torch.tensor([[3, 4, 5]])
    logits = nnx.vmap(lambda m: m(fb.to_jax(ids)).logits)(members)
    assert (logits[0] != logits[1]).all()
    assert members.lm_head.weight[...].std() == pytest.approx(0.02, rel=0.2)
    assert_same(logits[1], jax.tree.map(lambda x: x[1], members).to_torch()(ids).logits)


def test_containers_give_their_layers_as_in_torch():
    net = nn.ModuleDict(
        {"a": nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), "b": nn.ModuleList()}
    )
    layer = TorchToNNX(net)
    assert list(layer) == list(layer.keys()) == ["a", "b"] and "a" in layer and layer["b"][:] == []
    assert dict(layer.items()) == {"a": layer.a, "b": layer.b} and list(layer.a)[2] is layer.a[2]
    assert_same(layer.a[:2](fb.to_jax(X)), net["a"][:2](X))


@pytest.mark.slow
def test_layers_that_a_scan_builds_differ_if_their_keys_do():
    net, keys = nn.Linear(3, 3), jax.random.split(jax.random.key(0), 2)

    def stack(rngs):
        return nnx.scan(lambda key: TorchToNNX(net, rngs=rngs(key)), in_axes=0, out_axes=0)(keys).weight

    assert_drawn_apart(stack(nnx.Rngs), 3**-0.5)
    assert_same(stack(lambda key: nnx.Rngs(0, dropout=key))[1], net.weight)


def test_a_replacement_follows_torchs_grad_mode_and_takes_a_hook():
    def code(net, x):
        with torch.no_grad():
            fixed = net.fc(x)
        (y := net.fc(x)).register_hook(lambda gradient: gradient * 3)
        return y * fixed

    layer, x = TorchToNNX(net := Net(code)), X[:, :2]
    layer.fc = nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))
    layer.fc.kernel[...] = fb.to_jax(net.fc.weight).T
    gradients = nnx.jit(nnx.grad(lambda layer: layer(x.numpy()).sum()))(layer)
    assert_same(gradients.fc.kernel[...].T, torch.autograd.grad(net(x).sum(), net.fc.weight)[0])
