import copy
import functools

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import flaxbridge as fb
from flaxbridge.interop import call_jax, jax_jit, jax_view
from flaxbridge.train import make_train_step
from tests.compare import assert_same, trace_number

SGD = optax.sgd(0.1, momentum=0.9)


def step_for(jm, loss_fn=F.cross_entropy, optimizer=SGD, **options):
    return make_train_step(functools.partial(jm.functional_call, "forward"), loss_fn, optimizer, **options)


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["jax tensors", "arrays", "plain tensors", "remat", "jax_jit"])
def test_training_follows_torch(kind):
    model, x, y = network(), torch.randn(8, 4), torch.randint(3, (8,))
    jm, env = fb.JittableModule(copy.deepcopy(model)), fb.default_env()
    if kind not in ("arrays", "plain tensors"):
        env.to_xla(jm)
    weights, buffers = jm.jax_state() if kind == "arrays" else (jm.params, jm.buffers)
    opt_state = SGD.init(weights) if kind == "arrays" else call_jax(SGD.init, weights)
    step = step_for(jm, remat_policy=jax.checkpoint_policies.nothing_saveable if kind == "remat" else None)
    step = jax_jit(step) if kind == "jax_jit" else step
    batch = (x.numpy(), fb.to_jax(y)) if kind == "arrays" else (x, y)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), type(weights["0.bias"])
    for training in (True, True, False):
        jm.train(training), model.train(training), optimizer.zero_grad()
        (expected := F.cross_entropy(model(x), y)).backward()
        optimizer.step()
        loss, weights, opt_state = step(weights, buffers, opt_state, *batch)
        assert_same(loss, expected)
    assert_same(weights, dict(model.named_parameters()))
    assert_same(buffers, dict(model.named_buffers()))
    assert list(weights) == list(jm.params) and issubclass(before, type(weights["0.bias"]))


def test_arrays_are_donated_and_the_module_follows(env):
    model = nn.Linear(4, 3).to("jax")
    jm, twin, traces = fb.JittableModule(model), copy.deepcopy(model), []
    # Its state holds the weights themselves, and a number that the update only reads.
    optimizer = optax.inject_hyperparams(lambda lr: optax.contrib.schedule_free(optax.sgd(lr), lr))(lr=0.1)
    step = step_for(jm, lambda out, y: traces.append(trace_number()) or F.mse_loss(out, y), optimizer)
    weights, opt_state, start = jm.params, optimizer.init(fb.to_jax(jm.params)), model.weight.cpu()
    for _ in range(3):
        old = weights["weight"].jax()
        _, weights, opt_state = step(weights, {}, opt_state, torch.ones(2, 4), torch.ones(2, 3))
        assert old.is_deleted()
    assert weights["weight"] is model.weight and not torch.equal(model.weight.cpu(), start)
    assert_same(twin.weight, start)
    assert len(traces) == 3 and len(set(traces)) == 1


def test_each_step_draws_afresh_unless_it_gets_a_key():
    jm, frozen = fb.JittableModule(nn.Sequential(nn.Linear(4, 64), nn.Dropout())), optax.sgd(0.0)
    step = step_for(jm, lambda out, _: out.sum(), frozen)

    def loss(step=step, **options):
        weights, _ = jm.jax_state()
        return float(step(weights, {}, frozen.init(weights), jnp.ones((2, 4)), None, **options)[0])

    assert loss() != loss()
    assert loss(rng=jax.random.key(0)) == loss(rng=jax.random.PRNGKey(0)) != loss(rng=jax.random.key(1))
    assert (torch.manual_seed(1) and loss()) == (torch.manual_seed(1) and loss())
    assert loss(jax.jit(step), rng=jax.random.key(0)) == pytest.approx(loss(rng=jax.random.key(0)))
    with pytest.raises(fb.StateError, match="rng=key"):
        loss(jax.jit(step))


def test_the_remat_policy_decides_what_is_recomputed():
    jm = fb.JittableModule(network().eval())
    weights, buffers = jm.jax_state()

    def products(policy):
        step = jax.jit(jax_view(step_for(jm, remat_policy=policy)))
        arguments = weights, buffers, SGD.init(weights), jnp.ones((2, 4)), jnp.zeros(2, jnp.int32)
        return str(step.trace(*arguments).jaxpr).count("dot_general")

    policies = jax.checkpoint_policies
    assert products(policies.nothing_saveable) > products(policies.dots_saveable)


