"""The architectures of transformers that only `make models` runs."""

import torch

from tests.models.catalogue import (
    DECODER,
    EXPERTS,
    LENGTH,
    RESNET,
    SEQ2SEQ,
    T5,
    TEXT,
    TOKENS,
    VISION,
    VOCABULARY,
    WAVE,
    captions,
    images,
    labelled_text,
    padded_images,
    small,
    waves,
)

IMAGE_TOKEN = VOCABULARY - 1
TWO_LAYERS = {"num_hidden_layers": 2}
MAMBA = TOKENS | {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}
BACKBONE = {"backbone_config": {"model_type": "resnet", "out_features": ["stage1", "stage2"], **RESNET}}
TOWERS = {"text_config": DECODER | {"model_type": "llama"}, "vision_config": VISION}


def transcribed_waves():
    return waves() | {"labels": torch.randint(4, VOCABULARY, (2, 3))}


def boxes():
    targets = [{"class_labels": torch.randint(2, (n,)), "boxes": torch.rand(n, 4) / 4 + 0.3} for n in (2, 1)]
    return padded_images() | {"labels": targets}


def segments():
    return images(32) | {"labels": torch.randint(2, (2, 32, 32))}


def labelled_prompts(patches=4):
    batch = labelled_text() | images()
    batch["input_ids"][:, :patches] = IMAGE_TOKEN
    return batch


def prompts_with_patches():
    batch = labelled_prompts(1)
    return batch | {
        "pixel_values": torch.randn(8, 3 * 2 * 4 * 4),
        "image_grid_thw": torch.tensor([[1, 2, 2]] * 2),
        "mm_token_type_ids": (batch["input_ids"] == IMAGE_TOKEN).int(),
    }


