"""State that the code reaches by no name of its own: through operators, callbacks and a library's objects."""

import builtins
import collections
import functools
import itertools
import json
import sys
import warnings

import jax
import numpy as np
import pytest
import scipy.stats
import torch

import flaxbridge as fb
from tests.compare import assert_same
from tests.program import test_extensions
from tests.program.test_extensions import Net, X
from tests.program.test_outside import ROUTES

pytestmark = pytest.mark.filterwarnings("ignore:.* keeps changing", "ignore:A compiled function")
NUMBERS = itertools.count()


def an_operator(scale, patch):
    class Scaler:
        __rmul__ = lambda self, x: x * scale[0]  # noqa: E731

        def __len__(self):
            return scale[0]

    scaler = Scaler()
    return lambda x: 1 * scaler * x + len(scaler)


def a_descriptor(scale, patch):
    class Field:
        def __get__(self, holder, cls):
            return scale[0]

    holder = type("Holder", (), {"scale": Field()})
    return lambda x: x * holder.scale


def a_metaclass(scale, patch):
    cls = type("Meta", (type,), {"scale": scale})("Config", (), {})
    return lambda x: x * cls.scale[0]


def a_method_that_a_library_calls(scale, patch):
    class Encoder(json.JSONEncoder):
        def default(self, _):
            return scale[0]

    return lambda x: x * int(Encoder().encode(object()))


def a_registered_function(scale, patch):
    name = f"reach{next(NUMBERS)}"
    torch.library.define(f"{name}::scaled", "(Tensor x) -> Tensor")
    torch.library.impl(f"{name}::scaled", "CompositeImplicitAutograd")(lambda x: x * scale[0])
    op = getattr(torch.ops, name).scaled
    return lambda x: op(x)


def a_factory(scale, patch):
    table = collections.defaultdict(lambda: scale[0])
    return lambda x: x * table.default_factory()


def a_cached_property(scale, patch):
    class Config:
        @functools.cached_property
        def scale(self):
            return scale[0]

    return lambda x: x * Config().scale


def jaxs_partial(scale, patch):
    fn = jax.tree_util.Partial(lambda scale, x: x * scale[0], scale)
    return lambda x: fn(x)


def a_view_of_a_dict(scale, patch):
    values = {"scale": scale}.values()
    return lambda x: x * next(iter(values))[0]


def a_dataset(scale, patch):
    subset = torch.utils.data.Subset(scale, [0])
    return lambda x: x * subset[0]


def a_list_in_a_library(scale, patch):
    patch.setattr(sys, "warnoptions", scale)
    return lambda x: x * sys.warnoptions[0]


def a_builtin(scale, patch):
    patch.setattr(builtins, "SCALE", scale, raising=False)
    return lambda x: x * SCALE[0]  # noqa: F821


CASES = [an_operator, a_descriptor, a_metaclass, a_method_that_a_library_calls, a_registered_function]
CASES += [
    a_factory,
    a_cached_property,
    jaxs_partial,
    a_view_of_a_dict,
    a_dataset,
    a_list_in_a_library,
    a_builtin,
]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("route", ["compiled", "jit"])
def test_a_change_is_followed(route, case, monkeypatch):
    def history(wrap):
        call = wrap(case(scale := [2], monkeypatch))
        first, scale[0] = call(X), 3
        return first, call(X)

    assert_same(history(ROUTES[route]), history(lambda fn: fn))


@pytest.mark.parametrize("route", ROUTES)
def test_a_replaced_operator_and_the_attributes_of_a_librarys_object(route):
    def history(wrap):
        cls = type("Scaler", (), {"__call__": lambda self, x: x, "__matmul__": lambda self, x: x * 2})
        scaler, sampler, line = cls(), torch.utils.data.DistributedSampler([1], 1, 0), np.poly1d([1.0, 2.0])
        call, found = wrap(lambda x: scaler @ x + sampler.epoch + float(line(1))), []
        for change in (
            lambda: setattr(cls, "__matmul__", lambda self, x: x * 3),
            lambda: sampler.set_epoch(10),
            lambda: line.__setitem__(0, 100),
            tuple,
        ):
            found.append(call(X))
            change()
        return found

    assert_same(history(ROUTES[route]), history(lambda fn: fn))


def sobol():
    engine = torch.quasirandom.SobolEngine(2)
    return lambda x: x + engine.draw(1)


