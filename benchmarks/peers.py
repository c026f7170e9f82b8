"""One AdamW training step of a model, as each peer of `training_steps.py` would ordinarily run it.

The weights are float32 and the products bf16.
"""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import flax_gpt2
import jax
import jax.numpy as jnp
import optax
import torch
from workloads import Batch

import flaxbridge as fb

LEARNING_RATE, WEIGHT_DECAY = 1e-4, 0.01
Step = Callable[[], Any]
Arrays = dict[str, jax.Array]
# loss(params, buffers, batch, key) gives the loss and the new buffers.
Loss = Callable[..., tuple[jax.Array, Any]]


def with_autocast(model: Any, batch: Batch, report: dict[str, Any]) -> Step:
    jm = fb.JittableModule(model)

    def loss(params: Any, buffers: Any, batch: Any, key: jax.Array) -> Any:
        with fb.amp.autocast("jax"):
            out, buffers = jm.jax_call(params, buffers, **batch, rng=key)
        return out.loss, buffers

    return _jax_step(loss, *jm.jax_state(), batch, report)


def _halving(model: Any) -> Callable[[Arrays], Arrays]:
    """As Flax models do it: everything is bf16, the residual stream included. Batch norm keeps float32."""
    kept = tuple(
        f"{name}." for name, layer in model.named_modules() if isinstance(layer, torch.nn.BatchNorm2d)
    )
    return lambda arrays: {
        name: x.astype(jnp.bfloat16) if x.dtype == jnp.float32 and not name.startswith(kept) else x
        for name, x in arrays.items()
    }


def with_cast_weights(model: Any, batch: Batch, report: dict[str, Any]) -> Step:
    jm, half = fb.JittableModule(model), _halving(model)

    def loss(params: Any, buffers: Any, batch: Any, key: jax.Array) -> Any:
        out, buffers = jm.jax_call(half(params), buffers, **half(batch), rng=key)
        return out.loss, buffers

    return _jax_step(loss, *jm.jax_state(), batch, report)


def in_torchax(model: Any, batch: Batch, report: dict[str, Any]) -> Step:
    """With cast weights too. Batch norm's running statistics are not updated."""
    import torchax

    env, half = torchax.default_env(), _halving(model)
    params, buffers = fb.default_env().t2j_copy((dict(model.named_parameters()), dict(model.named_buffers())))

    def loss(params: Any, buffers: Any, batch: Any, key: jax.Array) -> Any:
        with env, env.override_property(prng=key):
            state, inputs = env.j2t_iso((half(params) | buffers, half(batch)))
            return torch.func.functional_call(model, state, (), inputs).loss.jax(), buffers

    return _jax_step(loss, params, buffers, batch, report)


def in_flax(model: Any, batch: Batch, report: dict[str, Any]) -> Step:
    c = model.config
    module = flax_gpt2.GPT2(c.vocab_size, c.n_positions, c.n_embd, c.n_layer, c.n_head)
    params = flax_gpt2.params_from_hugging_face(fb.JittableModule(model).jax_state()[0])

    def loss(params: Any, buffers: Any, batch: Any, key: jax.Array) -> Any:
        return module.apply({"params": params}, batch["input_ids"]), buffers

    return _jax_step(loss, params, {}, batch, report)


def _jax_step(loss: Loss, params: Any, buffers: Any, batch: Batch, report: dict[str, Any]) -> Step:
    optimizer = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    state, arrays = (
        (params, buffers, optimizer.init(params), jax.random.key(0)),
        fb.default_env().t2j_copy(batch),
    )

    def update(state: Any, batch: Any) -> Any:
        params, buffers, opt_state, key = state
        key, used = jax.random.split(key)
        (value, buffers), grads = jax.value_and_grad(loss, has_aux=True)(params, buffers, batch, used)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), buffers, opt_state, key), value

    compiled = jax.jit(update, donate_argnums=0).lower(state, arrays).compile()
    report["fused attention calls"] = len(
        re.findall(r'custom_call_target="(__cudnn\$fmha|__gpu\$xla.gpu.ptx)', compiled.as_text() or "")
    )

    def step() -> jax.Array:
        nonlocal state
        state, value = compiled(state, arrays)
        return value

    return step


def in_torch(model: Any, batch: Batch, report: dict[str, Any], compiled: bool = False) -> Step:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    model, batch = model.to(device), {name: x.to(device) for name, x in batch.items()}
    if "pixel_values" in batch:
        model.to(memory_format=torch.channels_last)
        batch["pixel_values"] = batch["pixel_values"].contiguous(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)

    def loss() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16):
            return model(**batch).loss

    forward = torch.compile(loss) if compiled else loss

    def step() -> torch.Tensor:
        value = forward()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    return step


PEERS: dict[str, Callable[[Any, Batch, dict[str, Any]], Step]] = {
    "flaxbridge": with_cast_weights,
    "flaxbridge-autocast": with_autocast,
    "flax": in_flax,
    "torchax": in_torchax,
    "torch": in_torch,
    "torch-compile": functools.partial(in_torch, compiled=True),
}


def peak_bytes(peer: str) -> float:
    if peer in ("torch", "torch-compile"):
        return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else math.nan
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", math.nan)
