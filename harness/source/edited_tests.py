"""What a change does to the tree's own tests."""

from __future__ import annotations

import ast
import collections
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from vllm_harness.inside.places import FUNCTIONS

TEST_FILE = re.compile(r"tests/(.*/)?(test_[^/]*|[^/]*_test)\.py")
_EXCUSES = re.compile(r"skip|xfail")

Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass
class EditedTests:
    """Test functions, by ids such as "tests/test_x.py::TestX::test_y"."""

    added: list[str] = field(default_factory=list)
    edited: list[str] = field(default_factory=list)  # as the head has them
    dropped: list[str] = field(default_factory=list)  # the base's: deleted, or left with only less to check
    rewritten: list[str] = field(default_factory=list)  # the base's, of those that now check something else
    hints: set[str] = field(default_factory=set)  # values that come or go, which may be parameters


def functions_in(file: str, source: bytes) -> dict[str, list[ast.AST]]:
    """Return each test function, followed by the constants and helpers of its file that it names."""
    try:
        with warnings.catch_warnings(action="ignore"):
            body = ast.parse(source).body
    except (SyntaxError, ValueError):
        return {}
    shared = {name: node for node in body for name in _defined(node) if not name.lower().startswith("test")}
    found: dict[str, list[ast.AST]] = {}
    for name, function in _tests(file, body):
        nodes = list(ast.walk(function))
        names = {getattr(node, "id", None) or getattr(node, "arg", "") for node in nodes}
        found[name] = [function, *(node for key, node in shared.items() if key in names)]
    return found


def edited_tests(before: Mapping[str, bytes], after: Mapping[str, bytes]) -> EditedTests:
    """Both have the same test files, which are empty where a side lacks them."""
    old, new = (
        {name: parts for file, source in side.items() for name, parts in functions_in(file, source).items()}
        for side in (before, after)
    )
    moved = {_own_name(name): name for name in new if name not in old}
    edits = EditedTests(added=[name for name in new if name not in old])
    for name, parts in old.items():
        heir = name if name in new else moved.get(_own_name(name), "")
        was, now = _pieces(parts), _pieces(new.get(heir, []))
        if heir != name and heir in edits.added and was == now:
            edits.added.remove(heir)
        if was == now:
            continue
        edits.edited += [name] * (heir == name)
        edits.hints |= {piece for piece in (was - now) + (now - was) if re.fullmatch(r"[\w.-]{2,40}", piece)}
        gained = [piece for piece in now - was if not _EXCUSES.search(piece)]
        is_excused = any(map(_EXCUSES.search, now - was))
        if not gained or (is_excused and not was - now):
            edits.dropped.append(name)
        elif was - now:
            edits.rewritten.append(name)
    return edits


def _own_name(test: str) -> str:
    return test.rpartition("::")[2]


def _tests(prefix: str, body: list[ast.stmt]) -> Iterator[tuple[str, Function]]:
    for node in body:
        if isinstance(node, FUNCTIONS) and node.name.startswith("test"):
            yield f"{prefix}::{node.name}", node
        elif isinstance(node, ast.ClassDef):
            yield from _tests(f"{prefix}::{node.name}", node.body)


def _defined(node: ast.stmt) -> list[str]:
    targets = getattr(node, "targets", None) or [getattr(node, "target", node)]
    return [
        name for target in targets if (name := getattr(target, "id", None) or getattr(target, "name", ""))
    ]


def _pieces(parts: list[ast.AST]) -> collections.Counter[str]:
    """Cut a test into its statements, and its lists of parameters into their entries."""
    return collections.Counter(piece for part in parts for piece in _cut(part))


def _cut(node: ast.AST) -> Iterator[str]:
    value = getattr(node, "value", None)
    if isinstance(node, ast.Expr) and isinstance(value, ast.Constant):  # a docstring
        return
    if isinstance(node, ast.List):
        for item in node.elts:
            yield str(item.value) if isinstance(item, ast.Constant) else ast.unparse(item)
    elif isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(value, ast.List):
        yield from _cut(value)
    elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("parametrize"):
        for argument in node.args:
            yield from _cut(argument)
    elif isinstance(node, ast.stmt | ast.ExceptHandler) and hasattr(node, "body"):
        for child in ast.iter_child_nodes(node):
            yield from _cut(child)
    elif text := ast.unparse(node):
        yield text
