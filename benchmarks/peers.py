"""One AdamW training step of a model, as each peer of `training_steps.py` would ordinarily run it.

The weights are float32 and the products bf16.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import flax_gpt2
import jax
import jax.numpy as jnp
import nnx_step
import optax
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from workloads import Batch

import flaxbridge as fb
from flaxbridge.base import gpu_memory
from flaxbridge.compilation.dynamo import backend
from flaxbridge.dispatch import constants

LEARNING_RATE, WEIGHT_DECAY = 1e-4, 0.01
OPTIMIZER = optax.adamw(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
CUDNN_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
Step = Callable[[], Any]
# loss(params, buffers, batch, key) gives the loss and the new buffers.
Loss = Callable[..., tuple[jax.Array, Any]]


def _halving(model: Any) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """As Flax models do it: everything is bf16, the residual stream included. Batch norm keeps float32."""
    kept = tuple(
        f"{name}." for name, layer in model.named_modules() if isinstance(layer, torch.nn.BatchNorm2d)
    )

    def half(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return x.bfloat16() if x.is_floating_point() else x
        return x.astype(jnp.bfloat16) if x.dtype == jnp.float32 else x

    return lambda named: {name: x if name.startswith(kept) else half(x) for name, x in named.items()}


def with_train_step(model: Any, batch: Batch, autocast: bool = False) -> Step:
    jm, half = fb.JittableModule(model), dict if autocast else _halving(model)

    def forward(params: Any, buffers: Any, batch: Any) -> Any:
        with fb.amp.autocast("jax") if autocast else contextlib.nullcontext():
            return jm.functional_call("forward", half(params), buffers, **half(batch))

    train = fb.train.make_train_step(forward, lambda out, _: out.loss, OPTIMIZER)
    (params, buffers), arrays = jm.jax_state(), fb.default_env().t2j_copy(batch)
    opt_state = OPTIMIZER.init(params)

    def step() -> jax.Array:
        nonlocal params, opt_state
        value, params, opt_state = train(params, buffers, opt_state, arrays, None)
        return value

    return step


def under_jax_jit(model: Any, batch: Batch) -> Step:
    jm, half = fb.JittableModule(model), _halving(model)

    def loss(params: Any, buffers: Any, batch: Any, key: jax.Array) -> Any:
        out, buffers = jm.jax_call(half(params), buffers, **half(batch), rng=key)
        return out.loss, buffers

    return _jax_step(loss, *jm.jax_state(), batch)


def in_torchax(model: Any, batch: Batch) -> Step:
    """With cast weights too. Batch norm's running statistics are not updated."""
    import torchax

    env, half = torchax.default_env(), _halving(model)
    params, buffers = fb.default_env().t2j_copy((dict(model.named_parameters()), dict(model.named_buffers())))

    def loss(params: Any, buffers: Any, batch: Any, key: jax.Array) -> Any:
        with env, env.override_property(prng=key):
            state, inputs = env.j2t_iso((half(params) | buffers, half(batch)))
            return torch.func.functional_call(model, state, (), inputs).loss.jax(), buffers

    return _jax_step(loss, params, buffers, batch)


def in_flax(model: Any, batch: Batch) -> Step:
    c = model.config
    module = flax_gpt2.GPT2(c.vocab_size, c.n_positions, c.n_embd, c.n_layer, c.n_head)
    params = flax_gpt2.params_from_hugging_face(fb.JittableModule(model).jax_state()[0])

    def loss(params: Any, buffers: Any, batch: Any, key: jax.Array) -> Any:
        return module.apply({"params": params}, batch["input_ids"]), buffers

    return _jax_step(loss, params, {}, batch)


def _jax_step(loss: Loss, params: Any, buffers: Any, batch: Batch) -> Step:
    state, arrays = (
        (params, buffers, OPTIMIZER.init(params), jax.random.key(0)),
        fb.default_env().t2j_copy(batch),
    )

    def update(state: Any, batch: Any) -> Any:
        params, buffers, opt_state, key = state
        key, used = jax.random.split(key)
        (value, buffers), grads = jax.value_and_grad(loss, has_aux=True)(params, buffers, batch, used)
        updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), buffers, opt_state, key), value

    compiled = jax.jit(update, donate_argnums=0)

    def step() -> jax.Array:
        nonlocal state
        state, value = compiled(state, arrays)
        return value

    return step


