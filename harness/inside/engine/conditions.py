"""Reads vLLM's validation code for its guards, and for the names and constants that lead to each."""

from __future__ import annotations

import ast
import collections
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from vllm_harness.inside.statements import blocks_of, guard_at
from vllm_harness.strategies.engine.option_space import GuardSite

_VALIDATION = (
    "config/**/*.py",
    "engine/arg_utils.py",
    "platforms/cuda.py",
    "v1/worker/gpu/spec_decode/**/*config*.py",
)
_SMALL_FUNCTION_NAMES = 25  # a helper with more names than this says nothing about any one of them


def names_in(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Name):
            names.add(node.attr if isinstance(node, ast.Attribute) else node.id)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.update(word.replace("-", "_") for word in re.findall(r"\w+(?:[-_]\w+)+|^\w+$", node.value))
    return names - {"self", "cls"}


def constants_in(tree: ast.AST) -> Iterator[Any]:
    for node in ast.walk(tree):
        if (
            isinstance(node, ast.Constant)
            and type(node.value) in (int, float, str)
            and " " not in str(node.value)
        ):
            yield node.value
        elif isinstance(node, ast.Attribute) and node.attr.isupper():  # a member of an enum
            yield node.attr


class ValidationSource:
    def __init__(self, package: Path) -> None:
        self.names: set[str] = set()
        self.compared: dict[str, list[Any]] = collections.defaultdict(list)  # the constants that a name meets
        self._definitions: dict[str, list[ast.AST]] = collections.defaultdict(list)
        self._call_conditions: dict[str, list[ast.AST]] = collections.defaultdict(list)
        self._found: list[tuple[Path, ast.stmt, list[ast.AST], dict[str, list[ast.AST]]]] = []
        self._package = package
        for path in sorted({path for pattern in _VALIDATION for path in package.glob(pattern)}):
            tree = ast.parse(path.read_bytes())
            self.names |= names_in(tree)
            self._note_comparisons(tree)
            self._walk(path, tree.body, [], self._definitions)

    def guards(self) -> Iterator[GuardSite]:
        for path, node, conditions, variables in self._found:
            if (guard := guard_at(str(path), node.lineno)) is None:
                continue
            owner, _, function = guard.function.rpartition(".")
            near = self.expanded([node] if isinstance(node, ast.Assert) else conditions[-1:], variables)
            far = self.expanded([*conditions, *self._call_conditions[function][:6]], variables)
            near_names = {name for tree in (*near, node) for name in names_in(tree)}
            section = re.sub(r"(?<!^)(?=[A-Z])", "_", owner).lower()
            yield GuardSite(
                file=f"vllm/{path.relative_to(self._package)}",
                line=guard.line,
                function=guard.function,
                template=guard.template,
                near=tuple(sorted(near_names)),
                far=tuple(sorted({section, *(name for tree in far for name in names_in(tree))} - near_names)),
                constants=tuple(
                    dict.fromkeys(value for tree in (*near, *far) for value in constants_in(tree))
                ),
            )

    def _walk(
        self, path: Path, body: list[ast.stmt], conditions: list[ast.AST], variables: dict[str, list[ast.AST]]
    ) -> None:
        for node in body:
            if isinstance(node, ast.ClassDef):
                self._walk(path, node.body, [], collections.defaultdict(list))
            elif isinstance(node, ast.FunctionDef):
                statements = [item for item in node.body if not isinstance(item, ast.Expr)]
                if len({name for item in statements for name in names_in(item)}) <= _SMALL_FUNCTION_NAMES:
                    self._definitions[node.name] += statements
                own: dict[str, list[ast.AST]] = collections.defaultdict(list)
                for parameter in node.args.args:  # a pydantic validator's argument is the field that it names
                    own[parameter.arg] += node.decorator_list
                self._walk(path, node.body, [], own)
            elif isinstance(node, ast.Raise | ast.Assert):
                self._found.append((path, node, conditions, variables))
            elif any(blocks := blocks_of(node)):
                test = getattr(node, "test", None) or getattr(node, "iter", None)
                if isinstance(node, ast.For):
                    self._define(variables, [node.target], node.iter)
                for block in blocks:
                    self._walk(path, block, [*conditions, test] if test else conditions, variables)
                if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Return | ast.Continue):
                    conditions = [node.test, *conditions]
            else:
                if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                    self._define(
                        variables, node.targets if isinstance(node, ast.Assign) else [node.target], node.value
                    )
                self._note_calls(node, conditions, variables)

    @staticmethod
    def _define(variables: dict[str, list[ast.AST]], targets: Iterable[ast.expr], value: ast.AST) -> None:
        for node in (
            node for target in targets if not isinstance(target, ast.Attribute) for node in ast.walk(target)
        ):
            if isinstance(node, ast.Name):
                variables[node.id].append(value)

    def _note_calls(
        self, node: ast.stmt, conditions: list[ast.AST], variables: dict[str, list[ast.AST]]
    ) -> None:
        for call in ast.walk(node):
            if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute | ast.Name):
                name = call.func.attr if isinstance(call.func, ast.Attribute) else call.func.id
                self._call_conditions[name] += [*conditions[-2:], *call.args[:3]]
                if name in ("append", "extend") and isinstance(call.func, ast.Attribute):
                    for condition in conditions[-1:]:  # a list of reasons, raised later if it is not empty
                        self._define(variables, [call.func.value], condition)

    def expanded(self, trees: list[ast.AST], variables: dict[str, list[ast.AST]]) -> list[ast.AST]:
        """With the definitions of the variables, properties and small helpers that they use."""
        found, seen = list(trees), {"self"}
        for _ in range(2):
            names = {name for tree in found for name in names_in(tree)} - seen
            seen |= names
            found += [
                tree
                for name in sorted(names)
                for tree in variables.get(name) or self._definitions.get(name) or []
            ]
        return found

    def _note_comparisons(self, tree: ast.AST) -> None:
        for node in ast.walk(tree):
            if isinstance(node, ast.Compare) and isinstance(node.left, ast.Attribute | ast.Name):
                name = node.left.attr if isinstance(node.left, ast.Attribute) else node.left.id
                literal = [
                    side
                    for side in node.comparators
                    if isinstance(side, ast.Constant | ast.Tuple | ast.List | ast.Set)
                ]
                self.compared[name] += [value for side in literal for value in constants_in(side)]
