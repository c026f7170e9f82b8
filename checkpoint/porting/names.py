"""`rename` rules, and the spellings of a position that count as one name."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

# One name, several that share a fused or stacked layer, or None to leave the layer out.
NewName = str | Sequence[str] | None
Rename = Mapping[Any, NewName] | Callable[[str], NewName] | None


def join(*names: str) -> str:
    return ".".join(part for name in names for part in re.split(r"[./]", name) if part)


def parents(name: str) -> list[str]:
    """`a.b.c` gives "", `a` and `a.b`."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(len(parts))]


def part_of(name: str) -> tuple[str, int]:
    """`qkv[1]` gives `qkv` and 1, and a plain name itself and -1."""
    match = re.fullmatch(r"(.*)\[(\d+)\]", name)
    return (match[1], int(match[2])) if match else (name, -1)


def is_under(name: str, above: str) -> bool:
    """Whether `name` is `above`, or lies in it."""
    return not above or f"{name}.".startswith(f"{above}.")


def spelling(name: str) -> str:
    """The same for `blocks.0` and Linen's `blocks_0`, and for `0` and a Flax Sequential's `layers.0`."""
    return re.sub(r"(^|\.)layers(?=\.\d+(\.|$))", "", re.sub(r"_(\d+)(?=[.[]|$)", r".\1", name)).lstrip(".")


class Index:
    """Finds a name as it is, or else under the only other spelling that it has."""

    def __init__(self, names: Iterable[str]) -> None:
        self.spellings: dict[str, set[str]] = {}
        for name in names:
            self.spellings.setdefault(spelling(name), set()).add(name)

    def find(self, name: str) -> str:
        found = self.spellings.get(spelling(name), set())
        return next(iter(found)) if len(found) == 1 else name


def renamer(rename: Rename) -> Callable[[str], list[str]]:
    """A function from a name to its new names, of which there are none for a layer that is left out."""
    if rename is None:
        return lambda name: [name]
    if isinstance(rename, Mapping):
        rules = [rule for old, new in rename.items() for rule in _rules(old, new)]
        rules.sort(key=lambda rule: (-rule[0].count("."), rule[0].count("*")))
        return lambda name: _apply(rules, name)
    if callable(rename):
        return lambda name: _new_names(rename(name), name)
    raise TypeError(f"rename is a mapping or a function of a layer's name, not a {type(rename).__name__}.")


def _rules(old: Any, new: NewName) -> list[tuple[str, list[str]]]:
    """Several old names are the parts of one new layer."""
    if not isinstance(old, tuple):
        return [(join(str(old)), _new_names(new, old))]
    names = _new_names(new, str(old))
    return [(join(part), [f"{name}[{i}]" for name in names]) for i, part in enumerate(old)]


def _new_names(new: NewName, old: str) -> list[str]:
    names = [] if new is None else list(new) if isinstance(new, list | tuple) else [new]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"rename gives {new!r} for {old!r}. It must give a name, a tuple of names or None.")
    return [join(str(name)) for name in names]


def _apply(rules: list[tuple[str, list[str]]], name: str) -> list[str]:
    """Goes through the name once from the left, so that no rule sees what another has written."""
    results, rest = dict(rules).get("", [""]), name
    while rest:
        part, _, after = rest.partition(".")
        pieces = [part]
        for old, new in rules:
            if old and (match := re.match(re.escape(old).replace(r"\*", "([^.]+)") + r"(?:\.|$)", rest)):
                pieces, after = [_fill(piece, match.groups()) for piece in new], rest[match.end() :]
                break
        results, rest = [join(result, piece) for result in results for piece in pieces], after
    return results


def _fill(pattern: str, captured: Sequence[str]) -> str:
    for text in captured:
        pattern = pattern.replace("*", text, 1)
    return pattern


def inverse(rename: Callable[[str], list[str]], names: Iterable[str]) -> Callable[[str], list[str]]:
    """Undoes rules that were written for `names`."""
    origins: dict[str, dict[int, str]] = {}
    for name in sorted(names, key=len, reverse=True):
        for i, new in enumerate(found := rename(name)):
            whole, position = part_of(new)
            origins.setdefault(whole, {})[position] = f"{name}[{i}]" if found[1:] else name
    index = Index(origins)
    return lambda name: [x for _, x in sorted(origins.get(index.find(name), {0: name}).items())]
