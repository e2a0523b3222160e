"""Which statements of a file are changed. Layout, comments, docstrings and moved functions change none."""

from __future__ import annotations

import ast
import collections
import copy
import difflib
import itertools
from collections.abc import Iterator, Sequence

from vllm_harness.inside.places import Outline, Statement

_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")


def changed_statements(old: Outline, new: Outline) -> list[Statement]:
    """Those of `new`. Where some were only removed from a function, their neighbour stands for them."""
    before = _by_scope(old)
    found = (
        item for scope, after in _by_scope(new).items() for item in _changed(before.get(scope, []), after)
    )
    return sorted({item.line: item for item in found if not _is_for_type_checkers(item)}.values(), key=_line)


def _changed(old: Sequence[Statement], new: Sequence[Statement]) -> Iterator[Statement]:
    if [_key(item, item.text) for item in old] == [_key(item, item.text) for item in new]:
        return
    was, now = ([_key(item, ast.dump(head_of(item))) for item in side] for side in (old, new))
    for action, gone, _, start, end in difflib.SequenceMatcher(None, was, now, autojunk=False).get_opcodes():
        if action in ("replace", "insert"):
            yield from new[start:end]
        elif action == "delete" and old[gone].place.function:
            follows = start < len(new) and len(new[start].around) == len(old[gone].around)
            yield new[start if follows else max(0, start - 1)]


def _by_scope(outline: Outline) -> dict[str, list[Statement]]:
    scopes = collections.defaultdict(list)
    for statement in outline.statements:
        scopes[statement.scope].append(statement)
    return scopes


def _key(statement: Statement, text: str) -> tuple[int, str, str]:
    return len(statement.around), statement.branch, text


def head_of(statement: Statement) -> ast.AST:
    """Without the blocks that it holds."""
    head = copy.copy(statement.node)
    vars(head).update({name: [] for name in _BLOCKS if hasattr(head, name)})
    return head


def _is_for_type_checkers(statement: Statement) -> bool:
    chain = (*statement.around, statement)
    return any(
        inner.branch == "body" and outer.text.startswith(("if TYPE_CHECKING:", "if typing.TYPE_CHECKING:"))
        for outer, inner in itertools.pairwise(chain)
    )


def _line(statement: Statement) -> int:
    return statement.line
