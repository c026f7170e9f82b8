"""The program of a plain call: the prompt's forward pass, and the whole loop over new tokens.

The prompt is padded on the right. The mask hides that padding, and each new token overwrites one slot of it,
so every token has the slot and the position that it has in `model.generate`.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import Array

from flaxbridge.base import failures, trees
from flaxbridge.dispatch import calls, randomness
from flaxbridge.generation import cache as caching
from flaxbridge.generation import scores
from flaxbridge.generation.attention import Shortcuts
from flaxbridge.program.functionalize import ModuleState
from flaxbridge.tensor import checks
from flaxbridge.tensor.tensor import Tensor, array_of


class Job(NamedTuple):
    """One call, in padded shapes. The arrays are NumPy's on the host, and JAX's in the program."""

    prompt: Any
    """(batch, width)."""
    positions: Any
    """(batch, width)."""
    mask: Any
    """(batch, capacity), with ones from the prompt's end on."""
    prompt_length: Any
    max_length: Any
    spare: Any
    """(batch,), True of the rows that only pad the batch."""
    end_tokens: Any
    pad_token: Any
    rules: tuple[scores.Rule, ...]
    sample: bool
    use_cache: bool
    blank: tuple[str, ...]
    """The prefixes of the masks that leave a row nothing to attend to. Like `use_cache`, it asks for a trial."""


class Progress(NamedTuple):
    history: scores.History
    finished: Array
    failed: Array
    """Whether a row that is still running got scores from which no token can be chosen."""


class _State(NamedTuple):
    progress: Progress
    code: Array
    """Of the checks."""
    cache: list[Array]


def decode(
    model: Any, capability: tuple[int, ...], tensors: Any, job: Job, source: dict[str, Any]
) -> Progress:
    """Runs inside a compiled call, with `tensors` in place of the model's own."""
    with ModuleState(model).replaced(tensors) as changes:
        job = trees.map_leaves(lambda x: checks.narrowed(array_of(x)), job, trees.is_tensor)
        progress = _Decoder(model, capability, job, source).run()
    changes.check_pure()
    return progress


class Forward:
    """The model's forward pass on padded tensors, traced or plain. `source` has what a decoder gets of an encoder."""

    def __init__(self, model: Any, mask: torch.Tensor, source: dict[str, Any]) -> None:
        self.model, self.mask, self.source, self.prefix = model, mask, source, "decoder_" if source else ""
        self.parameters = inspect.signature(model.forward).parameters

    @staticmethod
    def takes_positions(model: Any) -> bool:
        return (
            not model.config.is_encoder_decoder
            and "position_ids" in inspect.signature(model.forward).parameters
        )

    def prompt(self, tokens: Any, positions: Any, last: Any) -> tuple[torch.Tensor, Any]:
        """The logits of the token at `last`, and a cache of fixed size."""
        cache, width = caching.empty(self.model.config), tokens.shape[1]
        windows = [(x, x.sliding_window) for x in caching.layers(cache) if hasattr(x, "sliding_window")]
        for layer, _ in windows:  # It would keep the padding, and drop the tokens before it.
            layer.sliding_window = width + 1
        keep = {"logits_to_keep": last[None]} if "logits_to_keep" in self.parameters else {}
        logits = self._logits(cache, tokens, positions, width, last, **keep)
        for layer, window in windows:
            layer.sliding_window = window
        caching.fix(cache, self.mask.shape[1], last + 1)
        caching.seek(cache, None)
        return (logits if keep else logits.index_select(1, last[None]))[:, 0].float(), cache

    def step(self, cache: Any, tokens: Any, positions: Any, slot: Any) -> torch.Tensor:
        caching.seek(cache, slot)
        logits = self._logits(cache, tokens, positions, self.mask.shape[1], slot)
        caching.seek(cache, None)
        return logits[:, 0].float()

    def _logits(self, cache: Any, tokens: Any, positions: Any, width: int, last: Any, **inputs: Any) -> Any:
        mask = self.mask[:, :width] * (torch.arange(width, device=self.mask.device) <= last)
        inputs |= {f"{self.prefix}input_ids": tokens, f"{self.prefix}attention_mask": mask}
        inputs["cache" if "cache" in self.parameters else "past_key_values"] = cache
        if self.takes_positions(self.model):
            inputs["position_ids"] = positions
        return self.model(**inputs, **self.source, use_cache=True, return_dict=True).logits


