"""Hugging Face's logits processors as JAX functions of fixed shapes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

_BITS_ON_GPU = 4


class History(NamedTuple):
    tokens: Array
    """(batch, capacity). Only the first `length` of each row count."""
    length: Array


class Rule(NamedTuple):
    """`fn(scores, history, *options)`. Options that are arrays may change without a new program."""

    fn: Callable[..., Array]
    options: tuple[Any, ...]


def _among(tokens: Array, scores: Array, where: Any = True) -> Array:
    """For each row and each word of the vocabulary, whether it is one of the selected `tokens`."""
    batch, vocabulary = scores.shape
    selected = jnp.where(where & (tokens >= 0), tokens, vocabulary)
    return jnp.zeros(scores.shape, bool).at[jnp.arange(batch)[:, None], selected].set(True, mode="drop")


def _last(history: History, count: int) -> Array:
    """The latest tokens, with -1 before the first."""
    positions = history.length - count + jnp.arange(count)
    return jnp.where(positions >= 0, history.tokens[:, positions], -1)


def _ban(scores: Array, history: History, tokens: Array, first: Array, end: Array) -> Array:
    banned = (jnp.arange(scores.shape[1])[:, None] == tokens).any(1)
    return jnp.where(banned & (first <= history.length) & (history.length < end), -jnp.inf, scores)


def _force(scores: Array, history: History, tokens: Array, length: Array) -> Array:
    forced = jnp.where(_among(tokens[None], scores), 0, -jnp.inf)
    return jnp.where(history.length == length, forced, scores)


def _penalise_repeats(scores: Array, history: History, penalty: Array, skipped: Array) -> Array:
    positions = jnp.arange(history.tokens.shape[1])
    seen = _among(history.tokens, scores, (skipped[:, None] <= positions) & (positions < history.length))
    return jnp.where(seen, jnp.where(scores < 0, scores * penalty, scores / penalty), scores)


def _ban_repeated_ngrams(scores: Array, history: History, size: int) -> Array:
    ends = jnp.arange(history.tokens.shape[1])
    before = history.tokens[:, ends[:, None] + jnp.arange(1 - size, 0)]
    repeats = (before == _last(history, size - 1)[:, None]).all(2)
    banned = _among(history.tokens, scores, repeats & (ends >= size - 1) & (ends < history.length))
    return jnp.where(banned, -jnp.inf, scores)


def _bias_sequences(scores: Array, history: History, sequences: Array, biases: Array, starts: Array) -> Array:
    """Each row of `sequences` is padded on the left with -1, and counts once the text has `starts` tokens."""
    prefixes, latest = sequences[:, :-1], _last(history, sequences.shape[1] - 1)
    matches = ((prefixes == latest[:, None]) | (prefixes < 0)).all(2) & (history.length >= starts)
    return scores.at[:, sequences[:, -1]].add(jnp.where(matches, biases, 0), mode="drop")


def _temper(scores: Array, history: History, temperature: Array) -> Array:
    return scores / temperature


def _quantile(scores: Array, weights: Array, limit: Any, bits: int) -> Array:
    """The score at which the weights, summed from the lowest score up, pass `limit`; or else the highest one.

    It is found by `bits` bits at a time, in far less time than a sort takes.
    """
    raw = jax.lax.bitcast_convert_type(jnp.where(scores == 0, 0, scores), jnp.uint32)
    keys = jnp.where(scores < 0, ~raw, raw | np.uint32(2**31))

    def narrow(found: Array, shift: Any) -> tuple[Array, None]:
        tried = found + (jnp.arange(1, 2**bits, dtype=jnp.uint32) << shift)
        below = jnp.where(keys[:, None] < tried[:, :, None], weights[:, None], 0).sum(2)
        return jnp.where(below <= limit, tried, found).max(1, keepdims=True), None

    shifts = np.arange(0, 32, bits, dtype=np.uint32)[::-1]
    found, _ = jax.lax.scan(narrow, jnp.zeros_like(keys[:, :1]), shifts, unroll=bits > 1)
    return jnp.where(keys <= found, scores, -jnp.inf).max(1, keepdims=True)


def _top_k(scores: Array, history: History, k: int) -> Array:
    size = scores.shape[1]
    lowest = jax.lax.platform_dependent(
        cuda=lambda: _quantile(scores, jnp.ones(scores.shape, jnp.int32), size - k, _BITS_ON_GPU),
        default=lambda: jax.lax.top_k(scores, min(k, size))[0].min(1, keepdims=True),
    )
    return jnp.where(scores < lowest, -jnp.inf, scores)


def _top_p(scores: Array, history: History, tail: Array) -> Array:
    shares = jax.nn.softmax(scores)
    search = functools.partial(_quantile, scores, shares, tail)
    lowest = jax.lax.platform_dependent(cpu=lambda: search(1), default=lambda: search(_BITS_ON_GPU))
    # In half precision many tokens have that very score, and the first of them may still be in the tail.
    place = (scores == lowest).cumsum(1)
    passed = jnp.where(scores < lowest, shares, 0).sum(1, keepdims=True) + place * shares
    unlikely = (scores < lowest) | ((scores == lowest) & (passed <= tail) & (place < place[:, -1:]))
    return jnp.where(unlikely, -jnp.inf, scores)


def _min_p(scores: Array, history: History, share: Array) -> Array:
    return jnp.where(jnp.exp(scores - scores.max(1, keepdims=True)) < share, -jnp.inf, scores)


def _normalise(scores: Array, history: History) -> Array:
    return jax.nn.log_softmax(scores)


def integers(value: Any) -> np.ndarray:
    """A number, a list or a tensor on any device, as an array on the host."""
    return np.array(value.tolist() if hasattr(value, "tolist") else value, np.int32)


def _banning(tokens: Any, first: int = 0, end: int = 2**31 - 1) -> Rule:
    return Rule(_ban, (integers(tokens).ravel(), integers(first), integers(min(end, 2**31 - 1))))


@functools.cache
def _matches_the_whole_text() -> bool:
    """Releases of transformers disagree on whether a sequence counts when its prefix is the whole text."""
    from transformers import SequenceBiasLogitsProcessor

    bias: Any = SequenceBiasLogitsProcessor([[[1, 1], 1.0]])
    return bool(bias(torch.ones(1, 1, dtype=torch.long), torch.zeros(1, 2)).any())


def _biasing(biases: dict[tuple[int, ...], float]) -> Rule:
    longest = max(map(len, biases), default=1)
    sequences = integers([(-1,) * (longest - len(tokens)) + tokens for tokens in biases]).reshape(-1, longest)
    starts = integers([len(tokens) - _matches_the_whole_text() for tokens in biases])
    return Rule(_bias_sequences, (sequences, np.array(list(biases.values()), np.float32), starts))


def translate(processor: Any, rows: np.ndarray) -> Rule | None:
    """The rule for a processor, if it has one. `rows` gives the caller's row for each one of the padded batch."""
    p, kind = processor, type(processor)
    name = kind.__name__ if kind.__module__.startswith("transformers.") else None
    match name:
        case "MinLengthLogitsProcessor":
            return _banning(p.eos_token_id, end=p.min_length)
        case "MinNewTokensLengthLogitsProcessor":
            return _banning(p.eos_token_id, end=p.prompt_length_to_skip + p.min_new_tokens)
        case "SuppressTokensLogitsProcessor":
            return _banning(p.suppress_tokens)
        case "SuppressTokensAtBeginLogitsProcessor":
            return _banning(p.begin_suppress_tokens, p.begin_index, p.begin_index + 1)
        case "ForcedBOSTokenLogitsProcessor":
            return Rule(_force, (integers(p.bos_token_id).ravel(), integers(1)))
        case "ForcedEOSTokenLogitsProcessor":
            return Rule(_force, (integers(p.eos_token_id).ravel(), integers(p.max_length - 1)))
        case "RepetitionPenaltyLogitsProcessor":
            skipped = integers(0 if p.prompt_ignore_length is None else p.prompt_ignore_length)
            per_row = np.broadcast_to(skipped, rows.max() + 1)[rows]
            return Rule(_penalise_repeats, (np.float32(p.penalty), per_row))
        case "NoRepeatNGramLogitsProcessor":
            return Rule(_ban_repeated_ngrams, (p.ngram_size,))
        case "SequenceBiasLogitsProcessor" | "NoBadWordsLogitsProcessor":
            return _biasing(p.sequence_bias)
        case "TemperatureLogitsWarper":
            return Rule(_temper, (np.float32(p.temperature),))
        case "TopKLogitsWarper" if p.filter_value == -np.inf:
            return Rule(_top_k, (p.top_k,))
        case "TopPLogitsWarper" if (p.filter_value, p.min_tokens_to_keep) == (-np.inf, 1):
            return Rule(_top_p, (np.float32(1 - p.top_p),))
        case "MinPLogitsWarper" if (p.filter_value, p.min_tokens_to_keep) == (-np.inf, 1):
            return Rule(_min_p, (np.float32(p.min_p),))
        case "LogitNormalization":
            return Rule(_normalise, ())
    return None


def apply(rules: Sequence[Rule], scores: Array, history: History) -> Array:
    for rule in rules:
        scores = rule.fn(scores, history, *rule.options)
    return scores
