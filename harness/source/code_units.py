"""Cuts a file of any language into units of code, which stay the same however the file is laid out.

A unit is a statement, or the head of a block, without comments, docstrings and white space. One that would
not fit on a line is cut at its outermost brackets and commas, as a formatter would cut it.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

Units = dict[str, list[int]]  # each unit, with the line on which each of its statements starts

_LIKE_C = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".hip", ".inl", ".rs", ".proto", ".js", ".go")
_STRING = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
_LONG_STRING = r"""\"\"\"(?:\\.|[^\\])*?\"\"\"|'''(?:\\.|[^\\])*?'''"""
_PYTHON = re.compile(rf"(?P<comment>#[^\n]*|\\\n)|{_LONG_STRING}|{_STRING}|(?P<mark>[][(){{}}\n])", re.DOTALL)
_C = re.compile(
    r"""(?P<comment>//[^\n]*|/\*.*?\*/|\\\n)|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
    r"|(?P<directive>^[ \t]*#(?!define)[^\n/]*)|(?P<mark>[();{}])",
    re.DOTALL | re.MULTILINE,
)
_LINES = re.compile(r"(?P<comment>(?<!\S)#[^\n]*)|(?P<mark>\n)")
_NO_CODE = re.compile(r"""\s*([rb]?(\"\"\"|''')|from \S+ import\b|import \w|#\s*include|use \w)""")
_TOKEN = re.compile(rf"{_STRING}|[][(){{}},]")
_LINE_WIDTH = 70


def units_of(path: str, content: bytes) -> Units:
    """Imports are left out: they follow from the rest, and tools add and drop them."""
    units: Units = {}
    if b"\0" not in content[:8000]:
        for line, statement in _statements(
            path, content.decode("utf-8-sig", "replace").replace("\r\n", "\n")
        ):
            for unit in _units(statement):
                units.setdefault(unit, []).append(line)
    return units


def squeezed(text: str) -> str:
    """Keep only the letters, digits and operators of some code, by which it can be looked for quickly."""
    return re.sub(r"""[][\s(){},;\\"']+""", "", text)


def _statements(path: str, text: str) -> Iterator[tuple[int, str]]:
    pattern = _PYTHON if path.endswith((".py", ".pyi")) else _C if path.endswith(_LIKE_C) else _LINES
    opening, closing = ("(", ")") if pattern is _C else ("([{", ")]}")
    parts: list[str] = []
    depth = start = began = 0
    line = 1
    for found in pattern.finditer(text + "\n;"[: 1 + (pattern is _C)]):
        if (kind := found.lastgroup) == "comment":
            parts.append(text[start : found.start()])
            start = found.end()
        elif kind == "mark" and found[0] in opening:
            depth += 1
        elif kind == "mark" and found[0] in closing:
            depth = max(0, depth - 1)
        elif kind and not depth:
            end = found.end() if kind == "directive" else found.start()
            if statement := "".join([*parts, text[start:end]]).strip():
                first = text.find(statement.split(None, 1)[0], began, end)
                yield line + text.count("\n", began, max(began, first)), statement
            line += text.count("\n", began, found.end())
            parts, start, began = [], found.end(), found.end()


@functools.lru_cache(1 << 17)
def _units(statement: str) -> tuple[str, ...]:
    if _NO_CODE.match(statement):
        return ()
    text = re.sub(r"\s+", "", statement).replace("'", '"')
    text = re.sub(r'"[fr]?"(?=[^",)\]}:])', "", re.sub(r",(?=[])}])", "", text))  # strings in a row are one
    return tuple(unit for unit in _cut(_without_wrapping(text)) if re.search(r"\w", unit))


def _without_wrapping(text: str) -> str:
    """Drop the brackets that only let a condition or a value go over several lines."""
    found = re.fullmatch(r"(if|elif|while|return|assert|with|[^()]*?=)\((.*)\)(:?)", text)
    if not found:
        return text
    depths = [0]
    for mark in _TOKEN.findall(found[2]):
        depths.append(depths[-1] + (mark == "(") - (mark == ")"))
    return "".join(found.groups()) if min(depths) == 0 else text


def _cut(text: str) -> Iterator[str]:
    cuts, depth = [], 0
    for found in _TOKEN.finditer(text) if len(text) > _LINE_WIDTH else ():
        depth += found[0] in "([{"
        if depth == 1 and found[0] in "([{,)]}":
            cuts.append(found.start())
        depth -= found[0] in ")]}"
    if not cuts:
        yield text
        return
    for start, end in zip([-1, *cuts], [*cuts, len(text)], strict=True):
        yield from _cut(text[start + 1 : end])
