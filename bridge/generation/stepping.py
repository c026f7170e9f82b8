"""Serves the forward passes that one of transformers' own decoding loops asks for.

A prompt runs as it does in `model.generate`. Each later token runs as one compiled step, for which the cache gets a
fixed size and the masks are padded. So the loop can do whatever it likes between two tokens.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import cache_utils

from flaxbridge.base import trees
from flaxbridge.generation import cache as caching
from flaxbridge.generation import programs, sizes, trial
from flaxbridge.generation.attention import Shortcuts
from flaxbridge.program.breaks import Miss
from flaxbridge.program.calls import Call
from flaxbridge.program.functionalize import ModuleState
from flaxbridge.tensor.context import context
from flaxbridge.tensor.tensor import Tensor

# A call that allows for a long text mostly ends early, so its cache starts with room for this many tokens.
_FIRST_ROOM, _LEAST_ROOM = 1024, 256
_MOST_TRACES_IN_A_ROW = 3


def _forward(model: Any, capability: tuple[int, ...], tensors: Any, part: str, inputs: dict[str, Any]) -> Any:
    with ModuleState(model).replaced(tensors) as changes, Shortcuts(capability):
        outputs = model.get_submodule(part)(**inputs)
    return outputs, changes.tensors, changes.attributes


def _step(model: Any, capability: tuple[int, ...], tensors: Any, name: str, inputs: Any, slot: Any) -> Any:
    caching.seek(inputs[name], slot)
    outputs, *changes = _forward(model, capability, tensors, "", inputs)
    caching.seek(inputs[name], None)
    return outputs, *changes


def _run(known: programs.Programs, model: Any, rest: tuple[Any, ...], may_trace: Callable[[], bool]) -> Any:
    """The model's outputs; or if no program gives them, the reason; or None if `may_trace` has said no."""
    state, missed = ModuleState(model), []
    arguments = state.tensors(), *rest
    while True:
        if (call := known.find(arguments, missed, trace=False)) is None and may_trace():
            call = known.find(arguments, missed, trace=True)
        if not isinstance(call, Call):
            return call and call.reason
        try:
            outputs, tensors, attributes = call.run(arguments, {})
            break
        except Miss as miss:
            missed.append(miss.program)
    for name, tensor in tensors.items():
        state.assign(name, tensor)
    for name, value in attributes.items():
        setattr(*state.owner_of(name), value)
    return outputs


def whole(model: Any, part: torch.nn.Module, inputs: dict[str, Any]) -> Any:
    """`part(**inputs)`. On the "jax" device that is one program, since each operator would be compiled there."""
    if not isinstance(next(model.parameters()), Tensor):
        return part(**inputs)
    name = next(name for name, module in model.named_modules() if module is part)
    outputs = _run(programs.of(_forward, model, ()), model, (name, inputs), lambda: True)
    if not isinstance(outputs, str):
        return _with_caches(outputs, inputs)
    with context.environment:
        return part(**{key: x.to("jax") if trees.is_tensor(x) else x for key, x in inputs.items()})


def _with_caches(outputs: Any, inputs: dict[str, Any]) -> Any:
    """A program has updated the caller's cache, and returns a copy of it."""
    for name in caching.NAMES:
        if isinstance(inputs.get(name), cache_utils.Cache) and name in outputs:
            outputs[name] = inputs[name]
    return outputs


