import collections
import dataclasses
import enum
import pathlib
import random
import struct
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax.core import FrozenDict

from flaxbridge.checkpoint import load_checkpoint, save_checkpoint
from tests.checkpoint.compare import assert_same


class Pair(NamedTuple):
    left: object
    right: object


KEYS = [
    *(
        "a",
        "b",
        "a.b",
        "a.b.c",
        "a.",
        ".",
        "",
        "x[1]",
        "x_1_",
        "é/\\",
        "a/0",
        "0",
        "1",
        "a.0",
        "a~2",
        "..",
        " ",
    ),
    *("'", '"', "\n", "\0", "type", "_METADATA", "😀", "k" * 300, "k" * 301, "." * 150),
    *(0, 1, -1, 2**70, None, 1.5, b"a", (1, "a"), (), frozenset({1}), np.int64(7), False),
]
VALUES = [
    *(None, True, False, 0, -1, 2**53, 2**70, -(2**70), 7**6000, 0.1, -0.0, 1.0, 5e-324),
    *(float("inf"), float("-inf"), float("nan"), struct.unpack(">d", bytes.fromhex("fff8000000000123"))[0]),
    *(1 + 2j, complex("nan-0j"), "", 'é\\"[{', "\ud83d\ude00", "\\", b"", b"\0\xff", bytearray(b"x")),
    *(range(1, 2**70, 3), pathlib.Path("a/b"), {1, "a", (2, 3)}, frozenset(), torch.Size([2, 3])),
    *(torch.bfloat16, torch.device("cuda", 1), np.dtype("float16"), np.float64(0.1), np.float32("nan")),
    *(np.uint64(2**64 - 1), np.True_, np.str_("é"), np.str_(""), np.datetime64("2020-01-02")),
    np.dtype(jnp.bfloat16).type(1.5),
]
DTYPES = [
    "bool",
    "uint8",
    "int16",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
]


def random_array(rng):
    dtype = np.dtype(getattr(jnp, rng.choice(DTYPES)))
    shape = [rng.choice([0, 1, 2, 2, 3, 3, 20]) for _ in range(rng.randrange(4))]
    data = np.frombuffer(rng.randbytes(int(np.prod(shape)) * dtype.itemsize), np.uint8)
    data = data & 1 if dtype.kind == "b" else data.copy()
    library = rng.choice(["numpy", "torch", "jax"])
    if library == "torch" and data.size:
        tensor = torch.frombuffer(data, dtype=getattr(torch, dtype.name)).reshape(shape)
        return tensor.permute(rng.sample(range(len(shape)), len(shape)))
    array = data.view(dtype).reshape(shape)
    return jax.device_put(array) if library == "jax" and dtype.itemsize < 8 else array.T


def random_state(rng, depth, arrays):
    if depth == 0 or rng.random() < 0.1:
        if rng.random() < 0.3:
            return rng.choice(VALUES)
        arrays.append(rng.choice(arrays) if arrays and rng.random() < 0.2 else random_array(rng))
        return arrays[-1]
    kind = rng.choice([dict, dict, collections.OrderedDict, list, tuple, Pair, collections.deque])
    children = [random_state(rng, depth - 1, arrays) for _ in range(2 if kind is Pair else rng.randrange(6))]
    if issubclass(kind, dict):
        return kind(zip(rng.sample(KEYS, len(children)), children, strict=True))
    return Pair(*children) if kind is Pair else kind(children)


@pytest.mark.parametrize("seed", range(60))
def test_random_states_come_back_bit_for_bit(seed, tmp_path):
    state = random_state(random.Random(seed), 4, [])
    save_checkpoint(state, tmp_path, 0)
    for options in ({}, {"framework": "torch"}, {"like": state}):
        assert_same(load_checkpoint(tmp_path, **options), state)


def test_every_kind_of_value(round_trip):
    assert_same(round_trip(VALUES), VALUES)


def test_keys_that_confuse_orbax(round_trip):
    state = {key: np.full(2, index) for index, key in enumerate(KEYS)}
    assert_same(round_trip(state), state)
    nested = {key: {key: [value]} for key, value in state.items()}
    assert_same(round_trip(nested), nested)


@pytest.mark.parametrize("order", [1, -1])
def test_dotted_keys_beside_nesting_and_numbers_beside_strings(round_trip, order):
    items = [
        ("a.b", np.zeros(1)),
        ("a", {"b": np.ones(1)}),
        (0, [np.ones(2)]),
        ("0", [np.ones(3), np.ones(4)]),
    ]
    state = dict(items[::order])
    assert_same(round_trip(state), state)


@pytest.mark.parametrize(
    "state", [None, 3, {}, [], (), {"a": {}}, np.ones(2), np.ones((0, 2)), [None, np.ones(1)]]
)
def test_any_root(round_trip, state):
    assert_same(round_trip(state), state)


def test_other_containers(round_trip):
    state = [
        collections.Counter({30: 1, 10: 2}),
        collections.defaultdict(list, a=[1]),
        collections.deque([1.0], maxlen=5),
        FrozenDict({"z": {"w": np.ones(1)}, "a": 1}),
        jax.sharding.PartitionSpec("x", None, ("y", "z")),
    ]
    loaded = round_trip(state)
    assert_same(loaded, state)
    assert loaded[1].default_factory is list
    assert loaded[2].maxlen == 5


def test_named_tuples_get_one_stand_in_and_nothing_is_imported(round_trip):
    state = Pair(1, Pair(2, 3))
    round_trip(state)
    modules = set(sys.modules)
    first, second = round_trip(state), round_trip(state)
    assert type(first) is not Pair
    assert (type(first).__name__, first._fields, first.right.left) == ("Pair", ("left", "right"), 2)
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert set(sys.modules) == modules
    assert type(round_trip(state, like=state).right) is Pair


def test_a_class_of_the_users_is_a_dict_unless_like_has_it(round_trip):
    @dataclasses.dataclass(frozen=True)
    class Config:
        rate: float
        scale: np.ndarray

    class Options(dict):
        pass

    state = [Config(0.5, np.ones(2)), Options(a=1)]
    assert_same(round_trip(state), [{"rate": 0.5, "scale": np.ones(2)}, {"a": 1}])
    config, options = round_trip(state, like=[Config(0.0, np.zeros(2)), Options(a=0)])
    assert (type(config), config.rate, config.scale.tolist()) == (Config, 0.5, [1, 1])
    assert (type(options), options) == (Options, {"a": 1})


@pytest.mark.parametrize(
    "value",
    [
        object(),
        len,
        enum.IntEnum("Mode", "A").A,
        np.array([None]),
        np.ma.masked_array([1], [True]),
        torch.eye(2).to_sparse(),
        torch.empty(2, device="meta"),
        torch.nn.UninitializedParameter(),
        jax.ShapeDtypeStruct((), "float32"),
        {torch.ones(1): 1},
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_saved_is_named_and_nothing_is_written(tmp_path, value):
    with pytest.raises(TypeError, match=r"state\['a'\]\[1\]"):
        save_checkpoint({"a": [np.ones(1), value]}, tmp_path / "run", 0)
    assert not (tmp_path / "run").exists()


def test_nesting_up_to_the_limit(round_trip):
    state = np.ones(1)
    for _ in range(100):
        state = {"a": state}
    assert_same(round_trip(state), state)
    assert_same(round_trip(state, like=state), state)
    with pytest.raises(ValueError, match="limit of 100 levels"):
        round_trip([state])


def test_a_cycle_is_refused(round_trip):
    state = []
    state.append(state)
    with pytest.raises(ValueError, match="holds itself"):
        round_trip(state)
