"""Compiled text generation for Hugging Face models. Only `cache` imports transformers, and it loads late."""

from flaxbridge.generation.request import generate

__all__ = ["generate"]
