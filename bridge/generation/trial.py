"""Finds out whether a model can see what a compiled program changes: padding, and a cache of fixed size.

No setting says so, since any layer may read a length or ignore a mask. So before a program is traced, a few
tokens are decoded in plain torch, once as `model.generate` does and once as the program would.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from flaxbridge.base import arrays, trees
from flaxbridge.base.compat import torch_modes, torch_modules, torch_ops
from flaxbridge.generation import cache as caching
from flaxbridge.generation.decoding import Forward, Job
from flaxbridge.generation.sizes import SHORTEST, Sizes
from flaxbridge.tensor.tensor import Tensor, array_of

MISFITS = RuntimeError, ValueError, TypeError, IndexError
"""What a model raises when sizes are not as it assumes."""
_STEPS = 3
_HALF = (torch.float16, torch.bfloat16)


@contextlib.contextmanager
def in_float32(model: Any) -> Iterator[Any]:
    """A block in which `twin(model)` runs in plain torch. It gives one twin, from which more are quickly made."""
    model = twin(model)
    # In inference mode `_Plain` gets operators whole, before a composite one has compared its dtypes.
    with (
        torch.inference_mode(),
        torch.random.fork_rng([]),
        torch.autocast(model.device.type, enabled=False),
        _Plain(),
    ):
        yield model


def agree(found: torch.Tensor, right: torch.Tensor) -> bool:
    # TensorFloat-32 keeps three digits, and rounds otherwise for each shape.
    rough = right.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    limit = (3e-2 if rough else 3e-4) * right.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(found, right, rtol=0, atol=limit, equal_nan=True)


def plain_copy(tree: Any, device: torch.device) -> Any:
    """Of containers and tensors."""
    return trees.map_leaves(lambda x: _plain(x).to(device, copy=True), tree, trees.is_tensor)


def of_loop(model: Any, job: Job, source: dict[str, Any], room: Sizes) -> bool:
    """Whether a program of these sizes computes what `model.generate` does, for the inputs with the most padding."""
    with in_float32(model) as model:

        def holds(used: Sizes, room: Sizes, seed: int) -> bool:
            inputs = _inputs(model, job, source, used, seed)
            tokens, expected = _as_transformers(
                twin(model), job, inputs, min(_STEPS, room.text - used.prompt)
            )
            try:
                return agree(_as_program(twin(model), inputs, tokens, used, room), expected)
            except MISFITS:  # The trial of a single step reports it, if that meets it too.
                return False

        # Rounding may tip a choice between two experts, but hardly for two inputs in a row.
        return all(holds(*case, seed=0) or holds(*case, seed=1) for case in _cases(model, source, room))


def _cases(model: Any, source: dict[str, Any], room: Sizes) -> Iterator[tuple[Sizes, Sizes]]:
    """The sizes of an input, and those that it is padded to. A long one has one row, to need little memory."""

    def case(room: Sizes) -> tuple[Sizes, Sizes]:
        return room.least() if "attention_mask" in source else room.least()._replace(source=room.source), room

    used, one = case(room._replace(rows=1))
    yield used, one
    if room.rows > 2:
        yield case(Sizes(*map(min, room, (4, SHORTEST, 2 * SHORTEST, SHORTEST))))
    for window in caching.windows(caching.empty(model.config)):  # From here on, the keys are out of order.
        if used.prompt < window < room.text - 1:
            yield used._replace(prompt=window), one._replace(prompt=max(window, room.prompt))


def _inputs(model: Any, job: Job, source: dict[str, Any], used: Sizes, seed: int) -> dict[str, Any]:
    generator, prefix = torch.Generator().manual_seed(seed), "decoder_" if source else ""
    embeddings = (model.get_decoder() if source else model).get_input_embeddings()
    vocabulary = getattr(embeddings, "num_embeddings", SHORTEST)
    ids = torch.randint(vocabulary, (used.rows, used.prompt), generator=generator, device="cpu")
    ids[:, 0] = ids[0, 0].item()  # A decoder's rows share their start token.
    inputs = {
        f"{prefix}input_ids": ids,
        f"{prefix}attention_mask": torch.full_like(ids, prefix not in job.blank),
    }
    if source:
        encoded, shape = source["encoder_outputs"], (used.rows, used.source)
        hidden = torch.randn(*shape, *encoded[0].shape[2:], generator=generator, device="cpu")
        inputs["encoder_outputs"] = type(encoded)(**dict.fromkeys(encoded, hidden))
        if "attention_mask" in source:
            inputs["attention_mask"] = torch.full(shape, "" not in job.blank, dtype=torch.long, device="cpu")
    return plain_copy(inputs, model.device)


def _as_transformers(model: Any, job: Job, inputs: dict[str, Any], steps: int) -> tuple[Any, Any]:
    model.generation_config = transformers.GenerationConfig(use_cache=job.use_cache)
    options: dict[str, Any] = {
        "max_new_tokens": steps,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = inputs["decoder_input_ids"][0, 0].item()
    elif Forward.takes_positions(model):
        ids = inputs["input_ids"]
        options["position_ids"] = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    output = transformers.GenerationMixin.generate(model, **inputs, **options)
    return output.sequences, torch.stack(output.logits)


def _as_program(model: Any, inputs: dict[str, Any], tokens: Any, used: Sizes, room: Sizes) -> torch.Tensor:
    rows = torch.arange(room.rows, device=tokens.device).clamp(max=used.rows - 1)
    source = {
        name: inputs[name] for name in ("encoder_outputs", "attention_mask") if room.source and name in inputs
    }
    source = trees.map_leaves(lambda x: caching.pad(x[rows], 1, room.source), source, trees.is_tensor)
    mask = inputs["decoder_attention_mask" if source else "attention_mask"]
    forward = Forward(model, 1 - caching.pad(1 - mask[rows], 1, room.text), source)
    slots = torch.arange(room.text, device=tokens.device)
    prompt, positions = (
        caching.pad(x[rows, : used.prompt], 1, room.prompt) for x in (tokens, slots.expand(used.rows, -1))
    )
    first, cache = forward.prompt(prompt, positions, slots[used.prompt - 1])
    logits = [first]
    for i in range(used.prompt, tokens.shape[1] - 1):
        logits.append(forward.step(cache, tokens[rows, i, None], slots[i].expand(room.rows, 1), slots[i]))
    return torch.stack(logits)[:, : used.rows]


def _plain(tensor: Any) -> Any:
    """Operator by operator on the "jax" device, each shape of the trial would be compiled."""
    if not isinstance(tensor, Tensor):
        return tensor
    with contextlib.suppress(ValueError):  # Sharded or on a TPU, so it has to be copied.
        return arrays.array_to_tensor(array_of(tensor), copy=False).to(tensor.dtype)
    return arrays.array_to_host(array_of(tensor))


def twin(module: Any) -> Any:
    """A copy in eval mode over the same weights, since a model may rebuild itself for a short input."""
    made = object.__new__(type(module))
    vars(made).update(
        {k: copy.copy(v) if isinstance(v, dict) else v for k, v in vars(module).items()}, training=False
    )
    parameters, buffers = torch_modules.module_slots(made)
    parameters.update({name: _plain(x) for name, x in parameters.items()})
    buffers.update({name: _plain(x).clone() for name, x in buffers.items() if x is not None})
    children = torch_modules.child_slots(made)
    children.update({name: twin(child) for name, child in children.items() if child is not None})
    return made


class _Plain(torch_modes.DispatchMode):
    """Computes on plain tensors and in float32, since half precision would hide a difference in its rounding.

    Each weight is widened only while it is read.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aliases = op.is_view or torch_ops.schema(op).in_place

        def widen(x: Any) -> Any:
            if isinstance(x, torch.dtype):
                return torch.float32 if x in _HALF else x
            return _plain(x).float() if x.dtype in _HALF and not aliases else _plain(x)

        args, kwargs = trees.map_leaves(
            widen, (args, kwargs or {}), lambda x: isinstance(x, torch.Tensor | torch.dtype)
        )
        return op(*args, **kwargs)
