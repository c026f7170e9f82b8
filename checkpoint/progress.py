"""A bar on the terminal for a load or save that takes long."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from flaxbridge.base import versions

DELAY_SECONDS = 2.0


@contextlib.contextmanager
def bar(title: str | None, nbytes: int) -> Iterator[Callable[[int], Any]]:
    """Gives the function that counts bytes. Of the ranks that `torchrun` puts on a terminal, one draws."""
    if not title or os.environ.get("LOCAL_RANK", "0") != "0" or not getattr(sys.stderr, "isatty", bool)():
        yield int
        return
    tqdm = versions.require("tqdm").tqdm
    with tqdm(desc=title, total=nbytes, unit="B", unit_scale=True, delay=DELAY_SECONDS, leave=False) as shown:
        yield shown.update
