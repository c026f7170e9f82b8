"""A function as a container of what it closes over, so that two closures of one `def` differ only in their contents."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class _Definition:
    code: types.CodeType
    module: int
    namespace: dict[str, Any] = dataclasses.field(compare=False)


class Opened:
    """Marks a function or a `functools.partial` for `trees` to take apart."""

    def __init__(self, fn: Any, holders: tuple[Any, ...]) -> None:
        self.__wrapped__, self.holders = fn, holders

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def split(self) -> tuple[Hashable, list[Any]]:
        fn = self.__wrapped__
        if isinstance(fn, functools.partial):
            context, parts = None, [fn.func, fn.args, fn.keywords]
        else:
            context = _Definition(fn.__code__, id(fn.__globals__), fn.__globals__)
            parts = [
                fn.__defaults__,
                fn.__kwdefaults__,
                *(cell.cell_contents for cell in fn.__closure__ or ()),
            ]
        return context, [opened(part, (*self.holders, fn)) for part in parts]


def opened(x: Any, holders: tuple[Any, ...] = ()) -> Any:
    """`x` with its functions marked, except those that hold themselves, or have attributes or an empty cell."""
    if type(x) in (tuple, list) and any(map(callable, x)):
        return type(x)(opened(item, holders) for item in x)
    if type(x) is types.FunctionType:
        is_whole = all(cell != types.CellType() for cell in x.__closure__ or ())
        opens = is_whole and not vars(x)
    else:
        opens = type(x) is functools.partial
    return Opened(x, holders) if opens and x not in holders else x


def join(context: _Definition | None, parts: Sequence[Any]) -> Callable[..., Any]:
    if context is None:
        return functools.partial(parts[0], *parts[1], **parts[2])
    fn = types.FunctionType(
        context.code, context.namespace, None, parts[0], tuple(map(types.CellType, parts[2:]))
    )
    fn.__kwdefaults__ = parts[1]
    return fn
