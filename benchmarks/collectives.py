"""Counts the bytes in the collectives of a compiled training step, beside the same model written by hand in Flax.

    python benchmarks/collectives.py [--verbose]

It runs on four simulated CPU devices. All peers have the same weights, split in the same way, except that Flax's norms
are whole under tensor parallelism. The Flax models have their activations placed by hand. The bytes are those of
each collective's results on one device. It exits with 1 if a peer moves more than 1.2 times Flax's, or if the
losses differ.
"""

import argparse
import collections
import functools
import math
import re
import sys
import tempfile
from typing import Any

import flax_gpt2
import flax_llama
import jax
import jax.numpy as jnp
import optax
import torch
import transformers
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import flaxbridge as fb

BOUND, OPTIMIZER = 1.2, optax.adamw(1e-4)
TENSOR_PARALLEL = {
    r"(q|k|v|gate|up)_proj\.weight": P("tp", "fsdp"),
    r"(o|down)_proj\.weight": P("fsdp", "tp"),
}
COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)


def gpt2(vocabulary: int) -> Any:
    options = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"n_positions": 128, "n_embd": 128, "n_layer": 2, "n_head": 4}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=vocabulary, **sizes, **options, use_cache=False)
    )


def llama() -> Any:
    sizes = {"vocab_size": 4096, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, use_cache=False)
    return transformers.LlamaForCausalLM(config)


WORKLOADS = {
    "GPT-2, FSDP": (lambda: gpt2(4097), {"fsdp": 4}, None),
    "Llama, FSDP": (llama, {"fsdp": 4}, None),
    "Llama, tensor parallel": (llama, {"fsdp": 1, "tp": 2}, TENSOR_PARALLEL),
    "Llama, FSDP and tensor parallel": (llama, {"fsdp": 2, "tp": 2}, TENSOR_PARALLEL),
}


def collectives(compiled: Any) -> collections.Counter[str]:
    """Bytes by kind and shape."""
    found = collections.Counter[str]()
    for results, kind in COLLECTIVE.findall(compiled.as_text()):
        for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", results):
            size = math.prod(map(int, filter(None, shape.split(","))))
            found[f"{kind} [{shape}]"] += size * int(bits or 8) // 8
    return found


def in_flax(model: Any, mesh: Any, rules: Any, ids: jax.Array) -> tuple[Any, Any]:
    def place(x: jax.Array, split: bool = False) -> jax.Array:
        last = "tp" if split and "tp" in mesh.shape else None
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P("fsdp", None, last)))

    def placed(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        out = method(*args, **kwargs)
        return place(out) if getattr(out, "ndim", 0) == 3 else out

    c, weights = model.config, fb.JittableModule(fb.train.shard_module(model, mesh, rules)).jax_state()[0]
    if "tp" in mesh.shape:
        weights |= {
            name: jax.device_put(x, NamedSharding(mesh, P())) for name, x in weights.items() if x.ndim == 1
        }
    if c.model_type == "llama":
        params, apply = flax_llama.params_from_hugging_face(weights), flax_llama.Llama(c, place).apply
    else:
        module = flax_gpt2.GPT2(c.vocab_size, c.n_positions, c.n_embd, c.n_layer, c.n_head, jnp.float32)
        params, apply = (
            flax_gpt2.params_from_hugging_face(weights),
            linen.intercept_methods(placed)(module.apply),
        )

    def step(params: Any, opt_state: Any, ids: jax.Array) -> Any:
        loss, grads = jax.value_and_grad(lambda params: apply({"params": params}, ids))(params)
        updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
        return loss, optax.apply_updates(params, updates), opt_state

    shardings = None, jax.tree.map(lambda x: x.sharding, params), None
    compiled = (
        jax.jit(step, out_shardings=shardings).lower(params, state := OPTIMIZER.init(params), ids).compile()
    )
    return compiled, compiled(params, state, ids)[0]


def with_train_step(model: Any, mesh: Any, rules: Any, ids: jax.Array) -> tuple[Any, Any]:
    jm = fb.JittableModule(fb.train.shard_module(model, mesh, rules))

    def forward(weights: Any, buffers: Any, ids: Any) -> Any:
        return jm.functional_call("forward", weights, buffers, ids, labels=ids)

    step, (weights, buffers) = (
        fb.train.make_train_step(forward, lambda out, _: out.loss, OPTIMIZER),
        jm.jax_state(),
    )
    arguments = weights, buffers, OPTIMIZER.init(weights), ids, None
    return step.lower(*arguments).compile(), step(*arguments)[0]


def in_nnx(model: Any, mesh: Any, rules: Any, ids: jax.Array) -> tuple[Any, Any]:
    @nnx.jit
    def step(model: Any, optimizer: Any, ids: jax.Array) -> jax.Array:
        loss, grads = nnx.value_and_grad(lambda model: model(ids, labels=ids).loss)(model)
        optimizer.update(model, grads)
        return loss

    with tempfile.TemporaryDirectory() as folder, jax.set_mesh(mesh):
        model.save_pretrained(folder)
        model = fb.nn.from_pretrained(folder, mesh=mesh, rules=rules)
        arguments = model, nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param), ids
        return step.lower(*arguments).compile(), step(*arguments)


def measure(peer: Any, workload: str, axis_type: AxisType, verbose: bool) -> tuple[float, float]:
    build, sizes, rules = WORKLOADS[workload]
    mesh = jax.make_mesh(tuple(sizes.values()), tuple(sizes), (axis_type,) * len(sizes))
    torch.manual_seed(0)
    ids = jax.device_put(fb.to_jax(torch.randint(4096, (16, 128))), NamedSharding(mesh, P("fsdp")))
    compiled, loss = peer(build(), mesh, rules, ids)
    found = collectives(compiled)
    if verbose:
        print(peer.__name__, axis_type.name, found.most_common(8), file=sys.stderr)
    return found.total() / 1e6, float(loss)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--verbose", action="store_true", help="list each peer's largest collectives")
    options, met = parser.parse_args(), True
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    print(
        "| MB a step | Flax | step, Auto | step, Explicit | NNX, Auto | NNX, Explicit |\n"
        + "| --- " * 6
        + "|"
    )
    for workload in options.workloads:
        run = functools.partial(measure, workload=workload, verbose=options.verbose)
        flax = run(in_flax, axis_type=AxisType.Auto)
        ours = [
            run(p, axis_type=t) for p in (with_train_step, in_nnx) for t in (AxisType.Auto, AxisType.Explicit)
        ]
        print(f"| {workload} | " + " | ".join(f"{mb:.2f}" for mb, _ in (flax, *ours)) + " |", flush=True)
        met &= all(mb <= BOUND * flax[0] and abs(loss - flax[1]) < 1e-4 for mb, loss in ours)
    print("met:   " if met else "MISSED:", f"the same losses, and at most {BOUND} times Flax's bytes")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
