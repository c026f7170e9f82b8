"""The models that `training_steps.py` times, unedited, with random weights and one random batch."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

Batch = dict[str, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Workload:
    """`build(tiny)` gives the model and a batch with labels. `bound` limits our time over `torch.compile`'s.

    `loss_gap` is how far the peers' losses may differ. It is wider where they draw different dropout masks, and where
    a model with bf16 weights gives its loss in bf16. `gib` is the room that a compiled peer gets on a shared card.
    """

    label: str
    build: Callable[[bool], tuple[Any, Batch]]
    gib: float
    bound: float = 1.05
    loss_gap: float = 0.02


class _Output(NamedTuple):
    loss: torch.Tensor


def _text(model: Any, batch: int, length: int, tiny: bool) -> tuple[Any, Batch]:
    ids = torch.randint(model.config.vocab_size, (2, 16) if tiny else (batch, length))
    return model, {"input_ids": ids, "labels": ids}


def _images(model: Any, tiny: bool) -> tuple[Any, Batch]:
    batch, side = (4, 32) if tiny else (128, 224)
    return model, {"pixel_values": torch.randn(batch, 3, side, side), "labels": torch.randint(1000, (batch,))}


def _small(tiny: bool) -> dict[str, int]:
    return {"num_hidden_layers": 1, "hidden_size": 96, "intermediate_size": 64} if tiny else {}


def gpt2(tiny: bool, dropout: float = 0.0) -> tuple[Any, Batch]:
    options = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = transformers.GPT2Config(
        use_cache=False, **options, **({"n_layer": 1, "n_embd": 96} if tiny else {})
    )
    return _text(transformers.GPT2LMHeadModel(config), 16, 1024, tiny)


def checkpointed_gpt2(tiny: bool) -> tuple[Any, Batch]:
    model, batch = gpt2(tiny)
    model.gradient_checkpointing_enable()
    return model, batch


def llama(tiny: bool) -> tuple[Any, Batch]:
    sizes = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64}
    config = transformers.LlamaConfig(tie_word_embeddings=True, use_cache=False, **sizes | _small(tiny))
    return _text(transformers.LlamaForCausalLM(config), 4, 2048, tiny)


def experts(tiny: bool) -> tuple[Any, Batch]:
    sizes = {"vocab_size": 32000, "hidden_size": 1024, "num_hidden_layers": 8, "moe_intermediate_size": 512}
    sizes |= {
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
    }
    config = transformers.Qwen3MoeConfig(use_cache=False, head_dim=64, **sizes | _small(tiny))
    return _text(transformers.Qwen3MoeForCausalLM(config), 4, 2048, tiny)


def bert(tiny: bool) -> tuple[Any, Batch]:
    model, batch = _text(transformers.BertForMaskedLM(transformers.BertConfig(**_small(tiny))), 64, 512, tiny)
    rows, length = batch["labels"].shape
    real = torch.arange(length) < torch.randint(length // 4, length + 1, (rows, 1))
    return model, batch | {"attention_mask": real.long(), "labels": batch["labels"].masked_fill(~real, -100)}


def vit(tiny: bool) -> tuple[Any, Batch]:
    config = transformers.ViTConfig(num_labels=1000, image_size=32 if tiny else 224, **_small(tiny))
    return _images(transformers.ViTForImageClassification(config), tiny)


def resnet(tiny: bool) -> tuple[Any, Batch]:
    config = transformers.ResNetConfig(
        num_labels=1000, **({"depths": [1], "hidden_sizes": [64]} if tiny else {})
    )
    return _images(transformers.ResNetForImageClassification(config), tiny)


class _Classifier(torch.nn.Module):
    def __init__(self, net: torch.nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, pixel_values: torch.Tensor, labels: torch.Tensor) -> Any:
        return _Output(torch.nn.functional.cross_entropy(self.net(pixel_values), labels))


def convnext(tiny: bool) -> tuple[Any, Batch]:
    import timm

    return _images(_Classifier(timm.create_model("convnext_atto" if tiny else "convnext_tiny")), tiny)


class _LanguageModel(torch.nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(vocabulary, width), torch.nn.Linear(width, vocabulary)
        self.lstm = torch.nn.LSTM(width, width, 2, batch_first=True)

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> Any:
        logits = self.head(self.lstm(self.embedding(tokens))[0])
        return _Output(torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()))


def lstm(tiny: bool) -> tuple[Any, Batch]:
    tokens, labels = torch.randint(32000, (2, 2, 16) if tiny else (2, 64, 256))
    return _LanguageModel(32000, 32 if tiny else 1024), {"tokens": tokens, "labels": labels}


WORKLOADS = {
    "gpt2": Workload("GPT-2 124M, 16 x 1024", gpt2, 16, bound=1.0),
    "gpt2-dropout": Workload(
        "GPT-2 with dropout 0.1", lambda tiny: gpt2(tiny, 0.1), 17, bound=1.0, loss_gap=0.1
    ),
    "gpt2-checkpointed": Workload("GPT-2 with gradient checkpointing", checkpointed_gpt2, 12),
    "llama": Workload("Llama 1B, 4 x 2048", llama, 46),
    "experts": Workload("Qwen3-MoE 0.5B, 4 x 2048", experts, 20, bound=1.0),
    "bert": Workload("BERT-base, 64 x 512, padded", bert, 22, loss_gap=0.1),
    "vit": Workload("ViT-B/16, batch 128", vit, 15, loss_gap=0.05),
    "resnet": Workload("ResNet-50, batch 128", resnet, 12, bound=1.0, loss_gap=0.05),
    "convnext": Workload("ConvNeXt-T, batch 128", convnext, 14, bound=1.0, loss_gap=0.05),
    "lstm": Workload("LSTM, 2 x 1024, 64 x 256", lstm, 10, bound=1.0),
}
