"""What the bridge costs in Python on the CPU: a compiled call, an eager operator, and tracing.

Each figure stands beside its peer's from the same run. A call's time is the least of many short, interleaved
rounds, and tracing's is the process's CPU time, so that a busy machine changes them little.

    python benchmarks/overhead.py [calls] [operators] [watching] [tracing]
"""

import copy
import functools
import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import nn

import flaxbridge as fb

Stage = Callable[[Any], Any]


def seconds(fn: Callable[[], Any], repeats: int) -> float:
    """The time of one call in a row of them, up to the last one's result."""
    start = time.perf_counter()
    for _ in range(repeats):
        result = fn()
    jax.block_until_ready(result.jax() if isinstance(result, fb.Tensor) else result)
    return (time.perf_counter() - start) / repeats


def fastest(
    ours: Callable[[], Any], peer: Callable[[], Any], repeats: int, rounds: int = 400
) -> Iterator[float]:
    ours(), peer()
    times = [(seconds(ours, repeats), seconds(peer, repeats)) for _ in range(rounds)]
    return map(min, zip(*times, strict=True))


def report(name: str, ours: float, peer: float, target: float | str, unit: str = "us") -> None:
    scale = {"us": 1e6, "ms": 1e3}[unit]
    print(
        f"| {name} | {ours * scale:.1f} {unit} | {peer * scale:.1f} {unit} | {ours / peer:.2f} | {target} |"
    )


def calls() -> None:
    """A module of 100 linear layers, beside `jax.jit` of the same function on the same arrays."""
    env, model = fb.default_env(), nn.Sequential(*(nn.Linear(8, 8) for _ in range(100)))
    plain, jm = fb.JittableModule(model), fb.JittableModule(env.to_xla(copy.deepcopy(model)))
    x = env.to_xla(plain_x := torch.randn(4, 8))
    params, array = env.t2j_iso((jm.params, x))

    @jax.jit
    def by_hand(params: dict[str, jax.Array], x: jax.Array) -> jax.Array:
        for i in range(100):
            x = x @ params[f"{i}.weight"].T + params[f"{i}.bias"]
        return x

    peer = functools.partial(by_hand, params, array)
    with torch.no_grad():
        torch.testing.assert_close(jm(x).cpu(), env.j2t_copy(peer()))
        report('call, 200 parameters on "jax"', *fastest(lambda: jm(x), peer, 1), 2)
        report("the same, five in a row", *fastest(lambda: jm(x), peer, 5), 1.7)
        report("the same on plain CPU tensors", *fastest(lambda: plain(plain_x), peer, 1), 2)
        report("the same, five in a row", *fastest(lambda: plain(plain_x), peer, 5), 1.7)
    recording = jax.jit(lambda params, x: jax.vjp(lambda params: by_hand(params, x), params))
    times = fastest(lambda: jm(x), lambda: recording(params, array)[0], 1)
    report("the same recording gradients, beside a jitted `jax.vjp`", *times, "")


def operators() -> None:
    """Warm operators on 8 x 8 tensors inside `with env:`, beside eager `jax.numpy`."""
    a, b = jnp.ones((8, 8)), jnp.ones((8, 8))
    with fb.default_env() as env:
        x, y = env.j2t_iso((a, b))
        for name, ours, peer in (
            ("add", lambda: x + y, lambda: a + b),
            # A view computes nothing until it is read.
            ("view, and reading it", lambda: x.view(4, 16).jax(), lambda: a.reshape(4, 16)),
            ("matmul", lambda: x @ y, lambda: a @ b),
        ):
            report(f"eager {name}", *fastest(ours, peer, 20), 5)


def watching() -> None:
    """Any jitted call looks for changes to what torch code has read under `jax.jit`. The peer is that call before."""
    import transformers

    small, x, ids = jax.jit(lambda x: x + 1), jnp.ones(8), jnp.ones((1, 4), "int32")
    before = min(seconds(lambda: small(x), 20) for _ in range(400))
    model = transformers.GPT2Model(transformers.GPT2Config(n_embd=48)).eval()
    jm = fb.JittableModule(model)
    for name, params in (("as arguments", jm.jax_state()[0]), ("closed over", {})):
        jax.eval_shape(lambda params: jm.jax_call(params, {}, ids)[0].last_hidden_state, params)
        after = min(seconds(lambda: small(x), 20) for _ in range(400))
        report(f"a jitted add after a trace of GPT-2, its weights {name}", after, before, "")


def tracing() -> None:
    """A transformer at 48 layers beside the same at 5. The caches of operators are warm, which favours the small."""

    def cpu_seconds(depth: int, stack: Stage, transform: Stage, finish: Stage) -> float:
        layers = [nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True) for _ in range(depth)]
        jm = fb.JittableModule(stack(layers))
        step = jax.jit(transform(lambda params, x: jm.jax_call(params, {}, x)[0].sum()))
        arguments = jm.jax_state()[0], jnp.ones((2, 16, 32))
        gc.collect()
        start = time.process_time()
        finish(step.trace(*arguments))
        return time.process_time() - start

    def same(x: Any) -> Any:
        return x

    def in_turn(layers: list[nn.Module]) -> nn.Module:
        return nn.Sequential(*layers)

    for name, target, *how in (
        ("tracing", 11, in_turn, same, same),
        ("tracing the gradient", "", in_turn, jax.grad, same),
        (
            "compiling a `ScannedModule`",
            1,
            fb.train.ScannedModule,
            same,
            lambda traced: traced.lower().compile(),
        ),
    ):
        cpu_seconds(2, *how)
        # Medians, since a short run is likelier than a long one to fall wholly in a quiet moment.
        times = [(cpu_seconds(48, *how), cpu_seconds(5, *how)) for _ in range(11)]
        report(f"{name}, 48 layers beside 5", *map(statistics.median, zip(*times, strict=True)), target, "ms")


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    print("| case | flaxbridge | peer | ratio | target |\n| --- | --- | --- | --- | --- |")
    for part in (calls, operators, watching, tracing):
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            part()
