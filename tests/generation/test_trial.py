"""Models that can see padding give the tokens of `model.generate`, or are refused with the cause."""

import pytest
import torch
import transformers as hf

import flaxbridge as fb
from flaxbridge.generation import trial
from tests.generation.test_request import build, check, prompts
from tests.models.catalogue import DECODER, SEQ2SEQ, TOKENS


@pytest.fixture
def trials(monkeypatch):
    """Grows with each trial of a loop on the device, by whether the model has passed it."""
    found, of_loop = [], trial.of_loop
    monkeypatch.setattr(trial, "of_loop", lambda *args: found.append(of_loop(*args)) or found[-1])
    return found


def bidirectional(kind, **options):
    """With two layers, since in one alone the last token sees the same either way."""
    torch.manual_seed(0)
    options |= DECODER | {"num_hidden_layers": 2, "initializer_range": 0.5, "is_causal": False}
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **options)).eval()


def big_bird():
    sparse = {"block_size": 2, "num_random_blocks": 1, "decoder_start_token_id": 1, "init_std": 0.5}
    torch.manual_seed(0)
    config = hf.BigBirdPegasusConfig(**SEQ2SEQ, **TOKENS, **sparse)
    return hf.BigBirdPegasusForConditionalGeneration(config).eval()


def with_hook(hook):
    """A Llama whose attention's result goes through `hook`, which also gets the mask."""
    model = build("llama")
    model.model.layers[0].self_attn.register_forward_hook(
        lambda _, args, kwargs, out: (hook(out[0], kwargs["attention_mask"]), out[1]), with_kwargs=True
    )
    return model


def newest_key(kwargs):
    """Takes it for granted that a window of four, once it is full, ends with the newest key."""
    layer = kwargs.get("cache", kwargs.get("past_key_values")).layers[0]
    return (layer.get_seq_length() > 4) * layer.keys[:, :, -1:].sum((1, 3), keepdim=True)[:, 0]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.slow
def test_bidirectional_attention_gives_torchs_tokens_from_one_program(attention, trials):
    model = bidirectional("llama", attn_implementation=attention)
    for lengths in ((9, 9), (20, 4), (32, 31)):
        check(model, prompts(*lengths), max_new_tokens=10)
    assert trials == [True]
    with pytest.raises(NotImplementedError, match="use_cache=False"):
        fb.generate(model, **prompts(9, 9), max_new_tokens=10, use_cache=False)


@pytest.mark.slow
def test_block_sparse_attention_gets_its_own_sizes(trials):
    model = big_bird()
    for _ in range(2):
        check(model, prompts(20, 17, 18, left=False), max_new_tokens=8, min_new_tokens=8)
    assert trials == [True]
    # On a short input the model would swap this attention for another, for good.
    assert model.get_encoder().attention_type == "block_sparse"


@pytest.mark.parametrize(
    ("hook", "lengths"),
    [
        (lambda x, mask: x + 3 * x.mean(1, keepdim=True), (9,)),
        (lambda x, mask: x - x.mean(0), (9, 9, 9)),
        (lambda x, mask: x - x.mean(0), (40, 40, 40)),
        (lambda x, mask: -x if x.shape[1] > 50 else x, (40,)),
    ],
    ids=["the prompt", "the batch", "the batch of long prompts", "a threshold"],
)
@pytest.mark.slow
def test_a_layer_that_reads_a_padded_size(hook, lengths):
    check(with_hook(hook), prompts(*lengths), max_new_tokens=8)


@pytest.mark.slow
def test_a_change_to_the_model_brings_a_new_trial(trials):
    model, inputs = build("llama"), prompts(9)
    check(model, inputs, max_new_tokens=8)
    model.model.norm.register_forward_hook(lambda _, args, x: x + 3 * x.mean(1, keepdim=True))
    check(model, inputs, max_new_tokens=8)
    assert trials == [True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_that_reads_the_size_of_the_cache_is_refused(dtype):
    model = with_hook(lambda x, mask: x * (1 + mask.shape[-1] / 500)).to(dtype)
    model.set_attn_implementation("eager")
    with pytest.raises(NotImplementedError, match=r"logits differ.*cache's size"):
        fb.generate(model, **prompts(9), max_new_tokens=20)


@pytest.mark.slow
def test_a_window_that_only_the_cache_keeps():
    model = bidirectional("mistral", sliding_window=16)
    check(model, prompts(9), max_new_tokens=20)
    check(model, prompts(9), max_new_tokens=7)


@pytest.mark.slow
def test_a_row_with_nothing_to_attend_to():
    model, inputs = build("llama"), prompts(5, 0)
    check(model, inputs, max_new_tokens=8)
    model.set_attn_implementation("eager")
    check(model, prompts(5, 1), max_new_tokens=8)
    check(model, inputs, max_new_tokens=8)
    model, options = (
        build("t5"),
        {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True},
    )
    for inputs in (prompts(5, 1), prompts(5, 0)):
        found, expected = fb.generate(model, **inputs, **options), model.generate(**inputs, **options)
        torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_layer_that_reads_the_order_of_a_full_window_is_refused():
    model = build("mistral")
    model.model.layers[0].self_attn.register_forward_hook(
        lambda _, args, kwargs, out: (out[0] + newest_key(kwargs), out[1]), with_kwargs=True
    )
    with pytest.raises(NotImplementedError, match="logits differ"):
        fb.generate(model, **prompts(2), max_new_tokens=8, min_new_tokens=8)


@pytest.mark.slow
def test_a_model_on_the_jax_device_whose_hook_holds_a_tensor(env):
    shift, inputs = {"by": torch.randn(16)}, prompts(9)
    model = with_hook(lambda x, mask: x + shift["by"] + 3 * x.mean(1, keepdim=True))
    expected = model.generate(**inputs, max_new_tokens=8)
    shift["by"] = shift["by"].to("jax")
    torch.testing.assert_close(fb.generate(model.to("jax"), **inputs, max_new_tokens=8), expected)


@pytest.mark.parametrize("kind", ["mixtral", "t5"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_neither_rounding_nor_dropout_is_taken_for_a_difference(kind, dtype, trials, monkeypatch):
    monkeypatch.setattr("flaxbridge.generation.decoding.decode", lambda *_: pytest.fail("cleared"))
    model, inputs = build(kind).to(dtype).train(), prompts(40, 3, 5)
    if model.config.is_encoder_decoder:
        model.get_encoder().eval()  # It runs before the trial, and not in it.
    state = torch.get_rng_state()
    with pytest.raises(pytest.fail.Exception, match="cleared"):
        fb.generate(model, **inputs, max_new_tokens=2)
    assert trials == [True] and model.training and torch.equal(state, torch.get_rng_state())