MORE_TRANSFORMERS = {
    **small(
        "mixture of experts",
        "ForCausalLM",
        labelled_text,
        qwen2_moe=EXPERTS
        | {"num_experts": 4, "shared_expert_intermediate_size": 8, "output_router_logits": True},
        gpt_oss=EXPERTS | TWO_LAYERS | {"num_local_experts": 4, "sliding_window": 4},
        deepseek_v3=TEXT
        | {
            "num_key_value_heads": 2,
            "moe_intermediate_size": 8,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "n_group": 2,
            "topk_group": 1,
            "first_k_dense_replace": 0,
            **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "v_head_dim"), 8),
            **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim"), 4),
        },
        llama4_text=EXPERTS
        | {"num_local_experts": 4, "intermediate_size_mlp": 24, "attention_chunk_size": 4},
        granitemoe=EXPERTS | {"num_local_experts": 4},
        jetmoe=TEXT | {"num_key_value_heads": 1, "kv_channels": 8, "num_local_experts": 4},
    ),
    **small(
        "mixture of experts",
        "ForSeq2SeqLM",
        labelled_text,
        switch_transformers=T5
        | {
            "num_experts": 2,
            "expert_capacity": 4,
            **dict.fromkeys(("num_layers", "num_decoder_layers"), 2),
            **dict.fromkeys(("num_sparse_encoder_layers", "num_sparse_decoder_layers"), 1),
        },
    ),
    **small(
        "state space",
        "ForCausalLM",
        labelled_text,
        mamba2=MAMBA | {"num_heads": 4, "head_dim": 8, "n_groups": 1, "chunk_size": 4},
        falcon_mamba=MAMBA,
        jamba=DECODER
        | TWO_LAYERS
        | {
            "num_experts": 4,
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "mamba_d_state": 4,
            "use_mamba_kernels": False,
        },
        qwen3_next=EXPERTS
        | TWO_LAYERS
        | {
            "num_experts": 4,
            "shared_expert_intermediate_size": 8,
            "layer_types": ["linear_attention", "full_attention"],
            **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 4),
            **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
        },
        recurrent_gemma=DECODER
        | TWO_LAYERS
        | {"lru_width": 16, "attention_window_size": 4, "block_types": ["recurrent", "attention"]},
        rwkv=TOKENS | TWO_LAYERS | {"hidden_size": 16, "context_length": LENGTH, "use_cache": False},
        lfm2=DECODER | TWO_LAYERS | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    ),
    **small(
        "encoder",
        "ForMaskedLM",
        labelled_text,
        longformer=TEXT | {"attention_window": 4},
        convbert=TEXT | {"embedding_size": 16, "conv_kernel_size": 3},
        fnet=TEXT,
        funnel=TOKENS | {"block_sizes": [1, 1], "d_model": 16, "n_head": 2, "d_head": 8, "d_inner": 24},
    ),
    **small(
        "encoder-decoder",
        "ForSeq2SeqLM",
        labelled_text,
        longt5=T5 | {"encoder_attention_type": "transient-global", "local_radius": 2, "global_block_size": 2},
    ),
    **small(
        "speech",
        "ForCTC",
        transcribed_waves,
        wavlm=WAVE | {"num_buckets": 8},
        **{"wav2vec2-conformer": WAVE | {"conv_depthwise_kernel_size": 3}},
    ),
    **small(
        "speech",
        "ForSpeechSeq2Seq",
        lambda: {"input_features": torch.randn(2, 16, 8), "labels": labelled_text()["labels"]},
        speech_to_text=SEQ2SEQ | TOKENS | {"input_feat_per_channel": 8, "conv_channels": 8},
    ),
    **small(
        "speech",
        "",
        lambda: {"input_values": torch.randn(2, 1, 32)},
        encodec={
            "hidden_size": 8,
            "num_filters": 4,
            "upsampling_ratios": [2],
            "num_lstm_layers": 1,
            "codebook_size": 4,
            "sampling_rate": 1000,
            "target_bandwidths": [2.0],
        },
    ),
    **small(
        "detection",
        "ForObjectDetection",
        boxes,
        deformable_detr=SEQ2SEQ
        | BACKBONE
        | {"d_model": 64, "decoder_layers": 2, "num_queries": 3, "num_feature_levels": 2},
        rt_detr=SEQ2SEQ
        | BACKBONE
        | {
            "num_queries": 3,
            "num_denoising": 0,
            "initializer_range": 0.3,  # With less, the scores that choose its queries tie.
            "num_feature_levels": 2,
            "encoder_hidden_dim": 16,
            "encoder_in_channels": [8, 16],
            "decoder_in_channels": [16, 16],
            "feat_strides": [4, 8],
            "encode_proj_layers": [1],
        },
    ),
    **small(
        "segmentation",
        "ForSemanticSegmentation",
        segments,
        segformer={
            "num_encoder_blocks": 2,
            "depths": [1, 1],
            "sr_ratios": [2, 1],
            "hidden_sizes": [8, 16],
            "patch_sizes": [7, 3],
            "strides": [4, 2],
            "num_attention_heads": [1, 2],
            "mlp_ratios": [2, 2],
            "decoder_hidden_size": 8,
        },
        upernet=BACKBONE | {"hidden_size": 8, "pool_scales": [2, 3], "use_auxiliary_head": False},
    ),
    **small(
        "video",
        "ForVideoClassification",
        lambda: {"pixel_values": torch.randn(2, 4, 3, 16, 16), "labels": torch.randint(2, (2,))},
        videomae=VISION | {"num_frames": 4},
    ),
    **small(
        "vision-language",
        "ForImageTextToText",
        labelled_prompts,
        gemma3={
            "text_config": DECODER | {"sliding_window": 4},
            "vision_config": VISION,
            "mm_tokens_per_image": 4,
            "image_token_index": IMAGE_TOKEN,
        },
    ),
    **small(
        "vision-language",
        "ForImageTextToText",
        lambda: labelled_prompts() | {"pixel_values": torch.randn(2, 1, 3, 16, 16)},
        idefics3=TOWERS | {"scale_factor": 1, "image_token_id": IMAGE_TOKEN, "pad_token_id": 0},
    ),
    **small(
        "vision-language",
        "ForImageTextToText",
        prompts_with_patches,
        qwen2_vl={
            "text_config": DECODER
            | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
            "vision_config": {
                "depth": 1,
                "embed_dim": 16,
                "hidden_size": 16,
                "num_heads": 2,
                "patch_size": 4,
            },
            "image_token_id": IMAGE_TOKEN,
        },
    ),
    **small(
        "vision-language",
        "ForImageTextToText",
        lambda: captions() | labelled_text(),
        blip={"text_config": TEXT | {"encoder_hidden_size": 16}, "vision_config": VISION},
    ),
}
