"""Architectures of diffusers, as small as they can be made."""

import diffusers
import torch

from tests.models.catalogue import Case

BLOCKS = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 2}
AUTOENCODER = {"block_out_channels": (8,), "norm_num_groups": 2}
HEADS = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 8}
JOINT = HEADS | {"in_channels": 4, "joint_attention_dim": 8, "pooled_projection_dim": 8}


def _case(kind, options, **shapes):
    """An argument is given by its shape, or by a function that makes it."""
    return kind, Case(
        "diffusion",
        lambda: getattr(diffusers, kind)(**options),
        lambda: {name: x() if callable(x) else torch.randn(x) for name, x in shapes.items()},
    )


def steps():
    return torch.randint(20, (2,))


PROMPTED = {"timestep": steps, "encoder_hidden_states": (2, 3, 8)}
DIFFUSION = dict(
    [
        _case(
            "UNet2DModel",
            BLOCKS | {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2},
            sample=(2, 3, 8, 8),
            timestep=steps,
        ),
        _case(
            "UNet2DConditionModel",
            BLOCKS
            | {
                "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
                "up_block_types": ("UpBlock2D", "UpBlock2D"),
                "cross_attention_dim": 8,
                "attention_head_dim": 2,
            },
            sample=(2, 4, 8, 8),
            **PROMPTED,
        ),
        _case("AutoencoderKL", AUTOENCODER, sample=(2, 3, 8, 8)),
        _case("VQModel", AUTOENCODER | {"num_vq_embeddings": 8}, sample=(2, 3, 8, 8)),
        _case(
            "SD3Transformer2DModel",
            JOINT
            | {"sample_size": 4, "caption_projection_dim": 16, "out_channels": 4, "pos_embed_max_size": 4},
            hidden_states=(2, 4, 4, 4),
            pooled_projections=(2, 8),
            **PROMPTED,
        ),
        _case(
            "FluxTransformer2DModel",
            JOINT | {"num_single_layers": 1, "axes_dims_rope": (2, 2, 4)},
            hidden_states=(2, 4, 4),
            encoder_hidden_states=(2, 3, 8),
            pooled_projections=(2, 8),
            timestep=lambda: torch.rand(2) / 50,
            img_ids=(4, 3),
            txt_ids=(3, 3),
        ),
        _case(
            "WanTransformer3DModel",
            HEADS | {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16},
            hidden_states=(2, 4, 2, 4, 4),
            **PROMPTED,
        ),
    ]
)
