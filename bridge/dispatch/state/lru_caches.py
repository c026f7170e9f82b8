"""The `functools.lru_cache` functions that traced code calls. Their tables lie in C."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator, Sequence
from typing import Any

from flaxbridge.base import eager, errors, trees
from flaxbridge.tensor import values
from flaxbridge.tensor.tensor import is_traced


def _table(cache: Any) -> dict[Any, Any]:
    return next(x for x in gc.get_referents(cache) if type(x) is dict)


def oldest_result(cache: Any) -> Any:
    """It stays until the cache is cleared. A full cache drops results by itself, so its own don't count."""
    info = cache.cache_info()
    return None if info.currsize == info.maxsize != 1 else next(iter(_table(cache).values()), None)


def _emptied(cache: Any) -> bool:
    """Takes a trace's tensors out. True if one is no constant, and torch would have found it again."""
    table = _table(cache)
    results = [x for x in gc.get_referents(cache) if not callable(x) and x is not table] + [*table.values()]
    if not (traced := [x for x in trees.flatten(results, trees.is_tensor)[0] if is_traced(x)]):
        return False
    has_traced_key = any(map(is_traced, trees.flatten([list(x) for x in table if isinstance(x, tuple)])[0]))
    cache.cache_clear()
    return not has_traced_key and any(isinstance(x._view.storage.value, values.Tracer) for x in traced)


@contextlib.contextmanager
def left_clean(caches: Sequence[tuple[Any, str]]) -> Iterator[None]:
    """A trace, after which plain torch finds none of its tensors in these caches. Each comes with its label."""
    try:
        yield
    finally:
        frozen = [label for cache, label in caches if _emptied(cache)]
    if frozen:
        error = errors.StateError(
            f"The traced code leaves a tensor that depends on its inputs or weights in the cache of {frozen[0]}, "
            "where later calls would find it. Keep that tensor in a buffer, or compute it at each call."
        )
        raise eager.would_run(error, f"keeps a tensor in the cache of {frozen[0]}")
