"""What a compiled call reads of Python's state, and what it does to it, is as in torch at every call."""

import contextlib
import copy
import functools
import gc
import itertools
import logging
import os
import random
import types

import jax
import numpy as np
import optax
import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import flaxbridge as fb
from flaxbridge.interop import call_torch, jax_jit
from tests.compare import assert_same, gradients_of
from tests.program.compilations import compilations

pytestmark = pytest.mark.filterwarnings("ignore:A compiled function")
SCALE, SHIFT = 1.0, None
WARM, CALLS = 3, 5
FULL = bool(os.environ.get("FLAXBRIDGE_FULL"))


class Net(nn.Module):
    """`body(net, hidden, *args)` is the rest of the forward pass."""

    def __init__(self, body=lambda net, h: h, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.block, self.body = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), body
        vars(self).update(attributes)

    def forward(self, x, *args):
        return self.body(self, self.block(x), *args)


def case(net, before=lambda i: (), seen=lambda: ()):
    """`before(i)` runs before each call, and may give arguments. `seen()` is what the call has left behind."""
    return types.SimpleNamespace(net=net, before=before, seen=seen)


def counter():
    def body(net, h):
        net.calls += 1
        return h * net.calls

    return case(net := Net(body, calls=0), seen=lambda: net.calls)


def unread_counters():
    rows = 0

    def body(net, h):
        nonlocal rows
        net.calls += 1
        rows += len(h)
        return h

    return case(net := Net(body, calls=0), seen=lambda: (net.calls, rows))


def python_draws():
    return case(Net(lambda net, h: h + random.random() if random.random() < 0.7 else h), seen=random.random)


def numpy_draws():
    rng = np.random.default_rng(0)
    return case(Net(lambda net, h: h * np.random.rand() + torch.from_numpy(rng.random(3, np.float32))))


def an_iterator():
    steps = itertools.count(1)
    return case(Net(lambda net, h: h * next(steps)))


def a_seed():
    def body(net, h):
        torch.manual_seed(3)
        net.draw = torch.rand(3)
        return h

    net, first = Net(body), {}
    return case(net, seen=lambda: torch.equal(first.setdefault("draw", net.draw), net.draw))


def a_generator():
    return case(
        Net(lambda net, h: h * torch.rand(3, generator=net.rng), rng=torch.Generator().manual_seed(1))
    )


def a_global():
    return case(Net(lambda net, h: h * SCALE), lambda i: globals().update(SCALE=i + 1.5))


def a_global_tensor():
    return case(Net(lambda net, h: h + SHIFT), lambda i: globals().update(SHIFT=torch.full((3,), float(i))))


def a_class_attribute():
    class Base:
        __slots__ = ()
        gain = 1.0

    class Settings(Base):
        __slots__ = ("shift",)

    def before(i):
        settings.shift, Base.gain = float(i > 0), 2.0 if i < 2 else 3.0

    settings = Settings()
    return case(Net(lambda net, h: h * settings.gain + settings.shift), before)


def a_computed_name():
    options = types.SimpleNamespace(gain_0=1.0)
    net = Net(lambda net, h: h * getattr(options, f"gain_{h.dim() - 2}"))
    return case(net, lambda i: setattr(options, "gain_0", float(i % 2)))


class Batch:
    def __init__(self, value):
        self.edges = torch.full((3,), value)

    def __call__(self):
        return self.edges


def a_callable_argument():
    batch = Batch(0.0)

    def before(i):
        batch.edges = torch.full((3,), float(i))
        return (batch if i % 2 else Batch(-1.0 * i),)

    return case(Net(lambda net, h, batch: h * batch()), before)


def a_replaced_object():
    holder = {}
    return case(Net(lambda net, h: h * holder["batch"]()), lambda i: holder.update(batch=Batch(float(i))))


def a_counting_argument():
    def body(net, h, stats):
        stats.calls += 1
        return h * stats.calls

    stats = types.SimpleNamespace(calls=0)
    return case(Net(body), lambda i: (stats,), lambda: stats.calls)


def a_write_through_data():
    net = Net(lambda net, h: h * net.table, table=torch.ones(3))
    return case(net, lambda i: net.table.data.add_(1) is None and ())


def a_tensor_that_python_reads():
    net = Net(lambda net, h: h * net.table + net.table.tolist()[0], table=torch.ones(3))
    return case(net, lambda i: net.table.data.fill_(i % 2) is None and ())


def a_running_total():
    total = torch.zeros(3)
    return case(Net(lambda net, h: h + total.add_(h.detach().sum(0))), seen=total.clone)


