"""Trains one model, half torch and half Flax, with each framework's tools, then checkpoints it.

The trunk is a torch convolutional network and the head is Flax attention. The model is trained once with
`torch.optim` on plain tensors, and once with optax under `jax.jit`. The data are scikit-learn's 8 x 8 digits.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import optax
import torch
from flax import linen
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from tqdm import trange

import flaxbridge as fb

BATCH, WIDTH, LEARNING_RATE, TARGET = 64, 32, 5e-3, 0.97
Data = tuple[torch.Tensor, torch.Tensor]


class AttentionHead(linen.Module):
    @linen.compact
    def __call__(self, tokens: jax.Array, train: bool) -> jax.Array:
        tokens += self.param("position", linen.initializers.normal(0.1), tokens.shape[1:])
        attention = linen.MultiHeadDotProductAttention(4, attention_fn=fb.nn.dot_product_attention)
        tokens += attention(linen.LayerNorm()(tokens))
        features = linen.Dropout(0.1, deterministic=not train)(tokens.reshape(len(tokens), -1))
        return linen.Dense(10)(features)


class DigitModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential(
            *(nn.Conv2d(1, WIDTH, 3, padding=1), nn.BatchNorm2d(WIDTH), nn.ReLU()),
            *(nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.BatchNorm2d(WIDTH), nn.ReLU()),
            *(nn.MaxPool2d(2), nn.Dropout(0.1)),
        )
        self.head = fb.FlaxNNModule(fb.default_env(), AttentionHead(), (torch.zeros(1, 16, WIDTH),))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.trunk(images).flatten(2).transpose(1, 2))


def load_data() -> tuple[Data, Data]:
    digits = load_digits()
    images, labels = torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target)
    train, held_out = train_test_split(range(len(labels)), test_size=0.2, random_state=0, stratify=labels)
    return (images[train], labels[train]), (images[held_out], labels[held_out])


def batches(data: Data) -> Iterator[Data]:
    images, labels = data
    for chosen in torch.randperm(len(labels)).split(BATCH)[: len(labels) // BATCH]:
        yield images[chosen], labels[chosen]


def train_with_torch(model: nn.Module, data: Data, epochs: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * (len(data[1]) // BATCH))
    for _ in (progress := trange(epochs, desc="torch.optim", unit="epoch")):
        for images, labels in batches(data):
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        progress.set_postfix(loss=f"{loss.item():.4f}")


def train_with_optax(model: nn.Module, data: Data, epochs: int) -> None:
    jm = fb.JittableModule(model)
    params, buffers = jm.jax_state()
    schedule = optax.cosine_decay_schedule(LEARNING_RATE, epochs * (len(data[1]) // BATCH))
    optimizer = optax.adamw(schedule, weight_decay=0.01)
    opt_state, key = optimizer.init(params), jax.random.key(0)

    def loss_fn(params: Any, buffers: Any, images: jax.Array, labels: jax.Array, key: jax.Array) -> Any:
        logits, buffers = jm.jax_call(params, buffers, images, rng=key)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), buffers

    @jax.jit
    def step(params: Any, buffers: Any, opt_state: Any, batch: Any, key: jax.Array) -> Any:
        key, dropout_key = jax.random.split(key)
        (loss, buffers), grads = jax.value_and_grad(loss_fn, has_aux=True)(
            params, buffers, *batch, dropout_key
        )
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), buffers, opt_state, loss, key

    for _ in (progress := trange(epochs, desc="optax + jax.jit", unit="epoch")):
        for batch in map(fb.default_env().t2j_copy, batches(data)):
            params, buffers, opt_state, loss, key = step(params, buffers, opt_state, batch, key)
        progress.set_postfix(loss=f"{loss:.4f}")
    jm.load_jax_state(params, buffers)


@torch.no_grad()
def predict(model: nn.Module, images: torch.Tensor) -> torch.Tensor:
    return model.eval()(images)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=12)
    epochs = parser.parse_args().epochs
    if epochs < 1:
        parser.error("--epochs must be at least 1")
    train, (images, labels) = load_data()
    passed = True
    for trainer in (train_with_torch, train_with_optax):
        torch.manual_seed(0)
        model = DigitModel()
        trainer(model, train, epochs)
        logits = predict(model, images)
        accuracy = (logits.argmax(1) == labels).float().mean().item()

        with tempfile.TemporaryDirectory() as folder:
            fb.save_checkpoint(model.state_dict(), Path(folder), step=epochs)
            restored = DigitModel()
            restored.load_state_dict(fb.load_checkpoint(folder, framework="torch"))
        same = torch.equal(predict(restored, images), logits)

        print(f"  held-out accuracy: {accuracy:.1%} of {len(labels)} digits (target {TARGET:.0%})")
        print(f"  restored from Orbax into a fresh model: {'same' if same else 'DIFFERENT'} predictions")
        passed &= same and accuracy >= TARGET
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
