import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import torch

from flaxbridge.checkpoint import save_checkpoint
from tests.checkpoint.compare import assert_same

PLAIN_ORBAX = """
import json, sys
sys.modules["torch"] = sys.modules["flaxbridge"] = None
import jax, orbax.checkpoint as ocp
tree = ocp.StandardCheckpointer().restore(sys.argv[1])
print(json.dumps(jax.tree.map(lambda array: f"{array.dtype} {array.tolist()}", tree)))
"""


def test_plain_orbax_restores_a_nested_tree_without_torch_or_flaxbridge(tmp_path, tied_model):
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
    sharded = jax.device_put(jnp.arange(4), jax.NamedSharding(mesh, jax.P("x")))
    state = {"model": tied_model.bfloat16().state_dict(), "list": [1, sharded], "count": torch.tensor(2**40)}
    save_checkpoint(state, tmp_path, 3)
    command = [sys.executable, "-c", PLAIN_ORBAX, tmp_path / "3"]
    assert json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout) == {
        "model": {"0": {"weight": "bfloat16 [[3.0]]"}, "1": {"weight": "bfloat16 [[3.0]]"}},
        "list": [None, "int32 [0, 1, 2, 3]"],
        "count": f"int64 {2**40}",
    }


def test_a_large_tie_shows_under_every_name(tmp_path):
    weight = np.random.default_rng(0).random((64, 64))
    save_checkpoint({"a.w": weight, "a.w2": weight, "b": {"c.w": weight}}, tmp_path, 0)
    restored = ocp.PyTreeCheckpointer().restore(tmp_path / "0")
    assert_same(restored, {"a": {"w": weight, "w2": weight}, "b": {"c": {"w": weight}}})


def test_awkward_keys_get_names_that_orbax_can_load(tmp_path):
    keys = ["a", "a.b", "x[1]", "é/\\", 0, "0"]
    save_checkpoint({key: np.array(index) for index, key in enumerate(keys)}, tmp_path, 0)
    restored = ocp.StandardCheckpointer().restore(tmp_path / "0")
    assert restored == {"a": 0, "a~2": {"b": 1}, "x_1_": 2, "é__": 3, "0": 4, "0~3": 5}


def test_plain_orbax_restores_onto_a_mesh(tmp_path):
    weight = torch.arange(8.0)
    save_checkpoint({"a": weight, "tied": weight}, tmp_path, 0)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "x"), jax.P("x"))
    target = dict.fromkeys(["a", "tied"], jax.ShapeDtypeStruct((8,), "float32", sharding=sharding))
    restored = ocp.StandardCheckpointer().restore(tmp_path / "0", target)
    assert_same(restored, {"a": weight, "tied": weight})
    assert restored["tied"].sharding == sharding