def a_collecting_hook():
    net, outputs, latest = Net(), [], {}
    by_layer = {net.block[1]: []}
    net.block[0].register_forward_hook(lambda module, args, out: outputs.append(out))

    def keep(module, args, out):
        latest["tanh"] = out
        by_layer[module].append(out)

    net.block[1].register_forward_hook(keep)
    return case(
        net,
        seen=lambda: (
            len(outputs),
            outputs[-1],
            outputs[0].detach(),
            latest["tanh"],
            *map(len, by_layer.values()),
        ),
    )


def auxiliary_losses():
    def body(net, h):
        net.attention = h.softmax(-1)
        net.losses.append(h.square().mean())
        return h + sum(net.losses)

    net = Net(body)
    return case(net, lambda i: setattr(net, "losses", []), lambda: (net.attention, *net.losses))


def a_hook_for_each_call():
    net, handles, kept = Net(), [], []

    def before(i):
        while handles:
            handles.pop().remove()
        kept.append(outputs := [])
        handles.append(net.block[0].register_forward_hook(lambda module, args, out: outputs.append(out)))

    return case(net, before, lambda: ([len(x) for x in kept], kept[-1][0]))


def backward_hooks():
    def body(net, h):
        h = h * 2
        h.register_hook(gradients.append)
        return h.sin()

    net, gradients = Net(body), []
    net.block[1].register_full_backward_hook(lambda module, inputs, outputs: gradients.append(inputs[0]))
    return case(net, seen=lambda: list(gradients))


def a_retained_gradient():
    def body(net, h):
        h.retain_grad()
        kept.append(h)
        return h.square()

    kept = []
    return case(Net(body), seen=lambda: [h.grad for h in kept[:-1]])


def a_hook_added_later():
    def before(i):
        if i == 1:
            net.block[0].register_forward_hook(lambda module, args, out: out * 2)

    return case(net := Net(), before)


def an_attribute_of_a_parameter():
    net = Net(lambda net, h: h * net.block[0].weight.gain)
    return case(net, lambda i: setattr(net.block[0].weight, "gain", 1.0 + (i > 0)))


def a_swapped_class():
    net = Net()
    return case(net, lambda i: setattr(net.block[1], "__class__", nn.Sigmoid if i % 2 else nn.Tanh))


def batch_norm_in_a_checkpoint():
    net = Net(lambda net, h: checkpoint(net.norm, h, use_reentrant=False) * h)
    net.norm = nn.BatchNorm1d(3)
    return case(net, seen=lambda: [x.clone() for x in net.buffers()])


def a_lazy_cache():
    def body(net, h):
        if len(h) not in cache:
            cache[len(h)] = torch.arange(len(h))[:, None]
        return h * cache[len(h)]

    cache = {}
    return case(Net(body), seen=lambda: cache[2])


COMPILED = [unread_counters, a_global_tensor, a_class_attribute, a_computed_name, a_callable_argument]
COMPILED += [a_replaced_object, a_write_through_data, a_tensor_that_python_reads, a_collecting_hook]
COMPILED += [auxiliary_losses, a_hook_for_each_call, a_swapped_class, a_lazy_cache]
COMPILED += [a_hook_added_later, an_attribute_of_a_parameter]
IN_PYTHON = [counter, python_draws, numpy_draws, an_iterator, a_seed, a_generator, a_global, a_running_total]
IN_PYTHON += [a_counting_argument, backward_hooks, a_retained_gradient, batch_norm_in_a_checkpoint]
ROUTES = {
    "jax": fb.compile,
    "function": lambda net: jax_jit(lambda *args: net(*args)),
    "export": lambda net: fb.compile(net, fb.CompileOptions(mode="export")),
    "dynamo": lambda net: fb.compile(net, fb.CompileOptions(mode="dynamo")),
}


def history(make, route):
    """All that can be seen of some training steps, and how often the later ones compiled."""
    this, found = make(), []
    call = route(this.net)
    random.seed(0), np.random.seed(0)
    for i in range(CALLS):
        x = torch.linspace(-1, 1 + i, 6).view(2, 3)
        with compilations() as compiled:
            out, seen = call(x, *this.before(i) or ()), this.seen()
            tracked = [t for t in jax.tree.leaves(seen) if getattr(t, "requires_grad", False)]
            this.net.zero_grad()
            sum(t.sin().sum() for t in (out, *tracked)).backward()
        found.append((out, seen, len(tracked), gradients_of(this.net), len(compiled) * (i >= WARM)))
    return found, lambda: fb.explain(call, x, *this.before(CALLS) or ())


