"""What the first release's users stored with `torch.save` still opens. It wrote the files in `data/first_release`."""

from pathlib import Path

import jax
import pytest
import torch
from flax import linen

import flaxbridge as fb

FOLDER = Path(__file__).parent / "data" / "first_release"
X = torch.arange(8.0).reshape(2, 4)


class Keyed(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        key = self.variable("state", "key", jax.random.key, 7)
        x = linen.BatchNorm(use_running_average=not train)(x)
        return x * self.param("gain", linen.initializers.normal(1.0), (4,)) + jax.random.normal(
            key.value, (4,)
        )


MODELS = {
    "linen": lambda: fb.FlaxNNModule(fb.default_env(), Keyed(), (X,)),
    "jittable": lambda: fb.JittableModule(torch.nn.Linear(4, 2)),
}


@pytest.mark.parametrize("name", MODELS)
def test_whole_modules_and_state_dicts(name):
    stored = torch.load(FOLDER / f"{name}.pt", weights_only=False)
    fresh = MODELS[name]().eval()
    fresh.load_state_dict(stored["state"])
    for model in stored["module"], fresh:
        torch.testing.assert_close(model(X), stored["output"])
        model.train()(X).square().sum().backward()
        assert all(p.grad is not None for p in model.parameters())
