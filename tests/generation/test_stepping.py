"""Transformers' own loops around the compiled step, against the same loops around plain torch."""

import copy

import pytest
import torch
import transformers as hf

import flaxbridge as fb
from flaxbridge.base import trees
from flaxbridge.generation import cache, stepping
from tests.compare import trace_number
from tests.generation.test_request import build, check, prompts
from tests.models.catalogue import DECODER, TOKENS, VOCABULARY, prompts_with_images

pytestmark = pytest.mark.filterwarnings("error::flaxbridge.base.errors.NotTraced")
TEN = {"max_new_tokens": 10, "min_new_tokens": 10}
CACHE = "cache" if "cache" in hf.generation.GenerateDecoderOnlyOutput.__annotations__ else "past_key_values"
TWO_LAYERS = DECODER | {"num_hidden_layers": 2}
RECURRENT = {
    "mamba": TOKENS | {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
    "rwkv": TOKENS | {"hidden_size": 16, "num_hidden_layers": 2},
    "jamba": TWO_LAYERS
    | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "use_mamba_kernels": False},
    "lfm2": TWO_LAYERS | {"layer_types": ["conv", "full_attention"]},
    "falcon_h1": DECODER | {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_head": 8, "mamba_chunk_size": 4},
}


def made(kind, **options):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **options)).eval()
    for parameter in model.parameters():
        if parameter.dim() > 1:
            torch.nn.init.normal_(parameter, std=0.5)
    return model


@pytest.fixture(scope="module")
def llama():
    return build("llama")


@pytest.fixture(autouse=True)
def steps(monkeypatch):
    """For each token after the first, why its step was not compiled, or None. By default there is no such reason."""
    found, step = [], stepping.Steps._step

    def noting(*args):
        result = step(*args)
        found.append(result if isinstance(result, str) else None)
        return result

    monkeypatch.setattr(stepping.Steps, "_step", noting)
    yield found
    assert set(found) == {None}


@pytest.fixture
def traces(monkeypatch):
    found, forward = {}, stepping._forward

    def counting(*args):
        number = trace_number()
        found[number] = None
        return forward(*args)

    monkeypatch.setattr(stepping, "_forward", counting)
    return found


def assert_same_outputs(found, expected):
    """Their caches have the same classes, counts and tensors."""
    (tensors, structure), (right, right_structure) = map(trees.flatten, (found, expected))
    assert structure == right_structure
    torch.testing.assert_close(tensors, right, atol=1e-4, rtol=1e-4)


class Collector(hf.generation.BaseStreamer):
    def __init__(self, log):
        self.log = log

    def put(self, value):
        self.log.append(value.tolist())

    def end(self):
        self.log.append("end")


def test_a_streamer_a_processor_and_a_criterion_are_called_as_in_transformers(llama):
    def run(generate):
        log = []
        tokens = generate(
            **inputs,
            max_new_tokens=9,
            eos_token_id=None,
            streamer=Collector(log),
            logits_processor=[lambda ids, scores: log.append(ids.shape) or scores.roll(int(ids.sum()), 1)],
            stopping_criteria=[lambda ids, scores: torch.tensor([ids.shape[1] > 9] * 2)],
        )
        return tokens.tolist(), log

    inputs = prompts(5, 3)
    tokens, log = run(llama.generate)
    assert run(lambda **options: fb.generate(llama, **options)) == (tokens, log) and len(tokens[0]) == 10


def test_scores_logits_and_a_cache_that_is_carried_to_the_next_turn(llama):
    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True, **TEN}
    inputs, ours, theirs = prompts(5, 3), {}, {}
    for _ in range(3):
        found = fb.generate(llama, **inputs, **ours, **options)
        assert_same_outputs(found, expected := llama.generate(**inputs, **theirs, **options))
        assert not ours or found[CACHE] is ours[CACHE]
        ours, theirs = {CACHE: found[CACHE]}, {CACHE: expected[CACHE]}
        ids = torch.cat([expected.sequences, torch.randint(3, VOCABULARY, (2, 4))], 1)
        inputs = {
            "input_ids": ids,
            "attention_mask": torch.cat([inputs["attention_mask"], torch.ones(2, 14).long()], 1),
        }


@pytest.mark.parametrize(
    "kind", ["bart", "llama", "t5", "marian", "mistral", "mixtral", "llama with LoRA", "mamba"]
)
@pytest.mark.slow
def test_beam_search_from_the_models_own_generation_config(kind, traces):
    model = build(kind)
    model.generation_config.update(
        num_beams=3, length_penalty=2.0, early_stopping=True, no_repeat_ngram_size=3
    )
    options = {"num_return_sequences": 2, "return_dict_in_generate": True, "output_scores": True}
    for lengths in ((7, 3), (2, 11)):
        inputs = prompts(*lengths, left=not model.config.is_encoder_decoder) | options | {"max_new_tokens": 9}
        assert_same_outputs(fb.generate(model, **inputs), model.generate(**inputs))
    assert len(traces) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"do_sample": True, "typical_p": 0.5},
        {"do_sample": True, "num_beams": 2},
        {"guidance_scale": 2.0},
        {"prefix_allowed_tokens_fn": lambda row, ids: [5 + row, 9, 11]},
        {"cache_implementation": "static", "max_time": 1e6},
        {"output_hidden_states": True, "return_dict_in_generate": True},
        {"prefill_chunk_size": 3},
    ],
    ids="+".join,
)
@pytest.mark.slow
def test_other_options(llama, options, traces):
    inputs, results = prompts(*[5] * (1 if "num_beams" in options else 2)) | TEN | options, []
    for generate in (llama.generate, lambda **inputs: fb.generate(llama, **inputs)):
        torch.manual_seed(1)
        results.append(generate(**inputs))
    assert_same_outputs(*results)
    assert len(traces) <= 2