# The routes share most of the mechanism, so by default the others take one case of each kind.
SAMPLE = [
    counter,
    python_draws,
    a_global,
    a_callable_argument,
    a_collecting_hook,
    a_hook_added_later,
    backward_hooks,
]
CASES = [
    (route, make)
    for route in ROUTES
    for make in COMPILED + IN_PYTHON
    if FULL or route == "jax" or make in SAMPLE
]


@pytest.mark.parametrize(("route", "make"), CASES)
def test_each_call_is_as_in_torch_and_later_ones_do_not_compile(route, make):
    torch.compiler.reset()
    found, explain = history(make, ROUTES[route])
    assert_same(found, history(make, lambda net: net)[0])
    if route in ("jax", "function"):
        report = explain()
        assert (report.programs, bool(report.python)) == ((1, False) if make in COMPILED else (0, True))


def fullgraph(net):
    return fb.compile(net, fb.CompileOptions(fullgraph=True))


@pytest.mark.parametrize("make", [counter, numpy_draws, a_global, *COMPILED])
@pytest.mark.sampled
def test_with_fullgraph(make):
    assert_same(history(make, fullgraph)[0], history(make, lambda net: net)[0])


def test_fullgraph_keeps_custom_gradients_while_numbers_change():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.round()

        @staticmethod
        def backward(ctx, gradient):
            return -gradient * strength

    net, x = Net(lambda net, h: Reverse.apply(h) * scale), torch.ones(2, 3, requires_grad=True)
    fast = fullgraph(net)
    for scale, strength, compiles in ((2, 1, 1), (3, 1, 1), (4, 1, 1), (5, 1, 0), (5, 1, 0), (5, 2, 1)):  # noqa: B007
        with compilations() as compiled:
            assert_same(*[torch.autograd.grad(call(x).sum(), x) for call in (fast, net)])
        assert bool(compiled) == compiles


def test_what_a_jitted_function_inside_the_call_reads():
    scale, inner = 2.0, jax.jit(lambda x: call_torch(lambda t: t * scale, x))
    fast = fb.compile(lambda x: fb.interop.call_jax(inner, x))
    assert inner(np.ones((), np.float32)) == fast(torch.ones(())).item() == 2
    scale = 3.0
    assert fast(torch.ones(())).item() == 3


def test_a_logger_that_is_switched_on_later(caplog):
    logger = logging.getLogger("user")
    fast = fb.compile(lambda x: logger.debug("called") or x + 1)
    fast(torch.ones(1))
    with caplog.at_level(logging.DEBUG, "user"):
        fast(torch.ones(1))
    assert [record.message for record in caplog.records if record.name == "user"] == ["called"]


def test_mode_dynamo_runs_a_global_hook_that_is_added_later():
    net, x = Net(), torch.ones(2, 3)
    (fast := ROUTES["dynamo"](net))(x)
    with nn.modules.module.register_module_forward_hook(lambda m, x, y: y * (1 + isinstance(m, nn.Tanh))):
        assert_same(fast(x), net(x))


def test_a_print_and_a_log_record_come_once_a_call_with_values(capsys, caplog):
    def printing(x):
        print(x + 1)
        return x

    def logging_(x):
        logging.getLogger("user").warning("called")
        return x

    for fn in map(fb.compile, (printing, logging_)):
        for i in range(3):
            fn(torch.tensor(i))
    assert capsys.readouterr().out == "tensor(1)\ntensor(2)\ntensor(3)\n"
    assert [record.message for record in caplog.records if record.name == "user"] == ["called"] * 3
    report = fb.explain(printing, torch.ones(1))
    assert report.python.startswith(f"it prints at {__file__}") and "each call, because it prints" in str(
        report
    )


def test_hooks_added_later_and_patched_classes(monkeypatch):
    class Scaled(Net):
        gain = 2.0

    class Child(Scaled):
        pass

    def double(module, args, out):
        return out * 2 if isinstance(module, nn.Tanh) else None

    net, x = Child(lambda net, h: h * net.gain), torch.ones(2, 3, requires_grad=True)
    fast = fb.compile(net)
    with contextlib.ExitStack() as stack:
        for change in (
            lambda: None,
            lambda: setattr(Child, "gain", 3.0),
            lambda: monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: x.sin()),
            lambda: monkeypatch.setattr(nn.functional, "linear", lambda x, weight, bias: x @ weight + bias),
            lambda: stack.enter_context(nn.modules.module.register_module_forward_hook(double)),
            lambda: net.block[1].register_full_backward_pre_hook(lambda module, outputs: (outputs[0] * 5,)),
            lambda: net.block[0].register_backward_hook(
                lambda m, inputs, _: tuple(g if g is None else g * 7 for g in inputs)
            ),
        ):
            change()
            assert_same(*[(out := call(x), torch.autograd.grad(out.sum(), x)) for call in (fast, net)])