def test_wrong_use_names_the_argument():
    model, x, y = nn.Linear(4, 3), torch.ones(2, 4), torch.zeros(2, dtype=torch.int64)
    jm, cpus = fb.JittableModule(model), jax.devices("cpu")

    def run(step=step_for(jm), weights=None, state=None, x=x):  # noqa: B008
        weights = jm.jax_state()[0] if weights is None else weights
        return step(weights, {}, SGD.init(fb.to_jax(weights)) if state is None else state, x, y)

    with pytest.raises(TypeError, match=r"`model_fn`.*functional_call"):
        make_train_step(model, F.mse_loss, SGD)
    with pytest.raises(TypeError, match="`optax_optimizer`"):
        step_for(jm, optimizer=torch.optim.SGD(model.parameters()))
    with pytest.raises(TypeError, match=r"`loss_fn`.*mean.*\(2, 3\)"):
        run(step_for(jm, lambda out, y: out))
    with pytest.raises(RuntimeError, match=r"`model_fn` on `args` with shapes \[\(2, 5\)\]"):
        run(x=torch.ones(2, 5))
    with pytest.raises(fb.TracedValueError, match=r"(?s)test_step.py.*torch.where"):
        run(step_for(jm, lambda out, y: out.sum() if out.sum() > 0 else out.mean()))
    with pytest.raises(fb.StateError, match="module's own parameters"):
        run(make_train_step(lambda w, b, x: model(x), F.cross_entropy, SGD), jm.params)
    with pytest.raises(fb.StateError, match="module's own parameters"):
        run(step_for(jm, lambda out, y: out.sum() + model.bias.square().sum()))
    run(step_for(jm, lambda out, y: (out - model.bias.detach()).square().sum()))
    with pytest.raises(ValueError, match=r"opt_state.*\['bias'\] has shape \(5,\).*optimizer.init"):
        run(state=SGD.init({"weight": jnp.ones((3, 4)), "bias": jnp.ones(5)}))
    with pytest.raises(ValueError, match=r"weights\['a'\] and weights\['b'\] are tied"):
        run(weights={"a": model.weight, "b": model.weight.detach()})
    with pytest.raises(TypeError, match=r"weights\['count'\].*`buffers`"):
        run(weights={"count": y})
    with pytest.raises(ValueError, match=r"weights\['bias'\] is on .* and `args`.*device_put"):
        run(weights=jax.device_put(jm.jax_state()[0], cpus[1]), x=jax.device_put(x.numpy(), cpus[2]))
    weights = jm.jax_state()[0]
    state = run(weights=weights)[2]
    with pytest.raises(ValueError, match=r"weights\['bias'\] was donated"):
        run(weights=weights, state=state)


def test_per_sample_gradients_and_hessian_products_match_torch_func(accuracy_mode):
    layers = (
        nn.Embedding(5, 4),
        nn.Conv1d(3, 4, 2),
        nn.GELU(),
        nn.Flatten(),
        nn.LayerNorm(12),
        nn.Linear(12, 3),
    )
    model, x, y = nn.Sequential(*layers).double(), torch.randint(5, (6, 3)), torch.randint(3, (6,))
    jm = fb.JittableModule(model)
    params = {name: p.detach() for name, p in jm.params.items()}
    direction = {name: torch.randn_like(p) for name, p in params.items()}

    def in_torch(params, x, y):
        return F.cross_entropy(torch.func.functional_call(model, params, x), y)

    def in_jax(params, x, y):
        return jax_view(F.cross_entropy)(jm.jax_call(params, {}, x)[0], y)

    def both(library, loss, params, direction, x, y):
        per_sample = library.vmap(library.grad(loss), (None, 0, 0))(params, x[:, None], y[:, None])
        return per_sample, library.jvp(lambda p: library.grad(loss)(p, x, y), (params,), (direction,))[1]

    got = jax.jit(functools.partial(both, jax, in_jax))(*fb.to_jax((params, direction, x, y)))
    assert_same(got, both(torch.func, in_torch, params, direction, x, y), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("flags", ["", "--xla_gpu_enable_triton_gemm=true"])
def test_xla_flags_outrank_the_steps_own_compiler_options(flags, monkeypatch):
    jm, jit, given = fb.JittableModule(nn.Linear(4, 3)), jax.jit, {}
    weights, buffers = jm.jax_state()
    monkeypatch.setenv("XLA_FLAGS", flags)
    monkeypatch.setattr(
        jax, "jit", lambda fn, **kw: given.update(kw.get("compiler_options") or {}) or jit(fn, **kw)
    )
    step_for(jm)(weights, buffers, SGD.init(weights), torch.randn(8, 4), torch.randint(3, (8,)))
    assert "xla_gpu_dot_merger_threshold_mb" in given
    assert ("xla_gpu_enable_triton_gemm" in given) == (not flags)
