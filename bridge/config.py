"""`Configuration` under the name that torchax programs import it by."""

from flaxbridge.dispatch.config import Configuration

__all__ = ["Configuration"]
