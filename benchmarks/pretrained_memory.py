"""Measures the host memory that `from_pretrained` needs beyond the arrays, loading onto 8 simulated devices.

    python benchmarks/pretrained_memory.py

Each model has about 2 GB of random bf16 weights, and is loaded in a new process. The figure is the peak of resident
memory, mapped files included, less what it was after the imports and less the arrays. It needs Linux, and exits with 1
if a figure is above 0.5 GB.
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import torch
import transformers
from flax import nnx

from flaxbridge.nn import from_pretrained

BOUND = 0.5
WIDE = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 8192}
MODELS = {
    "Llama": WIDE | {"vocab_size": 128256, "num_hidden_layers": 12, "tie_word_embeddings": True},
    "Mixtral": WIDE | {"vocab_size": 32000, "num_hidden_layers": 2, "num_local_experts": 8},
}


def resident(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def save(name: str, folder: str) -> None:
    cls = getattr(transformers, f"{name}ForCausalLM")
    with torch.device("meta"):
        model = cls(cls.config_class(**MODELS[name])).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    for parameter in model.parameters():
        parameter.detach().view(torch.int16).random_(0x3C00)
    model.save_pretrained(folder)


def load(name: str, folder: str) -> bool:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    mesh = jax.make_mesh((8,), ("fsdp",))
    getattr(transformers, f"{name}ForCausalLM")
    before, start = resident("VmRSS"), time.perf_counter()
    arrays = jax.block_until_ready(jax.tree.leaves(nnx.state(from_pretrained(folder, mesh=mesh))))
    size = sum(shard.data.nbytes for x in arrays for shard in x.addressable_shards) / 1e9
    extra = resident("VmHWM") - before - size
    print(f"| {name} | {size:.2f} | {extra:.2f} | {time.perf_counter() - start:.1f} |", flush=True)
    return extra < BOUND


def main() -> int:
    transformers.logging.disable_progress_bar()
    if sys.argv[1:]:
        return 0 if load(*sys.argv[1:]) else 1
    print("| model | arrays, GB | peak beyond them, GB | seconds |\n" + "| --- " * 4 + "|", flush=True)
    failures = 0
    for name in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            save(name, folder)
            failures += subprocess.run([sys.executable, __file__, name, folder], check=False).returncode != 0
    print("MISSED:" if failures else "met:   ", f"under {BOUND} GB beyond the arrays")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
