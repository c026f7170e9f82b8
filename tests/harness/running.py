"""How the bridge runs a trial under each check."""

import contextlib
import functools

import jax
import numpy as np
import torch

import flaxbridge as fb
from tests.harness.comparison import as_tensor, require_bridge_tensors, to_host
from tests.routes import arrays_of, on_jax

# Compiling a program has a fixed cost, so this many trials share one.
TRIALS_A_PROGRAM = 16


@contextlib.contextmanager
def numeric_mode(mode):
    with contextlib.ExitStack() as stack:
        for name, default in (("jax_enable_x64", False), ("jax_default_matmul_precision", None)):
            stack.callback(jax.config.update, name, getattr(jax.config, name))
            jax.config.update(name, default)
        if mode == "accuracy":
            fb.enable_accuracy_mode()
        yield


def _eagerly(trial):
    with fb.default_env():
        return to_host(trial.compute(on_jax(*trial.inputs()), "jax"))


def _compiled(trial):
    return trial.compute(trial.inputs(), "cpu", fb.interop.jax_jit)


def _one_by_one(run, trials):
    for trial in trials:
        try:
            result = run(trial)
        except Exception as error:  # noqa: BLE001
            result = error
        yield result


def _stage_values(trial, arrays):
    """The results with None in place of each that is no tensor, and all results with dtypes in place of tensors."""
    described = []

    def on_tensors(tensors):
        # A 32-bit array does not say that its tensor had 64 bits.
        tensors = [x.to(like.dtype) for x, like in zip(tensors, trial.call.tensors, strict=True)]
        results = trial.forward(tensors, "jax")
        require_bridge_tensors(results)
        described.extend(x.dtype if torch.is_tensor(x) else x for x in results)
        return [x if torch.is_tensor(x) else None for x in results]

    return fb.interop.jax_view(on_tensors)(arrays), described


def _stage_gradients(trial, arrays):
    tensors, described = trial.call.tensors, []
    arrays, weights = arrays[: len(tensors)], arrays[len(tensors) :]

    def loss(varied):
        results, described[:] = _stage_values(trial, [varied.get(i, x) for i, x in enumerate(arrays)])
        pairs = zip(trial.cotangents, weights, strict=True)
        return sum((results[place] * w.conj()).real.sum() for place, w in pairs), results

    varied = {i: arrays[i] for i, x in enumerate(tensors) if x.requires_grad}
    gradients, results = jax.grad(loss, has_aux=True)(varied)
    # Torch's complex gradients are the conjugates of JAX's.
    return (
        trial.joined(results, [gradients[i].conj() for i in varied]),
        trial.joined(described, [tensors[i].dtype for i in varied]),
    )


def _in_one_program(trials, jit):
    env = fb.default_env()
    notes = []

    def staged(trial, arrays, key):
        with env.override_property(prng=jax.random.wrap_key_data(key)):
            return (_stage_gradients if trial.is_gradient else _stage_values)(trial, arrays)

    def caught(*args):
        try:
            return staged(*args)
        except Exception as error:  # noqa: BLE001
            return [], error

    def program(inputs, key):
        outputs = []
        for trial, arrays in zip(trials, inputs, strict=True):
            # A `try` around the traced code would keep its asserts out of the program.
            results, note = (staged if len(trials) == 1 else caught)(trial, arrays, key)
            outputs.append(results)
            notes.append(note)
        return outputs

    try:
        inputs = [arrays_of(*trial.call.tensors, *trial.cotangents.values()) for trial in trials]
        outputs = jax.block_until_ready(jit(program)(inputs, np.array([0, 1], np.uint32)))
    except Exception as error:  # noqa: BLE001
        return [error] if len(trials) == 1 else [_in_one_program([trial], jit)[0] for trial in trials]
    return list(_one_by_one(lambda pair: _read_back(*pair), zip(outputs, notes, strict=True)))


def _read_back(arrays, described):
    if isinstance(described, Exception):
        raise described
    return [x if array is None else as_tensor(array, x) for array, x in zip(arrays, described, strict=True)]


def _in_jax(trials, jit=jax.jit):
    for start in range(0, len(trials), TRIALS_A_PROGRAM):
        yield from _in_one_program(trials[start : start + TRIALS_A_PROGRAM], jit)


# Each yields, for every trial in a list, its results on the CPU or an exception.
VALUES = {"eager": functools.partial(_one_by_one, _eagerly), "jit": _in_jax}
GRADIENTS = {
    "backward": functools.partial(_one_by_one, _eagerly),
    "jax_grad": _in_jax,
    "jax_grad_without_jit": functools.partial(_in_jax, jit=lambda program: program),
    "compiled_backward": functools.partial(_one_by_one, _compiled),
}
RUNNERS = VALUES | GRADIENTS
