import copy
import functools
import io

import jax
import optax
import pytest
import torch
from torch import nn

import flaxbridge as fb
from flaxbridge.train import OptaxOptimizer
from tests.compare import assert_same
from tests.meshes import AXIS_TYPES, make_mesh

X = torch.linspace(-1, 1, 12).reshape(4, 3).square()


def train(model, optimizer, steps, scheduler=None):
    def closure():
        optimizer.zero_grad()
        (loss := (model(X.to(model.weight)) - 1).square().mean()).backward()
        return loss

    for _ in range(steps):
        loss = optimizer.step(closure)
        if scheduler:
            scheduler.step()
    return loss


@pytest.mark.parametrize("device", ["cpu", "jax"])
def test_groups_and_schedulers_follow_torchs_adamw(env, device):
    def run(model, make):
        groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.3, "weight_decay": 0.0}]
        optimizer = make(groups, lr=0.1, weight_decay=0.2)
        train(model, optimizer, 4, torch.optim.lr_scheduler.StepLR(optimizer, 2))
        return model.state_dict()

    model = nn.Linear(3, 2)
    got = run(copy.deepcopy(model).to(device), lambda groups, **kw: OptaxOptimizer(groups, optax.adamw, **kw))
    assert_same(got, run(model, torch.optim.AdamW), rtol=1e-4, atol=1e-4)


def clipped(learning_rate, weight_decay):
    return optax.chain(
        optax.clip_by_global_norm(0.5), optax.add_decayed_weights(weight_decay), optax.sgd(learning_rate, 0.9)
    )


@pytest.mark.parametrize("form", ["function", "transformation"])
def test_a_global_norm_is_that_of_all_the_groups(form):
    def groups(model, **options):
        return [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.3, **options}]

    model, options = nn.Linear(3, 2), {"weight_decay": 0.0} if form == "function" else {}
    twin = copy.deepcopy(model)
    if form == "function":
        ours = OptaxOptimizer(groups(twin, **options), clipped, lr=0.1, weight_decay=0.2)
    else:
        ours = OptaxOptimizer(groups(twin), clipped(1.0, 0.2), lr=0.1)
    torchs = torch.optim.SGD(groups(model, **options), 0.1, momentum=0.9, weight_decay=0.2)
    for _ in range(3):
        for layer in (model, twin):
            layer.zero_grad()
            (layer(X) - 3).square().mean().backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 1
        torchs.step(), ours.step()
    assert_same(twin.state_dict(), model.state_dict())


WHOLE_TREE = {
    "twice": lambda: optax.chain(
        optax.clip_by_global_norm(0.5), optax.trace(0.9), optax.clip_by_global_norm(0.6), optax.sgd(0.1)
    ),
    "accumulated": lambda: optax.MultiSteps(clipped(0.1, 0.2), 2),
    "injected": lambda: optax.inject_hyperparams(clipped)(0.1, 0.2),
    "normalised": lambda: optax.chain(optax.normalize_by_update_norm(), optax.sgd(0.1)),
    "polyak": optax.polyak_sgd,
    "jitted": lambda: (x := clipped(0.1, 0.2))._replace(update=jax.jit(x.update)),
    "large": lambda: optax.MultiSteps(
        optax.sgd(0.1),
        1,
        should_skip_update_fn=functools.partial(optax.skip_large_updates, max_squared_norm=50),
    ),
    "finite, accumulated": lambda: optax.MultiSteps(
        optax.sgd(0.1), 3, should_skip_update_fn=optax.skip_not_finite
    ),
    "finite": lambda: optax.apply_if_finite(clipped(0.1, 0.2), 5),
}


@pytest.mark.parametrize("name", WHOLE_TREE)
@pytest.mark.sampled(cases=1)
def test_groups_follow_optax_on_the_whole_tree(name):
    transformation = optax.with_extra_args_support(WHOLE_TREE[name]())
    tensors = [nn.Parameter(torch.randn(2)) for _ in range(3)]
    params, optimizer = fb.to_jax(tensors), OptaxOptimizer([{"params": [p]} for p in tensors], transformation)
    state, update = transformation.init(params), jax.jit(transformation.update)
    for i in range(4):
        for p in tensors:
            p.grad = torch.randn(2)
        tensors[2].grad[0] += (torch.inf if "finite" in name else 20) if i == 1 else 0
        updates, state = update(fb.to_jax([p.grad for p in tensors]), state, params, value=1.0)
        params = optax.apply_updates(params, updates)
        optimizer.step(value=1.0)
    assert_same(tensors, params)


