"""The `raise` and `assert` statements of a source file, and their messages without the values."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Guard:
    statement: Literal["raise", "assert"]
    function: str
    line: int
    end_line: int
    template: str  # empty where the message is not written out at the statement


def without_values(message: str) -> str:
    """A message with paths, numbers, lists and config classes blanked, where no source gives a template."""
    message = re.sub(r"(?<![\w.])/[\w./-]+|0x[0-9a-f]+|\[[^\[\]]*\]", "{}", message.strip().split("\n")[0])
    message = re.sub(r"'\w+Config' object", "{} object", message)  # the class is the case's model's
    return re.sub(r"(?<![\w.])-?\d[\d.e+-]*", "{}", message)[:200]


def _parsed(path: str) -> ast.Module:
    try:
        return ast.parse(Path(path).read_bytes())
    except (OSError, SyntaxError):
        return ast.Module([], [])


@functools.cache
def guards_of(path: str) -> tuple[Guard, ...]:
    found: list[Guard] = []
    _collect(_parsed(path).body, "", found)
    return tuple(found)


@functools.cache
def expression_at(path: str, start: tuple[int, int], end: tuple[int, int]) -> str:
    """The least source that spans two positions, each a line and a column, whatever its layout."""
    around = [
        node
        for node in _operations(_parsed(path))
        if (node.lineno, node.col_offset) <= start and end <= (node.end_lineno or 0, node.end_col_offset or 0)
    ]
    return _source(around[-1]) if around else ""  # the walk is breadth first


def expressions_in(path: str, function: str) -> set[str]:
    """All that `expression_at` could give inside the functions of that name, in any class."""
    name = function.rpartition(".")[2]
    owners = (node for node in ast.walk(_parsed(path)) if getattr(node, "name", "") == name)
    return {_source(node) for owner in owners for node in _operations(owner)}


def _operations(tree: ast.AST) -> Iterator[ast.expr | ast.stmt]:
    return (
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.expr | ast.stmt) and not isinstance(node, ast.Name | ast.Constant)
    )


def _source(node: ast.AST) -> str:
    return ast.unparse(node).partition("\n")[0][:300]


def guard_at(path: str, line: int) -> Guard | None:
    return next((guard for guard in guards_of(path) if guard.line <= line <= guard.end_line), None)


def _collect(body: list[ast.stmt], scope: str, found: list[Guard]) -> None:
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            _collect(node.body, f"{scope}.{node.name}".lstrip("."), found)
        elif isinstance(node, ast.Raise | ast.Assert):
            found.append(_guard(node, scope))
        else:
            for block in blocks_of(node):
                _collect(block, scope, found)


def blocks_of(node: ast.stmt) -> list[list[ast.stmt]]:
    holders = (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ()))
    return [getattr(holder, name, []) for holder in holders for name in ("body", "orelse", "finalbody")]


def _guard(node: ast.Raise | ast.Assert, scope: str) -> Guard:
    lines = node.lineno, node.end_lineno or node.lineno
    if isinstance(node, ast.Assert):
        return Guard("assert", scope, *lines, _template(node.msg) or f"assert {ast.unparse(node.test)}")
    argument = node.exc.args[0] if isinstance(node.exc, ast.Call) and node.exc.args else None
    return Guard("raise", scope, *lines, _template(argument))


def _template(node: ast.expr | None) -> str:
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.JoinedStr(values=parts):
            return "".join(_template(part) or "{}" for part in parts)
        case ast.BinOp(op=ast.Add(), left=left, right=right) if _template(left) or _template(right):
            return (_template(left) or "{}") + (_template(right) or "{}")
        case ast.BinOp(op=ast.Mod(), left=text) | ast.Call(func=ast.Attribute(value=text, attr="format")):
            return _template(text)
    return ""
