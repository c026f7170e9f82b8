"""The user's own `jax.jit` traces again when a global, a closure, a class or an object that torch code read changes."""

import argparse
import contextvars
import dataclasses
import functools
import gc
import os
import threading
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import activations

import flaxbridge as fb
from tests.program.compilations import compilations
from tests.small_modules import Function

SCALE, SETTINGS, STEP = 2.0, {"inner": [2.0]}, 0


def helper(x):
    return x * 2


def a_global(patch):
    return lambda x: x * SCALE, lambda: patch.setitem(globals(), "SCALE", 3.0)


def a_nested_container(patch):
    patch.setitem(globals(), "SETTINGS", {"inner": [2.0]})
    return lambda x: x * SETTINGS["inner"][0], lambda: SETTINGS["inner"].insert(0, 3.0)


def a_function(patch):
    return lambda x: helper(x), lambda: patch.setitem(globals(), "helper", lambda x: x * 3)


def a_variable(patch):
    scale = 2.0

    def change():
        nonlocal scale
        scale = 3.0

    return lambda x: x * scale, change


def a_class(patch):
    class Config:
        scale = 2.0

    return lambda x: x * Config.scale, lambda: setattr(Config, "scale", 3.0)


def an_object(patch):
    config = dataclasses.make_dataclass("Config", ["scale"])(2.0)
    return lambda x: x * config.scale, lambda: setattr(config, "scale", 3.0)


def a_namespace(patch):
    config = types.SimpleNamespace(scale=2.0)
    return lambda x: x * config.scale, lambda: setattr(config, "scale", 3.0)


def a_replaced_container(patch):
    config = types.SimpleNamespace(scales=[2.0])

    def change():
        config.scales = [2.0]
        jax.jit(abs)(1)  # Any jitted call sees that the new list is like the old one.
        config.scales[0] = 3.0

    return lambda x: x * config.scales[0], change


def a_tensor(patch):
    scale = torch.tensor(2.0)
    return lambda x: x * scale, lambda: scale.add_(1)


def an_array(patch):
    scale = np.array([2.0])
    return lambda x: x * float(scale[0]), lambda: scale.fill(3)


def a_write_through_data(patch):
    scales = torch.full((2**13,), 2.0)
    return lambda x: x * scales[0], lambda: scales.data.add_(1)


def a_write_through_numpy(patch):
    scale = torch.tensor([1.0, 2.0])
    return lambda x: x * scale[1], lambda: scale.numpy().put(1, 3)


def a_large_array(patch):
    scales = np.full(2**18, 2.0)
    return lambda x: x * float(scales[0]), lambda: scales.fill(3)


def scaling(device="cpu"):
    with fb.default_env():
        layer = torch.nn.Linear(1, 1, bias=False, device=device)
        torch.nn.init.constant_(layer.weight, 2)
    return layer, lambda x: layer(x.view(1))[0]


def a_trained_weight(patch):
    layer, fn = scaling()
    return fn, lambda: torch.nn.init.constant_(layer.weight, 3)


def a_weight_on_jax(patch):
    layer, fn = scaling("jax")
    return fn, lambda: layer.weight.data.add_(1)


def a_replaced_weight(patch):
    layer, fn = scaling()
    return fn, lambda: layer.load_state_dict({"weight": torch.full((1, 1), 3.0)}, assign=True)


def a_new_attribute(patch):
    config = type("Config", (), {"scale": 2.0})()
    return lambda x: x * config.scale, lambda: setattr(config, "scale", 3.0)


def a_partial(patch):
    fn = functools.partial(lambda x, scale: x * scale, scale=2.0)
    return lambda x: fn(x), lambda: fn.keywords.update(scale=3.0)


def a_thread_local(patch):
    (local := threading.local()).scale = 2.0
    return lambda x: x * local.scale, lambda: setattr(local, "scale", 3.0)


def a_context_variable(patch):
    scale = contextvars.ContextVar("scale", default=2.0)
    return lambda x: x * scale.get(), lambda: scale.set(3.0)


def the_environment(patch):
    return lambda x: x * float(os.getenv("TEST_SCALE", "2")), lambda: patch.setenv("TEST_SCALE", "3")


def a_global_hook(patch):
    layer, hooks = torch.nn.Identity(), torch.nn.modules.module._global_forward_hooks
    return lambda x: layer(x * 2), lambda: patch.setitem(hooks, -1, lambda m, x, y: y + (m is layer))


def a_function_of_torch(patch):
    return lambda x: F.relu(x * 2), lambda: patch.setattr(F, "relu", lambda x: x + 1)


