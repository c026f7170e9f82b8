"""A small Llama, trained in plain torch and over a mesh. As a program, it is one process of two."""

import json
import sys

import jax
import optax
import torch
import torch.nn.functional as F
import transformers
from jax.sharding import PartitionSpec as P
from torch.utils.data import DataLoader

import flaxbridge as fb
from flaxbridge.tensor.context import context
from flaxbridge.train import make_train_step, prefetch, shard_module

TENSOR_PARALLEL = {
    r"(q|k|v|gate|up)_proj\.weight": P("tp", "fsdp"),
    r"(o|down)_proj\.weight": P("fsdp", "tp"),
}
TOKENS = torch.randint(64, (8, 8), generator=torch.Generator().manual_seed(1)).repeat(3, 1)


def make_llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def loss_fn(out, tokens):
    return F.cross_entropy(out.logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def losses_in_torch():
    model, losses = make_llama(), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0.1)
    for tokens in DataLoader(TOKENS, 8):
        optimizer.zero_grad()
        (loss := loss_fn(model(tokens), tokens)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def share(tree):
    """The fraction of the bytes that one device holds."""
    leaves = jax.tree.leaves(fb.to_jax(tree))
    return sum(x.addressable_data(0).nbytes for x in leaves) / sum(x.nbytes for x in leaves)


def train_sharded(mesh, rules, loader):
    jm = fb.JittableModule(shard_module(make_llama(), mesh, rules))
    optimizer, traces = optax.adamw(1e-2, weight_decay=0.1), []

    def model_fn(weights, buffers, tokens):
        traces.append((context.scope.first_serial, *tokens.shape))  # Each call repeats its trace's entry.
        return jm.functional_call("forward", weights, buffers, tokens)

    step, weights, losses = make_train_step(model_fn, loss_fn, optimizer), jm.params, []
    opt_state = optimizer.init(fb.to_jax(weights))
    for tokens in loader:
        loss, weights, opt_state = step(weights, jm.buffers, opt_state, tokens, tokens)
        losses.append(loss.item())
    return {
        "losses": losses,
        "shares": [share(weights), share(opt_state)],
        "traces": [shape for _, *shape in set(traces)],
    }


def main(address, rank):
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = jax.make_mesh((4,), ("fsdp",))
    report = train_sharded(mesh, None, prefetch(DataLoader(TOKENS[rank::2], 4), mesh))
    torch.manual_seed(rank)
    try:
        shard_module(torch.nn.Linear(4, 4), mesh)
    except ValueError as error:
        report["refusal"] = str(error)
    report["bias"] = shard_module(torch.nn.Linear(4, 3, device="meta"), mesh).bias.tolist()
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