def halton():
    engine = scipy.stats.qmc.Halton(1, scramble=False)
    return lambda x: x + float(engine.random(1)[0, 0])


@pytest.mark.parametrize("sequence", [sobol, halton])
def test_a_quasirandom_sequence_goes_on(sequence):
    fast, plain = ROUTES["compiled"](sequence()), sequence()
    assert_same([fast(X) for _ in range(3)], [plain(X) for _ in range(3)])
    with pytest.raises(fb.StateError, match=r"own jax\.jit"):
        ROUTES["jit"](sequence())(X)


def test_a_seeded_generator_is_a_constant_under_the_users_jit():
    def shuffled(x):
        return x * torch.from_numpy(np.random.RandomState(1).permutation(2))

    assert_same(ROUTES["jit"](shuffled)(X), shuffled(X))
    with pytest.raises(fb.StateError, match="from the system"):
        ROUTES["jit"](lambda x: x * np.random.RandomState().randint(1, 2))(X)


@pytest.mark.parametrize("route", ["compiled", "fullgraph"])
def test_a_finaliser_runs_at_each_call(route):
    log = []
    cls = type("Noted", (), {"__del__": lambda self: log.append(1)})
    call = ROUTES[route](lambda x: x * bool(cls()))
    assert [(call(X), len(log))[1] for _ in range(3)] == [1, 2, 3]


SETTINGS = {
    "the default dtype": (torch.get_default_dtype, lambda x: torch.set_default_dtype(x), torch.float64),
    "a flag": (
        lambda: torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
        lambda x: setattr(torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction", x),
        False,
    ),
    "a kernel": (
        torch.backends.cuda.math_sdp_enabled,
        lambda x: torch.backends.cuda.enable_math_sdp(x),
        False,
    ),
    "numpy's": (lambda: np.geterr()["under"], lambda x: np.seterr(under=x), "raise"),
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("route", ["compiled", "fullgraph"])
def test_a_change_to_a_setting_is_made_at_each_call(route, name):
    get, put, value = SETTINGS[name]
    before, call = get(), ROUTES[route](lambda x: (x * (get() == value), put(value))[0])
    try:
        for _ in range(3):
            assert (call(X).sum(), get(), call(X).sum()) == (0, value, 2)
            put(before)
    finally:
        put(before)


def warning(net, x):
    warnings.warn("the user's", stacklevel=1)
    return torch.nn.functional.softmax(net.fc(x))


@pytest.mark.parametrize("action", ["always", "default"])
@pytest.mark.parametrize("route", ["jax", "export", "fullgraph", "step"])
def test_each_call_warns(route, action):
    def history(call):
        with warnings.catch_warnings(action="ignore"):
            call(X)
        with warnings.catch_warnings(record=True, action=action) as found:
            call(X), call(X)
        return [(str(x.message), x.category) for x in found], found[0].filename, found[0].lineno

    expected = history(Net(warning))
    assert history(test_extensions.ROUTES[route](Net(warning))) == expected and len(expected[0]) >= 2
    assert fb.explain(Net(warning), X).python is None


def test_code_that_filters_its_own_warnings():
    def quiet(net, x):
        with warnings.catch_warnings(action="ignore"):
            return warning(net, x)

    with warnings.catch_warnings(action="error"):
        assert_same(fb.compile(Net(quiet))(X), Net(quiet)(X))


def test_a_warning_that_raises_costs_a_step_no_weights(env):
    net = Net(warning).to("jax")
    step, before = test_extensions.in_a_step(net), net.fc.weight.clone()
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="the user's"):
        step(X)
    assert_same(net.fc.weight, before)


def test_a_cached_function_warns_once():
    once = functools.cache(lambda: warnings.warn("once", stacklevel=1))
    fast = fb.compile(lambda x: once() or x * 2)
    with warnings.catch_warnings(record=True, action="always") as found:
        fast(X), fast(X), fast(X)
    assert len(found) == 1


@pytest.mark.parametrize("route", ["compiled", "jit"])
def test_the_length_of_a_large_dataset(route):
    subset = torch.utils.data.Subset([0], [0] * 2000)
    call = ROUTES[route](lambda x: x * len(subset))
    for length in (2000, 2001, 2002):
        assert call(X)[0, 0] == length
        subset.indices.append(0)
