"""Cuts a source file into places: stretches of code that are entered only at their start.

A place's number comes from its own text and from the way into it, not from its line. So if every place that
a case entered is also in another tree, the case runs the same code there.
"""

from __future__ import annotations

import ast
import collections
import functools
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from vllm_harness.records.probes import BLOCK, MODULE, probe_number

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_EXITS = (ast.Return, ast.Continue, ast.Break)
# Another compiler reads these functions, so their Python never runs, and must stay as it is written.
_COMPILED = re.compile(
    r"(?m)^\s*@[\w.]*(jit|\.kernel|\.script|prim_func|vectorize|constexpr_function|dsl_user_op|traced|\basm)\b"
)
_COMMENT_LINES = re.compile(rb"(?m)^\s*#.*")

Part = ast.stmt | ast.ExceptHandler | ast.match_case


@dataclass(eq=False)
class Place:
    """All that runs on import is one place. So is a whole kernel."""

    file: str
    way_in: int
    parent: Place | None
    block: list[ast.stmt]
    index: int  # where in `block` it begins
    function: str = ""  # the qualified name of the one that holds it
    is_kernel: bool = False
    texts: list[str] = field(default_factory=list)

    @functools.cached_property
    def number(self) -> int:
        within = _digest("\0".join(self.texts), self.way_in)
        return probe_number(self.file, within, BLOCK if self.parent else MODULE, self.function)


@dataclass(frozen=True, eq=False)
class Statement:
    """Of a compound statement, only the head. An `except` or a `case` is a statement of its own."""

    node: Part
    text: str
    block: list[ast.stmt]  # where its probe goes: that of a `def` counts only once the function is called
    index: int
    place: Place
    scope: str
    around: tuple[Statement, ...]  # the outermost first
    branch: str  # of the statement around it, such as "orelse"

    @property
    def line(self) -> int:
        return _start(self.node)[0]


class Outline:
    def __init__(self, file: str, source: bytes) -> None:
        """Raises SyntaxError or ValueError for what is not Python."""
        self.file, self.tree = file, ast.parse(source, file)
        self._lines = source.removeprefix(b"\xef\xbb\xbf").splitlines()
        self.statements: list[Statement] = []
        self.places = [Place(file, 0, None, self.tree.body, _first_free(self.tree.body))]
        self._walk(self.tree.body, self.places[0], 0, "", (), "body")

    def _walk(
        self,
        block: list[ast.stmt],
        place: Place,
        way_in: int,
        scope: str,
        around: tuple[Statement, ...],
        branch: str,
    ) -> bool:
        """Whether the block can be left before its end, other than by an exception."""
        may_exit, seen = False, collections.Counter[str]()
        for index, node in enumerate(block):
            if _is_text(node):
                continue
            text = self._head(node)
            seen[text] += 1
            way = _digest(f"{seen[text]} {text}", way_in)
            place.texts.append(f"{len(around)} {text}")
            if isinstance(node, FUNCTIONS):
                self._function(node, text, place, way, scope, around, branch)
                continue
            at = max(index, _first_free(block))
            self.statements.append(
                statement := Statement(node, text, block, at, place, scope, around, branch)
            )
            exits = self._branches(statement, way) or isinstance(node, _EXITS)
            may_exit |= exits
            if exits and index + 1 < len(block) and not place.is_kernel:
                place.texts.append("and more")
                place = self._add(Place(self.file, way, place, block, index + 1, place.function))
        return may_exit

    def _function(
        self,
        node: ast.FunctionDef | ast.AsyncFunctionDef,
        text: str,
        place: Place,
        way: int,
        scope: str,
        around: tuple[Statement, ...],
        branch: str,
    ) -> None:
        name, first = f"{scope}.{node.name}".lstrip("."), _first_free(node.body)
        if not place.is_kernel:
            is_kernel = bool(_COMPILED.search(text))
            place = self._add(Place(self.file, way, place, node.body, first, name, is_kernel))
        self.statements.append(head := Statement(node, text, node.body, first, place, name, around, branch))
        self._walk(node.body, place, way, name, (*around, head), "body")

    def _branches(self, statement: Statement, way_in: int) -> bool:
        node, may_exit = statement.node, False
        is_class = isinstance(node, ast.ClassDef)
        scope = f"{statement.scope}.{getattr(node, 'name', '')}".lstrip(".") if is_class else statement.scope
        for number, (holder, branch, block) in enumerate(_blocks(node)):
            place, around = statement.place, (*statement.around, statement)
            label = f"{number} {branch} {'' if holder is node else self._head(holder)}"
            way = _digest(label, way_in)
            place.texts.append(label)
            if place.parent and not (place.is_kernel or is_class):
                place = self._add(Place(self.file, way, place, block, 0, place.function))
            if holder is not node:
                clause = Statement(holder, self._head(holder), block, 0, place, scope, around, branch)
                self.statements.append(clause)
                around = (*around, clause)
            may_exit |= self._walk(block, place, way, scope, around, branch)
        return may_exit

    def _add(self, place: Place) -> Place:
        self.places.append(place)
        return place

    def _head(self, node: Part) -> str:
        """Its text up to its first block, with its decorators."""
        inner = getattr(node, "body", None) or getattr(node, "cases", None)
        end = (
            _top(inner[0]) if inner else (getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0))
        )
        first, column = _top(node)
        lines = self._lines[first - 1 : end[0]]
        lines[-1] = lines[-1][: end[1]]
        lines[0] = lines[0][column:]
        text = _COMMENT_LINES.sub(b"", b"\n".join(lines)) if inner else b"\n".join(lines)
        return text.rstrip().decode(errors="replace")


def _blocks(node: Part) -> Iterator[tuple[Part, str, list[ast.stmt]]]:
    for clause in (*getattr(node, "handlers", ()), *getattr(node, "cases", ())):
        yield clause, "body", clause.body
    for branch in ("body", "orelse", "finalbody"):
        if block := getattr(node, branch, None):
            yield node, branch, block


def _start(node: Part) -> tuple[int, int]:
    located = node.pattern if isinstance(node, ast.match_case) else node
    return located.lineno, located.col_offset


def _top(node: Part) -> tuple[int, int]:
    decorators = getattr(node, "decorator_list", None)
    return (decorators[0].lineno, 0) if decorators else _start(node)


def _is_text(node: ast.stmt) -> bool:
    return (
        isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and type(node.value.value) is str
    )


def _first_free(block: list[ast.stmt]) -> int:
    """A docstring and imports from `__future__` must stay first."""
    for index, node in enumerate(block):
        if not (_is_text(node) or (isinstance(node, ast.ImportFrom) and node.module == "__future__")):
            return index
    return len(block)


def _digest(text: str, start: int) -> int:
    return zlib.crc32(text.encode(), start)
