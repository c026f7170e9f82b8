"""What each line of a function does with the names that it uses."""

from __future__ import annotations

import dataclasses
import dis
import functools
import itertools
import re
from collections.abc import Iterator
from types import CodeType
from typing import Any, Literal

_REFLECTIVE = {
    "vars",
    "__dict__",
    "globals",
    "attrgetter",
    "asdict",
    "astuple",
    "replace",
    "copy",
    "deepcopy",
}
_BY_STRING = {"getattr", "hasattr", "setattr", "delattr"}
_MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "clear"}
_OPERAND = r"LOAD_(CONST|FAST|FAST_CHECK|DEREF|GLOBAL)( LOAD_ATTR)*"
_FORMATS_ATTRIBUTE = re.compile(r"\{\w*\.\w")
_METHOD = "LOAD_(ATTR|METHOD)"
_SPELLS_NAME = f"{_OPERAND} LOAD_CONST (LOAD_CONST )?(PRE)?CALL"
_COMPARES = "(IS_OP|COMPARE_OP|CONTAINS_OP)"
_TORCH_CLASSES = {"Tensor", "Parameter"}
Use = Literal["load", "item", "store", "append", "append to item", "store item", "increment"]


@dataclasses.dataclass(eq=False)
class Line:
    globals: set[str] = dataclasses.field(default_factory=set)
    names: set[str] = dataclasses.field(default_factory=set)
    """Attributes, variables of closures, and strings that may name an attribute."""
    uses: set[tuple[str, Use]] = dataclasses.field(default_factory=set)
    """An "item" has a key that the line spells out. The later kinds leave the code ignorant of the name's value."""
    imports: set[str] = dataclasses.field(default_factory=set)
    reflective: bool = False
    """It may use attributes that it does not spell out."""
    mutates: bool = False
    identified: set[tuple[str, bool]] = dataclasses.field(default_factory=set)
    """The names on either side of an `is` that has no constant, and whether each is an attribute."""
    identifies_a_result: bool = False
    """One side is a call's result or an item, which may be any object."""
    compares_class: Literal["type", "__class__"] | None = None
    """How it gets a class to compare with torch's, as in `type(x) is torch.Tensor`."""


def _starts(steps: list[dis.Instruction], pattern: str) -> bool:
    return bool(re.match(pattern, " ".join(step.opname for step in steps[:10])))


def _is_name(constant: Any) -> bool:
    return type(constant) is str and constant.isidentifier()


def _use_of(step: dis.Instruction, rest: list[dis.Instruction]) -> Use:
    if step.opname.startswith(("STORE", "DELETE")):
        return "store" if step.opname.startswith("STORE") else "load"
    if _starts(rest, _METHOD) and rest[0].argval in ("append", "extend"):
        return "append"
    if _starts(rest, f"{_OPERAND} BINARY_SUBSCR {_METHOD}"):
        after = rest[[x.opname for x in rest].index("BINARY_SUBSCR") + 1]
        if after.argval in ("append", "extend"):
            return "append to item"
    gets = _starts(rest, f"{_METHOD} LOAD_CONST ({_OPERAND} )?(PRE)?CALL") and rest[0].argval == "get"
    if (gets or _starts(rest, "LOAD_CONST BINARY_SUBSCR")) and _is_name(rest[gets].argval):
        return "item"
    return "store item" if _starts(rest, f"{_OPERAND} STORE_SUBSCR") else "load"


def _note_operands_of_is(line: Line, before: list[dis.Instruction]) -> None:
    left = next((i for i in reversed(range(len(before))) if before[i].opname != "LOAD_ATTR"), 0) - 1
    is_plain = left >= 0 and "LOAD_" in before[left + 1].opname  # Otherwise the left side ends farther back.
    ends = before[-1:] + before[left : left + 1] * is_plain
    if any(x.opname == "LOAD_CONST" for x in ends) or "type" in line.globals:
        return
    if is_computed := not (is_plain and "LOAD_" in ends[-1].opname):
        ends = [x for x in before if "LOAD_FAST" in x.opname]
    line.identifies_a_result |= is_computed
    line.identified |= {(x.argval, x.opname == "LOAD_ATTR") for x in ends if type(x.argval) is str}


def _way_to_class(steps: list[dis.Instruction]) -> Literal["type", "__class__"] | None:
    for i, step in enumerate(steps):
        is_class = (step.opname, step.argval) == ("LOAD_ATTR", "__class__")
        if is_class and _starts(steps[i + 1 :], f"({_OPERAND} )+(BUILD_TUPLE )?{_COMPARES}"):
            return "__class__"
    # The lowest bit says that the global is loaded to be called.
    calls = [int(x.arg or 0) & 1 for x in steps if (x.opname, x.argval) == ("LOAD_GLOBAL", "type")]
    return "type" if calls and all(calls) and any(re.match(_COMPARES, x.opname) for x in steps) else None