def a_global_of_a_library(patch):
    # Transformers computes this activation with the `torch` that it has imported.
    layer, fake = activations.QuickGELUActivation(), types.SimpleNamespace(sigmoid=lambda x: 1.5)
    return lambda x: layer(x * 20) / 10, lambda: patch.setattr(activations, "torch", fake)


def a_class_of_a_library(patch):
    layer = activations.LinearActivation()
    return lambda x: layer(x * 2), lambda: patch.setattr(type(layer), "forward", lambda self, x: x + 1)


@pytest.mark.parametrize("in_module", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        a_global,
        a_nested_container,
        a_function,
        a_variable,
        a_class,
        an_object,
        a_namespace,
        a_replaced_container,
        a_tensor,
        an_array,
        a_write_through_data,
        a_write_through_numpy,
        a_large_array,
        a_trained_weight,
        a_weight_on_jax,
        a_replaced_weight,
        a_new_attribute,
        a_partial,
        a_thread_local,
        a_context_variable,
        the_environment,
        a_global_hook,
        a_function_of_torch,
        a_global_of_a_library,
        a_class_of_a_library,
    ],
)
def test_a_change_is_followed(case, in_module, monkeypatch):
    (fn, change), traces, x = case(monkeypatch), [], np.float32(1)
    jm = fb.JittableModule(Function(fn))

    @jax.jit
    def run(x):
        traces.append(None)
        return jm.jax_call({}, {}, x)[0] if in_module else fb.interop.call_torch(fn, x)

    assert (run(x), run(x), len(traces)) == (2, 2, 1)
    change()
    assert (run(x), run(x), len(traces)) == (3, 3, 2)


def test_a_variable_of_a_function_that_is_made_in_the_trace():
    scale = 2.0
    run = jax.jit(lambda x: fb.interop.call_torch(lambda t: t * scale, x))
    assert run(1.0) == 2
    scale = 3.0
    assert run(1.0) == 3


def test_what_the_trace_itself_changes_and_what_it_does_not_read_cause_no_trace(monkeypatch):
    traces = []

    def layer(t, i):
        traces.append(i)
        return t * SCALE + i

    @jax.jit
    def run(x):
        i = 0
        while i < 3:
            x = fb.interop.call_torch(lambda t: layer(t, i), x)  # noqa: B023
            i += 1
        return x

    for step in range(3):
        monkeypatch.setitem(globals(), "STEP", step)
        assert run(0.0) == 4
    assert traces == [0, 1, 2]


def test_parsed_arguments_count_only_as_they_are_read():
    args, x = argparse.Namespace(scale=2.0, global_step=0), torch.ones(())
    run, fast = jax.jit(fb.interop.jax_view(lambda x: x * args.scale)), fb.compile(lambda x: x * args.scale)
    programs = []
    for args.global_step in range(4):
        assert run(1.0) == fast(x).item() == 2
        programs.append(run.trace(1.0).jaxpr)
    assert programs[0] is programs[-1] and fb.explain(fast, x).python is None
    args.scale = 3.0
    assert run(1.0) == fast(x).item() == 3


def test_a_dict_counts_only_as_it_is_read():
    config = {"model": {"scale": 2.0, "notes": []}, "step": 0, "losses": []}

    def fn(x):
        return x * config["model"]["scale"] + config.get("shift", 0)

    run, fast, x, programs = jax.jit(fb.interop.jax_view(fn)), fb.compile(fn), torch.ones(()), []
    for config["step"] in range(4):
        config["losses"].append(1.0), config["model"]["notes"].append("")
        assert run(1.0) == fast(x).item() == 2
        programs.append(run.trace(1.0).jaxpr)
    report = fb.explain(fast, x)
    assert programs[0] is programs[-1] and (report.python, report.recompiled) == (None, None)
    config["model"]["scale"] = 3.0
    assert run(1.0) == fast(x).item() == 3
    config["shift"] = 1
    assert run(1.0) == fast(x).item() == 4


def test_a_dict_that_another_function_reads_by_other_keys_or_whole():
    config = {"a": 1.0, "b": 1.0, "c": 1.0}
    fns = lambda x: x * config["a"], lambda x: x * config["b"], lambda x: x * sum(config.values())
    runs = [jax.jit(fb.interop.jax_view(fn)) for fn in fns]
    for key in "cbac":
        assert [run(1.0) for run in runs] == [fn(1.0) for fn in fns]
        config[key] += 1


def test_a_modules_arguments_count_only_as_they_are_read():
    layer, programs = torch.nn.Identity(), []
    layer.args = argparse.Namespace(scale=2.0, global_step=0)
    run = jax.jit(fb.interop.jax_view(lambda x: layer(x) * layer.args.scale))
    for layer.args.global_step in range(3):
        assert run(1.0) == 2
        programs.append(run.trace(1.0).jaxpr)
    layer.args.scale = 3.0
    assert programs[0] is programs[-1] and run(1.0) == 3


