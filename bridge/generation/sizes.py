"""The sizes of a call, and the few sizes of programs to which they are padded."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from flaxbridge.generation.cache import pad

SHORTEST = 32


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def bucket(config: Any, needed: int, wanted: int, given: int = 0) -> int:
    """`given` and a power of two for `wanted`, but within the model's table of positions if `needed` is."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    size = given + max(SHORTEST, _power_of_two(wanted))
    return min(size, limit) if limit is not None and needed <= limit else size


class Sizes(NamedTuple):
    rows: int
    prompt: int
    text: int
    """The prompt and the new tokens together."""
    source: int = 0
    """The encoder's output, or 0 without an encoder."""

    def padded(self, config: Any) -> Sizes:
        is_start = config.is_encoder_decoder and self.prompt == 1
        prompt = 1 if is_start else bucket(config, self.prompt, self.prompt)
        text = bucket(config, self.text, self.text - self.prompt, prompt)
        return Sizes(_power_of_two(self.rows), prompt, text, self.source)

    def least(self) -> Sizes:
        """The smallest sizes that are padded to these, but with three tokens for attention to choose among."""
        return Sizes(*(min(n, 3) if n <= SHORTEST else _power_of_two(n) // 2 + 1 for n in self))


def padded_source(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The decoder's inputs that come from the encoder. They are padded if a mask can hide that."""
    encoded, mask = inputs["encoder_outputs"], inputs.get("attention_mask")
    hidden = encoded[0]
    if mask is None and model.main_input_name == "input_ids":
        mask = torch.ones(hidden.shape[:2], dtype=torch.long, device=hidden.device)
    if mask is None or mask.shape != hidden.shape[:2] or not isinstance(encoded, dict):
        return {"encoder_outputs": encoded} | ({} if mask is None else {"attention_mask": mask})
    size = bucket(model.config, hidden.shape[1], hidden.shape[1])
    encoded = type(encoded)(**{**encoded, next(iter(encoded)): pad(hidden, 1, size)})
    return {"encoder_outputs": encoded, "attention_mask": pad(mask, 1, size)}
