"""`generate`: transformers reads the options, and what it prepares is padded for a compiled program."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import torch

from flaxbridge.base import arrays, trees, versions
from flaxbridge.generation import scores
from flaxbridge.generation.scores import integers
from flaxbridge.generation.sizes import Sizes
from flaxbridge.interop.jittable import unwrapped
from flaxbridge.program import trace
from flaxbridge.program.compiled import Compiled
from flaxbridge.program.functionalize import ModuleState
from flaxbridge.program.guards import Guard
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor

if TYPE_CHECKING:
    from flaxbridge.generation.decoding import Job

# XLA would join the products that share an input, by copying their weights together at every token.
_JIT_OPTIONS = {"compiler_options": {"xla_gpu_dot_merger_threshold_mb": 0}}

_CACHES = ("cache", "past_key_values", "cache_params")
# Transformers hands none of these to a decoding function of ours, or hands them over as if they were its own.
_REFUSED_ARGUMENTS = (
    *("assistant_model", "streamer", "synced_gpus", "custom_generate", "inputs_embeds", "encoder_outputs"),
    *("logits_to_keep", *_CACHES),
)
_REFUSED_SETTINGS = (
    *("return_dict_in_generate", "output_scores", "output_logits", "max_time", "stop_strings", "use_mtp"),
    *("penalty_alpha", "dola_layers", "constraints", "force_words_ids", "token_healing"),
    *("prompt_lookup_num_tokens", "assistant_early_exit", "prefill_chunk_size"),
)
_PREPARED_INPUTS = {
    *("attention_mask", "decoder_attention_mask", "position_ids", "encoder_outputs"),
    *("use_cache", "logits_to_keep", *_CACHES),
}

_programs: weakref.WeakKeyDictionary[torch.nn.Module, _Programs] = weakref.WeakKeyDictionary()


def generate(
    model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **options: Any
) -> torch.Tensor:
    """`model.generate` as one compiled program, for greedy and sampled decoding.

    The model is a Hugging Face decoder or encoder-decoder on the CPU, on CUDA or on "jax". Its weights are
    read where they are. Batch and lengths are padded to powers of two, so few programs serve all prompts.
    A model whose results the padding would change gets a program for each size.

    Args:
        input_ids, attention_mask: (batch, length).
        options: those of `model.generate`. One that can't be compiled raises `NotImplementedError`.

    Returns:
        The tokens that `model.generate` returns, on the device of `input_ids`.

    Example:
        tokens = generate(model, **tokenizer(prompts, padding=True, return_tensors="pt"), max_new_tokens=20)
    """
    model = unwrapped(model)
    _check_model(model)
    _check_prompt(input_ids, attention_mask)
    _check_options(model, options)
    # Transformers prepares with plain tensors, since on the "jax" device each new length would compile.
    home = model.device if model.device.type == "cuda" else torch.device("cpu")
    inputs = {"input_ids": input_ids, "attention_mask": attention_mask, **options}
    inputs = {k: v.to(home) if trees.is_tensor(v) else v for k, v in inputs.items()}
    inputs = {
        k: v for k, v in inputs.items() if not (v is None and k in ("attention_mask", *_REFUSED_ARGUMENTS))
    }
    if model.config.is_encoder_decoder:
        # Keeps transformers from running the encoder, and has the source repeated for each returned sequence.
        inputs["encoder_outputs"] = {0: inputs["input_ids"]}

    def run(
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **prepared: Any,
    ) -> torch.Tensor:
        job_for = functools.partial(
            _job, model, input_ids, logits_processor, stopping_criteria, generation_config, prepared
        )
        if model not in _programs:
            _programs[model] = _Programs(model)
        return torch.from_numpy(_programs[model].run(model, job_for)).long()

    tokens = model.generate(**inputs, custom_generate=run)
    return (
        context.environment.to_xla(tokens) if isinstance(input_ids, Tensor) else tokens.to(input_ids.device)
    )


def _refusal(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"flaxbridge.generate can't compile {what}. Do without it, or use model.generate, which also works "
        'on the "jax" device.'
    )


def _check_model(model: Any) -> None:
    if not (isinstance(model, torch.nn.Module) and hasattr(model, "generate") and hasattr(model, "config")):
        raise TypeError(
            "flaxbridge.generate takes a Hugging Face model that has generate(), as from AutoModelForCausalLM "
            f"or AutoModelForSeq2SeqLM, not {type(model).__name__}."
        )
    versions.require("transformers")
    if context.tracing():
        raise RuntimeError("flaxbridge.generate compiles by itself. Call it outside compiled functions.")
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise _refusal("a PEFT adapter that learns a prompt")
    if model.main_input_name != "input_ids":
        raise _refusal(f"a model that reads {model.main_input_name}")
    # Without this promise a model may take the cache's size for the text's length, and be silently wrong.
    if not model._can_compile_fullgraph:
        raise _refusal(f"{type(model).__name__}, which transformers does not mark as fit for a static cache")


def _check_prompt(input_ids: Any, attention_mask: Any) -> None:
    if not trees.is_tensor(input_ids) or input_ids.dtype not in (torch.int32, torch.int64):
        found = input_ids.dtype if trees.is_tensor(input_ids) else type(input_ids).__name__
        raise TypeError(f'input_ids must be a tensor of integers, as return_tensors="pt" gives, not {found}.')
    if input_ids.dim() != 2 or not input_ids.numel():
        raise ValueError(f"input_ids must be (batch, length) and not empty, got {tuple(input_ids.shape)}.")
    if attention_mask is not None and not (
        trees.is_tensor(attention_mask) and attention_mask.shape == input_ids.shape
    ):
        raise ValueError(f"attention_mask must be a tensor of input_ids' shape, {tuple(input_ids.shape)}.")


def _check_options(model: Any, options: dict[str, Any]) -> None:
    def setting(name: str) -> Any:
        configs = options.get("generation_config"), model.generation_config
        stored = (value for config in configs if (value := getattr(config, name, None)) is not None)
        return options.get(name, next(stored, None))

    for name in _REFUSED_ARGUMENTS:
        if options.get(name) is not None and options[name] is not False:
            raise _refusal(name)
    for name in _REFUSED_SETTINGS:
        if setting(name):
            raise _refusal(f"{name}={setting(name)!r}")
    if setting("num_beams") not in (None, 1):
        raise _refusal(f"beam search (num_beams={setting('num_beams')}; pass num_beams=1)")
    if setting("cache_implementation") not in (None, "dynamic", "static", "hybrid", "sliding_window"):
        raise _refusal(f"cache_implementation={setting('cache_implementation')!r}")


def _job(
    model: Any, ids: Any, processors: Any, criteria: Any, config: Any, prepared: dict[str, Any], pads: bool
) -> tuple[Job, Sizes]:
    from transformers import EosTokenCriteria, MaxLengthCriteria

    from flaxbridge.generation.decoding import Job

    if unknown := [k for k, v in prepared.items() if k not in _PREPARED_INPUTS and v is not None]:
        raise _refusal(", ".join(unknown))
    if others := [type(c).__name__ for c in criteria if type(c) not in (EosTokenCriteria, MaxLengthCriteria)]:
        raise _refusal(f"stopping_criteria ({', '.join(others)})")
    (batch, length), seq2seq = ids.shape, model.config.is_encoder_decoder
    source_ids = prepared["encoder_outputs"][0] if seq2seq else ids[:, :0]
    max_length = max(min(c.max_length for c in criteria if type(c) is MaxLengthCriteria), length + 1)
    room = Sizes(batch, length, max_length, source_ids.shape[1])
    room = room.padded(model.config) if pads else room
    rows = np.minimum(np.arange(room.rows), batch - 1)

    def padded(name: str, given: Any, like: Any, width: int, fill: int = 0) -> np.ndarray:
        values = np.ones(like.shape, np.int32) if given is None else integers(given)
        if values.shape not in (like.shape, (1, like.shape[1])):
            raise _refusal(f"{name} of shape {values.shape} beside tokens of shape {tuple(like.shape)}")
        values = np.broadcast_to(values, like.shape)[rows]
        return np.pad(values, ((0, 0), (0, width - like.shape[1])), constant_values=fill)

    source, prefix = None, "decoder_" if seq2seq else ""
    mask = padded(f"{prefix}attention_mask", prepared.get(f"{prefix}attention_mask"), ids, room.text, fill=1)
    window = getattr(model.config.get_text_config(), "sliding_window", None) or length
    visible = {prefix: mask[:, max(length - window, 0) : length]}
    if seq2seq:
        _check_vocabulary(source_ids, model.get_encoder())
        given = {"input_ids": source_ids, "attention_mask": prepared.get("attention_mask")}
        source = {name: padded(name, value, source_ids, room.source) for name, value in given.items()}
        visible[""] = source["attention_mask"]
    _check_vocabulary(ids, model.get_decoder() if seq2seq else model)
    end_tokens = [
        t for c in criteria if type(c) is EosTokenCriteria for t in integers(c.eos_token_id).ravel()
    ]
    pad_token = end_tokens[0] if config.pad_token_id is None and end_tokens else config.pad_token_id
    job = Job(
        prompt=padded("input_ids", ids, ids, room.prompt),
        positions=padded("position_ids", prepared.get("position_ids"), ids, room.prompt),
        mask=mask,
        prompt_length=integers(length),
        max_length=integers(max_length),
        spare=np.arange(len(rows)) >= batch,
        end_tokens=integers(end_tokens),
        pad_token=integers(0 if pad_token is None else pad_token).reshape(()),
        rules=tuple(scores.translate(processor, rows) for processor in processors),
        sample=bool(config.do_sample),
        source=source,
        use_cache=bool(config.use_cache),
        blank=tuple(name for name, seen in visible.items() if not seen.any(1).all()),
    )
    return job, room


def _check_vocabulary(ids: torch.Tensor, model: Any) -> None:
    size, tokens = getattr(model.get_input_embeddings(), "num_embeddings", 2**31), np.array(ids.tolist())
    if (outside := tokens[(tokens < 0) | (tokens >= size)]).size:
        raise IndexError(f"Token {outside[0]} is not in the model's vocabulary of {size}.")


class _Untried(Exception):
    """Stops the trace of a program whose sizes have not had their trial."""


class _Programs:
    """A model's programs. Each is tried before it is traced, so a call that finds one pays nothing for that."""

    def __init__(self, model: Any) -> None:
        from flaxbridge.generation import decoding

        self.pads, self.cleared = True, threading.local()
        weak: Any = weakref.ref(model)
        cleared = self.cleared

        def decode(tensors: dict[str, torch.Tensor], job: Job) -> Any:
            if not getattr(cleared, "now", False):
                raise _Untried
            return decoding.decode(weak(), tensors, job)

        self.compiled = Compiled(
            decode,
            jit_options=_JIT_OPTIONS,
            guard=lambda: Guard(weak()),
            only_traced=True,
            name_arguments=lambda args, kwargs: {},  # We choose their shapes, so they need no warning.
        )

    def run(self, model: Any, job_for: Callable[[bool], tuple[Job, Sizes]]) -> np.ndarray:
        from flaxbridge.generation import trial

        with contextlib.suppress(_Untried):
            return _run(self.compiled, model, job_for(self.pads)[0])
        for pads in (True, False) if self.pads else (False,):
            job, room = job_for(pads)
            if (difference := trial.difference(model, job, room, pads)) is None:
                self.pads &= pads
                self.cleared.now = True
                try:
                    return _run(self.compiled, model, job)
                finally:
                    self.cleared.now = False
        causes = ["reads the cache's size or its unfilled part", "looks past its sliding window"]
        causes += ["was given a mask that leaves a row nothing to attend to"] * bool(job.blank)
        causes += ["needs use_cache=False, as bidirectional attention does"] * (not job.use_cache)
        raise NotImplementedError(
            "flaxbridge.generate pads the cache to the text's full length. With such a cache, "
            f"{type(model).__name__} would give other tokens than in model.generate: {difference}. That happens "
            f'when a model {", or ".join(causes)}. Use model.generate, which also works on the "jax" device.'
        )


def _run(compiled: Compiled, model: Any, job: Job) -> np.ndarray:
    tensors = ModuleState(model).tensors()
    device = trace.device_for(list(tensors.values()))
    inputs = trees.map_leaves(
        jax.device_put if device is None else lambda x: arrays.from_numpy(np.asarray(x)).to(device),
        job,
        lambda x: isinstance(x, np.ndarray | np.generic),
    )
    (tokens, length), _, failed = compiled(tensors, inputs)
    if failed.item():
        raise RuntimeError(
            f"No token can be chosen at position {length.item() - 1}: the model's logits are NaN, or the options "
            "rule out every token."
        )
    return tokens.cpu().numpy()[~job.spare, : length.item()]
