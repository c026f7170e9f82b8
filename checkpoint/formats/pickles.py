"""Reads a pickle as data.

Python's unpickler calls whatever a file names, and even a restricted one lets it set attributes and hash
without bound. This one follows the instructions itself. A name only ever picks from the caller's table.
"""

from __future__ import annotations

import collections
import dataclasses
import pickletools
from collections.abc import Callable, Mapping
from typing import Any

from flaxbridge.checkpoint import limits

MAX_BYTES = 2**30
MAX_INSTRUCTIONS = 20_000_000
MAX_ENTRIES = 5_000_000
_LARGEST_KEY = 100

_LITERALS = frozenset(
    (
        *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE"),
        *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE"),
        *("BINUNICODE8", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
    )
)
_FRESH: dict[str, Callable[[], Any]] = {
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_LIST": list,
    "EMPTY_TUPLE": tuple,
    "EMPTY_DICT": dict,
    "EMPTY_SET": set,
}
# How many operands an instruction takes from the stack. With None, all since the last mark.
_OPERANDS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2, "POP": 1} | dict.fromkeys(
    ("TUPLE", "FROZENSET", "APPENDS", "SETITEMS", "ADDITEMS", "POP_MARK")
)
_NOT_DENSE = frozenset(
    f"torch._utils._rebuild_{kind}"
    for kind in ("sparse_tensor", "qtensor", "nested_tensor", "meta_tensor_no_storage")
)
_SIZED = (str, bytes, bytearray, list, tuple, dict, set, frozenset)


@dataclasses.dataclass(frozen=True)
class Name:
    """Stands for a class or function. `build` makes, out of data alone, what calling it would."""

    name: str
    build: Callable[..., Any] | None = None


@dataclasses.dataclass(eq=False)
class Unfinished:
    """An object that exists only once the pickle has given its state."""

    finish: Callable[[Any], Any]
    slots: list[int] = dataclasses.field(default_factory=list)


def needs_code(what: str) -> ValueError:
    return ValueError(
        f"loading it would run code, since its pickle {what}. If you trust the file, open it with "
        "torch.load(path, weights_only=False), or a lone pickle with pickle.load, and torch.save only its "
        "tensors and plain values (of a model, its state_dict())"
    )


def hashable(key: Any) -> Any:
    """The key, if hashing it is safe: a deep tuple overflows the stack, and a shared one takes forever."""
    waiting = [key]
    for _ in range(_LARGEST_KEY):
        if isinstance(part := waiting.pop(), tuple | frozenset):
            waiting += part
        if not waiting:
            return key
    raise ValueError(f"a key in its pickle is past the limit of {_LARGEST_KEY} parts")


