"""State that lies in a library's object, in C, or outside the process."""

import array
import contextlib
import ctypes
import dataclasses
import decimal
import enum
import functools
import multiprocessing
import operator
import os
import random
import secrets
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import scipy.sparse
import scipy.stats
import tokenizers
import torch
from absl import flags
from flax import nnx

import flaxbridge as fb
from tests import small_modules
from tests.compare import assert_same
from tests.small_modules import Function

pytestmark = pytest.mark.filterwarnings("ignore:A compiled function")


def an_array(path):
    numbers = array.array("d", [2])
    return lambda x: x * numbers[0], lambda n: numbers.__setitem__(0, n)


def a_memory_view(path):
    view = memoryview(bytearray([2]))
    return lambda x: x * view[0], lambda n: view.__setitem__(0, n)


def a_c_number(path):
    number = ctypes.c_double(2)
    return lambda x: x * number.value, lambda n: setattr(number, "value", n)


def an_event(path):
    event = threading.Event()
    return lambda x: x * event.is_set(), lambda n: event.set() if n % 2 else event.clear()


def a_weak_dict(path):
    table = weakref.WeakKeyDictionary({Function: 2})
    return lambda x: x * table[Function], lambda n: table.__setitem__(Function, n)


def a_flag(path):
    flags.DEFINE_integer("scale", 2, "", flag_values=(values := flags.FlagValues()))
    values.mark_as_parsed()
    return lambda x: x * values.scale, lambda n: setattr(values, "scale", n)


def a_sparse_matrix(path):
    matrix = scipy.sparse.csr_matrix([[2.0]])
    return lambda x: x * float(matrix.toarray()[0, 0]), lambda n: matrix.data.fill(n)


def a_getter(path):
    options, get = types.SimpleNamespace(rarely_named=2), operator.attrgetter("rarely_named")
    return lambda x: x * get(options), lambda n: setattr(options, "rarely_named", n)


def a_pattern(path):
    options = dataclasses.make_dataclass("Options", ["rarely_named"])(2)

    def fn(x):
        match options:
            case object(rarely_named=n):
                return x * n

    return fn, lambda n: setattr(options, "rarely_named", n)


def a_module_by_name(path):
    small_modules.RARELY_NAMED = 2

    def fn(x):
        return x * sys.modules["tests.small_modules"].RARELY_NAMED

    return fn, lambda n: setattr(small_modules, "RARELY_NAMED", n)


def an_enums_attribute(path):
    kind = enum.Enum("Kind", ["A"])
    kind.A.scale = 2
    return lambda x: x * kind.A.scale, lambda n: setattr(kind.A, "scale", n)


def an_enums_value(path):
    kind = enum.Enum("Kind", {"A": [2]})
    return lambda x: x * kind.A.value[-1], kind.A.value.append


def a_registry(path):
    scale = functools.singledispatch(lambda key: 2)
    return lambda x: x * scale(0), lambda n: scale.register(int, lambda key: n)


def a_cleared_cache(path):
    numbers = [2]
    (scale := functools.lru_cache(lambda: numbers[-1]))()
    return lambda x: x * scale(), lambda n: numbers.append(n) if n % 2 else scale.cache_clear()


def another_thread(path):
    numbers = [2]

    def fn(x):
        with ThreadPoolExecutor(1) as pool:
            return x * pool.submit(lambda: numbers[-1]).result()

    return fn, numbers.append


def an_nnx_layer(path):
    layer = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    return lambda x: fb.interop.call_jax(layer, x), lambda n: layer.layers[0].bias.set_value(
        np.full(2, n, "f")
    )


def a_shared_number(path):
    number = multiprocessing.Value("d", 2)
    return lambda x: x * number.value, lambda n: setattr(number, "value", n)


def a_file(path):
    path.write_text("2")
    return lambda x: x * int(path.read_text()), lambda n: path.write_text(str(n))


def a_file_that_appears(path):
    path.unlink(missing_ok=True)
    return lambda x: x * os.path.exists(path), lambda n: path.touch()


def a_c_function(path):
    (library := ctypes.CDLL(None)).srand(0)
    return lambda x: x * (library.rand() % 1000), bool