def _analyse(steps: list[dis.Instruction]) -> Line:
    line, uses = Line(), list[tuple[str, Use]]()
    for i, step in enumerate(steps):
        name, kind = step.argval, step.opname.partition("_")[2]
        if step.opname == "IMPORT_NAME":
            line.imports |= {name, name.partition(".")[0]}
        elif kind in ("GLOBAL", "NAME", "ATTR", "METHOD", "SUPER_ATTR", "DEREF", "FROM"):
            (line.globals if kind in ("GLOBAL", "NAME") else line.names).add(name)
            uses.append((name, _use_of(step, steps[i + 1 :])))
            line.reflective |= name in _BY_STRING and not _starts(steps[i + 1 :], _SPELLS_NAME)
            if uses[-1][1] == "store" and steps[i - 1].argrepr in ("+=", "-=") and (name, "load") in uses:
                uses.pop()
                uses[uses.index((name, "load"))] = name, "increment"
        elif step.opname == "IS_OP":
            _note_operands_of_is(line, steps[:i])
        elif kind == "CONST" and _is_name(name):
            line.names.add(name)
            is_nested = _starts(steps[i + 1 :], "BINARY_SUBSCR") and _use_of(step, steps[i + 2 :]) == "item"
            uses.append((name, "item" if is_nested else "load"))
        elif kind == "CONST" and type(name) is str:
            line.reflective |= bool(_FORMATS_ATTRIBUTE.search(name))
    line.uses, operations = set(uses), {step.opname for step in steps}
    line.reflective |= bool((line.names | line.globals) & _REFLECTIVE or line.globals & {"eval", "exec"})
    line.reflective |= "MATCH_CLASS" in operations
    if (line.names | line.globals) & {"modules", "import_module", "__import__"}:
        line.imports |= {x.argval for x in steps if x.opname == "LOAD_CONST" and type(x.argval) is str}
    if line.globals & _BY_STRING - {"getattr", "hasattr"} or "__setattr__" in line.names:
        line.uses |= {(name, "store") for name in line.names}
    line.mutates = bool(line.names & _MUTATORS or operations & {"STORE_SUBSCR", "DELETE_SUBSCR"})
    line.compares_class = _way_to_class(steps) if (line.names | line.globals) & _TORCH_CLASSES else None
    return line


@functools.lru_cache(4096)
def lines_of(code: CodeType) -> dict[int | None, Line]:
    steps: dict[int | None, list[dis.Instruction]] = {}
    for step in dis.get_instructions(code):
        found = steps.setdefault(step.positions and step.positions.lineno, [])
        if step.opname.count("LOAD_FAST") == 2 or step.opname == "STORE_FAST_LOAD_FAST":  # From Python 3.13.
            names = step.argval[step.opname.startswith("STORE") :]
            found += [step._replace(opname="LOAD_FAST", argval=name) for name in names]
        elif step.opname not in ("EXTENDED_ARG", "SWAP"):
            found.append(step)
    return {number: _analyse(found) for number, found in steps.items()}


def loaded_later(code: CodeType, offset: int) -> set[str]:
    """The variables whose values at this offset the code may still use, in a loop's next turn too."""
    steps = list(dis.get_instructions(code))
    later = [x for x in steps if x.offset > offset]
    start = min((x.argval for x in later if "BACKWARD" in x.opname), default=offset)
    first, has_branched = dict[str, bool](), False
    for step, following in itertools.pairwise(
        (*later, *(x for x in steps if start <= x.offset <= offset), steps[0])
    ):
        accesses = re.findall("(LOAD|STORE)_(?:FAST|DEREF|CLOSURE)", step.opname)
        names = step.argval if type(step.argval) is tuple else [step.argval]  # Two, from Python 3.13.
        if following.opname == "LOAD_ATTR" and following.argval in ("shape", "dtype", "ndim", "size"):
            accesses = accesses[:-1]
        has_branched |= "JUMP" in step.opname or step.opname == "FOR_ITER"
        for access, name in zip(accesses, names, strict=False):
            if (
                access == "LOAD" or step.offset < offset or not has_branched
            ):  # A store may be on another branch.
                first.setdefault(name, access == "LOAD")
    return {name for name, is_loaded in first.items() if is_loaded}


def all_lines(code: CodeType) -> Iterator[Line]:
    """Those of the functions inside it too."""
    yield from lines_of(code).values()
    for inner in code.co_consts:
        yield from all_lines(inner) if isinstance(inner, CodeType) else ()
