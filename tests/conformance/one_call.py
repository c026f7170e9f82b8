"""The conformance checks for a single call that `op_db` does not have."""

import types

import torch

from tests.conformance import checks, samples
from tests.conformance.comparison import Tolerance


def assert_conforms(
    fn, *args, name="", only=("eager", "jit", "backward", "jax_grad"), mode="default", **kwargs
):
    """`fn(*args, **kwargs)` is torch's on the bridge, and so are the gradients of inputs that require one.

    A "cpu" among the arguments stands for the device. `name` is the `op_db` entry whose defining property
    applies.
    """
    entry = types.SimpleNamespace(name=name, op=fn, is_factory_function=False)
    sample = types.SimpleNamespace(
        input=args[0], args=args[1:], kwargs=kwargs, output_process_fn_grad=lambda x: x
    )
    call = samples.to_call(entry, 0, sample)
    differentiable = any(x.requires_grad for x in call.tensors)
    for check in only:
        is_gradient = check in ("backward", "jax_grad")
        if is_gradient and not differentiable:
            continue
        trial = (checks.gradients if is_gradient else checks.values)(entry, call)
        if isinstance(trial.expected, Exception):
            raise trial.expected
        with checks.numeric_mode(mode):
            outcome = checks.run_trials([trial], check, Tolerance(torch.float64), verbose=True)
        assert (outcome.samples, outcome.status) == (1, "passes"), f"{check}: {outcome.message}"