def a_c_object(path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    return lambda x: x * tokenizer.get_vocab_size(), lambda n: tokenizer.add_tokens([str(n)])


def scipys_draws(path):
    np.random.seed(0)
    return lambda x: x * float(scipy.stats.beta.rvs(2, 2)), bool


def the_seed(path):
    torch.manual_seed(2)
    return lambda x: x * torch.initial_seed(), torch.manual_seed


WATCHED = [an_array, a_memory_view, a_c_number, an_event, a_weak_dict, a_flag, a_sparse_matrix]
WATCHED += [
    a_getter,
    a_pattern,
    a_module_by_name,
    an_enums_attribute,
    an_enums_value,
    a_registry,
    a_cleared_cache,
]
UNWATCHED = [a_shared_number, a_file, a_file_that_appears, a_c_function, a_c_object, scipys_draws, the_seed]
UNWATCHED += [another_thread]


def jitted(fn):
    run = jax.jit(fb.interop.jax_view(fn))
    return lambda x: fb.to_torch(run(x.numpy()))


ROUTES = {
    "compiled": lambda fn: fb.compile(Function(fn)),
    "fullgraph": lambda fn: fb.compile(Function(fn), fb.CompileOptions(fullgraph=True)),
    "jit": jitted,
}


def results(case, route, path):
    fn, change = case(path / "file")
    call, found = route(fn), []
    for n in (3, 4, 5):
        found += call(torch.ones(2)), call(torch.ones(2))
        change(n)
    return found


@pytest.mark.parametrize(
    ("route", "case"),
    [(route, case) for route in ("compiled", "fullgraph") for case in (*WATCHED, an_nnx_layer, *UNWATCHED)]
    + [("jit", case) for case in WATCHED],
)
def test_each_call_is_as_in_torch(route, case, tmp_path):
    assert_same(results(case, ROUTES[route], tmp_path), results(case, lambda fn: fn, tmp_path))


@contextlib.contextmanager
def a_process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


SETTINGS = {
    "cudnn": (lambda: torch.backends.cudnn.benchmark, lambda: torch.backends.cudnn.flags(benchmark=True)),
    "anomalies": (lambda: torch.is_anomaly_enabled(), lambda: torch.autograd.set_detect_anomaly(True)),
    "processes": (lambda: torch.distributed.is_initialized(), a_process_group),
    "decimals": (lambda: decimal.Decimal(1) / 3 < 0.31, lambda: decimal.localcontext(prec=1)),
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("route", ROUTES)
def test_a_librarys_setting(route, name):
    is_on, switched_on = SETTINGS[name]
    call, x = ROUTES[route](lambda x: x * is_on()), torch.ones(())
    assert call(x) == 0
    with switched_on():
        assert call(x) == 1
    assert call(x) == 0


def test_a_distributions_validation_that_is_switched_on_later(monkeypatch):
    fast = fb.compile(lambda x: torch.distributions.Normal(x, -x).mean)
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)
    assert fast(torch.ones(())) == 1
    torch.distributions.Distribution.set_default_validate_args(True)
    with pytest.raises(ValueError, match="constraint"):
        fast(torch.ones(()))


def test_an_object_in_c_counts_only_once_a_line_names_it():
    class Holder:
        inner = None

    (holder := Holder()).inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))

    def reflecting(x):
        return x * len(vars(Holder)) * len(vars(holder))

    def using(x):
        x = reflecting(x)
        return x * holder.inner.get_vocab_size()

    assert fb.explain(reflecting, torch.ones(())).python is None
    assert "state is in C" in fb.explain(using, torch.ones(())).python


def test_inference_mode_and_the_default_device():
    fast = fb.compile(lambda x: x * torch.is_inference_mode_enabled())
    with torch.no_grad():
        assert fast(torch.ones(())) == 0
    with torch.inference_mode():
        assert fast(torch.ones(())) == 1
    (fast := fb.compile(lambda x: torch.zeros(2)))(x := torch.ones(()))
    with torch.device("meta"):
        assert fast(x).is_meta


@pytest.mark.parametrize("case", UNWATCHED)
def test_the_users_jit_refuses_what_can_not_be_watched(case, tmp_path):
    with pytest.raises(fb.StateError, match=r"(?s)test_outside\.py.*own jax\.jit"):
        results(case, jitted, tmp_path)


@pytest.mark.parametrize("draw", [lambda: random.Random().random(), lambda: secrets.randbelow(10**7)])
def test_the_systems_random_numbers(draw):
    fast = fb.compile(lambda x: x * draw())
    assert len({fast(torch.ones(())).item() for _ in range(4)}) == 4
    with pytest.raises(fb.StateError, match="from the system"):
        jitted(lambda x: x * draw())(torch.ones(()))


def test_what_is_the_same_at_each_call_is_allowed_under_the_users_jit(tmp_path):
    library, table, path = ctypes.CDLL(None), {}, tmp_path / "file"
    path.write_text("2")

    def fn(x):
        if not table:
            table["scale"] = int(path.read_text())
        return x * table["scale"] * library.abs(-3) + random.Random(0).randint(1, 1)

    assert jitted(fn)(torch.ones(())) == 7