@pytest.mark.slow
def test_a_cache_that_is_full_grows_and_an_error_leaves_it_whole(monkeypatch, traces):
    monkeypatch.setattr(stepping, "_LEAST_ROOM", 1)
    monkeypatch.setattr(stepping, "_FIRST_ROOM", 1)
    model, inputs = build("gemma2"), prompts(5, 3) | {"max_new_tokens": 40, "min_new_tokens": 40}
    check(model, inputs, max_time=1e6)
    assert len(traces) == 2
    caches = [cache.empty(model.config) for _ in range(2)]
    for held, generate in zip(caches, (model.generate, lambda **x: fb.generate(model, **x)), strict=True):
        with pytest.raises(ZeroDivisionError):
            generate(
                **inputs, **{CACHE: held}, logits_processor=[lambda ids, x: x + 0 // (ids.shape[1] - 11)]
            )
    assert_same_outputs(*caches)


@pytest.mark.slow
def test_a_static_cache_of_the_callers(llama):
    inputs, caches = prompts(5, 3) | TEN, [hf.StaticCache(llama.config, 20) for _ in range(2)]
    assert torch.equal(
        fb.generate(llama, **inputs, **{CACHE: caches[0]}), llama.generate(**inputs, **{CACHE: caches[1]})
    )
    assert_same_outputs(*caches)


def test_embeddings_and_beams(llama):
    check(llama, {"inputs_embeds": torch.randn(2, 5, 16)}, num_beams=2, **TEN)


@pytest.mark.slow
def test_images():
    model, inputs = build("llava"), prompts_with_images()
    expected = check(model, inputs, **TEN)
    assert not torch.equal(check(model, inputs | {"pixel_values": -inputs["pixel_values"]}, **TEN), expected)
    assert torch.equal(fb.generate(fb.default_env().to_xla(model), **inputs, **TEN), expected)


@pytest.mark.slow
def test_audio():
    model, features = build("whisper"), torch.randn(2, 8, 16)
    for options in ({}, {"num_beams": 2}):
        expected = check(model, {"input_features": features}, max_new_tokens=8, **options)
        assert torch.equal(fb.generate(model, features, max_new_tokens=8, **options), expected)


@pytest.mark.pretrained
@pytest.mark.slow
def test_whisper_finds_the_language_and_writes_timestamps():
    model = hf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    inputs = {"input_features": torch.randn(1, 80, 3000) / 4, "max_new_tokens": 8}
    for options in ({}, {"return_timestamps": True}):
        check(model, inputs, **options)


@pytest.mark.parametrize(
    "kind", [pytest.param(x, marks=[pytest.mark.slow] * (x != "mamba")) for x in RECURRENT]
)
def test_state_space_and_hybrid_models(kind, traces):
    model = made(kind, **RECURRENT[kind])
    for lengths in ((5, 3), (7, 7)):
        assert check(model, prompts(*lengths), **TEN)[:, -10:].unique().numel() > 2
    assert len(traces) <= 2


@pytest.mark.parametrize(("rope", "positions"), [("dynamic", 8), ("longrope", 32)])
@pytest.mark.slow
def test_a_rotary_embedding_that_changes_with_the_length(rope, positions):
    scaling = {"rope_type": rope, "rope_theta": 100.0, "factor": 4.0}
    if rope == "longrope":
        scaling |= {
            "original_max_position_embeddings": 8,
            "short_factor": [1.0] * 4,
            "long_factor": [4.0] * 4,
        }
    model = made("llama", **DECODER, rope_parameters=scaling, max_position_embeddings=positions)
    twin, options = copy.deepcopy(model), {"return_dict_in_generate": True, "output_logits": True, **TEN}
    for inputs in (prompts(4, 3), prompts(12, 3), prompts(2, 3)):  # It remembers the longest text so far.
        assert_same_outputs(fb.generate(model, **inputs, **options), twin.generate(**inputs, **options))


@pytest.mark.slow
def test_a_step_assigns_one_of_two_tied_buffers():
    def hook(module, args, out):
        module.gain = module.start if out.shape[1] > 1 else -module.gain
        return out * module.gain

    model = build("llama")
    for name in ("gain", "start"):
        model.model.norm.register_buffer(name, torch.ones(1))
    model.model.norm.register_forward_hook(hook)
    check(model, prompts(5, 3), max_time=1e6, **TEN)
    assert (model.model.norm.start.item(), model.model.norm.gain.item()) == (1, -1)


@pytest.mark.slow
def test_adapters_that_learn_a_prompt_or_differ_by_row():
    peft = pytest.importorskip("peft")
    for kind in (peft.PromptTuningConfig, peft.PrefixTuningConfig):
        model = peft.get_peft_model(build("llama"), kind(task_type="CAUSAL_LM", num_virtual_tokens=3))
        check(model.eval(), prompts(5, 3), **TEN)
    check(build("llama with LoRA"), prompts(5, 3), adapter_names=["default", "__base__"], **TEN)


@pytest.mark.slow
def test_a_step_that_needs_python_runs_in_torch_with_a_warning(steps):
    model = build("llama")
    model.lm_head.register_forward_hook(lambda module, args, out: out + float(out.numpy().max()))
    with pytest.warns(UserWarning, match="plain torch"):
        check(model, prompts(5, 3), **TEN)
    assert any(steps)
    steps[:] = [None]