@pytest.mark.slow
@AXIS_TYPES
def test_groups_with_a_global_norm_may_differ_in_place_and_type(axis_type):
    layers = [nn.Linear(4, 4), nn.Linear(4, 4).double(), nn.Linear(4, 4), nn.Linear(4, 4)]
    twins = copy.deepcopy(layers)
    fb.train.shard_module(layers[0], make_mesh(axis_type, x=4))
    for p in (p for layer in (*layers[:3], *twins[:3]) for p in layer.parameters()):
        p.grad = 3 * p.detach()
    transformation = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(1.0))
    OptaxOptimizer([{"params": layer.parameters()} for layer in layers], transformation).step()
    nn.utils.clip_grad_norm_(nn.ModuleList(twins).parameters(), 0.5)
    torch.optim.SGD(nn.ModuleList(twins).parameters(), 1.0).step()
    assert_same([x.state_dict() for x in layers], [x.state_dict() for x in twins], rtol=1e-5, atol=1e-6)


def test_a_scheduler_may_cycle_the_momentum():
    def run(model, optimizer):
        train(model, optimizer, 5, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6))
        return model.state_dict()

    model = nn.Linear(3, 2)
    twin = copy.deepcopy(model)
    got = run(twin, OptaxOptimizer(twin.parameters(), optax.sgd, lr=0.1, momentum=0.9))
    assert_same(got, run(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)))


