"""`fb.generate`, and `model.generate` on the "jax" device, against `model.generate` in plain torch."""

import copy
import gc
import os
import subprocess
import sys
import weakref

import jax
import pytest
import torch
import transformers as hf
from jax.sharding import AxisType

import flaxbridge as fb
from flaxbridge.dispatch.state import lines
from flaxbridge.generation import cache, decoding
from tests.models.catalogue import ARCHITECTURES, VOCABULARY

pytestmark = pytest.mark.filterwarnings("error::flaxbridge.base.errors.NotTraced")
FULL = bool(os.environ.get("FLAXBRIDGE_FULL"))  # Set by `make models`.
KINDS = ["gpt2", "mistral", "t5", "mixtral", "llama with LoRA"]
if FULL:
    KINDS += ["qwen3", "phi3", "gemma2", "gemma3_text", "gpt_neox", "bloom", "gptj", "opt", "falcon"]
    KINDS += ["qwen3_moe", "bart", "mbart", "marian", "pegasus"]


def build(kind):
    """With weights large enough for every token and position to matter."""
    torch.manual_seed(0)
    model = ARCHITECTURES[kind].build().eval()
    for parameter in model.parameters():
        if parameter.dim() > 1:
            torch.nn.init.normal_(parameter, std=0.5)
    return model


def prompts(*lengths, left=True):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = (mask.flip(1) if left else mask).long()
    return {"input_ids": torch.randint(3, VOCABULARY, mask.shape) * mask, "attention_mask": mask}


def check(model, inputs, **options):
    expected = model.generate(**inputs, **options)
    torch.testing.assert_close(fb.generate(model, **inputs, **options), expected)
    return expected


@pytest.fixture(scope="module")
def llama():
    return build("llama")


@pytest.fixture
def traces(monkeypatch):
    """Grows by one with each program that is traced."""
    found, run = [], decoding._Decoder.run
    note = lines.unwatched(lambda: found.append(None))  # Or each call would repeat it.
    monkeypatch.setattr(decoding._Decoder, "run", lambda self: note() or run(self))
    return found


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_padded_batch_gives_torchs_tokens(kind, traces):
    model = build(kind)
    inputs = prompts(7, 3, 5, left=not model.config.is_encoder_decoder)
    assert check(model, inputs, max_new_tokens=12, min_new_tokens=8).unique().numel() > 3 and traces
    if model.config.is_encoder_decoder:
        check(model, inputs, max_new_tokens=6, decoder_input_ids=torch.randint(3, VOCABULARY, (3, 4)))


@pytest.mark.slow
def test_many_prompts_share_few_programs(traces):
    model, compilations = build("llama"), []

    def listen(event, duration, **_):
        compilations.extend([event] if event.endswith("backend_compile_duration") else [])

    check(model, prompts(2, 1, 2), max_new_tokens=1)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for lengths, count in (((1, 1, 1), 32), ((32, 9, 30, 4), 32), ((17, 5, 8), 3)):
            check(model, prompts(*lengths), max_new_tokens=count)
        assert not compilations
        for length in (33, 50, 64):
            check(model, prompts(length, 3, 40), max_new_tokens=4)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len(traces) == 2 and len(compilations) == 1


def test_rows_stop_at_their_end_tokens(llama):
    inputs = prompts(5, 4)
    free = llama.generate(**inputs, max_new_tokens=9, eos_token_id=None)
    ends = [int(free[0, 6]), int(free[1, 9])]
    assert check(llama, inputs, max_new_tokens=9, eos_token_id=ends, pad_token_id=1).shape[1] <= 10
    check(llama, inputs, max_length=8, eos_token_id=ends, pad_token_id=None)


@pytest.mark.slow
def test_options_and_the_models_own_generation_config(llama):
    model = copy.deepcopy(llama)
    model.generation_config.repetition_penalty = 1.7
    inputs = prompts(6, 2, 4)
    options = {"no_repeat_ngram_size": 2, "suppress_tokens": [5, 6], "forced_eos_token_id": 2}
    tokens = check(model, inputs, max_new_tokens=20, **options)
    assert not torch.equal(tokens, llama.generate(**inputs, max_new_tokens=20))


