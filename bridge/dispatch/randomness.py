"""Where random keys come from: torch's generators eagerly, and an explicit key inside a trace."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch

from flaxbridge.base import dtypes, eager, errors
from flaxbridge.base.compat import jax_core, torch_modes, torch_tensor
from flaxbridge.tensor.context import context

_BLOCK = 64


@dataclasses.dataclass
class KeyStream:
    key: jax.Array
    trace: Any
    """The program that the key is an input of. In any other, the key would be a frozen constant."""
    positions: dict[bytes, int] = dataclasses.field(default_factory=dict)
    blocks: dict[Any, dict[int, jax.Array]] = dataclasses.field(default_factory=dict)
    """For each trace that has drawn, the keys of `_BLOCK` positions at a time."""

    def current(self) -> jax.Array:
        """The key itself until the first draw, and then one that no draw has used or will use."""
        return (
            jax.random.fold_in(self.key, np.uint32(2**31 + len(self.positions)))
            if self.positions
            else self.key
        )


class GeneratorKeys:
    """Torch's CPU generator as a JAX key, which is too small to hold the generator's state itself."""

    def __init__(self) -> None:
        self._states: dict[int, torch.Tensor] = {}
        """The state at which each key was read, by the key's id and for as long as it lives."""
        self._assigned: dict[bytes, jax.Array] = {}
        """The latest key that seeded the generator, under the seed that comes first after it."""

    def read(self) -> jax.Array:
        if (key := self._assigned.get((seed := peek_seed()).tobytes())) is None:
            key = key_from_seed(seed)
            self._states[id(key)] = torch.get_rng_state()
            weakref.finalize(key, self._states.pop, id(key))
        return key

    def assign(self, key: jax.Array) -> None:
        if jax_core.staging_trace() is not None:
            raise errors.StateError(
                f"env.prng_key is assigned under jax.jit{errors.users_line()}\n"
                "That would happen only once, while tracing. Use `with env.override_property(prng=key):`."
            )
        if id(key) in self._states:
            torch.set_rng_state(self._states[id(key)])
            return
        # The generator reads only 32 bits of its seed.
        torch.default_generator.manual_seed(zlib.crc32(np.asarray(jax.random.key_data(key)).tobytes()))
        self._assigned = {peek_seed().tobytes(): key}


def draw_seed(generator: torch.Generator | None = None) -> np.ndarray:
    """The two words of a new key, drawn from a torch generator."""
    with torch_modes.plain_torch():
        device = "cpu" if generator is None else generator.device
        return torch.randint(2**32, (2,), generator=generator, device=device).cpu().numpy().astype(np.uint32)


def peek_seed(device: torch.device | None = None) -> np.ndarray:
    """The next seed of the device's generator. That does not move, since another thread may be using it."""
    return draw_seed(generator_for(device).clone_state())


def key_from_seed(seed: Any) -> jax.Array:
    return seed if dtypes.is_key(seed) else jax.random.wrap_key_data(seed, impl="threefry2x32")


def as_key(key: Any) -> jax.Array:
    """A typed key from a typed key or from `jax.random.PRNGKey`'s raw words."""
    if isinstance(key, jax.Array | np.ndarray):
        if key.dtype == np.uint32 and key.ndim == 1:
            return jax.random.wrap_key_data(jax.numpy.asarray(key))
        if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0:
            return key  # type: ignore[return-value]
    raise TypeError(f"Expected one JAX random key, such as jax.random.key(0), but got {key!r}.")


def can_draw() -> bool:
    return jax_core.staging_trace() is (None if context.keys is None else context.keys.trace)


def next_seed(device: torch.device | None) -> Any:
    """What a compiled call draws from: a key, or for plain tensors its words, from their device's generator.

    As a tensor they need no wait for the GPU, and follow `vmap`'s `randomness=` as torch's own dropout does.
    """
    if device is None or context.keys is not None:
        return next_key()
    return torch.randint(2**32, (2,), device=device).to(torch.uint32)


