"""The step and `OptaxOptimizer` against `torch.optim`, where weights are frozen, unused, or read by their layout."""

import copy
import functools
import random
import types

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from flax import nnx
from torch import nn

import flaxbridge as fb
from flaxbridge.train import OptaxOptimizer, ScannedModule, make_train_step
from tests.compare import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:A compiled function was recompiled")

NAMES = ("w", "b1", "a")
ADAMW = functools.partial(torch.optim.AdamW, lr=0.1, betas=(0.8, 0.9), weight_decay=0.2)


def adamw(learning_rate=0.1):
    return optax.adamw(learning_rate, b1=0.8, b2=0.9, weight_decay=0.2)


class Sum(nn.ParameterDict):
    """Each parameter's gradient is its entry in the input, if it has one."""

    __call__ = nn.Module.__call__

    def __init__(self, shape=(2, 3)):
        super().__init__([(name, torch.randn(shape)) for name in NAMES])

    def forward(self, gradients):
        return sum((self[name] * g).sum() for name, g in gradients.items())


def through_optimizer(model, transformation, **options):
    def step(gradients):
        # Resumed from a state dict before each step.
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        for name, p in model.items():
            p.grad = gradients.get(name)
        optimizer.step()

    optimizer = OptaxOptimizer(model.named_parameters(), transformation, **options)
    return step


def through_step(model, transformation, resumed=False):
    def make():
        return make_train_step(
            functools.partial(jm.functional_call, "forward"), lambda x, _: x, transformation
        )

    def step(gradients):
        nonlocal state
        state = (make() if resumed else train)(jm.params, {}, state, gradients, None)[2]

    jm = fb.JittableModule(fb.default_env().to_xla(model))
    train, state = make(), transformation.init(fb.to_jax(jm.params))
    return step


ROUTES = {
    "optimizer": through_optimizer,
    "step": through_step,
    "a new step each time": functools.partial(through_step, resumed=True),
}


def patterns(seed, steps, shape=(2, 3)):
    """The last parameter starts late. Some gradients are zeros."""
    draw = random.Random(seed)
    for i in range(steps):
        names = [name for name in NAMES[: 2 + (i > 2)] if draw.random() < 0.6] or ["w"]
        yield {name: torch.randn(shape) * (draw.random() < 0.8) for name in names}


def by_hand():
    """Adam's moments, in a stage that flaxbridge knows nothing about."""
    inner = optax.scale_by_adam(0.8, 0.9)

    @jax.jit
    def update(gradients, state, _):
        updates, state = inner.update(gradients, optax.ScaleByAdamState(**state))
        return updates, state._asdict()

    stage = optax.GradientTransformation(lambda params: inner.init(params)._asdict(), update)
    return optax.chain(stage, optax.add_decayed_weights(0.2), optax.scale(-0.1))


def partitioned(model):
    return [ADAMW([model["w"], model["a"]]), torch.optim.SGD([model["b1"]], 0.1, momentum=0.9)]


CASES = {
    "adamw": (adamw, lambda m: [ADAMW(m.parameters())]),
    "adamax": (
        lambda: optax.adamax(0.1, 0.8, 0.9),
        lambda m: [torch.optim.Adamax(m.parameters(), 0.1, (0.8, 0.9))],
    ),
    "by hand": (by_hand, lambda m: [ADAMW(m.parameters())]),
    "injected": (
        lambda: optax.apply_if_finite(
            optax.inject_hyperparams(optax.adamw)(0.1, 0.8, 0.9, weight_decay=0.2), 1
        ),
        lambda m: [ADAMW(m.parameters())],
    ),
    "labels that are names": (
        lambda: optax.partition({"b1": adamw(), "w": optax.sgd(0.1, 0.9)}, {"w": "b1", "b1": "w", "a": "b1"}),
        partitioned,
    ),
}