class _Decoder:
    def __init__(self, model: Any, capability: tuple[int, ...], job: Job, source: dict[str, Any]) -> None:
        self.model, self.capability, self.job, self.key = model, capability, job, randomness.next_key()
        self.forward = Forward(model, calls.wrap_argument(job.mask), source)
        self.causes: tuple[failures.Cause, ...] = ()

    def run(self) -> Progress:
        job = self.job
        with Shortcuts(self.capability):
            given = job.prompt, job.positions, job.prompt_length - 1
            logits, cache = self.forward.prompt(*map(calls.wrap_argument, given))
        tokens = jnp.zeros_like(job.mask).at[:, : job.prompt.shape[1]].set(job.prompt)
        start = Progress(scores.History(tokens, job.prompt_length), job.spare, jnp.bool_(False))
        tensors, structure = trees.flatten(cache, trees.is_tensor)
        forward: Any = functools.partial(
            self._forward, structure, job.positions[:, job.prompt_length - 1, None]
        )
        if self.capability and len(tokens) == 1:
            from flaxbridge.generation import fusion

            forward = fusion.fused(forward, self.capability)

        def step(state: _State) -> _State:
            logits, code, cache = forward(state.progress.history, state.cache)
            return _State(self._append(state.progress, logits), code, cache)

        first = (
            self._append(start, array_of(logits)),
            jnp.asarray(failures.PASSED),
            list(map(array_of, tensors)),
        )
        progress, code, _ = jax.lax.while_loop(self._is_running, step, _State(*first))
        checks.report(failures.Outcome(code, self.causes) if self.causes else None)
        return progress

    def _is_running(self, state: _State) -> Array:
        history, finished, failed = state.progress
        return (history.length < self.job.max_length) & ~finished.all() & ~failed & (state.code[0] == 0)

    def _forward(self, structure: Any, last: Array, history: scores.History, arrays: list[Array]) -> Any:
        """The logits, the code of the checks and the cache's new arrays. `last` is the prompt's last position."""
        tokens, length = history
        with (
            checks.collecting() as ledger,
            calls.torch_scope(key=jax.random.fold_in(self.key, 2 * length + 1), grad=False),
            Shortcuts(self.capability),
        ):
            cache = trees.unflatten(structure, map(Tensor.wrap, arrays))
            latest = jax.lax.dynamic_slice_in_dim(tokens, length - 1, 1, axis=1)
            given = latest, last + length - self.job.prompt_length, length - 1
            logits = self.forward.step(cache, *map(calls.wrap_argument, given))
            written, new_structure = trees.flatten(cache, trees.is_tensor)
            if new_structure != structure:
                raise NotImplementedError(
                    f"{type(self.model).__name__} keeps state in Python between tokens, which a compiled "
                    "loop can't carry. Use model.generate."
                )
            outcome = ledger.take() or failures.Outcome(jnp.asarray(failures.PASSED), ())
            self.causes = outcome.causes
            return array_of(logits), outcome.code, list(map(array_of, written))

    def _append(self, progress: Progress, logits: Array) -> Progress:
        job, (tokens, length), finished = self.job, progress.history, progress.finished
        if (mesh := jax.typeof(logits).sharding.mesh).explicit_axes:
            logits = jax.sharding.reshard(logits, jax.NamedSharding(mesh, jax.P()))
        adjusted = scores.apply(job.rules, logits, progress.history)
        invalid = jnp.isnan(logits).any(1)
        if job.sample:
            chosen = jax.random.categorical(jax.random.fold_in(self.key, 2 * length), adjusted)
            invalid |= ~jnp.isfinite(adjusted.max(1))
        else:
            chosen = adjusted.argmax(1)
        chosen = jnp.where(finished, job.pad_token, chosen).astype(tokens.dtype)[:, None]
        return Progress(
            scores.History(jnp.where(jnp.arange(tokens.shape[1]) == length, chosen, tokens), length + 1),
            finished | (chosen == job.end_tokens).any(1),
            (invalid & ~finished).any(),
        )
