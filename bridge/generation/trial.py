"""Finds out whether a model can see what a compiled program changes: padding, and a cache of fixed size.

No setting says so, since any layer may read a length or ignore a mask. So before a program is traced, a few
tokens are decoded in plain torch, once by `model.generate` and once as the program would. The input is the
shortest that the program will serve, which has the most padding.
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

_STEPS = 3
_HALF = (torch.float16, torch.bfloat16)


def difference(model: Any, job: Job, room: Sizes, padded: bool) -> str | None:
    """What a program of these sizes would compute otherwise than `model.generate`, if anything."""
    caching.empty(model.config, room.text)  # Refuses the kinds of layer that it can't hold.
    model = _twin(model)
    device = model.device
    # TensorFloat-32 keeps three digits, and rounds otherwise for each shape.
    rough = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"

    def compare(used: Sizes, room: Sizes, seed: int) -> str | None:
        inputs = _inputs(model, job, used, seed, device)
        steps = min(_STEPS, room.text - used.prompt)
        tokens, expected = _as_transformers(_twin(model), job, inputs, steps)
        found = _as_program(_twin(model), inputs, tokens, used, room)
        for name, right in expected.items():
            limit = (3e-2 if rough else 3e-4) * right.nan_to_num(0, 0, 0).abs().max().item()
            if not torch.allclose(found[name], right, rtol=0, atol=limit, equal_nan=True):
                return f"its {name} differ after a prompt of length {used.prompt}"
        return None

    # In inference mode `_Plain` gets operators whole, before a composite one has compared its dtypes.
    with (
        torch.inference_mode(),
        torch.random.fork_rng([]),
        torch.autocast(device.type, enabled=False),
        _Plain(),
    ):
        for case in _cases(model, room, padded):
            # Rounding may tip a choice between two experts, but hardly for two inputs in a row.
            if compare(*case, seed=0) and (found := compare(*case, seed=1)):
                return found
    return None


def _cases(model: Any, room: Sizes, padded: bool) -> Iterator[tuple[Sizes, Sizes]]:
    """The sizes of an input, and those that it is padded to. A long one has one row, to need little memory."""
    used, one = (room.least() if padded else room)._replace(rows=1), room._replace(rows=1)
    yield used, one
    if padded and room.rows > 2:
        small = Sizes(*map(min, room, (4, SHORTEST, 2 * SHORTEST, SHORTEST)))
        yield small.least(), small
    # The cache of transformers forgets what leaves a window. Ours counts on the model's mask to hide that.
    for window in caching.windows(model.config, room.text):
        if used.prompt < window < room.text - 1:
            yield used._replace(prompt=window), one._replace(prompt=max(window, room.prompt))


def _inputs(model: Any, job: Job, used: Sizes, seed: int, device: torch.device) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(seed)

    def text(prefix: str, part: Any, length: int) -> dict[str, torch.Tensor]:
        vocabulary = getattr(part.get_input_embeddings(), "num_embeddings", SHORTEST)
        ids = torch.randint(vocabulary, (used.rows, length), generator=generator, device="cpu").to(device)
        ids[:, 0] = ids[0, 0].item()  # A decoder's rows share their start token.
        return {
            f"{prefix}input_ids": ids,
            f"{prefix}attention_mask": torch.full_like(ids, prefix not in job.blank),
        }

    if job.source is None:
        return text("", model, used.prompt)
    return text("", model.get_encoder(), used.source) | text("decoder_", model.get_decoder(), used.prompt)


def _as_transformers(model: Any, job: Job, inputs: dict[str, Any], steps: int) -> tuple[Any, dict[str, Any]]:
    results, model.generation_config = {}, transformers.GenerationConfig(use_cache=job.use_cache)
    options: dict[str, Any] = {
        "max_new_tokens": steps,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    if job.source is not None:
        encoded = model.get_encoder()(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        options |= {
            "encoder_outputs": encoded,
            "decoder_start_token_id": inputs["decoder_input_ids"][0, 0].item(),
        }
        results["encoder's outputs"] = encoded[0]
    elif Forward.takes_positions(model):
        ids = inputs["input_ids"]
        options["position_ids"] = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    output = transformers.GenerationMixin.generate(model, **inputs, **options)
    return output.sequences, results | {"logits": torch.stack(output.logits)}


def _as_program(model: Any, inputs: dict[str, Any], tokens: Any, used: Sizes, room: Sizes) -> dict[str, Any]:
    rows = torch.arange(room.rows, device=tokens.device).clamp(max=used.rows - 1)

    def pad(x: torch.Tensor, width: int, fill: int = 0) -> torch.Tensor:
        return torch.nn.functional.pad(x[rows], (0, width - x.shape[1]), value=fill)

    source = {name: pad(inputs[name], room.source) for name in ("input_ids", "attention_mask") if room.source}
    mask = pad(inputs.get("decoder_attention_mask", inputs["attention_mask"]), room.text, fill=1)
    forward, cache = Forward(model, mask, source or None), caching.empty(model.config, room.text)
    slots = torch.arange(room.text, device=tokens.device)
    prompt, positions = (pad(x[:, : used.prompt], room.prompt) for x in (tokens, slots.expand(used.rows, -1)))
    logits = [forward(cache, prompt, positions, slots[0], slots[used.prompt - 1])]
    for i in range(used.prompt, tokens.shape[1] - 1):
        logits.append(forward(cache, tokens[rows, i, None], slots[i].expand(room.rows, 1), slots[i]))
    results = {"logits": torch.stack(logits)[:, : used.rows]}
    if source:
        results["encoder's outputs"] = forward.fixed["encoder_outputs"][0][: used.rows, : used.source]
    return results


def _plain(tensor: Any) -> Any:
    """Operator by operator on the "jax" device, each shape of the trial would be compiled."""
    if not isinstance(tensor, Tensor):
        return tensor
    with contextlib.suppress(ValueError):  # Sharded or on a TPU, so it has to be copied.
        return arrays.array_to_tensor(array_of(tensor), copy=False).to(tensor.dtype)
    return arrays.array_to_host(array_of(tensor))


def _twin(module: Any) -> Any:
    """A copy in eval mode over the same weights, since a model may rebuild itself for a short input."""
    twin = object.__new__(type(module))
    vars(twin).update(
        {k: copy.copy(v) if isinstance(v, dict) else v for k, v in vars(module).items()}, training=False
    )
    parameters, buffers = torch_modules.module_slots(twin)
    parameters.update({name: _plain(x) for name, x in parameters.items()})
    buffers.update({name: _plain(x).clone() for name, x in buffers.items() if x is not None})
    children = torch_modules.child_slots(twin)
    children.update({name: _twin(child) for name, child in children.items() if child is not None})
    return twin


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
