"""Times flaxbridge's own attention back ends against each other on a GPU, forward plus backward.

    python benchmarks/attention_backends.py

The dispatcher's rules rest on this table. Its last column is the time of the back end that it chooses, over the best.
"""

import argparse
import functools
import math
import os
import time
from collections.abc import Callable
from typing import Any

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import numpy as np

from flaxbridge.kernels import attention, explain

MOST_PLAIN_SCORES = 2**24
# (batch, q_len, kv_len, heads, head size), dtype, matmul precision, causal
Case = tuple[tuple[int, ...], str, str, bool]
CASES: list[Case] = [
    *(
        ((8192 // length, length, length, 2048 // size, size), "bfloat16", "default", causal)
        for size, lengths in ((64, (2048, 8192)), (128, (512, 1024, 2048)), (256, (512, 2048)))
        for length in lengths
        for causal in (False, True)
    ),
    *(
        ((8, length, length, 12, size), "bfloat16", "default", True)
        for length, size in ((512, 80), (512, 160))
    ),
    *(((8, length, length, 8, 64), "bfloat16", "default", False) for length in (64, 128, 256)),
    *(((8, length, length, 8, 64), "float32", "highest", False) for length in (128, 512)),
    ((8, 512, 512, 8, 64), "float32", "default", False),
]


def prepare(case: Case) -> tuple[dict[str, Callable[[], Any]], str]:
    (batch, q_len, kv_len, heads, size), dtype, precision, causal = case
    values = np.random.default_rng(0).standard_normal(2**20 + 7).astype(jax.numpy.dtype(dtype))
    q, kv = (jax.device_put(np.resize(values, (batch, length, heads, size))) for length in (q_len, kv_len))

    def step(name: str, q: jax.Array, k: jax.Array, v: jax.Array) -> Any:
        with jax.default_matmul_precision(precision):
            out, pull = jax.vjp(functools.partial(attention, causal=causal, backend=name), q, k, v)
            return out, pull(out)

    names = ["flash"] + ["cudnn"] * (dtype == "bfloat16" and q_len > 1)
    names += ["reference"] * (batch * heads * q_len * kv_len <= MOST_PLAIN_SCORES)
    compiled = {name: jax.jit(functools.partial(step, name)).lower(q, kv, kv).compile() for name in names}
    with jax.default_matmul_precision(precision):
        chosen = explain(q, kv, kv, causal=causal).backend
    return {name: functools.partial(program, q, kv, kv) for name, program in compiled.items()}, chosen


def milliseconds(step: Callable[[], Any]) -> float:
    best = math.inf
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(12):
            result = step()
        jax.block_until_ready(result)
        best = min(best, (time.perf_counter() - start) / 12 * 1e3)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--cases", nargs="+", type=int, default=range(len(CASES)), help="rows, counted from 0"
    )
    print(
        "| (batch, q_len, kv_len, heads, size) | dtype | precision | causal | reference | cudnn | flash | chosen |"
    )
    print("| --- " * 8 + "|")
    for case in (CASES[index] for index in parser.parse_args().cases):
        steps, chosen = prepare(case)
        times = {name: milliseconds(step) for name, step in steps.items()}
        cells = [f"{times[name]:.3f}" if name in times else "" for name in ("reference", "cudnn", "flash")]
        ratio = times[chosen] / min(times.values())
        print("|", " | ".join(map(str, (*case, *cells, f"{chosen} {ratio:.2f}"))), "|", flush=True)


if __name__ == "__main__":
    main()
