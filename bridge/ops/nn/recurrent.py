"""RNN, GRU and LSTM layers as scans, on padded and on packed sequences."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from flaxbridge.base.compat import jax_core
from flaxbridge.kernels.primitives import varying_like
from flaxbridge.ops import sizes
from flaxbridge.ops.promotion import widen
from flaxbridge.ops.table import aten, composite

State = tuple[Array, ...]
# On a GPU the host starts each turn of a loop, so a turn takes this many steps, as one CUDA graph.
_UNROLLED = 16


class _Weights(NamedTuple):
    """One direction of one layer."""

    input: Array
    hidden: Array
    input_bias: Array | None
    hidden_bias: Array | None
    projection: Array | None


# A cell takes the gates' shares from the input and from the hidden state, and the state.
Cell = Callable[[Array, Array, State], State]


def _tanh_cell(from_input: Array, from_hidden: Array, state: State) -> State:
    return (jnp.tanh(from_input + from_hidden),)


def _relu_cell(from_input: Array, from_hidden: Array, state: State) -> State:
    return (jax.nn.relu(from_input + from_hidden),)


def _gru_cell(from_input: Array, from_hidden: Array, state: State) -> State:
    inputs, hiddens = jnp.split(from_input, 4, -1), jnp.split(from_hidden, 3, -1)
    reset, update = (jax.nn.sigmoid(inputs[i] + hiddens[i]) for i in range(2))
    candidate = jnp.tanh(inputs[3] + reset * (inputs[2] + hiddens[2]))
    return (candidate + update * (state[0] - candidate),)


def _as_input(cell: Cell, term: Array, *, is_hidden: bool) -> Array:
    """A GRU's candidate keeps its two shares apart, so its input has a fourth part: the candidate's own share."""
    if cell is not _gru_cell:
        return term
    reset, update, candidate = jnp.split(term, 3, -1)
    last = [candidate, jnp.zeros_like(candidate)]
    return jnp.concatenate([reset, update, *(last if is_hidden else last[::-1])], -1)


def _lstm_cell(from_input: Array, from_hidden: Array, state: State) -> State:
    admit, keep, candidate, emit = jnp.split(from_input + from_hidden, 4, -1)
    memory = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
    return jax.nn.sigmoid(emit) * jnp.tanh(memory), memory


def _linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    y = widen(x.astype(weight.dtype) @ weight.T)
    return y if bias is None else y + widen(bias)


def _scan(cell: Cell, x: Array, state: State, weights: _Weights, running: Any, reverse: bool) -> Any:
    from_input = _as_input(cell, _linear(x, weights.input, weights.input_bias), is_hidden=False)
    if weights.hidden_bias is not None:
        from_input += _as_input(cell, widen(weights.hidden_bias), is_hidden=True)
    # Inside `shard_map`, the loop's state must vary over the devices as what is added to it does.
    state, from_input = varying_like((tuple(map(widen, state)), from_input), (x, state, weights))
    options = cell, reverse, jax.default_matmul_precision.value
    return _recur(options, weights.hidden, running, from_input, state, weights.projection)


def _loop(options: Any, weight: Array, running: Any, from_input: Array, state: State, projection: Any) -> Any:
    cell, reverse, precision = options

    # Only the gates' two shares and the state are saved for the gradient.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def gated(from_input: Array, from_hidden: Array, old: State) -> State:
        return cell(from_input, widen(from_hidden), old)

    def step(old: State, inputs: tuple[Array, Any]) -> tuple[State, Array]:
        from_input, active = inputs
        new = gated(from_input, old[0].astype(weight.dtype) @ weight.T, old)
        if projection is not None:
            new = (_linear(new[0], projection), *new[1:])
        if active is not None:
            new = tuple(jnp.where(active[:, None], a, b) for a, b in zip(new, old, strict=True))
        return new, new[0].astype(weight.dtype)

    unrolls = jax_core.default_platform() == "gpu" and not sizes.symbolic(from_input.shape[0])
    with jax.default_matmul_precision(precision):
        return lax.scan(
            step, state, (from_input, running), reverse=reverse, unroll=_UNROLLED if unrolls else 1
        )


_recur = jax.custom_jvp(_loop, nondiff_argnums=(0,))


@_recur.defjvp
def _recur_jvp(options: Any, primals: Any, tangents: Any) -> Any:
    """The weight's tangent enters as an input. Its gradient is then one matmul after the loop, not one a step."""
    (cell, reverse, precision), (weight, running, *others) = options, primals
    (final, y), push = jax.linearize(functools.partial(_loop, options, weight, running), *others)
    first = others[1][0][None].astype(y.dtype)
    before = jnp.concatenate([y[1:], first] if reverse else [first, y[:-1]])
    moved = _as_input(cell, widen(jnp.matmul(before, tangents[0].T, precision=precision)), is_hidden=True)
    return (final, y), push(tangents[2] + moved, *tangents[3:])