@pytest.mark.slow
def test_sampling_follows_the_seed_and_the_models_distribution(llama, traces):
    ids, options = prompts(4)["input_ids"], {"do_sample": True, "top_k": 4, "num_return_sequences": 2048}

    def draw(seed, temperature):
        torch.manual_seed(seed)
        return fb.generate(
            llama, ids, max_new_tokens=2, eos_token_id=None, temperature=temperature, **options
        )

    def assert_drawn_from(rows, temperature):
        top = llama(rows[:1, :-1]).logits[0, -1].topk(4)
        expected = torch.zeros(VOCABULARY).scatter(0, top.indices, (top.values / temperature).softmax(0))
        shares = rows[:, -1].bincount(minlength=VOCABULARY) / len(rows)
        assert ((shares - expected).abs() <= 4 * (expected * (1 - expected) / len(rows)).sqrt()).all()

    for temperature in (0.5, 2.0):
        tokens = draw(0, temperature)
        assert_drawn_from(tokens[:, :-1], temperature)
        assert_drawn_from(tokens[tokens[:, -2] == tokens[:, -2].mode().values], temperature)
    assert torch.equal(draw(0, 2.0), tokens) and not torch.equal(draw(1, 2.0), tokens)
    assert len(traces) == 1


@pytest.mark.slow
def test_new_weights_are_used_and_the_model_is_not_kept_alive(traces):
    model, inputs = build("gpt2"), prompts(4)
    before = check(model, inputs, max_new_tokens=6)
    torch.nn.init.normal_(model.lm_head.weight)
    assert not torch.equal(check(model, inputs, max_new_tokens=6), before) and len(traces) == 1
    check(model, inputs, max_new_tokens=3, num_beams=2)
    weak, model = weakref.ref(model), None
    gc.collect()
    assert weak() is None


@pytest.mark.slow
def test_both_kinds_of_generate_on_the_jax_device(llama, env):
    inputs = prompts(4, 2)
    expected, model = llama.generate(**inputs, max_new_tokens=2), copy.deepcopy(llama).to("jax")
    for generate in (model.generate, lambda **options: fb.generate(model, **options)):
        tokens = generate(**env.to_xla(inputs), max_new_tokens=2)
        assert isinstance(tokens, fb.Tensor)
        torch.testing.assert_close(tokens.cpu(), expected)


@pytest.mark.slow
def test_a_text_may_fill_the_table_of_positions_but_not_pass_it():
    config = hf.GPT2Config(vocab_size=VOCABULARY, n_positions=20, n_embd=16, n_layer=1, n_head=2)
    model, inputs = hf.GPT2LMHeadModel(config).eval(), prompts(15)
    check(model, inputs, max_new_tokens=6)
    with pytest.raises(IndexError, match="20 in an embedding of 20 rows"):
        fb.generate(model, **inputs, max_new_tokens=7)