@pytest.mark.parametrize("checkpointed", [False, True])
def test_large_children_stay_compiled(checkpointed):
    def body(net, h):
        net.calls += 1
        return (checkpoint(net.wide, h, use_reentrant=False) if checkpointed else net.wide(h)) * net.calls

    net, x, traced = Net(body, calls=0), torch.ones(2, 3), []
    net.wide = nn.Sequential(nn.Linear(3, 2**14), nn.Tanh())
    fast = fb.compile(copy.deepcopy(net))
    fast.wide[1].register_forward_hook(lambda m, args, out: setattr(m, "traced", isinstance(out, fb.Tensor)))
    for _ in range(4):
        assert_same(
            *[(out := m(x), torch.autograd.grad(out[:, :4].sum(), m.block[0].bias)) for m in (fast, net)]
        )
        traced.append(fast.wide[1].traced)
    assert traced[1:] == [not checkpointed] * 3


def test_it_is_compiled_again_once_the_state_has_settled():
    def body(net, h):
        if net.step < 4:
            net.step += 1
        return h * net.step

    net, x = Net(body, step=0), torch.ones(2, 3)
    fast = fb.compile(copy.deepcopy(net))
    for i in range(9):
        assert_same(fast(x), net(x))
        if i == 2:
            assert fb.explain(fast, x).python == "it reads and changes Net.step"
    assert (fb.explain(fast, x).programs, fb.explain(fast, x).python) == (1, None)


@pytest.mark.parametrize("make", [an_iterator, a_collecting_hook, a_write_through_data])
@pytest.mark.sampled
def test_on_the_jax_device(env, make):
    def route(net):
        fast = fb.compile(net.to("jax"))
        return lambda x: fast(x.to("jax"))

    # Operator by operator, each of the first few numbers compiles a small program.
    assert_same(*[[step[:-1] for step in history(make, way)[0]] for way in (route, lambda net: net)])


@pytest.mark.parametrize("ask", [torch.Tensor.retain_grad, lambda h: h.register_hook(lambda g: g)])
def test_the_gradient_of_a_result_that_feeds_another_is_not_lost_silently(ask):
    fast, x = fb.compile(lambda x: (h := 2 * x, (h * h).sum())), torch.ones(2, requires_grad=True)
    h, loss = fast(x)
    ask(h)
    h.sum().backward(retain_graph=True)
    with pytest.raises(fb.StateError, match="in forward or a forward hook"):
        loss.backward()


def with_optax(net, policy=None):
    """A stand-in for the net, whose training step at a rate of 0 only computes the loss."""
    jm, optimizer = fb.JittableModule(net), optax.sgd(0.0)
    model_fn = functools.partial(jm.functional_call, "forward")
    step = fb.train.make_train_step(model_fn, lambda out, _: out.sum(), optimizer, policy)
    state = optimizer.init(fb.to_jax(jm.params))
    return lambda x: step(jm.params, jm.buffers, state, x, x)[0]


@pytest.mark.parametrize(
    "make",
    [
        counter,
        unread_counters,
        numpy_draws,
        an_iterator,
        a_global,
        a_global_tensor,
        a_collecting_hook,
        auxiliary_losses,
    ],
)
def test_in_a_training_step(make, policy=None):
    def losses(route):
        this, found = make(), []
        call = route(this.net)
        np.random.seed(0)
        for i in range(CALLS):
            this.before(i)
            with compilations() as compiled:
                found.append((call(torch.full((2, 3), i / 4)), this.seen()))
            assert i < WARM or not compiled
        return found

    assert_same(
        losses(functools.partial(with_optax, policy=policy)), losses(lambda net: lambda x: net(x).sum())
    )


def test_in_a_training_step_that_recomputes():
    test_in_a_training_step(counter, jax.checkpoint_policies.nothing_saveable)


def a_backward_hook():
    net, gradients = Net(), []
    net.block[1].register_full_backward_hook(lambda module, inputs, outputs: gradients.append(inputs[0]))
    return case(net)


