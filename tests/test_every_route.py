"""64-bit types, torch's checks and an epsilon hold on every route, in the result and in the gradient."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
import transformers
from flax import nnx
from torch import nn

import flaxbridge as fb
from tests.compare import assert_same
from tests.meshes import make_mesh

GOOD, BAD = torch.tensor([100_001, 3, 77_778, 2**30]), torch.tensor([100_001, 3, -4, 2**30])
FROM_A_CALLBACK = jax.errors.JaxRuntimeError, ValueError


def delicate(weight, ids):
    """Each factor is wrong in 32 bits or without its epsilon. A negative id is out of range."""
    hashed = ids * 2_654_435_761 % 1_000
    tiny = (ids.double() + 2.0**-20 - ids.double()) * 2**20
    row = nn.functional.embedding(torch.where(ids < 0, ids, hashed % 2), weight)
    return (row[..., 0] * hashed * tiny.float() - torch.log(1 - torch.sigmoid(row[..., 1]) + 1e-8)) / 100


class Delicate(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([[1.0, 20.0], [2.0, 0.5]]))

    def forward(self, ids):
        return delicate(self.weight, ids)


def by_backward(model, ids):
    (out := model(ids)).sum().backward()
    return out, next(model.parameters()).grad


def eager(model):
    def run(ids):
        with fb.default_env():
            return by_backward(model.to("jax"), ids.to("jax"))

    return run


def compiled(model, **options):
    torch.compiler.reset()
    return functools.partial(by_backward, fb.compile(model, fb.CompileOptions(**options)))


def by_jax(fn, weights):
    """`fn(weights, ids)` is JAX code."""

    def loss(weights, ids):
        return (out := fn(weights, ids)).sum(), out

    gradient = jax.jit(jax.grad(loss, has_aux=True))
    return lambda ids: jax.block_until_ready(jax.tree.leaves(gradient(weights, fb.to_jax(ids)))[::-1])


def transformed(transform, model):
    jm = fb.JittableModule(model)
    return by_jax(transform(lambda weights, ids: jm.jax_call(weights, {}, ids)[0]), jm.jax_state()[0])


def scanned(fn):
    return lambda weights, ids: jax.lax.map(functools.partial(fn, weights), ids)


def sharded(fn):
    mesh = make_mesh(jax.sharding.AxisType.Auto, x=4)
    return jax.shard_map(fn, mesh=mesh, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x"))


def in_nnx(model):
    graph, weights, rest = nnx.split(fb.nn.TorchToNNX(model), nnx.Param, ...)
    return by_jax(lambda weights, ids: nnx.merge(graph, weights, rest, copy=True)(ids), weights)


def in_linen(model):
    layer = fb.nn.TorchToLinen(model)
    return by_jax(layer.apply, layer.init(jax.random.key(0), fb.to_jax(GOOD)))


def exported(model):
    weights, fn = fb.export.exported_program_to_jax(torch.export.export(model, (GOOD,)))
    return by_jax(lambda weights, ids: fn(weights, (ids,))[0], weights)


TRANSFORMS = {"jit": lambda fn: fn, "vmap": lambda fn: jax.vmap(fn, (None, 0))}
OURS = {
    "eager": eager,
    **{mode: functools.partial(compiled, mode=mode) for mode in ("jax", "export", "dynamo")},
    "fullgraph": functools.partial(compiled, fullgraph=True),
}
USERS = {
    **{
        name: functools.partial(transformed, transform)
        for name, transform in (TRANSFORMS | {"scan": scanned, "shard_map": sharded}).items()
    },
    "jax_view": lambda model: by_jax(fb.interop.jax_view(delicate), fb.to_jax(model.weight.detach())),
    "nnx": in_nnx,
    "linen": in_linen,
    "exported": exported,
}


@pytest.mark.parametrize("name", OURS | USERS)
def test_a_route(name):
    run = (OURS | USERS)[name](Delicate())
    assert_same(list(run(GOOD)), list(by_backward(Delicate(), GOOD)))
    with pytest.raises(IndexError if name in OURS else FROM_A_CALLBACK, match="index out of range"):
        run(BAD)


@pytest.mark.parametrize("parts", [1, 2])
def test_a_training_step(parts):
    jm, sgd = fb.JittableModule(fb.default_env().to_xla(Delicate())), optax.sgd(1.0)
    forward = functools.partial(jm.functional_call, "forward")
    step = fb.train.make_train_step(forward, lambda out, _: out.sum(), sgd, accumulate=parts)
    loss, weights, state = step(jm.params, {}, sgd.init(fb.to_jax(jm.params)), GOOD, None)
    with pytest.raises(IndexError):
        step(weights, {}, state, BAD, None)[0].cpu()  # On a GPU, the error comes with the read.
    out, gradient = by_backward(model := Delicate(), GOOD)
    assert_same([loss, weights["weight"]], [out.sum(), model.weight - gradient])


def test_a_serialized_export():
    weights, program = fb.export.exported_program_to_stablehlo(torch.export.export(Delicate(), (GOOD,)))
    loaded = jax.export.deserialize(program.serialize(vjp_order=1))
    run = by_jax(lambda weights, ids: loaded.call(weights, ([ids],))[0], weights)
    assert_same(run(GOOD), list(by_backward(Delicate(), GOOD)))
    out, gradient = run(BAD)
    assert jnp.isnan(out).all() and jnp.isnan(gradient).any()


class DelicateEmbedding(nn.Embedding):
    def forward(self, ids):
        weight = self.weight.new_tensor([[1.0, 20.0], [2.0, 0.5]]) + self.weight[0, 0]
        return super().forward(ids) + delicate(weight, ids * 70_001)[..., None].sin() * self.weight[1]


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["loop", "steps"])
def test_generation(options):
    config = transformers.GPT2Config(
        vocab_size=32,
        n_embd=8,
        n_layer=1,
        n_head=1,
        tie_word_embeddings=False,
        eos_token_id=None,
        bos_token_id=None,
    )
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[5, 6, 7]])
    model.set_input_embeddings(DelicateEmbedding(32, 8))
    options = options | {"max_new_tokens": 8}
    assert torch.equal(fb.generate(model, ids, **options), model.generate(ids, **options))
    with pytest.raises(IndexError):
        fb.generate(model, ids + 26, **options)
