import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from flaxbridge.checkpoint import CheckpointError
from tests.checkpoint.compare import assert_same


def test_every_problem_is_listed_at_once(round_trip):
    two = jnp.ones(2)
    state = {
        "fine": two,
        "shape": two,
        "dtype": two,
        "extra": {"a": two, "b": two},
        "list": [two, two],
        "kind": two,
    }
    like = {
        "fine": two,
        "shape": jnp.ones(3),
        "dtype": torch.ones(2).half(),
        "list": [two],
        "kind": {"a": two},
    }
    with pytest.raises(CheckpointError) as caught:
        round_trip(state | {0: 1}, like=like | {"new": {"x": two, "y": 1}, "0": 1})
    assert sorted(line.strip() for line in str(caught.value).splitlines()[1:]) == [
        "different: state['dtype'] was saved as float32 of shape (2,), and like has float16 of shape (2,)",
        "different: state['kind'] was saved as float32 of shape (2,), and like has a value of type dict",
        "different: state['shape'] was saved as float32 of shape (2,), and like has float32 of shape (3,)",
        "extra in the checkpoint: state['extra']['a'], float32 of shape (2,)",
        "extra in the checkpoint: state['extra']['b'], float32 of shape (2,)",
        "extra in the checkpoint: state['list'][1], float32 of shape (2,)",
        "extra in the checkpoint: state[0], a value of type int",
        "missing from the checkpoint: state['0'], a value of type int",
        "missing from the checkpoint: state['new']['x'], float32 of shape (2,)",
        "missing from the checkpoint: state['new']['y'], a value of type int",
    ]


@pytest.mark.parametrize(
    ("state", "like"),
    [
        (np.ones(2), None),
        (np.ones(2), 0),
        (None, np.ones(())),
        ({"a": 1}, 0),
        (0.5, np.zeros((), np.int32)),
        (2**40, jnp.int32(0)),
        (np.ones(2), jnp.ones(2)),
        (jax.random.key(0), jax.random.PRNGKey(0)),
        (jax.random.key(0), jax.random.key(0, impl="rbg")),
    ],
)
def test_nothing_is_cast_or_dropped_to_fit(round_trip, state, like):
    with pytest.raises(CheckpointError, match=r"different: state\[0\]"):
        round_trip([state], like=[like])


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_like_decides_classes_and_order(round_trip, framework):
    state = {name: torch.full((2,), float(index)) for index, name in enumerate("abcde")} | {"f": [1, 2]}
    like = {
        "f": (0, 0),
        "e": jax.ShapeDtypeStruct((2,), "float32"),
        "d": torch.empty(2, device="meta"),
        "c": np.zeros(2, np.float32),
        "b": jnp.zeros(2),
        "a": torch.nn.Parameter(torch.zeros(2)),
    }
    loaded = round_trip(state, like=like, framework=framework)
    assert_same(loaded, {name: state[name] for name in like} | {"f": (1, 2)})
    kinds = [tuple, jax.Array if framework == "jax" else torch.Tensor, torch.Tensor, np.ndarray, jax.Array]
    assert all(map(isinstance, loaded.values(), [*kinds, torch.nn.Parameter]))
    assert not loaded["b"].committed


def test_python_values_come_from_the_checkpoint(round_trip):
    state = {"epoch": 7, "best": 0.25, "losses": [3.0, 2.0], "tags": {"a"}, "note": {"x": 1}}
    assert_same(
        round_trip(state, like={"epoch": 0, "best": None, "losses": [], "tags": set(), "note": None}), state
    )


def test_counters_cross_between_32_and_64_bits_if_they_fit(round_trip):
    assert_same(round_trip(torch.tensor(5), like=jnp.int32(0)), jnp.int32(5))
    assert_same(round_trip(jnp.int32(5), like=torch.tensor(0)), torch.tensor(5))
    with pytest.raises(OverflowError, match=r"state\['n'\].*int32"):
        round_trip({"n": torch.tensor(2**40)}, like={"n": jnp.int32(0)})
    assert_same(round_trip(torch.tensor(2**40), like=jax.ShapeDtypeStruct((), np.int64)), np.array(2**40))


def test_a_torch_module_as_like_gives_its_state_dict_and_is_unchanged(round_trip):
    saved, like = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    before = like.weight.clone()
    loaded = round_trip(saved, like=like)
    assert_same(loaded, saved.state_dict())
    assert type(loaded["weight"]) is torch.Tensor
    assert torch.equal(like.weight, before)


def test_layer_versions_are_those_that_were_saved(round_trip):
    model = torch.nn.BatchNorm1d(1)
    state = model.state_dict()
    state._metadata[""]["version"] = 1
    assert round_trip(state, like=model)._metadata == {"": {"version": 1}}


def test_a_tied_module_refuses_two_different_values(round_trip, tied_model):
    equal = {"0.weight": torch.ones(1, 1), "1.weight": torch.ones(1, 1)}
    assert round_trip(equal, like=tied_model)["1.weight"] == 1
    with pytest.raises(CheckpointError, match=r"tied in like.*0\.weight.*1\.weight"):
        round_trip(equal | {"1.weight": torch.zeros(1, 1)}, like=tied_model)