def test_another_threads_variables_are_no_change():
    (local := threading.local()).scale, traces = 2.0, []
    run = jax.jit(lambda x: traces.append(None) or fb.interop.call_torch(lambda t: t * local.scale, x))
    for _ in range(2):
        assert run(1.0) == 2
        (thread := threading.Thread(target=lambda: jax.jit(abs)(1))).start(), thread.join()
    assert len(traces) == 1


def test_a_change_compiles_none_of_flaxbridges_own_programs_again(env):
    scale, x, fast = 2.0, torch.ones(3, device="jax"), fb.compile(torch.sin)
    run = jax.jit(fb.interop.jax_view(lambda x: x * scale))
    expected = run(1.0), fast(x).cos().cpu()
    scale = 3.0
    assert run(1.0) == 3
    with compilations() as compiled:
        assert torch.equal(fast(x).cos().cpu(), expected[1])
    assert not compiled


def test_buffers_that_a_call_takes_from_the_module_are_followed():
    jm = fb.JittableModule(norm := torch.nn.BatchNorm1d(1, eps=1e-12, affine=False).eval())
    run = jax.jit(lambda x: jm.jax_call({}, {}, x)[0][0, 0])
    assert run(jnp.ones((2, 1))) == 1
    norm.running_mean.fill_(3)
    assert run(jnp.ones((2, 1))) == -2


def test_functional_call_follows_and_refuses_as_jax_call_does(env, monkeypatch):
    def jitted(fn):
        jm = fb.JittableModule(Function(fn))
        return jax.jit(lambda x: jm.functional_call("forward", {}, {}, env.j2t_iso(x)).jax())

    run = jitted(lambda x: x * SCALE)
    assert run(1.0) == 2
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert run(1.0) == 3
    with pytest.raises(fb.StateError, match=r"own jax\.jit"):
        jitted(lambda x: x * np.random.rand())(1.0)


def test_odd_tensors_and_released_memory_among_what_was_read():
    with torch.inference_mode():
        odd = [torch.full((2,), 2.0), torch.ones(0), torch.ones(2, device="meta"), torch.eye(2).to_sparse()]
    view = memoryview(bytearray([1]))
    run = jax.jit(fb.interop.jax_view(lambda x: x * odd[0][0] * view[0]))
    assert run(1.0) == 2
    with torch.inference_mode():
        odd[0].fill_(3)
    assert run(1.0) == 3
    view.release()
    assert jax.jit(abs)(-1) == 1


def test_a_weights_gradient_hook_runs_whenever_it_was_added():
    jm = fb.JittableModule(layer := torch.nn.Linear(2, 2, bias=False))
    run = jax.jit(jax.grad(lambda params: jm.jax_call(params, {}, jnp.ones(2))[0].sum()))
    assert run(jm.jax_state()[0])["weight"].sum() == 4
    with layer.weight.register_hook(torch.triu):
        assert run(jm.jax_state()[0])["weight"].sum() == 3
    assert run(jm.jax_state()[0])["weight"].sum() == 4


def test_the_default_dtype_is_followed():
    run = jax.jit(fb.interop.jax_view(lambda x: torch.ones(1)))
    assert run(1.0).dtype == jnp.float32
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert run(1.0).dtype == jnp.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)


def test_autocast_is_followed_with_no_module():
    run = jax.jit(fb.interop.jax_view(lambda x: x @ x))
    assert run(jnp.ones((2, 2))).dtype == jnp.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert run(jnp.ones((2, 2))).dtype == jnp.bfloat16


def test_an_object_that_holds_its_own_jitted_method_is_freed():
    class Trainer:
        def __init__(self):
            self.config = {"shift": 0.0, "owner": self}
            self.scale, self.step = 2.0, jax.jit(lambda x: fb.interop.call_torch(self.forward, x))

        def forward(self, x):
            return x * self.scale + self.config["shift"]

    trainer = Trainer()
    assert trainer.step(1.0) == trainer.step(1.0) == 2
    alive = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert alive() is None


def test_a_variable_that_keeps_changing_is_named():
    run = jax.jit(fb.interop.jax_view(lambda x: x * rate))
    with pytest.warns(UserWarning, match="rate keeps changing"):
        for rate in range(9):
            assert run(1.0) == rate


def test_a_change_after_a_trace_that_never_ran():
    scale = 2.0
    run = jax.jit(fb.interop.jax_view(lambda x: x * scale))
    run.trace(1.0)
    scale = 3.0
    assert run(1.0) == 3
