"""Marks the errors of a trace that plain torch would not raise. A compiled call runs as Python instead."""

from __future__ import annotations

from typing import TypeVar

E = TypeVar("E", bound=Exception)


def would_run(error: E, reason: str) -> E:
    """`reason` says what the code does, as in "draws from a torch.Generator"."""
    vars(error)["python_reason"] = reason
    return error


def reason_in(error: Exception) -> str | None:
    return vars(error).get("python_reason")
