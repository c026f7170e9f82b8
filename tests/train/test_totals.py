"""With `accumulate`, any loss gives the whole batch's value and gradient in plain torch, or raises."""

import copy
import functools

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
import transformers
from flax import nnx
from torch import nn
from torch.utils.checkpoint import checkpoint

import flaxbridge as fb
from flaxbridge.train import make_train_step
from tests.checkpoint.test_pretrained import MODELS
from tests.compare import assert_same
from tests.train.test_accumulation import X, Y
from tests.train.test_step import SGD, step_for


def summed(out, y):
    return F.cross_entropy(out, y, reduction="sum")


def each(out, y):
    return F.cross_entropy(out, y, reduction="none")


def in_place(out, y):
    loss = torch.zeros(())
    loss += summed(out, y)
    loss /= len(y)
    return loss


def standardised(out, y):
    reward = y.clamp(min=-1).float()
    centred = reward - reward.mean()
    return (out[:, 0] * centred / centred.square().mean().sqrt()).mean()


def routed(back):
    """Sorts two copies of each row by their experts. `back` undoes that."""

    def loss_fn(out, y):
        experts, order = out.topk(2).indices.flatten().sort()
        return (back(out, (out[order // 2] * (experts[:, None] + 1)).tanh(), order) * out).sum()

    return loss_fn


def by_inverse(out, rows, order):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order))
    return rows[inverse].view(-1, 2, 3).sum(1)


def first_cleared(out, y):
    (out := out.clone())[0] = 0
    return out.sum()


def in_jax(fn):
    return lambda out, y: (fb.interop.j2t_autograd(fn)(out, y.clamp(0, 1)) * out).sum()


def numbers(y):
    return torch.arange(len(y))


EXACT = {
    "a scaled sum": lambda out, y: 0.5 * summed(out, y),
    "a sum": summed,
    "a sum, a mean and a constant": lambda out, y: out.square().sum() + F.cross_entropy(out, y) + 3,
    "over a constant": lambda out, y: summed(out, y) / 8,
    "over the length": lambda out, y: summed(out, y) / len(y) + (out / out.numel()).sum(),
    "over a tensor of the length": lambda out, y: summed(out, y) / torch.tensor([len(y)]),
    "over a sum of ones": lambda out, y: summed(out, y) / torch.ones(len(y)).sum(),
    "in place": in_place,
    "weighted by a product": lambda out, y: each(out, y) @ (y + 101.0) / (y + 101.0).sum(),
    "normalised weights": lambda out, y: (each(out, y) * ((y > 0) / (y > 0).sum())).sum(),
    "in two steps": lambda out, y: out.square().sum(0).mean() + out.mean(1).sum(),
    "a root": lambda out, y: F.mse_loss(out, torch.ones_like(out)).sqrt(),
    "dice": lambda out, y: (out.sigmoid()[:, 0] * (y > 0)).sum() / (out.sigmoid().sum() + 1e-6),
    "a selection": lambda out, y: out[y >= 0].square().mean() + F.l1_loss(out[y > 0], out[y > 0] * 2),
    "batchmean": lambda out, y: F.kl_div(out.log_softmax(1), (2 * out).softmax(1), reduction="batchmean"),
    "standardised": standardised,
    "in a checkpoint": lambda out, y: checkpoint(
        lambda out: out.square().sum().sqrt(), out, use_reentrant=False
    ),
    "by class": lambda out, y: torch.zeros(3, 3).index_add(0, y.clamp(min=0), out).square().sum(),
    "over the greatest": lambda out, y: (out / out.detach().abs().max()).sum() * (y > 1).any(),
    "a router that inverts": routed(by_inverse),
    "a router that sorts twice": routed(lambda out, rows, order: rows[order.argsort()].view(-1, 2, 3).sum(1)),
    "a router that adds": routed(lambda out, rows, order: out.index_add(0, order // 2, rows)),
    "flat positions": lambda out, y: out.flatten()[numbers(y) * 3 + y.clamp(min=0)].sum(),
    "the batch twice": lambda out, y: F.cross_entropy(torch.cat([out, 2 * out]), y.repeat(2)),
    "JAX code for each row": in_jax(lambda out, y: jnp.take_along_axis(jax.nn.softmax(out), y[:, None], 1)),
    "an unused slice": lambda out, y: (out[1:], out.std(), out[torch.arange(len(y)), y.clamp(min=0)].sum())[
        2
    ],
}
REFUSED = {
    "matmul": lambda out, y: F.cross_entropy(out @ out.T, torch.arange(len(y))),
    "chunk": lambda out, y: torch.sub(*out.chunk(2)).square().mean(),
    "getitem": lambda out, y: (out[: len(y) // 2] * 2).sum(),
    "view": lambda out, y: out.view(2, -1, 3).prod(0).sum(),
    "roll": lambda out, y: (out * out.roll(1, 0)).mean(),
    "softmax": lambda out, y: out.softmax(0)[:, 0].square().sum(),
    "std": lambda out, y: (out / out.std()).mean(),
    "norm": lambda out, y: out.norm(),
    "max": lambda out, y: out.max(),
    "mean": lambda out, y: (out - out.mean(0)).square().mean(),
    "index_add": lambda out, y: torch.ones(3, 3).index_add(0, y.clamp(min=0), out).square().sum(),
    "sort": lambda out, y: (out[:, 0].sort().values * y).sum(),
    "topk": lambda out, y: out[:, 0].topk(len(y) // 2).values.mean(),
    "gather": lambda out, y: (out * out.gather(0, y.clamp(0, 1)[:, None])).sum(),
    "randperm": lambda out, y: (out * out[torch.randperm(len(y))]).sum(),
    r"getitem\(": lambda out, y: (out * out[torch.arange(len(y)).flip(0)]).sum(),
    "mul": lambda out, y: (out[:, 0] * torch.linspace(0, 1, len(y))).sum(),
    "avg_pool1d": lambda out, y: F.avg_pool1d(out.T, 3, 1, 1).square().sum(),
    "cross_entropy": lambda out, y: F.cross_entropy(out.T, torch.tensor([0, 1, 0])),
    "attention": lambda out, y: F.scaled_dot_product_attention(*[out[None]] * 3).sum(),
    "einsum": lambda out, y: torch.einsum("ai,bj->bi", out, out).square().sum(),
    "JAX code": lambda out, y: fb.interop.call_jax(jax.numpy.sum, out),
    "another way": lambda out, y: out.sum() if len(y) > 4 else out.mean(),
}

PICKED = {
    "a partner": lambda out, y: (out * out[y.clamp(0, 1)]).sum(),
    "the next row": lambda out, y: (out[:, 0] * out[(numbers(y) + 1) % len(y), 1]).sum(),
    "a shift": lambda out, y: (out * out[(numbers(y) + 2 * y.clamp(min=0)) % len(y)]).sum(),
    "edges": lambda out, y: (torch.zeros_like(out).index_add(0, y.clamp(0, 1), out) * out).sum(),
    "an embedding": lambda out, y: F.embedding(y.clamp(0, 1), out).sum(),
    "a list": lambda out, y: (out * out[list(range(len(y)))[::-1]]).sum(),
    "one row": first_cleared,
    "the first rows": lambda out, y: (out[:, 0] * (numbers(y) < 3)).sum(),
    "sorted rows": lambda out, y: (out * out[y.argsort()]).sum(),
    "another layout": lambda out, y: (out.repeat(2, 1) * out.repeat_interleave(2, 0)).sum(),
    "a partner in JAX": in_jax(lambda out, y: out[y]),
    "a softmax in JAX": in_jax(lambda out, y: jax.nn.softmax(out, 0)),
    "a roll in JAX": in_jax(lambda out, y: jnp.roll(out, 1, 0)),
    "the length in JAX": in_jax(lambda out, y: out / len(y)),
}


def assert_whole(model, loss_fn, x=X, y=Y, **options):
    jm = fb.JittableModule(copy.deepcopy(model))
    weights, buffers = jm.jax_state()
    found, weights, _ = step_for(jm, loss_fn, accumulate=4, **options)(
        weights, buffers, SGD.init(weights), x, y
    )
    expected = loss_fn(model(x), y)
    (expected[0] if type(expected) is tuple else expected.squeeze()).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    expected = expected if type(expected) is tuple else expected.squeeze()
    assert_same([found, weights | buffers], [expected, dict(model.state_dict())])


@pytest.mark.sampled
@pytest.mark.parametrize("name", EXACT)
def test_a_loss_is_that_of_the_whole_batch(name):
    assert_whole(nn.Linear(4, 3), EXACT[name])


@pytest.mark.sampled
@pytest.mark.parametrize("name", REFUSED)
def test_a_loss_that_mixes_examples_otherwise_is_refused_by_name(name):
    jm = fb.JittableModule(nn.Linear(4, 3))
    weights = jm.jax_state()[0]
    with pytest.raises(ValueError, match=f"because of .*{name}"):
        step_for(jm, REFUSED[name], accumulate=2)(weights, {}, SGD.init(weights), X, Y)


@pytest.mark.sampled
@pytest.mark.parametrize("name", PICKED)
def test_reading_another_example_is_refused(name):
    with pytest.raises(ValueError, match=r"because of .*test_totals\.py"):
        assert_whole(nn.Linear(4, 3), PICKED[name])


def test_an_offset_that_leads_to_another_example_raises():
    with pytest.raises(RuntimeError, match="an index into another example"):
        assert_whole(nn.Linear(4, 3), lambda out, y: (out * out[numbers(y) - (y == 2).long()]).sum())


@pytest.mark.slow
def test_flax_layers_may_normalise_each_part_but_not_attend_across_examples():
    def step(layer):
        jm = fb.JittableModule(nn.Sequential(fb.FlaxNNModule(fb.default_env(), layer)))
        weights, buffers = jm.jax_state()
        return step_for(jm, summed, accumulate=2)(weights, buffers, SGD.init(weights), X, Y)[0]

    expected = sum(
        summed(F.batch_norm(x, None, None, training=True), y)
        for x, y in zip(X.chunk(2), Y.chunk(2), strict=True)
    )
    assert_same(step(nnx.BatchNorm(4, rngs=nnx.Rngs(0))), expected)
    with pytest.raises(ValueError, match="because of JAX code"):
        step(nnx.MultiHeadAttention(1, 4, decode=False, rngs=nnx.Rngs(0)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [functools.partial(nn.LSTM, 4, 4), functools.partial(nn.TransformerEncoderLayer, 4, 2, 4, 0.0)],
    ids=["lstm", "transformer"],
)
def test_a_sequence_is_not_cut_into_parts(make):
    def loss_fn(out, y):
        return F.mse_loss(out[0] if type(out) is tuple else out, y)

    x, y = torch.randn(2, 8, 2, 4)
    assert_whole(make(batch_first=True), loss_fn, x, y)
    with pytest.raises(ValueError, match="batch_first=True"):
        assert_whole(make(), loss_fn, x, y)


class Regularised(nn.Linear):
    """It also counts its examples, follows their mean, and penalises the gradient of its input."""

    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("average", torch.ones(4))

    def forward(self, x):
        self.seen += (x[:, 0] > 0).sum()
        self.average.lerp_(x.mean(0), 0.5)
        out = super().forward(x := x.clone().requires_grad_()).tanh()
        (slope,) = torch.autograd.grad(out.mean() + out.sum(), x, create_graph=True)
        return out, slope.square().sum() + self.weight.square().sum()


@pytest.mark.slow
@pytest.mark.parametrize("policy", [None, jax.checkpoint_policies.nothing_saveable], ids=["plain", "remat"])
def test_regularisers_buffers_and_metrics_are_those_of_the_whole_batch(policy):
    def loss_fn(result, y):
        (out, penalty), mean = result, F.cross_entropy(result[0], y)
        metrics = {"perplexity": mean.exp(), "total": out.sum(), "best": out.amax(0), "classes": out.mean(0)}
        return summed(out, y) * 0.1 + mean * penalty, metrics

    assert_whole(Regularised(), loss_fn, remat_policy=policy)


@pytest.mark.slow
def test_double_and_half_precision_and_a_flax_layer():
    assert_whole(nn.Sequential(fb.FlaxNNModule(fb.default_env(), nnx.Linear(4, 3, rngs=nnx.Rngs(0)))), summed)
    for dtype, tolerance in ((torch.float64, 1e-12), (torch.bfloat16, 0.03)):
        model, loss_fn = nn.Linear(4, 3).to(dtype), EXACT["a sum, a mean and a constant"]
        jm = fb.JittableModule(copy.deepcopy(model))
        step = step_for(jm, loss_fn, accumulate=4)
        loss, weights, _ = step(jm.params, {}, SGD.init(fb.to_jax(jm.params)), X.to(dtype), Y)
        (expected := loss_fn(model(X.to(dtype)), Y)).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        assert_same(
            [loss, weights], [expected, dict(model.named_parameters())], rtol=tolerance, atol=tolerance
        )


@pytest.mark.slow
def test_a_count_of_labels_costs_no_second_pass_through_the_model():
    jm = fb.JittableModule(nn.Linear(4, 3))
    weights = jm.jax_state()[0]

    def matmuls(loss_fn, parts):
        step = step_for(jm, loss_fn, accumulate=parts)
        return step.lower(weights, {}, SGD.init(weights), X, Y).compile().as_text().count(" dot(")

    assert matmuls(F.cross_entropy, 2) == matmuls(F.cross_entropy, 1) < matmuls(EXACT["a root"], 2)


@pytest.mark.slow
@pytest.mark.parametrize("is_padded", [False, True])
def test_the_balancing_loss_of_experts_is_that_of_the_whole_batch(is_padded):
    config = transformers.MixtralConfig(
        **MODELS["MixtralForCausalLM"], output_router_logits=True, router_aux_loss_coef=1.0, use_cache=False
    )
    model, ids = transformers.MixtralForCausalLM(config), torch.randint(16, (4, 6))
    mask = torch.arange(6) < torch.arange(3, 7)[:, None]
    batch = {"input_ids": ids, "labels": ids, "attention_mask": mask if is_padded else None}
    jm = fb.JittableModule(copy.deepcopy(model))
    step = make_train_step(
        lambda w, b, batch: jm.functional_call("forward", w, b, **batch),
        lambda out, _: out.loss,
        SGD,
        accumulate=2,
    )
    weights, buffers = jm.jax_state()
    loss, weights, _ = step(weights, buffers, SGD.init(weights), batch, None)
    (expected := model(**batch).loss).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert_same([loss, weights], [expected, dict(model.named_parameters())])


@pytest.mark.slow
def test_python_state_that_each_part_would_change_is_refused():
    class Counting(nn.Linear):
        seen = 0

        def forward(self, x):
            self.seen += len(x)
            return super().forward(x)

    jm = fb.JittableModule(Counting(4, 3))
    weights = jm.jax_state()[0]
    with pytest.raises(fb.StateError, match=r"changes Counting\.seen"):
        step_for(jm, accumulate=2)(weights, {}, SGD.init(weights), X, Y)
