"""Training that is stopped, saved and resumed in a new process must end as an unbroken run does."""

import pickle
import sys
from pathlib import Path

import jax
import optax
import torch
from flax import nnx

from flaxbridge.checkpoint import load_checkpoint, save_checkpoint
from tests.checkpoint.compare import fingerprint
from tests.checkpoint.programs import run
from tests.checkpoint.states import torch_run, train


def with_torch(seed, steps, folder):
    torch.manual_seed(seed)
    parts = torch_run()
    if folder is not None:
        loaded = load_checkpoint(folder, framework="torch")
        for name, part in parts.items():
            part.load_state_dict(loaded[name])
        torch.set_rng_state(loaded["rng"])
    return train(parts, steps) | {"rng": torch.get_rng_state()}


def with_optax(seed, steps, folder):
    rngs = nnx.Rngs(seed)
    model = nnx.Sequential(
        nnx.Linear(3, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )
    parts = model, nnx.Optimizer(model, optax.adamw(optax.linear_schedule(0.1, 0.0, 9)), wrt=nnx.Param), rngs
    if folder is not None:
        parts = load_checkpoint(folder, like=parts)

    @nnx.jit
    def step(model, optimizer, rngs):
        x = jax.random.normal(rngs(), (5, 3))
        optimizer.update(model, nnx.grad(lambda m: (m(x) ** 2).sum())(model))

    for _ in range(steps):
        step(*parts)
    return tuple(map(nnx.state, parts))


def stage(root, name, seed, steps, resume):
    results = []
    for training in (with_torch, with_optax):
        folder = root / training.__name__
        state = training(seed, steps, folder if resume else None)
        results.append(fingerprint(state))
        if name == "stopped":
            save_checkpoint(state, folder, steps)
    (root / name).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    root = Path(sys.argv[1])
    # An optimizer imports much on first use.
    import torch._dynamo

    run((stage, root, "unbroken", 0, 5, False), (stage, root, "stopped", 0, 2, False))
    run((stage, root, "resumed", 1, 3, True))
    unbroken, stopped, resumed = (
        pickle.loads((root / n).read_bytes()) for n in ("unbroken", "stopped", "resumed")
    )
    assert all(a == c != b for a, b, c in zip(unbroken, stopped, resumed, strict=True))
