"""Pretrained Hugging Face models, unedited, against plain torch."""

import subprocess
import sys
from pathlib import Path

import jax
import pytest
import torch
import transformers

import flaxbridge as fb
from tests.compare import gradients_of, relative_error

pytestmark = pytest.mark.pretrained
EXAMPLES = Path(__file__).parent.parent / "examples"
TEXT = "The ferry leaves at dawn, and the keeper of the bridge counts the boats that pass beneath it. "


def jitted_step(model, **inputs):
    """The output and the gradients of the loss, from one program."""
    jm = fb.JittableModule(model)

    def loss(params, buffers, inputs):
        out, _ = jm.jax_call(params, buffers, **inputs)
        return out.loss, out

    grads, out = jax.jit(jax.grad(loss, has_aux=True))(*jm.jax_state(), fb.default_env().t2j_copy(inputs))
    return out, grads


def assert_each_within(bound, actual, expected):
    assert set(actual) == set(expected)
    errors = {name: relative_error(actual[name], tensor) for name, tensor in expected.items()}
    assert not {name: error for name, error in errors.items() if not error < bound}


@pytest.mark.parametrize("padded", [False, True])
def test_distilgpt2_logits_and_every_gradient(padded):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    ids = torch.tensor(
        transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(TEXT).input_ids[:20]
    ).view(2, 10)
    mask = torch.arange(10) < torch.tensor([[10], [7 if padded else 10]])
    inputs = {"input_ids": ids, "labels": ids.masked_fill(~mask, -100)} | (
        {"attention_mask": mask.long()} if padded else {}
    )
    out, grads = jitted_step(model, **inputs)
    expected = model(**inputs)
    # The loss of torch's float32 logits is taken in float64. In float32 its log-softmax drops small terms from
    # the sum over 50,257 tokens, which puts torch's own gradients up to 4e-4 from its float64 ones.
    logits, labels = expected.logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten()
    torch.nn.functional.cross_entropy(logits.double(), labels).backward()
    assert relative_error(out.loss, expected.loss) < 1e-4
    assert type(out) is type(expected) and type(out.past_key_values) is type(expected.past_key_values)
    assert relative_error(out.logits, expected.logits) < 1e-4
    assert_each_within(1e-4, grads, gradients_of(model))


@pytest.fixture
def resnet():
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").train()
    return model, {"pixel_values": torch.randn(4, 3, 96, 96), "labels": torch.tensor([1, 200, 500, 999])}


@pytest.mark.slow
def test_resnet50_outputs_and_running_statistics_in_training(resnet):
    model, inputs = resnet
    jm = fb.JittableModule(model)
    with torch.backends.cudnn.flags(allow_tf32=False):
        out, buffers = jax.jit(jm.jax_call)(*jm.jax_state(), **fb.default_env().t2j_copy(inputs))
    assert relative_error(out.logits, model(**inputs).logits) < 1e-4
    assert_each_within(1e-4, buffers, dict(model.named_buffers()))


@pytest.mark.slow
def test_resnet50_gradients_in_float64(resnet, accuracy_mode):
    model, inputs = resnet
    inputs["pixel_values"] = inputs["pixel_values"].double()
    _, grads = jitted_step(model.double(), **inputs)
    model(**inputs).loss.backward()
    assert_each_within(1e-6, grads, gradients_of(model))


@pytest.mark.slow
def test_the_finetuning_example_puts_better_weights_into_the_torch_model(tmp_path):
    text, output = tmp_path / "my notes.txt", tmp_path / "tuned"
    text.write_text(TEXT * 3, encoding="utf-16")
    options = [
        "--steps",
        "4",
        "--batch-size",
        "2",
        "--length",
        "24",
        "--learning-rate",
        "3e-4",
        "--output",
        output,
    ]
    result = subprocess.run(
        [sys.executable, EXAMPLES / "finetune_gpt2.py", text, *options], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    ids = transformers.AutoTokenizer.from_pretrained(output)(TEXT, return_tensors="pt").input_ids
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(source)(ids, labels=ids).loss
        for source in ("distilbert/distilgpt2", output)
    )
    assert after < before / 2
