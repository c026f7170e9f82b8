"""One model against plain torch: its outputs and the gradient of every parameter."""

import copy

import jax
import torch

import flaxbridge as fb
from flaxbridge.interop import call_torch
from tests.compare import gradients_of, plain, relative_error, weighted_sum

OUTPUTS = ("loss", "logits", "pred_boxes", "logits_per_text")
OUTPUT_BOUND, GRADIENT_BOUND = 1e-4, 1e-3


def outputs_of(result):
    return {name: result[name] for name in OUTPUTS if name in result}


def objective(outputs):
    return outputs["loss"] if "loss" in outputs else sum(weighted_sum(x) for x in outputs.values())


def by_backward(model, inputs):
    outputs = outputs_of(model(**inputs))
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


def errors(case, way):
    """The largest relative error of an output, and of a gradient.

    A gradient's error is its L2 error over its norm, or over a thousandth of the largest norm if that is more.
    """
    torch.manual_seed(0)
    model, inputs = case.build().eval(), case.inputs()
    with torch.backends.cudnn.flags(allow_tf32=False):
        outputs, grads = WAYS[way](model, inputs)
    expected_outputs, expected = by_backward(model, inputs)
    assert outputs.keys() == expected_outputs.keys() and grads.keys() >= expected.keys()
    floor = max(g.norm() for g in expected.values()) / 1000
    gradient_errors = [
        (plain(g) - (wanted := expected.get(name, torch.zeros(())))).norm() / max(wanted.norm(), floor)
        for name, g in grads.items()
    ]
    output_errors = [relative_error(outputs[name], wanted) for name, wanted in expected_outputs.items()]
    # Torch's max, unlike Python's, keeps a NaN.
    return torch.tensor(output_errors).max().item(), torch.stack(gradient_errors).max().item()