def in_torch(model: Any, batch: Batch, compile: Callable[[Any], Any] | None = None) -> Step:
    """The usual torch loop, with `model = compile(model)` as its one changed line."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    model, batch = model.to(device), {name: x.to(device) for name, x in batch.items()}
    if "pixel_values" in batch and compile is not fb.compile:
        model.to(memory_format=torch.channels_last)
        batch["pixel_values"] = batch["pixel_values"].contiguous(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    if compile is torch.compile and "attention_mask" not in batch and "input_ids" in batch:
        # Under Dynamo, Hugging Face hands attention a dense causal mask, with which cuDNN takes twice the time or more.
        # An implementation without a mask function gets `is_causal` instead.
        transformers.AttentionInterface.register("sdpa_without_mask", sdpa_attention_forward)
        model.config._attn_implementation = "sdpa_without_mask"
    if compile is not None:
        model = compile(model)

    def loss() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16):
            return model(**batch).loss

    def step() -> torch.Tensor:
        with sdpa_kernel(CUDNN_FIRST, set_priority=True):
            value = loss()
            value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    return step


def with_liger(model: Any, batch: Batch, compile: Callable[[Any], Any] | None = None) -> Step:
    """Under `torch.compile`, only its fused loss, since Inductor fuses the rest across layers."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from liger_kernel.transformers.model import llama

    llama.LigerForCausalLMLoss = torch.compiler.disable(llama.LigerForCausalLMLoss)  # Dynamo fails inside it.
    others = dict.fromkeys(("rope", "rms_norm", "swiglu"), compile is None)
    apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=True, **others)
    return in_torch(model, batch, compile)


def in_float8(peer: Callable[[Any, Batch], Step], model: Any, batch: Batch) -> Step:
    """With torchao's default recipe in every linear layer but the head."""
    from torchao.float8 import convert_to_float8_training

    return peer(convert_to_float8_training(model, module_filter_fn=lambda _, name: name != "lm_head"), batch)


def unguarded(model: Any, batch: Batch) -> Step:
    """The step without checks of values, and with XLA free to merge constants. It shows what those two cost."""
    fb.default_env().config.check_traced_values = False
    constants.kept_apart = lambda op, fn, *rest: fn
    return with_train_step(model, batch, autocast=True)


PEERS: dict[str, Callable[[Any, Batch], Step]] = {
    "fb.compile": functools.partial(in_torch, compile=fb.compile),
    "fb-backend": functools.partial(in_torch, compile=functools.partial(torch.compile, backend=backend)),
    "flaxbridge": with_train_step,
    "flaxbridge-autocast": functools.partial(with_train_step, autocast=True),
    "flaxbridge-unguarded": unguarded,
    "flaxbridge-jit": under_jax_jit,
    "nnx": nnx_step.in_nnx,
    "nnx-cached": functools.partial(nnx_step.in_nnx, cached=True),
    "flax": in_flax,
    "torchax": in_torchax,
    "torch": in_torch,
    "torch-compile": functools.partial(in_torch, compile=torch.compile),
    "liger": with_liger,
    "liger-compile": functools.partial(with_liger, compile=torch.compile),
}
PEERS |= {
    f"{name}-fp8": functools.partial(in_float8, PEERS[name])
    for name in ("flaxbridge-autocast", "torch-compile")
}
IN_TORCH = ("torch", "torch-compile", "liger", "liger-compile", "torch-compile-fp8")
IN_BOTH = ("fb.compile", "fb-backend")


def start_device(peer: str) -> None:
    if peer not in IN_TORCH + IN_BOTH:
        jax.device_put(0).block_until_ready()
    elif torch.cuda.is_available():
        torch.cuda.synchronize()


def forget_peak(peer: str) -> None:
    """Leaves out what compiling and tuning took. JAX's own allocator can't do that."""
    if torch.cuda.is_available() and peer in IN_TORCH + IN_BOTH:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        gpu_memory.pool_attribute(0, gpu_memory.MOST_USED, 0)


def peak_bytes(peer: str) -> float:
    """For a torch loop, the sum of the peaks of torch's allocator and of the pool that JAX takes from."""
    if peer not in IN_TORCH + IN_BOTH:
        return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", math.nan)
    if not torch.cuda.is_available():
        return math.nan
    return torch.cuda.max_memory_allocated() + gpu_memory.pool_attribute(0, gpu_memory.MOST_USED)