@pytest.mark.parametrize(
    ("case", "route"),
    [*((case, "optimizer") for case in CASES), *(("adamw", route) for route in list(ROUTES)[1:])],
)
@pytest.mark.sampled
def test_random_patterns_follow_torch(case, route):
    model, (ours, theirs) = Sum(), CASES[case]
    step, optimizers = ROUTES[route](twin := copy.deepcopy(model), ours()), theirs(model)
    for gradients in patterns(len(case), 9):
        step(gradients)
        for name, p in model.items():
            p.grad = gradients.get(name)
        for optimizer in optimizers:
            optimizer.step()
        assert_same(dict(twin), dict(model), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("route", ["optimizer", "step"])
@pytest.mark.sampled
def test_accumulation_clipping_and_a_schedule_follow_torch(route):
    model, schedule = Sum(), optax.exponential_decay(0.1, 1, 0.5)
    transformation = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), adamw(schedule)), 2)
    step, optimizer = ROUTES[route](twin := copy.deepcopy(model), transformation), ADAMW(model.parameters())
    scheduler, zeros = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), torch.zeros(2, 3)
    for i, gradients in enumerate([*patterns(1, 10), {"a": zeros}, {"w": zeros}]):
        step(gradients)
        (model(gradients) / 2).backward()
        if i % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
        assert_same(dict(twin), dict(model), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("route", ["optimizer", "step"])
@pytest.mark.parametrize("shape", [(32, 4), (4, 32)])
@pytest.mark.sampled
def test_muon_follows_torchs(route, shape):
    model = Sum(shape)
    step = ROUTES[route](
        twin := copy.deepcopy(model), optax.contrib.muon(1.0, nesterov=False, weight_decay=0.1)
    )
    optimizer = torch.optim.Muon(model.parameters(), 1.0, nesterov=False)
    for names in (("w", "a"), NAMES):
        step(gradients := {name: torch.randn(shape) for name in names})
        model(gradients).backward()
        optimizer.step(), optimizer.zero_grad()
    assert_same(dict(twin), dict(model), rtol=0, atol=0.08)  # Torch orthogonalises in bfloat16.


MUON = optax.contrib.muon(1.0)
OUT_IN = optax.contrib.MuonDimensionNumbers(1, 0)


@pytest.mark.parametrize(
    ("ours", "transposed"),
    [
        (optax.MultiSteps(optax.inject_hyperparams(optax.contrib.muon, "ns_steps")(1.0), 1), MUON),
        (optax.GradientTransformation(MUON.init, lambda g, s, p: MUON.update(g, s, p)), MUON),
        (optax.GradientTransformation(MUON.init, jax.jit(MUON.update)), MUON),
        (optax.contrib.muon(1.0, muon_weight_dimension_numbers=OUT_IN), MUON),
        (optax.adaptive_grad_clip(0.1),) * 2,
        (optax.adaptive_grad_clip(0.1, axis=1), optax.adaptive_grad_clip(0.1)),
        (optax.adafactor(0.1, min_dim_size_to_factor=2),) * 2,
    ],
)
@pytest.mark.sampled
def test_a_transformation_does_what_it_would_to_flaxs_layout(ours, transposed):
    model, gradient = Sum((8, 3)), torch.randn(8, 3)
    kernel = fb.to_jax(model["w"].detach().T)
    update = transposed.update(fb.to_jax(gradient.T), transposed.init(kernel), kernel)[0]
    through_optimizer(model, ours)({"w": gradient})
    assert_same(model["w"].T, kernel + update, rtol=1e-4, atol=1e-4)


def test_a_flax_kernel_keeps_its_layout():
    layer, gradient = (
        fb.FlaxNNModule(fb.default_env(), nnx.Linear(3, 8, use_bias=False, rngs=nnx.Rngs(0))),
        torch.randn(3, 8),
    )
    (p,), transformation = layer.parameters(), optax.chain(optax.adaptive_grad_clip(0.1), MUON)
    kernel, p.grad = fb.to_jax(p.detach().clone()), gradient
    update = transformation.update(fb.to_jax(gradient), transformation.init(kernel), kernel)[0]
    OptaxOptimizer(layer.named_parameters(), transformation).step()
    assert_same(p, kernel + update, rtol=1e-4, atol=1e-4)


def test_what_cannot_match_is_refused():
    holder = types.SimpleNamespace(inner=MUON)
    hidden = optax.GradientTransformation(MUON.init, lambda g, s, p: holder.inner.update(g, s, p))
    with pytest.raises(ValueError, match=r"\(out, in\).*optax.chain"):
        through_optimizer(Sum(), hidden)({"w": torch.ones(2, 3)})
    step = through_step(Sum(), optax.flatten(adamw()))
    step({"w": torch.ones(2, 3)})
    with pytest.raises(ValueError, match=r"optax\.flatten"):
        step({"a": torch.ones(2, 3)})


@pytest.mark.parametrize("kind", ["tensors", "arrays", "cast arrays", "plain tensors", "taken anew"])
@pytest.mark.sampled
def test_freezing_and_unfreezing_count_in_the_step(kind):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(5, 3)
    model[0].requires_grad_(kind != "taken anew")
    jm, optimizer = fb.JittableModule(twin := copy.deepcopy(model)), ADAMW(model.parameters())
    if kind in ("tensors", "taken anew"):
        fb.default_env().to_xla(twin)

    def model_fn(weights, buffers, x):
        weights = {name: w * 1 for name, w in weights.items()} if kind == "cast arrays" else weights
        return jm.functional_call("forward", weights, buffers, x)

    step = make_train_step(model_fn, lambda out, _: out.square().mean(), adamw())
    weights = jm.jax_state()[0] if "arrays" in kind else jm.params
    state = adamw().init(fb.to_jax(weights))
    for trains in (False, False, True, True, False, True):
        model[0].requires_grad_(trains), twin[0].requires_grad_(trains), optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        arguments = (jm.params, jm.buffers) if kind == "taken anew" else (weights, {})
        _, weights, state = step(*arguments, state, x, None)
    assert_same(weights, dict(model.named_parameters()), rtol=1e-5, atol=1e-5)


def test_parameters_that_are_all_frozen_are_refused_as_in_torch():
    jm = fb.JittableModule(model := nn.Linear(3, 2))
    step = make_train_step(functools.partial(jm.functional_call, "forward"), lambda x, _: x.sum(), adamw())
    weights = jm.params
    model.requires_grad_(False)
    with pytest.raises(fb.StateError, match="None of `weights` requires grad"):
        step(weights, {}, adamw().init(fb.to_jax(weights)), torch.ones(3), None)


def test_an_unfrozen_parameter_outside_the_weights_is_refused():
    jm = fb.JittableModule(model := nn.Linear(3, 2))
    model.bias.requires_grad_(False)
    step = make_train_step(functools.partial(jm.functional_call, "forward"), lambda x, _: x.sum(), adamw())
    weights, buffers = jm.jax_state()
    _, weights, state = step(weights, buffers, adamw().init(weights), jnp.ones(3), None)
    model.bias.requires_grad_()
    with pytest.raises(fb.StateError, match=r"bias was unfrozen.*jm\.params"):
        step(weights, buffers, state, jnp.ones(3), None)


class Uses(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("unused", "dropped", "detached", "zero", "used"):
            setattr(self, name, nn.Parameter(torch.rand(3) + 1))

    def forward(self, x):
        nn.functional.layer_norm(x, (3,), self.dropped)
        return x * self.used * self.detached.detach() + 0 * self.zero


@pytest.mark.parametrize("how", ["plain", "remat", "scanned"])
@pytest.mark.sampled
def test_only_what_the_loss_uses_is_decayed(how):
    model, x = nn.Sequential(Uses(), Uses()), torch.ones(3)
    twin = ScannedModule(model) if how == "scanned" else copy.deepcopy(model)
    jm, optimizer = fb.JittableModule(fb.default_env().to_xla(twin)), ADAMW(model.parameters())
    policy = jax.checkpoint_policies.nothing_saveable if how == "remat" else None
    step = make_train_step(
        functools.partial(jm.functional_call, "forward"), lambda x, _: x.sum(), adamw(), policy
    )
    state = fresh = adamw().init(fb.to_jax(jm.params))
    for _ in range(2):
        state = step(jm.params, {}, state, x, None)[2]
        model(x).sum().backward()
        optimizer.step(), optimizer.zero_grad()
    assert_same(dict((twin.unstack() if how == "scanned" else twin).state_dict()), dict(model.state_dict()))
    assert jax.tree.map(jnp.shape, state) == jax.tree.map(jnp.shape, fresh)


@pytest.mark.parametrize("name", ["round", "floor", "ceil", "trunc", "sign"])
def test_a_weight_behind_a_step_function_is_decayed(name):
    weights, optimizer = {"w": jnp.full(2, 1.5)}, adamw()
    step = make_train_step(lambda w, *_: getattr(w["w"], name)(), lambda y, _: y.sum(), optimizer)
    plain = torch.full((2,), 1.5, requires_grad=True)
    getattr(plain, name)().sum().backward()
    ADAMW([plain]).step()
    assert_same(step(weights, {}, optimizer.init(weights), None, None)[1]["w"], plain)


@pytest.mark.parametrize("kind", ["jax", "plain", "arrays"])
def test_a_weights_hook_runs_in_the_step_from_when_it_is_added(kind):
    model, gradients, seen = Sum(), {"w": torch.ones(2, 3)}, []
    start, mask = model["w"].detach().clone(), torch.ones(2, 3).triu()
    jm = fb.JittableModule(fb.default_env().to_xla(model) if kind == "jax" else model)
    step = make_train_step(functools.partial(jm.functional_call, "forward"), lambda x, _: x, optax.sgd(1.0))
    weights = jm.jax_state()[0] if kind == "arrays" else jm.params
    state = optax.sgd(1.0).init(fb.to_jax(weights))
    _, weights, state = step(weights, {}, state, gradients, None)
    model["w"].register_hook(lambda gradient: gradient * mask)
    model["w"].register_hook(seen.append)
    for _ in range(2):
        _, weights, state = step(weights, {}, state, gradients, None)
    assert_same([weights["w"], seen], [start - 1 - 2 * mask, [mask, mask]])
    model["w"].register_post_accumulate_grad_hook(print)
    with pytest.raises(fb.StateError, match="never sets"):
        step(weights, {}, state, gradients, None)
