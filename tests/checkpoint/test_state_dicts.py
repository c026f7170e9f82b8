import jax.numpy as jnp
import pytest
import torch
from flax import nnx
from flax.core import freeze

from flaxbridge.checkpoint import pytree_to_state_dict, state_dict_to_pytree


def test_a_models_state_dict_there_and_back():
    model = torch.nn.ModuleDict(
        {"layers": torch.nn.Sequential(*(torch.nn.BatchNorm1d(1) for _ in range(11)))}
    )
    state_dict = model.state_dict()
    tree = state_dict_to_pytree(state_dict)
    assert type(tree) is type(tree["layers"]) is dict
    assert tree["layers"]["10"]["weight"] is state_dict["layers.10.weight"]
    back = pytree_to_state_dict(tree)
    assert list(back) == list(state_dict)
    assert all(back[name] is tensor for name, tensor in state_dict.items())


def test_extra_state_stays_one_entry():
    state_dict = {"a._extra_state": {"x": [1]}, "a.none": None}
    assert pytree_to_state_dict(state_dict_to_pytree(state_dict)) == state_dict


def test_flax_trees_and_sequences():
    layer = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
    one = jnp.ones(1)
    state_dict = pytree_to_state_dict({"z": [nnx.state(layer)], "params": freeze({"b": one}), 3: (one,)})
    assert list(state_dict) == ["z.0.kernel", "params.b", "3.0"]
    assert state_dict["z.0.kernel"] is layer.kernel.get_value()


@pytest.mark.parametrize("order", [1, -1])
def test_a_name_that_is_both_value_and_parent(order):
    with pytest.raises(ValueError, match=r"'a' can't be both a value and the parent of 'a\.b'"):
        state_dict_to_pytree(dict([("a", {}), ("a.b", 2)][::order]))


@pytest.mark.parametrize("tree", [{"a.b": 1, "a": {"b": 2}}, {0: 1, "0": 2}])
def test_two_leaves_with_one_name(tree):
    with pytest.raises(ValueError, match="would both be named"):
        pytree_to_state_dict(tree)


def test_wrong_arguments():
    for wrong in (torch.nn.Linear(1, 1), {0: 1}):
        with pytest.raises(TypeError, match="state dict"):
            state_dict_to_pytree(wrong)
    with pytest.raises(TypeError, match="lone Tensor"):
        pytree_to_state_dict(torch.ones(1))