class Steps:
    """Of one run of a loop. It ends with `release`, after which each cache is as transformers would leave it."""

    def __init__(
        self, model: Any, new_tokens: int, refuse: Callable[[str], None], warn: Callable[[str], None]
    ) -> None:
        self.model, self.new_tokens, self.refuse, self.warn = model, new_tokens, refuse, warn
        self.capability = capability = programs.capability_for(ModuleState(model).tensors())
        options = {}
        if capability:
            from flaxbridge.generation import fusion

            options["transform"] = functools.partial(fusion.fused, capability=capability)
        self.programs = programs.of(_step, model, capability, **options)
        self.rotaries = [x for x in model.modules() if "dynamic" in str(vars(x).get("rope_type"))]
        self.fixed: dict[int, tuple[Any, int, int | None]] = {}
        """By id, each cache that has a fixed size now, that size, and the length of the source before its padding."""
        self.started, self.compiles, self.traces = False, True, 0

    def __call__(self, inputs: dict[str, Any]) -> Any:
        name = next((name for name in (*caching.NAMES, "state") if inputs.get(name) is not None), None)
        tokens = inputs.get("decoder_input_ids" if self.model.config.is_encoder_decoder else "input_ids")
        is_step = self.started and tokens is not None and tokens.dim() > 1 and tokens.shape[1] == 1
        self.started = True
        if self.compiles and is_step and name and (outputs := self._step(name, inputs)) is not None:
            return outputs
        self.release()
        return whole(self.model, self.model, inputs)

    def release(self) -> None:
        while self.fixed:
            cache, _, source = self.fixed.popitem()[1]
            _release(cache, source)

    def _step(self, name: str, given: dict[str, Any]) -> Any:
        cache, inputs = given[name], dict(given)
        filled = caching.length(cache)
        if self.model.config.is_encoder_decoder:
            inputs |= sizes.padded_source(self.model, given)
        if filled is not None:
            key = "decoder_attention_mask" if self.model.config.is_encoder_decoder else "attention_mask"
            tokens = given[key.replace("attention_mask", "input_ids")]
            mask = tokens.new_ones(len(tokens), filled + 1) if given.get(key) is None else given[key]
            capacity = self._fix(cache, filled, given, inputs)
            if trees.is_tensor(mask) and mask.dim() == 2:
                inputs[key] = caching.pad(mask, 1, capacity)
        self._scale_rotaries(given)
        slot, verdict = (
            torch.tensor(filled or 0),
            functools.cache(lambda: self._try(name, given, inputs, filled)),
        )
        # When a window is full for the first time, its keys get out of order.
        if any(x <= (filled or 0) and self.programs.verdicts.get(x) is None for x in caching.windows(cache)):
            if not verdict():
                return None
            self.programs.verdicts |= {x: True for x in caching.windows(cache) if x <= (filled or 0)}
        traces = self.traces
        caching.seek(cache, None)
        try:
            outputs = _run(self.programs, self.model, (name, inputs, slot), verdict)
        finally:
            caching.seek(cache, filled)
        if outputs is None or isinstance(outputs, str):
            self.traces = max(self.traces, traces + 1)
        else:
            caching.seek(cache, (filled or 0) + 1)
            self.traces *= self.traces > traces
        if self.compiles and self.traces >= _MOST_TRACES_IN_A_ROW:
            self.compiles = False
            self.warn(outputs if isinstance(outputs, str) else "each token has other shapes or settings")
        return None if outputs is None or isinstance(outputs, str) else _with_caches(outputs, given)

    def _fix(self, cache: Any, filled: int, given: dict[str, Any], padded: dict[str, Any]) -> int:
        if filled >= self.fixed.get(id(cache), (None, filled + 1))[1]:
            self.release()
        if id(cache) not in self.fixed:
            wanted = max(filled + min(self.new_tokens, max(filled, _FIRST_ROOM)), _LEAST_ROOM)
            capacity, source = sizes.bucket(self.model.config, filled + 1, wanted), None
            caching.fix(cache, capacity, filled)
            if self.model.config.is_encoder_decoder:
                source, size = (x["encoder_outputs"][0].shape[1] for x in (given, padded))
                _resize_source(cache, size)
            self.fixed[id(cache)] = cache, capacity, source
        return self.fixed[id(cache)][1]

    def _scale_rotaries(self, inputs: dict[str, Any]) -> None:
        """Such a module computes new frequencies for each longer text. Once it has, the step finds nothing to do."""
        if (positions := inputs.get("position_ids")) is not None:
            for module in self.rotaries:
                like = next(module.buffers())
                for kind in module.rope_type if isinstance(module.rope_type, dict) else [None]:
                    module.forward(like, positions.to(like.device), *filter(None, [kind]))

    def _try(self, name: str, given: dict[str, Any], padded: dict[str, Any], filled: int | None) -> bool:
        """Whether this very step gives the same logits with the fixed cache as without."""
        self.traces += 1
        if filled is None:
            return True
        with trial.in_float32(self.model) as model:
            inputs = trial.plain_copy(given, model.device)
            caching.seek(inputs[name], filled)
            _release(inputs[name], self.fixed[id(given[name])][2])
            right = trial.twin(model)(**inputs).logits
            inputs = trial.plain_copy(padded, model.device)
            caching.seek(inputs[name], torch.tensor(filled, device=model.device))
            try:
                fault = None if trial.agree(model(**inputs).logits, right) else "its logits differ"
            except (RuntimeError, ValueError, TypeError, IndexError) as error:
                fault = f"it raises {error!r}"
        if fault:
            self.compiles = False
            self.refuse(
                f"{type(self.model).__name__}: with a cache of fixed size, {fault}. That happens when a model reads "
                "the cache's size or its unfilled part, or when a mask leaves a row nothing to attend to"
            )
        return self.compiles


def _resize_source(cache: Any, size: int) -> None:
    for layer in caching.cross_layers(cache):
        layer.keys, layer.values = (caching.pad(x, 2, size) for x in (layer.keys, layer.values))


def _release(cache: Any, source: int | None) -> None:
    caching.release(cache)
    if source is not None:
        _resize_source(cache, source)
