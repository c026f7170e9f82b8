"""Pads a plain call for the program that decodes on the device, and runs that."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
import torch
from transformers import EosTokenCriteria, MaxLengthCriteria
from transformers.utils import ModelOutput

from flaxbridge.base import arrays, errors, trees
from flaxbridge.generation import cache as caching
from flaxbridge.generation import decoding, programs, scores, trial
from flaxbridge.generation.decoding import Job
from flaxbridge.generation.scores import integers
from flaxbridge.generation.sizes import Sizes, padded_source
from flaxbridge.program import trace
from flaxbridge.program.functionalize import ModuleState

_INPUTS = {
    *("attention_mask", "decoder_attention_mask", "position_ids", "encoder_outputs"),
    *("use_cache", "logits_to_keep", "tokenizer", *caching.NAMES),
}
_SWITCHES = ("synced_gpus", "output_attentions", "output_hidden_states", "mm_encoder_outputs")


def run(
    model: Any,
    is_strict: bool,
    ids: Any,
    /,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **given: Any,
) -> torch.Tensor | None:
    """What transformers' greedy or sampling loop returns for these arguments, or None if the program can't tell."""
    inputs = {name: x for name, x in given.items() if x is not None and (x if name in _SWITCHES else True)}
    if not _is_plain(model, ids, stopping_criteria, generation_config, inputs):
        return None
    if (padded := _job(model, ids, logits_processor, stopping_criteria, generation_config, inputs)) is None:
        return None
    job, source, room = padded
    tensors = ModuleState(model).tensors()
    device = trace.device_for(list(tensors.values()))
    place = jax.device_put if device is None else lambda x: arrays.from_numpy(np.asarray(x)).to(device)
    arguments = (
        tensors,
        trees.map_leaves(place, job, lambda x: isinstance(x, np.ndarray | np.generic)),
        source,
    )
    known = programs.of(
        decoding.decode, model, programs.capability_for(tensors), tunes=room.rows > 1, only_traced=True
    )
    case = room, job.blank, job.use_cache
    if (call := known.find(arguments, trace=False)) is None:
        if case in known.tried or not trial.of_loop(model, job, source, room):
            known.tried.add(case)
            return None
        # A single step may branch on values and change Python's state, and if need be it runs as Python.
        declined: Any = errors.TracedValueError, errors.MissingOperatorError, errors.AddressError
        declined += () if is_strict else (errors.StateError,)
        try:
            call = known.find(arguments, trace=True)
        except declined:
            known.tried.add(case)
            return None
    assert call is not None
    (tokens, length), _, failed = call.run(arguments, {})
    if failed.item():
        raise RuntimeError(
            f"No token can be chosen at position {length.item() - 1}: the model's logits are NaN, or the options "
            "rule out every token."
        )
    return torch.from_numpy(tokens.cpu().numpy()[~job.spare, : length.item()]).to(ids.device, torch.long)


def _is_plain(model: Any, ids: Any, criteria: Any, config: Any, inputs: dict[str, Any]) -> bool:
    text, encoded = model.config.get_text_config(decoder=True), inputs.get("encoder_outputs")
    return (
        inputs.keys() <= _INPUTS
        and not (config.return_dict_in_generate or config.prefill_chunk_size)
        and all(type(c) in (EosTokenCriteria, MaxLengthCriteria) for c in criteria)
        and all(
            inputs[name].shape in (ids.shape, (1, ids.shape[1]))
            for name in ("position_ids", f"{'decoder_' * model.config.is_encoder_decoder}attention_mask")
            if name in inputs
        )
        and (encoded is None or (isinstance(encoded, ModelOutput) and len(encoded) == 1))
        # Without this promise a model may take the cache's size for the text's length.
        and model._can_compile_fullgraph
        and "prepare_inputs_for_generation" not in vars(model)
        and not caching.is_switched_off(model)
        and not any(kind in str(getattr(text, "rope_parameters", "")) for kind in ("dynamic", "longrope"))
        and caching.holds_only_keys(caching.empty(model.config))
    )


def _job(
    model: Any, ids: Any, processors: Any, criteria: Any, config: Any, inputs: dict[str, Any]
) -> tuple[Job, dict[str, Any], Sizes] | None:
    (batch, length), seq2seq = ids.shape, model.config.is_encoder_decoder
    max_length = max(min(c.max_length for c in criteria if type(c) is MaxLengthCriteria), length + 1)
    room = Sizes(batch, length, max_length).padded(model.config)
    rows = np.minimum(np.arange(room.rows), batch - 1)
    rules = tuple(filter(None, (scores.translate(processor, rows) for processor in processors)))
    if len(rules) < len(processors):
        return None

    def padded(given: Any, width: int, fill: int = 0) -> np.ndarray:
        values = np.broadcast_to(integers(1 if given is None else given), ids.shape)[rows]
        return np.pad(values, ((0, 0), (0, width - length)), constant_values=fill)

    _check_vocabulary(ids, model.get_decoder() if seq2seq else model)
    source, prefix = {}, "decoder_" if seq2seq else ""
    mask = padded(inputs.get(f"{prefix}attention_mask"), room.text, fill=1)
    window = getattr(model.config.get_text_config(), "sliding_window", None) or length
    visible = {prefix: mask[:, max(length - window, 0) : length]}
    if seq2seq:
        source = trees.map_leaves(lambda x: x[rows], padded_source(model, inputs), trees.is_tensor)
        room = room._replace(source=source["encoder_outputs"][0].shape[1])
        visible[""] = integers(source.get("attention_mask", [[1]]))
    end_tokens = [
        t for c in criteria if type(c) is EosTokenCriteria for t in integers(c.eos_token_id).ravel()
    ]
    pad_token = end_tokens[0] if config.pad_token_id is None and end_tokens else config.pad_token_id
    job = Job(
        prompt=padded(ids, room.prompt),
        positions=padded(inputs.get("position_ids"), room.prompt),
        mask=mask,
        prompt_length=integers(length),
        max_length=integers(max_length),
        spare=np.arange(len(rows)) >= batch,
        end_tokens=integers(end_tokens),
        pad_token=integers(0 if pad_token is None else pad_token).reshape(()),
        rules=rules,
        sample=bool(config.do_sample),
        use_cache=bool(config.use_cache),
        blank=tuple(name for name, seen in visible.items() if not seen.any(1).all()),
    )
    return job, source, room


def _check_vocabulary(ids: torch.Tensor, model: Any) -> None:
    size, tokens = getattr(model.get_input_embeddings(), "num_embeddings", 2**31), ids.cpu().numpy()
    if (outside := tokens[(tokens < 0) | (tokens >= size)]).size:
        raise IndexError(f"Token {outside[0]} is not in the model's vocabulary of {size}.")