def _group(parameters: Sequence[Array], count: int, has_biases: bool) -> list[_Weights]:
    size, plain = len(parameters) // count, 4 if has_biases else 2
    if len(parameters) % count or size not in (plain, plain + 1):
        raise RuntimeError(f"got an incorrect number of RNN parameters: {len(parameters)} for {count} cells")
    groups = (parameters[i : i + size] for i in range(0, len(parameters), size))
    return [
        _Weights(
            g[0],
            g[1],
            g[2] if has_biases else None,
            g[3] if has_biases else None,
            g[-1] if size > plain else None,
        )
        for g in groups
    ]


def _check(x: Array, state: State, parameters: Sequence[Array], cells: int) -> None:
    if x.ndim != 3 or x.shape[0] == 0:
        raise RuntimeError(f"Expected a batch of sequences with length larger than 0 in RNN, got {x.shape}")
    if x.shape[2] != parameters[0].shape[1]:
        raise RuntimeError(f"Expected input of size {parameters[0].shape[1]} in RNN, got {x.shape[2]}")
    for part in state:
        if part.shape[:-1] != (cells, x.shape[1]):
            raise RuntimeError(f"Expected hidden size ({cells}, {x.shape[1]}, ...), got {list(part.shape)}")
    for other in (*state, *parameters):
        if other.dtype != x.dtype:
            raise RuntimeError(
                f"RNN input, state and weights must have one dtype: {x.dtype} and {other.dtype}"
            )


def _layers(cell: Cell, x: Array, hx: Any, options: Sequence[Any], running: Any, key: Any) -> State:
    """Runs all layers over `x` of shape `(time, batch, features)`, where `running` `(time, batch)` is set."""
    parameters, has_biases, layers, dropout, training, bidirectional = options
    state, directions = tuple(hx) if cell is _lstm_cell else (hx,), 2 if bidirectional else 1
    _check(x, state, parameters, layers * directions)
    weights = _group(parameters, layers * directions, has_biases)
    dropout_key = key() if training and dropout > 0 and layers > 1 else None
    finals = []
    for layer in range(layers):
        if layer and dropout_key is not None:
            kept = jax.random.bernoulli(jax.random.fold_in(dropout_key, layer), 1 - dropout, x.shape)
            x = (widen(x) * kept * (1 / (1 - dropout) if dropout < 1 else 0)).astype(x.dtype)
        outputs = []
        for i in range(layer * directions, (layer + 1) * directions):
            final, y = _scan(cell, x, tuple(s[i] for s in state), weights[i], running, i % directions == 1)
            finals.append(final)
            outputs.append(y)
        x = jnp.concatenate(outputs, -1)
    return x, *(jnp.stack(parts).astype(x.dtype) for parts in zip(*finals, strict=True))


def _register(packet: Any, cell: Cell) -> None:
    @composite(packet.input, precision="matmul")
    def padded(x: Array, hx: Any, *options: Any, key: Any) -> State:
        axis = 1 if options[-1] else 0
        y, *state = _layers(cell, x.swapaxes(0, axis), hx, options[:-1], None, key)
        return y.swapaxes(0, axis), *state

    @composite(packet.data, precision="matmul")
    def packed(data: Array, batch_sizes: Any, hx: Any, *options: Any, key: Any) -> State:
        counts = jnp.asarray(batch_sizes)
        batch = (hx[0] if cell is _lstm_cell else hx).shape[1]
        running = jnp.arange(batch) < counts[:, None]
        rows = (counts.cumsum() - counts)[:, None] + jnp.arange(batch)
        x = jnp.where(running[..., None], data.at[rows].get(mode="clip"), 0)
        y, *state = _layers(cell, x, hx, options, running, key)
        return y[jnp.nonzero(running, size=data.shape[0])], *state


_register(aten.rnn_tanh, _tanh_cell)
_register(aten.rnn_relu, _relu_cell)
_register(aten.gru, _gru_cell)
_register(aten.lstm, _lstm_cell)
