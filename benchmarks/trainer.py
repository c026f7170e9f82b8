"""Hugging Face's Trainer on GPT-2 with batches of 64 to 1,024 tokens in buckets, compilation included."""

import argparse
import os
import subprocess
import sys
import tempfile
import time


def train(route, steps, layers):
    import torch
    import transformers

    import flaxbridge as fb

    def collate(rows):
        ids = torch.randint(50257, (8, rows[0]["length"]))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}

    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers, use_cache=False))
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=1,  # One length, of which `collate` makes a batch.
            max_steps=steps,
            bf16=torch.cuda.is_available(),
            torch_compile=route == "torch.compile",
            remove_unused_columns=False,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        trainer = transformers.Trainer(
            fb.compile(model) if route == "fb.compile" else model,
            arguments,
            data_collator=fb.train.pad_to_buckets(collate),
            train_dataset=[{"length": n} for n in torch.randint(64, 1025, (steps,)).tolist()],
        )
        start = time.perf_counter()
        loss = trainer.train().training_loss
    print(f"{route}: {time.perf_counter() - start:.1f} s for {steps} steps, mean loss {loss:.3f}")


if __name__ == "__main__":
    routes = ["torch", "torch.compile", "fb.compile"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--route", choices=routes, help="by default each, in a new process with empty caches")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--layers", type=int, default=12)
    options = parser.parse_args()
    if options.route:
        train(options.route, options.steps, options.layers)
    for route in () if options.route else routes:
        with tempfile.TemporaryDirectory() as cache:
            caches = dict.fromkeys(
                ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR"), cache
            )
            subprocess.run([sys.executable, *sys.argv, "--route", route], env=os.environ | caches, check=True)