@pytest.mark.parametrize(
    ("make", "what"), [(a_seed, "seeds a generator"), (a_backward_hook, "backward pass")]
)
def test_what_a_training_step_can_not_do_is_refused(make, what):
    with pytest.raises(fb.StateError, match=what):
        with_optax(make().net)(torch.ones(2, 3))


def under_jit(net, way):
    if way == "call_torch":
        with fb.default_env() as env:

            def call(x):
                with env.override_property(prng=jax.random.key(0)):
                    return call_torch(lambda x: net(x), x)

            return jax.jit(call)(jax.numpy.ones((2, 3)))
    jm = fb.JittableModule(net)
    return jax.jit(lambda p, x: jm.jax_call(p, {}, x, rng=jax.random.key(0))[0])(
        jm.jax_state()[0], jax.numpy.ones((2, 3))
    )


def a_stored_tensor():
    def body(net, h):
        net.attention = h.softmax(-1)
        return h

    return case(Net(body))


def a_state_that_starts_empty():
    def body(net, h):
        net.last = h.detach() if net.last is None else net.last + h.detach()
        return h * net.last

    return case(Net(body, last=None))


def a_first_call_that_differs():
    def body(net, h):
        first, net.ready = not net.ready, True
        return h * 2 if first else h

    return case(Net(body, ready=False))


@pytest.mark.parametrize("way", ["jax_call", "call_torch"])
@pytest.mark.parametrize(
    "make",
    [
        counter,
        unread_counters,
        python_draws,
        numpy_draws,
        an_iterator,
        a_seed,
        a_collecting_hook,
        a_stored_tensor,
        a_state_that_starts_empty,
        a_first_call_that_differs,
    ],
)
def test_under_the_users_jit_tracing_raises(make, way):
    net = make().net
    before = dict(vars(net))
    with pytest.raises(fb.StateError, match=r"own jax\.jit"):
        under_jit(net, way)
    assert vars(net) == before


def test_a_cache_of_what_the_weights_give_is_allowed_under_the_users_jit():
    def body(net, h):
        net.table = net.block[0].bias.cos() if net.table is None else net.table
        return h * net.table

    net = Net(body, table=None)
    assert_same(under_jit(net, "jax_call"), net(torch.ones(2, 3)))


@pytest.mark.parametrize("way", ["jax_call", "call_torch"])
def test_set_up_is_allowed_under_the_users_jit(way):
    net = a_lazy_cache().net
    assert_same(under_jit(net, way), net(torch.ones(2, 3)))


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 16}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1)).eval()


@pytest.mark.slow
def test_a_hugging_face_model_stays_on_one_program():
    gc.collect()  # Freeing a module that an earlier test jitted may change JAX's cache keys.
    fast, ids = fb.compile(llama()), torch.arange(4)[None]
    fast(ids, labels=ids)
    with compilations() as compiled:
        fast(ids, labels=ids)
    report = fb.explain(fast, ids, labels=ids)
    assert (compiled, report.programs, report.python, report.recompiled) == ([], 1, None, None)


def test_generate_follows_a_closure_and_refuses_a_hook_that_collects():
    model, ids, gain, kept = llama(), torch.arange(1, 4)[None], [1.0], []
    model.lm_head.register_forward_hook(lambda module, args, out: out * gain[0])
    for gain[0] in (1.0, -1.0):
        assert_same(fb.generate(model, ids, max_new_tokens=3), model.generate(ids, max_new_tokens=3))
    model.lm_head.register_forward_hook(lambda module, args, out: kept.append(out))
    with pytest.raises(fb.StateError, match="a loop"):
        fb.generate(model, ids, max_new_tokens=3)


def test_assigning_to_one_of_two_tied_buffers_leaves_the_other():
    class Tied(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("moving", torch.ones(1))
            self.register_buffer("first", self.moving)

        def forward(self, x):
            self.moving = self.moving + 1
            return x * self.moving + self.first

    plain, compiled, x = Tied(), fb.compile(Tied()), torch.ones(1)
    assert_same([compiled(x) for _ in range(3)], [plain(x) for _ in range(3)])
    assert_same(compiled.state_dict(), plain.state_dict())
    jm = fb.JittableModule(Tied())
    with pytest.raises(fb.StateError, match="unties"):
        jm.jax_call(*jm.jax_state(), fb.to_jax(x))


def test_a_call_that_runs_as_python_changes_a_dict_of_arrays():
    def double(state):
        state["x"] = state["x"] * 2
        state["draw"] = random.random()

    state, fast = {"x": jax.numpy.ones(2)}, fb.compile(double)
    for _ in range(2):
        fast(state)
    assert state["x"].tolist() == [4, 4] and "draw" in state