def seed_like(device: torch.device | None) -> Any:
    """Of the kind that `next_seed` gives."""
    if context.keys is not None:
        return context.keys.key
    words = np.zeros(2, np.uint32)
    return key_from_seed(words) if device is None else torch.from_numpy(words).to(device)


def generator_for(device: torch.device | None) -> torch.Generator:
    """The one that `next_seed` advances."""
    on_cuda = device is not None and device.type == "cuda" and context.keys is None
    return torch.cuda.default_generators[device.index] if on_cuda else torch.default_generator  # type: ignore[union-attr]


def upcoming_seed(device: torch.device | None) -> Any:
    """What `next_seed` would give."""
    seed = peek_seed(device)
    return seed if context.keys is None else _named(context.keys, seed)


def next_key(generator: torch.Generator | None = None) -> jax.Array:
    if generator is not None and not torch_tensor.is_default_generator(generator):
        if jax_core.staging_trace() is not None:
            error = errors.StateError(
                f"A torch.Generator is used{errors.users_line()}\n"
                "A compiled program can't advance it, so every call would draw the same numbers. "
                "Leave out generator=, or draw outside the compiled function."
            )
            raise eager.would_run(error, "draws from a torch.Generator")
        return key_from_seed(draw_seed(generator))
    if not can_draw():
        raise errors.StateError(
            f"Random numbers are drawn{errors.users_line()}\n"
            "This runs under jax.jit (or scan, or remat) with no key of its own, so every call would draw "
            "the same numbers. Make the key an argument of the jitted function and hand it on:\n\n"
            "    out, buffers = jm.jax_call(params, buffers, x, rng=key)\n"
            "    with env.override_property(prng=key): ...\n\n"
            "For inference without dropout, call module.eval()."
        )
    context.uses_of_keys += 1
    return _take_key()


def spare_key() -> jax.Array | None:
    """For an inner trace, whose code may not draw at all."""
    return _take_key() if can_draw() else None


def _take_key() -> jax.Array:
    seed, context.draws = draw_seed(), context.draws + 1
    return key_from_seed(seed) if context.keys is None else _named(context.keys, seed)


def _named(stream: KeyStream, seed: np.ndarray) -> jax.Array:
    # The seed only names the draw: code that rewinds torch's generator to replay its dropout, as
    # torch.utils.checkpoint does, gets the same key again.
    position = stream.positions.setdefault(seed.tobytes(), len(stream.positions))
    if (trace := jax_core.staging_trace()) is None:
        return jax.random.fold_in(stream.key, position)
    # Each `fold_in` is hundreds of operations for XLA to compile, so one serves many draws.
    blocks, (block, place) = stream.blocks.setdefault(trace, {}), divmod(position, _BLOCK)
    if block not in blocks:
        numbers = jax.numpy.arange(_BLOCK, dtype=np.uint32) + np.uint32(block * _BLOCK)
        blocks[block] = jax.vmap(jax.random.fold_in, (None, 0))(stream.key, numbers)
    return blocks[block][place]


@contextlib.contextmanager
def _using(stream: KeyStream | None) -> Iterator[None]:
    outer, context.keys = context.keys, stream
    try:
        yield
    finally:
        context.keys = outer


def keyed(key: Any) -> contextlib.AbstractContextManager[None]:
    """Draws inside the block come from `key`."""
    return _using(KeyStream(as_key(key), jax_core.staging_trace()))


def continued() -> contextlib.AbstractContextManager[None]:
    """Lets an inner trace that runs exactly once go on with the outer trace's keys."""
    return _using(context.keys and dataclasses.replace(context.keys, trace=jax_core.staging_trace()))


@contextlib.contextmanager
def rewound(state: torch.Tensor | None = None, *, if_drawn: bool = False) -> Iterator[None]:
    """Runs the block from `state` of torch's generator, if given, and leaves the generator as it was.

    With `if_drawn`, only if the block took a key, since another thread may be using the generator too.
    """
    before, draws = torch.get_rng_state(), context.draws
    if state is not None:
        torch.set_rng_state(state)
    try:
        yield
    finally:
        if not if_drawn or context.draws != draws:
            torch.set_rng_state(before)
