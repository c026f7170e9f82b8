"""What the porting tests share."""

import jax
import numpy as np
import torch
from flax import linen, nnx

KEY = jax.random.key(0)


def randomized(module):
    """With every bias, scale and statistic away from its initial value."""
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point():
                tensor.uniform_(0.5 if name.endswith("running_var") else -0.9, 0.9)
    return module.eval()


def assert_close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected.detach().numpy(), rtol=1e-4, atol=1e-5)


def assert_same_bits(module, other):
    torch.testing.assert_close(module.state_dict(), other.state_dict(), rtol=0, atol=0)


def holder(base, **members):
    """A torch or NNX module with these attributes."""
    module = type("Holder", (base,), {})()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def caller(flax):
    """An NNX module, or a Linen module with its variables, as a function."""
    return flax if isinstance(flax, nnx.Module) else flax[0].bind(flax[1])


class LinenNet(linen.Module):
    epsilon: float = 1e-5
    activation: object = linen.relu

    @linen.compact
    def __call__(self, x, train):
        x = linen.Conv(4, (3, 3), padding="VALID")(x)
        x = linen.BatchNorm(not train, momentum=0.9, epsilon=self.epsilon)(x)
        x = self.activation(x).mean((1, 2))
        return linen.Dense(2)(linen.Dropout(0.5, deterministic=not train)(x))


class TorchNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.fc = (
            torch.nn.Conv2d(3, 4, 3),
            torch.nn.BatchNorm2d(4),
            torch.nn.Linear(4, 2),
        )
        self.act, self.dropout = torch.nn.ReLU(inplace=True), torch.nn.Dropout(0.5)

    def forward(self, x):
        return self.fc(self.dropout(self.act(self.norm(self.conv(x))).mean((2, 3))))


NET_NAMES = {"conv": "Conv_0", "norm": "BatchNorm_0", "fc": "Dense_0"}
