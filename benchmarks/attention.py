"""Times attention, forward plus backward in bf16, beside torch's and JAX's kernels. It needs a CUDA GPU.

    python benchmarks/attention.py [--rows causal_4k packed]

Each library gets the memory layout that it prefers. FlexAttention's block mask and varlen's offsets are made before
the clock starts; flaxbridge reads its masks inside the timed call. The peers take turns.
It exits with 1 if a peer is faster.
"""

import argparse
import dataclasses
import functools
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import jax.numpy as jnp
import torch
from flax import linen
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

import flaxbridge as fb
from flaxbridge.kernels import attention, explain

ROUNDS, CALLS, MAX_ERROR = 7, 25, 2e-2
# Seconds before each sample. The card slows its clock at its power limit, and no peer should inherit that.
REST = 0.05
SDPA_KERNELS = {
    "torch cuDNN": SDPBackend.CUDNN_ATTENTION,
    "torch flash": SDPBackend.FLASH_ATTENTION,
    "torch efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# Past this, plain attention takes tens of gigabytes and is no contender.
MOST_PLAIN_SCORES = 2**28


@dataclasses.dataclass(frozen=True)
class Row:
    shape: tuple[int, int, int, int]
    label: str
    causal: bool = True
    dropout: float = 0.0
    window: int | None = None
    softcap: float | None = None
    extra: str | None = None
    key_heads: int | None = None


ROWS = {
    "causal_4k": Row((4, 4096, 16, 128), "causal"),
    "causal_1k": Row((16, 1024, 12, 64), "causal"),
    "full": Row((16, 512, 32, 128), "", causal=False),
    "short": Row((21, 50, 17, 160), "causal"),
    "dropout": Row((16, 1024, 12, 64), "causal, dropout 0.1", dropout=0.1),
    "bias": Row((8, 2048, 12, 64), "learned bias", causal=False, extra="bias"),
    "padded": Row((16, 1024, 12, 64), "dense causal mask, lengths 256 to 1,024", False, extra="mask"),
    "packed": Row((4, 4096, 16, 128), "causal, documents of 128 to 1,024", extra="ids"),
    "window": Row((4, 4096, 16, 128), "causal, window 512, softcap 50", window=512, softcap=50.0),
    "grouped_64": Row((4, 2048, 32, 64), "causal, 8 key heads", key_heads=8),
    "grouped_few": Row((4, 2048, 16, 64), "causal, 4 key heads", key_heads=4),
    "grouped_128": Row((2, 4096, 32, 128), "causal, 8 key heads", key_heads=8),
}


def make_data(row: Row) -> dict[str, torch.Tensor]:
    batch, length, heads, _ = row.shape
    torch.manual_seed(0)
    normal = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    data = {name: normal(row.shape) for name in ("q", "k", "v", "d_out")}
    data |= {name: data[name][:, :, : row.key_heads].contiguous() for name in ("k", "v")}
    positions = torch.arange(length, device="cuda")
    causal = positions[:, None] >= positions
    if row.extra == "bias":
        data["bias"] = normal(1, heads, length, length)
    if row.extra == "mask":
        data["mask"] = causal & (positions < torch.randint(256, 1025, (batch, 1, 1, 1)).cuda())
    if row.extra == "ids":
        ends = torch.randint(128, 1025, (batch, length // 128, 1)).cuda().cumsum(1)
        ids = data["ids"] = (positions >= ends).sum(1).int()
        data["mask"] = causal & (ids[:, None, :, None] == ids[:, None, None, :])
    return data


def ours(row: Row, data: dict[str, Any], entry: Callable[..., Any] = attention, **options: Any) -> Any:
    if row.extra == "ids":
        options |= {"q_segment_ids": data["ids"], "kv_segment_ids": data["ids"]}
    elif row.extra:
        options[row.extra] = data[row.extra]
    options |= {"causal": row.causal, "softcap": row.softcap, "window": (row.window, None)}
    return entry(
        data["q"], data["k"], data["v"], dropout_rate=row.dropout, dropout_key=data["key"], **options
    )


def jax_cudnn(row: Row, data: dict[str, Any]) -> jax.Array:
    operands = (data.get(name) for name in ("q", "k", "v", "bias", "mask"))
    return jax.nn.dot_product_attention(*operands, is_causal=row.causal, implementation="cudnn")


def plain_xla(row: Row, data: dict[str, Any]) -> jax.Array:
    q, k, v = data["q"], data["k"], data["v"]
    if not row.dropout:
        return jax.nn.dot_product_attention(q, k, v, data.get("bias"), data.get("mask"), is_causal=row.causal)
    causal = jnp.tri(q.shape[1], dtype=bool)
    options = {"dropout_rng": data["key"], "dropout_rate": row.dropout, "broadcast_dropout": False}
    return linen.dot_product_attention(q, k, v, mask=causal, **options)


def torch_sdpa(row: Row, data: dict[str, torch.Tensor]) -> Callable[..., torch.Tensor]:
    mask = data.get("mask")
    if mask is not None:
        mask = torch.where(mask, 0, -torch.inf).bfloat16()

    def attend(q: Any, k: Any, v: Any, bias: Any = mask) -> torch.Tensor:
        causal = row.causal and bias is None
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, bias, row.dropout, causal, enable_gqa=bool(row.key_heads)
        )

    return attend


def torch_flex(row: Row, data: dict[str, torch.Tensor]) -> Callable[..., torch.Tensor]:
    batch, length, _, _ = row.shape
    ids, window, cap = data.get("ids"), row.window, row.softcap

    def seen(b: Any, h: Any, i: Any, j: Any) -> Any:
        return (i >= j) & (i - j <= window if ids is None else ids[b, i] == ids[b, j])

    blocks = create_block_mask(seen, None if ids is None else batch, None, length, length)
    capped = (lambda score, b, h, i, j: cap * torch.tanh(score / cap)) if cap else None
    return functools.partial(
        torch.compile(flex_attention, dynamic=False), score_mod=capped, block_mask=blocks
    )


def torch_varlen(row: Row, data: dict[str, torch.Tensor]) -> Callable[..., torch.Tensor]:
    sizes = torch.cat([ids.unique_consecutive(return_counts=True)[1] for ids in data["ids"]])
    offsets, longest = torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).int(), int(sizes.max())

    def attend(*operands: torch.Tensor) -> torch.Tensor:
        flat = (x.flatten(0, 1) for x in operands)
        return varlen_attn(*flat, offsets, offsets, longest, longest, window_size=(-1, 0)).view(row.shape)

    return attend


def jax_step(attend: Callable[..., jax.Array], row: Row, data: dict[str, Any]) -> Callable[[], Any]:
    @jax.jit
    def step(data: dict[str, Any]) -> Any:
        moving = {name: data[name] for name in ("q", "k", "v", "bias") if name in data}
        out, pull = jax.vjp(lambda moving: attend(row, data | moving), moving)
        return out, pull(data["d_out"])

    return functools.partial(step, data)


def torch_step(make: Callable[..., Any], row: Row, data: dict[str, torch.Tensor]) -> Callable[[], Any]:
    axes = (1, 1) if make is torch_varlen else (1, 2)
    *moving, d_out = (data[name].transpose(*axes).contiguous() for name in ("q", "k", "v", "d_out"))
    moving = [x.detach().requires_grad_() for x in moving + ([data["bias"]] if "bias" in data else [])]
    attend = make(row, data)

    def step() -> Any:
        out = attend(*moving)
        return out.detach().transpose(*axes), torch.autograd.grad(out, moving, d_out)

    return step


def make_steps(row: Row) -> tuple[dict[str, Callable[[], Any]], str]:
    """Ours and every peer that has the row's options, and the back end that we chose."""
    data = make_data(row)
    arrays = fb.to_jax(data) | {"key": jax.random.key(0)}
    in_jax, in_torch = {"flaxbridge": ours}, {}
    if math.prod(row.shape[:3]) * row.shape[1] <= MOST_PLAIN_SCORES:
        in_jax["plain XLA"] = plain_xla
    if not row.softcap:
        if not row.key_heads:
            in_torch["torch efficient"] = torch_sdpa
        if row.extra != "bias" and row.shape[3] <= 128:  # It has no gradient for a bias, nor larger heads.
            in_torch["torch cuDNN"] = torch_sdpa
        if not row.extra:
            in_torch["torch flash"] = torch_sdpa
        if not row.dropout:
            in_jax["JAX cuDNN"] = jax_cudnn
    if row.extra == "ids":
        in_torch["torch varlen"] = torch_varlen
    if row.extra == "ids" or row.softcap:
        in_torch["FlexAttention"] = torch_flex
    steps = {name: jax_step(attend, row, arrays) for name, attend in in_jax.items()}
    steps |= {name: torch_step(make, row, data) for name, make in in_torch.items()}
    return steps, ours(row, arrays, explain).backend


def run(name: str, step: Callable[[], Any], calls: int) -> tuple[float, Any]:
    """The milliseconds of one call, and its output."""
    with sdpa_kernel(SDPA_KERNELS.get(name, SDPBackend.MATH)):
        start = time.perf_counter()
        for _ in range(calls):
            result = step()
        torch.cuda.synchronize() if isinstance(result[0], torch.Tensor) else jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls * 1e3, result[0]


def measure(row: Row) -> tuple[dict[str, list[float]], str]:
    steps, backend = make_steps(row)
    outputs = {name: fb.to_torch(run(name, step, 3)[1]).float() for name, step in steps.items()}
    for name, out in outputs.items():
        error = (out - outputs["flaxbridge"]).norm() / out.norm()
        if not row.dropout and not error < MAX_ERROR:
            raise RuntimeError(f"{name} is {error:.1e} away from flaxbridge on {row}")
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            time.sleep(REST)
            samples[name].append(run(name, step, CALLS)[0])
    return samples, backend


def report(row: Row, samples: dict[str, list[float]], backend: str) -> bool:
    peers = sorted(
        (statistics.median(times), name) for name, times in samples.items() if name != "flaxbridge"
    )
    own = samples["flaxbridge"]
    ratio = statistics.median(own) / peers[0][0]
    others = ", ".join(f"{name} {ms:.3f}" for ms, name in peers)
    print(
        f"| {row.shape} {row.label} | {backend} | {statistics.median(own):.3f} ({min(own):.3f} to {max(own):.3f}) "
        f"| {others} | {ratio:.2f}{'' if ratio <= 1 else ' MISSED'} |"
    )
    return ratio <= 1


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    rows = [ROWS[name] for name in parser.parse_args().rows]
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, jax {jax.__version__}")
    print("| (batch, length, heads, size) | back end | ms (range) | peers, ms | over the fastest |")
    print("| --- " * 5 + "|")
    met = [report(row, *measure(row)) for row in rows]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
