"""One model against plain torch: its outputs, the gradient of every parameter, and its buffers."""

import copy
import re
import warnings
from collections.abc import Mapping
from unittest import mock

import jax
import torch
from torch.utils._pytree import tree_leaves

import flaxbridge as fb
from flaxbridge.interop import call_torch
from flaxbridge.program.compiled import PythonCall
from tests.compare import gradients_of, plain, weighted_sum
from tests.programs_run import programs_run

OUTPUTS = ("loss", "logits", "pred_boxes", "logits_per_text")
OUTPUT_BOUND, GRADIENT_BOUND = 1e-4, 1e-3
NOISE = re.compile("drop|jitter|mask_time_prob")
STEPS = 3


def outputs_of(result):
    named = {name: result[name] for name in OUTPUTS if name in result} if isinstance(result, Mapping) else {}
    return named or {str(i): x for i, x in enumerate(tree_leaves(result)) if x is not None}


def objective(outputs):
    floats = (x for x in outputs.values() if x.is_floating_point())
    return outputs["loss"] if "loss" in outputs else sum(map(weighted_sum, floats))


def by_backward(model, inputs):
    model.zero_grad()
    outputs = outputs_of(model(**copy.deepcopy(inputs)))
    objective(outputs).backward()
    return outputs, {name: g for name, g in gradients_of(model).items() if g is not None}


def eager(model, inputs):
    with fb.default_env() as env:
        return by_backward(copy.deepcopy(model).to("jax"), env.to_xla(inputs))


def jitted(model, inputs):
    jm = fb.JittableModule(model)

    def loss(params, buffers, inputs):
        outputs = outputs_of(jm.jax_call(params, buffers, **inputs)[0])
        return call_torch(objective, outputs), outputs

    grads, outputs = jax.jit(jax.grad(loss, has_aux=True))(*jm.jax_state(), fb.default_env().t2j_copy(inputs))
    return outputs, grads


WAYS = {"eager": eager, "jit": jitted}


def largest_error(actual, expected, floor=0.0):
    """Of the L2 errors, each over the expected norm or over `floor` if that is more. Torch's max keeps a NaN."""
    assert actual.keys() == expected.keys(), f"only one side has {actual.keys() ^ expected.keys()}"
    found = [0.0]
    for name in expected:
        got, wanted = plain(actual[name]).double(), plain(expected[name]).double()
        assert got.shape == wanted.shape, f"{name} has shape {got.shape}, not {wanted.shape}"
        found.append(0.0 if got.equal(wanted) else (got - wanted).norm() / max(wanted.norm(), floor))
    return torch.tensor(found).max().item()


def gradient_error(grads, expected):
    return largest_error(grads, expected, floor=max(g.norm() for g in expected.values()) / 1000)


def errors(case, way):
    """The largest relative error of an output, and of a gradient, in eval mode."""
    torch.manual_seed(0)
    model, inputs = case.build().eval(), case.inputs()
    with torch.backends.cudnn.flags(allow_tf32=False):
        outputs, grads = WAYS[way](model, inputs)
    expected_outputs, expected = by_backward(model, inputs)
    unused = {name: torch.zeros(g.shape) for name, g in grads.items()}
    return largest_error(outputs, expected_outputs), gradient_error(grads, unused | expected)


def without_noise(model):
    """Sets the rates of dropout, stochastic depth, layer drop, router jitter and SpecAugment to 0."""
    for module in model.modules():
        if re.search("Dropout|StochasticDepth", type(module).__name__):
            module.p = 0.0
        for owner in (module, getattr(module, "config", module)):
            for name, value in list(vars(owner).items()):
                if isinstance(value, float) and NOISE.search(name) and not isinstance(owner, Mapping):
                    setattr(owner, name, 0.0)
    return model


def with_no_zero_weights(model):
    """A weight that starts at zero hides the gradients of what comes before it, and makes a router's scores tie."""
    for weight in model.parameters():
        weight.data += (weight == 0) * torch.randn_like(weight) / 20
    return model


def _noting_python(calls):
    run = PythonCall.run
    return mock.patch.object(PythonCall, "run", lambda call, *args: (calls.append(call), run(call, *args))[1])


def compiled(case, *, training):
    """The largest errors of an output, a gradient and a buffer over some batches, and how the last one ran."""
    torch.manual_seed(0)
    model = without_noise(with_no_zero_weights(case.build())).train(training)
    twin = copy.deepcopy(model)
    fast, found, seen = fb.compile(twin), [], set()
    for _ in range(STEPS):
        inputs, in_python = case.inputs(), []
        with warnings.catch_warnings(), programs_run() as programs, _noting_python(in_python):
            warnings.filterwarnings("error", "A compiled function runs as Python")
            outputs, grads = by_backward(fast, inputs)
        expected_outputs, expected = by_backward(model, inputs)
        assert [x.dtype for x in outputs.values()] == [x.dtype for x in expected_outputs.values()]
        buffers = largest_error(dict(twin.named_buffers()), dict(model.named_buffers()), floor=1e-3)
        found.append([largest_error(outputs, expected_outputs), gradient_error(grads, expected), buffers])
        seen.update(programs)
    return torch.tensor(found).amax(0).tolist(), _how(programs, in_python, len(seen))


def _how(programs, in_python, compiled_so_far):
    """In words, and then the reasons."""
    places = [x.place for program in programs for x in program.assumptions]
    places += [place for call in in_python for place in call.breaks]
    reasons = [call.reason for call in in_python] + [f"{file}:{line}: {why}" for file, line, why in places]
    if in_python:
        words = "Python around compiled children" if programs else "Python"
    else:
        assert len(programs) == 1, f"{len(programs)} programs ran"
        words = "one program with breaks" if places else "one program"
        words += ", traced for each batch" * (compiled_so_far == STEPS)
    return words, list(dict.fromkeys(reasons))