class _Machine:
    def __init__(self, names: Mapping[str, Any], persistent: Callable[[Any], Any] | None) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._names, self._persistent = names, persistent
        self._copied = 0

    def run(self, instruction: str, argument: Any, position: int) -> None:
        stack = self.stack
        if instruction in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            slot = len(self._memo) if argument is None else argument
            self._memo[slot] = stack[-1]
            if isinstance(stack[-1], Unfinished):
                stack[-1].slots.append(slot)
        elif instruction in ("BINGET", "LONG_BINGET"):
            stack.append(self._memo[argument])
        elif instruction in _LITERALS:
            stack.append(argument)
        elif instruction in _FRESH:
            stack.append(_FRESH[instruction]())
        elif instruction == "MARK":
            self._marks.append(len(stack))
        elif instruction in _OPERANDS:
            count = _OPERANDS[instruction]
            start = self._marks.pop() if count is None else len(stack) - count
            operands, stack[start:] = stack[start:], []
            self._collect(instruction, operands)
        elif instruction in ("GLOBAL", "STACK_GLOBAL"):
            self._look_up(argument.replace(" ", ".") if argument else ".".join([stack.pop(-2), stack.pop()]))
        elif instruction in ("REDUCE", "NEWOBJ"):
            self._call(stack.pop(-2), stack.pop(), position)
        elif instruction == "BUILD":
            self._set_state(stack.pop(), position)
        elif instruction == "BINPERSID" and self._persistent is not None:
            stack.append(self._persistent(stack.pop()))
        elif instruction not in ("PROTO", "FRAME", "STOP"):
            raise needs_code(f"uses the instruction {instruction}")

    def _collect(self, instruction: str, operands: list[Any]) -> None:
        if instruction.startswith("TUPLE"):
            self.stack.append(tuple(operands))
        elif instruction == "FROZENSET":
            self.stack.append(frozenset(map(hashable, operands)))
        elif instruction.startswith("APPEND"):
            self._top(list, collections.deque).extend(operands)
        elif instruction == "ADDITEMS":
            self._top(set).update(map(hashable, operands))
        elif instruction.startswith("SETITEM"):
            target = self._top(dict)
            for key, value in zip(operands[::2], operands[1::2], strict=True):
                target[hashable(key)] = value

    def _top(self, *kinds: type) -> Any:
        if not isinstance(self.stack[-1], kinds):
            raise needs_code(f"changes a {type(self.stack[-1]).__name__}")
        return self.stack[-1]

    def _look_up(self, name: str) -> None:
        if name in _NOT_DENSE:
            raise ValueError(
                "it has sparse, quantized, nested or meta tensors, and only dense values can be read. Open it "
                "with torch.load, and save it again after to_dense() or dequantize()"
            )
        if name not in self._names:
            raise needs_code(f"refers to {name[:200]!r}")
        self.stack.append(self._names[name])

    def _call(self, callee: Any, arguments: Any, position: int) -> None:
        if not isinstance(callee, Name) or callee.build is None or type(arguments) is not tuple:
            raise needs_code(f"calls {callee.name if isinstance(callee, Name) else type(callee).__name__}")
        self._charge(arguments, position)
        self.stack.append(callee.build(*arguments))

    def _charge(self, arguments: tuple[Any, ...], position: int) -> None:
        """A pickle can hand one large value to many calls, and each may copy it."""
        self._copied += len(arguments) + sum(len(value) for value in arguments if isinstance(value, _SIZED))
        if self._copied > 8 * position + 2**20:
            raise ValueError("its pickle copies its own data past the limit of 8 times its size")

    def _set_state(self, state: Any, position: int) -> None:
        target = self._top(Unfinished, collections.OrderedDict)
        self._charge(state if type(state) is tuple else (state,), position)
        if isinstance(target, Unfinished):
            self.stack[-1] = target.finish(state)
            self._memo.update(dict.fromkeys(target.slots, self.stack[-1]))
        elif "_metadata" in state:
            target._metadata = state["_metadata"]


def load(stream: Any, names: Mapping[str, Any], persistent: Callable[[Any], Any] | None = None) -> Any:
    """The next pickle in a stream, which must be in memory or mapped, so that no length in it can lie."""
    machine, start = _Machine(names, persistent), stream.tell()
    for count, (instruction, argument, position) in enumerate(pickletools.genops(stream)):
        read = (position or start) - start
        if count > MAX_INSTRUCTIONS or read > MAX_BYTES:
            raise ValueError(
                f"its pickle is past the limit of {MAX_INSTRUCTIONS} instructions or {MAX_BYTES} bytes"
            )
        machine.run(instruction.name, argument, read)
    return machine.stack.pop()


def check_state(state: Any) -> Any:
    """The state, if it is all data, and within the limits with every shared part counted at each use."""
    weights: dict[int, int] = {}

    def weigh(node: Any, depth: int) -> int:
        if isinstance(node, Name | Unfinished):
            raise needs_code(f"holds {node.name if isinstance(node, Name) else 'an unfinished object'}")
        if isinstance(node, str | bytes | bytearray):
            return 1 + len(node) // 64
        if id(node) not in weights and (children := _children(node)):
            if depth >= limits.MAX_DEPTH:
                raise ValueError(limits.TOO_DEEP)
            weights[id(node)] = 1 + sum(weigh(child, depth + 1) for child in children)
        return weights.get(id(node), 1)

    if weigh(state, 0) > MAX_ENTRIES:
        raise ValueError(f"its pickle is past the limit of {MAX_ENTRIES} entries")
    return state


def _children(node: Any) -> list[Any]:
    if isinstance(node, dict):
        return [*node, *node.values(), *getattr(node, "__dict__", {}).values()]
    if isinstance(node, list | tuple | set | frozenset | collections.deque):
        return list(node)
    return list(vars(node).values()) if type(node).__name__.endswith("Namespace") else []