@pytest.mark.parametrize(
    "option",
    [
        {"penalty_alpha": 0.5},
        {"prompt_lookup_num_tokens": 2},
        {"cache_implementation": "quantized"},
        {"output_attentions": True},
        {"use_cache": False, "num_beams": 2},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_cannot_be_honoured_is_named(llama, option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        fb.generate(llama, **prompts(3), max_new_tokens=2, **option)


@pytest.mark.slow
def test_a_compiled_models_generate_is_compiled(traces):
    model, inputs = build("llama"), prompts(5, 3) | {"max_new_tokens": 5}
    fast, expected = fb.compile(model), model.generate(**inputs)
    assert torch.equal(fast.generate(inputs.pop("input_ids"), **inputs), expected) and len(traces) == 1
    inputs["input_ids"], original = expected[:, :5], fast.generate
    fast.generate = lambda **options: -original(**options)
    assert torch.equal(fast.generate(**inputs), -expected) and len(traces) == 1


def test_a_compiled_models_generate_runs_the_rest_in_torch_with_a_warning():
    model, inputs, seen = build("llama"), prompts(5) | {"max_new_tokens": 4, "min_new_tokens": 4}, []
    fast, expected = fb.compile(model), model.generate(**inputs)
    for option in ({"prompt_lookup_num_tokens": 2}, {"output_attentions": True}):
        with pytest.warns(UserWarning, match=f"plain torch.*{next(iter(option))}"):
            assert torch.equal(fast.generate(**inputs, **option), expected)
    model.lm_head.register_forward_hook(lambda module, args, out: seen.append(out))
    with pytest.warns(UserWarning, match="hook on lm_head"):
        assert torch.equal(fast.generate(**inputs), expected) and len(seen) == 4


@pytest.mark.slow
def test_a_sliding_window_caches_only_its_window(monkeypatch):
    sizes, fix = [], cache.fix

    def noting(held, *args):
        fix(held, *args)
        sizes[:] = [layer.keys.shape[2] for layer in held.layers]

    monkeypatch.setattr(cache, "fix", noting)
    model = build("gemma2")
    for lengths in ((2, 1), (11, 3)):
        check(model, prompts(*lengths), max_new_tokens=20, min_new_tokens=20)
    assert sizes == [4, 64]
    check(model, prompts(2, 1), max_new_tokens=20, min_new_tokens=20, num_beams=2)
    assert sizes == [4, 256]


@pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.slow
def test_a_model_sharded_over_a_mesh(kind, axes, traces):
    model, inputs = build(kind), prompts(5, 3) | {"max_new_tokens": 6, "min_new_tokens": 6}
    mesh = jax.make_mesh((2, 2), ("fsdp", "tp"), (axes, axes), devices=jax.devices("cpu"))
    rules = {"k_proj.weight": jax.P("tp", "fsdp")} if kind == "llama" else None
    sharded = fb.train.shard_module(copy.deepcopy(model), mesh, rules)
    for options in ({"repetition_penalty": 1.2}, {"num_beams": 2}):
        torch.testing.assert_close(
            fb.generate(sharded, **inputs, **options), model.generate(**inputs, **options)
        )
    assert len(traces) == 1


def test_bad_input(llama):
    ids = torch.tensor([[3, 4]])
    for error, message, call in [
        (ValueError, "max_tokens", lambda: fb.generate(llama, ids, max_tokens=2)),
        (TypeError, "tensor of integers", lambda: fb.generate(llama, [[3, 4]])),
        (ValueError, "batch, length", lambda: fb.generate(llama, ids[0])),
        (ValueError, "attention_mask", lambda: fb.generate(llama, ids, torch.ones(1, 3))),
        (IndexError, "vocabulary", lambda: fb.generate(llama, ids + 2**32, max_new_tokens=1)),
        (TypeError, "Hugging Face model", lambda: fb.generate(llama.model, ids)),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.slow
def test_transformers_is_imported_only_by_a_call():
    code = "import sys, flaxbridge; flaxbridge.generate; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "head", "side"),
    [
        ("distilbert/distilgpt2", hf.AutoModelForCausalLM, "left"),
        ("google-t5/t5-small", hf.AutoModelForSeq2SeqLM, "right"),
    ],
)
@pytest.mark.slow
def test_pretrained_models_give_torchs_tokens(name, head, side):
    model, tokenizer = head.from_pretrained(name), hf.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = [
        "translate English to German: The ferry leaves at dawn, and",
        "translate English to French: Hello",
    ]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    expected = check(model, inputs, max_new_tokens=16)
    check(model, inputs, max_new_tokens=16, num_beams=4, early_stopping=True)
    stopped = check(model, inputs, max_new_tokens=16, stop_strings=["e"], tokenizer=tokenizer)
    assert stopped.tolist() != expected.tolist()
    if FULL:
        with fb.default_env():
            tokens = model.to("jax").generate(**inputs.to("jax"), max_new_tokens=4).cpu()
        torch.testing.assert_close(tokens, expected[:, : 5 if side == "right" else -12])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_cuda_model_gives_torchs_tokens_with_its_latest_weights(kind):
    model = build(kind).cuda()
    inputs = {name: x.cuda() for name, x in prompts(7, 3, left=kind == "llama").items()}
    check(model, inputs, max_new_tokens=12)
    torch.nn.init.normal_(model.lm_head.weight)
    check(model, inputs, max_new_tokens=12)
    check(model, inputs, max_new_tokens=12, num_beams=2)
    for options in ({}, {"max_time": 1e6}):  # One row has kernels of its own.
        check(model, {name: x[:1] for name, x in inputs.items()}, max_new_tokens=10, **options)
