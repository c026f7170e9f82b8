"""What people who come from torch or Flax try first gets an error that shows the right call."""

import jax
import jax.numpy as jnp
import pytest
import torch
from flax import nnx

import flaxbridge as fb

X = jnp.ones((1, 2))
MISTAKES = {
    "jit of the wrapper": (lambda jm: jax.jit(jm)(X), r"jm\.jax_call\(params, buffers, x\)"),
    "no buffers": (lambda jm: jm.jax_call(jm.jax_state()[0], X), r"jax_call\(params, buffers, x\)"),
    "a Flax module": (lambda _: fb.JittableModule(nnx.Linear(2, 2, rngs=nnx.Rngs(0))), "FlaxNNModule"),
    "Flax's order": (lambda jm: fb.save_checkpoint("run", jm.state_dict(), 1), "state comes first"),
    "a name of nn": (lambda _: fb.TorchToNNX, r"flaxbridge\.nn\.TorchToNNX"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_error_shows_the_way_out(name):
    mistake, way_out = MISTAKES[name]
    with pytest.raises((TypeError, AttributeError), match=way_out):
        mistake(fb.JittableModule(torch.nn.Linear(2, 2)))
