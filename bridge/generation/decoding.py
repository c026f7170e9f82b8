"""The compiled program: the prompt's forward pass, and the whole loop over new tokens.

The prompt is padded on the right. The mask hides that padding, and each new token overwrites one slot of it,
so every token has the slot and the position that it has in `model.generate`.
"""

from __future__ import annotations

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
    source: dict[str, Any] | None
    """The encoder's `input_ids` and `attention_mask`."""
    use_cache: bool
    blank: tuple[str, ...]
    """The prefixes of the masks that leave a row nothing to attend to. Like `use_cache`, it asks for a trial."""


class Progress(NamedTuple):
    history: scores.History
    finished: Array
    failed: Array
    """Whether a row that is still running got scores from which no token can be chosen."""


def decode(model: Any, tensors: dict[str, torch.Tensor], job: Job) -> Progress:
    """Runs inside a compiled call, with `tensors` in place of the model's own."""
    with ModuleState(model).replaced(tensors) as changes:
        progress = _Decoder(
            model, trees.map_leaves(lambda x: checks.narrowed(array_of(x)), job, trees.is_tensor)
        ).run()
    changes.check_pure()
    return progress


class Forward:
    """The model's forward pass on padded tensors, traced or plain."""

    def __init__(self, model: Any, mask: torch.Tensor, source: dict[str, torch.Tensor] | None) -> None:
        self.model, self.mask, self.prefix = model, mask, "" if source is None else "decoder_"
        self.parameters = inspect.signature(model.forward).parameters
        self.fixed: dict[str, Any] = {"use_cache": True, "return_dict": True}
        if source is not None:
            self.fixed["encoder_outputs"] = model.get_encoder()(**source, return_dict=True)
            self.fixed["attention_mask"] = source["attention_mask"]

    @staticmethod
    def takes_positions(model: Any) -> bool:
        return (
            not model.config.is_encoder_decoder
            and "position_ids" in inspect.signature(model.forward).parameters
        )

    def __call__(self, cache: Any, tokens: Any, positions: Any, slot: Any, last: Any = None) -> torch.Tensor:
        """Writes `tokens` to the cache from `slot` on. Gives the logits of the one at `last`, or the only one."""
        written = torch.arange(self.mask.shape[1], device=self.mask.device) <= (
            slot if last is None else last
        )
        inputs = {f"{self.prefix}input_ids": tokens, f"{self.prefix}attention_mask": self.mask * written}
        inputs["cache" if "cache" in self.parameters else "past_key_values"] = cache
        if self.takes_positions(self.model):
            inputs["position_ids"] = positions
        if last is not None and "logits_to_keep" in self.parameters:
            inputs["logits_to_keep"], last = last[None], None
        caching.seek(cache, slot)
        logits = self.model(**inputs, **self.fixed).logits
        caching.seek(cache, None)
        return (logits if last is None else logits.index_select(1, last[None]))[:, 0].float()


class _Decoder:
    def __init__(self, model: Any, job: Job) -> None:
        self.model, self.job, self.key = model, job, randomness.next_key()
        self.forward = Forward(model, *jax.tree.map(calls.wrap_argument, (job.mask, job.source)))

    def run(self) -> Progress:
        job = self.job
        cache = caching.empty(self.model.config, job.mask.shape[1])
        logits = self._forward(cache, job.prompt, job.positions, jnp.int32(0), job.prompt_length - 1)
        tokens = jnp.zeros_like(job.mask).at[:, : job.prompt.shape[1]].set(job.prompt)
        start = Progress(scores.History(tokens, job.prompt_length), job.spare, jnp.bool_(False))
        last_position = job.positions[:, job.prompt_length - 1, None]
        tensors, structure = trees.flatten(cache, trees.is_tensor)

        causes: list[failures.Cause] = []

        def unfinished(state: tuple[Progress, Any, Array]) -> Array:
            history, finished, failed = state[0]
            return (history.length < job.max_length) & ~finished.all() & ~failed & (state[2][0] == 0)

        def step(state: tuple[Progress, Any, Array]) -> tuple[Progress, Any, Array]:
            progress, arrays, code = state
            tokens, length = progress.history
            with (
                checks.collecting() as ledger,
                calls.torch_scope(key=jax.random.fold_in(self.key, 2 * length + 1), grad=False),
            ):
                cache = trees.unflatten(structure, map(Tensor.wrap, arrays, (t.dtype for t in tensors)))
                latest = jax.lax.dynamic_slice_in_dim(tokens, length - 1, 1, axis=1)
                logits = self._forward(cache, latest, last_position + length - job.prompt_length, length - 1)
                written, new_structure = trees.flatten(cache, trees.is_tensor)
                if new_structure != structure:
                    raise NotImplementedError(
                        f"{type(self.model).__name__} keeps state in Python between tokens, which a compiled "
                        "loop can't carry. Use model.generate."
                    )
                if outcome := ledger.take():
                    code, causes[:] = outcome.code, outcome.causes
                return self._append(progress, logits), [array_of(tensor) for tensor in written], code

        first = (
            self._append(start, logits),
            [array_of(tensor) for tensor in tensors],
            jnp.asarray(failures.PASSED),
        )
        progress, _, code = jax.lax.while_loop(unfinished, step, first)
        checks.report(failures.Outcome(code, tuple(causes)) if causes else None)
        return progress

    def _forward(self, cache: Any, *inputs: Array) -> Array:
        return array_of(self.forward(cache, *map(calls.wrap_argument, inputs)))

    def _append(self, progress: Progress, logits: Array) -> Progress:
        job, (tokens, length), finished = self.job, progress.history, progress.finished
        adjusted = scores.apply(job.rules, logits, progress.history)
        invalid = jnp.isnan(logits).any(1)
        if job.sample:
            chosen = jax.random.categorical(jax.random.fold_in(self.key, 2 * length), adjusted)
            invalid |= ~jnp.isfinite(adjusted.max(1))
        else:
            chosen = adjusted.argmax(1)
        chosen = jnp.where(finished, job.pad_token, chosen).astype(tokens.dtype)[:, None]
        return Progress(
            scores.History(jax.lax.dynamic_update_slice_in_dim(tokens, chosen, length, axis=1), length + 1),
            finished | (chosen == job.end_tokens).any(1),
            (invalid & ~finished).any(),
        )