TRANSFORMATIONS = {
    "chain": lambda: optax.chain(
        optax.clip_by_global_norm(0.1),
        optax.add_noise(0.01, 0.5, key=0),
        optax.adamw(optax.linear_schedule(0.1, 0, 9), mask={"weight": True, "bias": False}),
    ),
    "accumulation": lambda: optax.MultiSteps(optax.adafactor(0.1), 2),
    "needs the loss": lambda: optax.polyak_sgd(),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.sampled
def test_it_follows_optax_across_a_save_and_a_load(name):
    model, transformation = nn.Linear(3, 2), TRANSFORMATIONS[name]()
    params, x = fb.to_jax(dict(model.named_parameters())), fb.to_jax(X)

    @jax.jit
    def step(params, state):
        value, gradients = jax.value_and_grad(
            lambda p: (((x[:, None] * p["weight"]).sum(-1) + p["bias"] - 1) ** 2).mean()
        )(params)
        updates, state = optax.with_extra_args_support(transformation).update(
            gradients, state, params, value=value
        )
        return optax.apply_updates(params, updates), state

    state = transformation.init(params)
    for _ in range(5):
        params, state = step(params, state)
    first, second = (OptaxOptimizer(model.named_parameters(), transformation) for _ in range(2))
    train(model, first, 3)
    torch.save(first.state_dict(), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same(second.state_dict()["state"], first.state_dict()["state"], rtol=0, atol=0)
    train(model, second, 2)
    assert_same(dict(model.named_parameters()), params)


@pytest.mark.slow
def test_a_line_search_calls_the_closure():
    model = nn.Linear(3, 1)
    optimizer = OptaxOptimizer(
        model.parameters(), optax.lbfgs(linesearch=optax.scale_by_backtracking_linesearch(9))
    )
    assert train(model, optimizer, 1) > 20 * train(model, optimizer, 6)
    with pytest.raises(ValueError, match="`closure`"):
        optimizer.step()


def test_a_parameter_without_a_gradient_stays_and_half_types_keep_their_state():
    model = nn.Linear(3, 2).bfloat16()
    model.bias.requires_grad_(False)
    bias, optimizer = (
        model.bias.clone(),
        OptaxOptimizer(model.parameters(), optax.adamw(0.1, mu_dtype="float32")),
    )
    train(model, optimizer, 2)
    optimizer.load_state_dict(optimizer.state_dict())
    state = optimizer.state_dict()["state"][0]
    assert torch.equal(model.bias, bias)
    assert {(t.dtype, type(t)) for t in state.values()} == {
        (dtype, torch.Tensor) for dtype in (torch.int32, torch.float32, torch.bfloat16)
    }


def test_wrong_use_is_refused():
    model = nn.Linear(3, 2)
    with pytest.raises(TypeError, match="parameters come first"):
        OptaxOptimizer(optax.sgd(0.1), model.parameters())
    with pytest.raises(TypeError, match=r"weight_decay can't change.*optax\.adamw"):
        OptaxOptimizer([{"params": model.parameters(), "weight_decay": 0.1}], optax.adam(0.1))
    adam, sgd = (OptaxOptimizer(model.parameters(), t) for t in (optax.adam(0.1), optax.sgd(0.1, 0.9)))
    train(model, sgd, 1)
    adam.load_state_dict(sgd.state_dict())
    with pytest.raises(ValueError, match="same transformation"):
        train(model, adam, 1)


@pytest.mark.gpu
def test_cuda_parameters_and_their_state_stay_on_the_card():
    model = nn.Linear(3, 2).cuda()
    twin = copy.deepcopy(model)
    ours = OptaxOptimizer(model.parameters(), optax.sgd, lr=0.1, momentum=0.9)
    for layer, optimizer in ((model, ours), (twin, torch.optim.SGD(twin.parameters(), 0.1, momentum=0.9))):
        train(layer, optimizer, 2)
        optimizer.load_state_dict(optimizer.state_dict())
        train(layer, optimizer, 2)
    assert_same(model.state_dict(), twin.state_dict())
    assert all(t.is_cuda for t in ours.state_dict()["state"][0].values())


def descend(optimizer, gradients, scheduler=None):
    (p,) = optimizer.param_groups[0]["params"]
    for gradient in gradients:
        p.grad = None if gradient is None else torch.full_like(p, gradient)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return p.item()


def zero():
    return [nn.Parameter(torch.zeros(1))]


def test_accumulation_counts_a_call_without_gradients():
    assert descend(OptaxOptimizer(zero(), optax.MultiSteps(optax.sgd(1.0), 2)), [1, None] * 3) == -1.5
    every = optax.chain(optax.sgd(1.0), optax.apply_every(2))
    assert descend(OptaxOptimizer(zero(), every), [1, None] * 3) == -3


@pytest.mark.parametrize("lr", [1, 1.0])
def test_injected_hyperparameters_follow_a_scheduler(lr):
    optimizer = OptaxOptimizer(zero(), optax.inject_hyperparams(optax.sgd), lr=lr)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.1)
    assert descend(optimizer, [1, 1, 1], scheduler) == pytest.approx(-1.11)


def test_torchs_group_options_count_or_are_refused():
    group = {"maximize": True, "foreach": True, "amsgrad": False, "name": "a note"}
    got = OptaxOptimizer([{"params": zero()} | group], optax.adamw, lr=0.1, weight_decay=0.5)
    expected = torch.optim.AdamW(zero(), 0.1, weight_decay=0.5, maximize=True)
    assert descend(got, [1, -3, 2]) == pytest.approx(descend(expected, [1, -3, 2]), abs=1e-5)
    assert descend(OptaxOptimizer(zero(), optax.sgd(1.0), maximize=True), [2]) == 2
    for option in ("amsgrad", "dampening", "nesterov", "differentiable"):
        with pytest.raises(TypeError, match=option):
            OptaxOptimizer([{"params": zero(), option: True}], optax.sgd(0.1))


def test_a_state_dict_of_the_first_release_continues():
    """Adam after 1,000 steps with gradient 1, in which the second parameter was frozen."""
    params = zero() + zero()
    first = {"0.count": torch.tensor(1000).int(), "0.mu": torch.ones(1), "0.nu": torch.ones(1) - 0.999**1000}
    state = {0: first, 1: {"0.mu": torch.zeros(1), "0.nu": torch.zeros(1)}}
    optimizer = OptaxOptimizer(params, optax.adam, lr=0.5)
    optimizer.load_state_dict({"state": state, "param_groups": [{"lr": 0.1, "params": [0, 1]}]})
    optimizer.load_state_dict(optimizer.state_dict())
    for _ in range(3):
        params[0].grad = params[1].grad = torch.ones(1)
        optimizer.step()
    assert [p.item() for p in params] == pytest.approx([-0.3, -0.3], abs=1e-4)


@pytest.mark.slow
def test_an_error_leaves_no_half_step():
    model = nn.Linear(3, 1)
    before = copy.deepcopy(model.state_dict())
    optimizer = OptaxOptimizer([{"params": [model.weight]}, {"params": [model.bias]}], optax.sgd, lr=0.1)
    optimizer.param_groups[1]["dampening"] = 0.5
    with pytest.raises(TypeError, match="dampening"):
        train(model, optimizer, 1)
    calls = iter([True, False])

    def closure():
        if not next(calls):
            raise KeyboardInterrupt
        (loss := model(X).square().sum()).backward()
        return loss

    with pytest.raises(KeyboardInterrupt):
        OptaxOptimizer(model.parameters(), optax.lbfgs()).step(closure)
    assert_same(model.state_dict(), before, rtol=0, atol=0)


def test_a_schedule_that_reads_a_changed_variable():
    rate, weight = 1.0, nn.Parameter(torch.zeros(()))
    optimizer = OptaxOptimizer([weight], optax.sgd(lambda count: rate))
    weight.grad = torch.ones(())
    for rate in (1.0, 1.0, 10.0):  # noqa: B007
        optimizer.step()
    assert weight == -12


def test_parameters_that_share_their_memory_are_refused():
    weight = nn.Parameter(torch.ones(2, 3))
    with pytest.raises(fb.StateError, match="parameter 0 shares its memory with parameter 1"):
        OptaxOptimizer([weight, nn.Parameter(weight.T)], optax.sgd(1.0))
