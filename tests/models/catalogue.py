"""Hugging Face architectures, built small from their configs, each with a padded batch of inputs."""

import dataclasses
from collections.abc import Callable

import torch
import transformers as hf

VOCABULARY, LENGTH = 48, 8
ENCODER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = ENCODER | TOKENS
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
EXPERTS = DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
VISION = ENCODER | {"image_size": 16, "patch_size": 8}
SEQ2SEQ = {"d_model": 16} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}
T5 = TOKENS | {
    "d_model": 16,
    "d_kv": 8,
    "d_ff": 24,
    "num_layers": 1,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
WAVE = TEXT | {"conv_dim": (8, 8), "conv_kernel": (5, 3), "conv_stride": (3, 2), "num_conv_pos_embeddings": 4}
WAVE |= {"num_conv_pos_embedding_groups": 2}


def text():
    mask = torch.arange(LENGTH) < torch.tensor([[LENGTH], [5]])
    return {"input_ids": torch.randint(4, VOCABULARY - 1, (2, LENGTH)) * mask, "attention_mask": mask.long()}


def labelled_text():
    batch = text()
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def images(size=16):
    return {"pixel_values": torch.randn(2, 3, size, size)}


def padded_images():
    return images(32) | {
        "pixel_mask": (torch.arange(32) < torch.tensor([32, 20])[:, None, None]).expand(2, 32, 32).long()
    }


def waves():
    return {
        "input_values": torch.randn(2, 64),
        "attention_mask": (torch.arange(64) < torch.tensor([[64], [40]])).long(),
    }


def spectrograms(bins=8, frames=16):
    return {"input_features": torch.randn(2, bins, frames), "labels": labelled_text()["labels"]}


def captions():
    return text() | images()


def prompts_with_images():
    batch = captions()
    batch["input_ids"][:, :4] = VOCABULARY - 1
    return batch


@dataclasses.dataclass(frozen=True)
class Case:
    family: str
    build: Callable[[], torch.nn.Module]
    inputs: Callable[[], dict]


def small(family, head, inputs, **architectures):
    def builder(kind, options):
        return lambda: getattr(hf, f"AutoModel{head}").from_config(hf.AutoConfig.for_model(kind, **options))

    return {kind: Case(family, builder(kind, options), inputs) for kind, options in architectures.items()}


ARCHITECTURES = {
    **small(
        "decoder",
        "ForCausalLM",
        labelled_text,
        **dict.fromkeys(
            ("llama", "qwen2", "qwen3", "gemma", "phi3", "olmo2", "granite", "starcoder2"), DECODER
        ),
        mistral=DECODER | {"sliding_window": 4},
        gemma2=DECODER | {"sliding_window": 4, "num_hidden_layers": 2},
        gemma3_text=DECODER | {"sliding_window": 4},
        **dict.fromkeys(("gpt_neox", "phi"), TEXT),
        **dict.fromkeys(("gpt2", "bloom"), TOKENS | {"hidden_size": 16, "n_layer": 1, "n_head": 2}),
        gptj=TOKENS | {"n_embd": 16, "n_layer": 1, "n_head": 2, "rotary_dim": 4},
        opt=TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 16},
        falcon=TEXT,
    ),
    **small(
        "mixture of experts",
        "ForCausalLM",
        labelled_text,
        mixtral=EXPERTS | {"num_local_experts": 4},
        qwen3_moe=EXPERTS | {"num_experts": 4},
    ),
    **small(
        "state space",
        "ForCausalLM",
        labelled_text,
        mamba=TOKENS | {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
    ),
    **small(
        "encoder",
        "ForMaskedLM",
        labelled_text,
        **dict.fromkeys(("bert", "roberta", "albert", "electra", "mpnet"), TEXT),
        **{
            "deberta-v2": TEXT
            | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 4}
        },
        distilbert=TOKENS | {"dim": 16, "hidden_dim": 24, "n_layers": 1, "n_heads": 2},
        modernbert=TEXT
        | {"num_hidden_layers": 2, "local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    ),
    **small(
        "encoder-decoder",
        "ForSeq2SeqLM",
        labelled_text,
        **dict.fromkeys(("t5", "mt5"), T5),
        **dict.fromkeys(
            ("bart", "mbart", "pegasus", "marian"), SEQ2SEQ | TOKENS | {"decoder_start_token_id": 1}
        ),
    ),
    **small(
        "vision",
        "ForImageClassification",
        images,
        **dict.fromkeys(("vit", "beit", "dinov2"), VISION),
        resnet=RESNET,
        convnext={"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
        swin={
            "image_size": 16,
            "patch_size": 2,
            "embed_dim": 8,
            "depths": [2, 1],
            "num_heads": [1, 2],
            "window_size": 2,
        },
    ),
    **small(
        "detection",
        "ForObjectDetection",
        padded_images,
        detr=SEQ2SEQ
        | {
            "num_queries": 3,
            "backbone_config": {"model_type": "resnet", "out_features": ["stage2"], **RESNET},
        },
    ),
    **small(
        "detection",
        "ForObjectDetection",
        images,
        yolos=VISION | {"image_size": [24, 24], "num_detection_tokens": 3},
    ),
    **small("speech", "ForCTC", waves, **dict.fromkeys(("wav2vec2", "hubert"), WAVE)),
    **small(
        "speech",
        "ForSpeechSeq2Seq",
        spectrograms,
        whisper=SEQ2SEQ
        | TOKENS
        | {"num_mel_bins": 8, "max_source_positions": 8, "decoder_start_token_id": 1},
    ),
    **small(
        "vision-language",
        "",
        captions,
        **dict.fromkeys(("clip", "siglip"), {"text_config": TEXT, "vision_config": VISION}),  # noqa: RUF024
    ),
    **small(
        "vision-language",
        "ForImageTextToText",
        prompts_with_images,
        llava={
            "text_config": DECODER | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model"},
            "image_token_index": VOCABULARY - 1,
            "vision_feature_layer": -1,
        },
    ),
}


def _pretrained(family, head, name, inputs):
    return name, Case(family, lambda: getattr(hf, f"AutoModel{head}").from_pretrained(name), inputs)


def _lora():
    import peft

    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(ARCHITECTURES["llama"].build(), config)


ARCHITECTURES["llama with LoRA"] = Case("adapter", _lora, labelled_text)
PRETRAINED = dict(
    [
        _pretrained("encoder", "ForMaskedLM", "google-bert/bert-base-uncased", labelled_text),
        _pretrained("encoder-decoder", "ForSeq2SeqLM", "google-t5/t5-small", labelled_text),
        _pretrained("vision", "ForImageClassification", "google/vit-base-patch16-224", lambda: images(224)),
        _pretrained("speech", "ForSpeechSeq2Seq", "openai/whisper-tiny", lambda: spectrograms(80, 3000)),
    ]
)
