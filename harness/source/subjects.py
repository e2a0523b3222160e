"""Reads each changed function for what it depends on, and for what leads to it."""

from __future__ import annotations

import ast
import collections
import re
from collections.abc import Iterable, Iterator, Sequence

from vllm_harness.inside.engine.conditions import ValidationSource, constants_in, names_in
from vllm_harness.inside.places import FUNCTIONS, Statement
from vllm_harness.source.edits import Edits
from vllm_harness.source.statements import changed_statements, head_of
from vllm_harness.strategies.engine.aiming import Subject

_SMALL_FUNCTION = 25  # statements; in a larger one, most have nothing to do with the change
_CALLS_FOLLOWED, _MOST_CALLERS = 3, 4  # a name that many call says nothing of the way to one function
_ELSEWHERE = re.compile(r"rocm|aiter|\b(amd|[xtc]pu)")
_CHECKPOINT = re.compile(r"(self\.)?(config|\w*(hf|text|vision|audio)\w*_config)|.*\.hf_\w*config")


class Subjects:
    """Each is read when it is first asked for, since a large change has more than there is time for."""

    def __init__(self, edits: Edits) -> None:
        self._edits = edits
        self.changed: dict[tuple[str, str], list[Statement]] = collections.defaultdict(list)
        for statement in edits.statements:
            if statement.scope:
                self.changed[statement.place.file, statement.scope].append(statement)
        self._validation: ValidationSource | None = None

    def read(self, file: str, scope: str) -> Subject:
        changed, (old, new) = self.changed[file, scope], (self._edits.base.outline(file), self._outline(file))
        removed = changed_statements(self._edits.head.outline(file) or old, old) if old else []
        own = [item for item in new if item.scope == scope]
        differing = [*changed, *(item for item in removed if item.scope == scope)]
        variables = _assignments(own)
        near = self._expanded([*map(head_of, differing), *_conditions(differing)], variables)
        is_small = len(own) <= _SMALL_FUNCTION and changed[0].place.function
        far = self._expanded(list(map(head_of, own)) if is_small else list(_exits(own, changed)), variables)
        calls = list(self._calls_on_the_way(file, scope))
        return Subject(
            file,
            changed[0].line,
            scope,
            template="",
            near=_sorted_names(near),
            far=tuple(sorted(set(_sorted_names(far)) - set(_sorted_names(near)))),
            constants=tuple(dict.fromkeys(value for tree in (*near, *far) for value in constants_in(tree))),
            callers=tuple(dict.fromkeys(f"{item.place.file} {item.scope}" for item in calls)),
            way_in=_sorted_names(self._expanded(list(_conditions(calls)), {})),
            keys=tuple(sorted(set(_checkpoint_keys(near)) or set(_checkpoint_keys(far)))),
        )

    def _outline(self, file: str) -> list[Statement]:
        return outline.statements if (outline := self._edits.head.outline(file)) else []

    def _expanded(self, trees: list[ast.AST], variables: dict[str, list[ast.AST]]) -> list[ast.AST]:
        self._validation = self._validation or ValidationSource(self._edits.head.target.package)
        return self._validation.expanded(trees, variables)

    def _calls_on_the_way(self, file: str, scope: str) -> Iterator[Statement]:
        """A method is reached by a call, and before that by the making of its class."""
        waiting, followed = [(file, scope)], set[str]()
        for _ in range(_CALLS_FOLLOWED):
            names = {
                name: file for file, scope in waiting for name in scope.split(".") if name not in followed
            }
            followed |= names.keys()
            found = (self._calls_of(file, name) for name, file in names.items() if not name.startswith("__"))
            calls = [call for own in found if len(own) <= _MOST_CALLERS for call in own]
            yield from calls
            waiting = list(dict.fromkeys((call.place.file, call.scope) for call in calls))[:_MOST_CALLERS]

    def _calls_of(self, file: str, name: str) -> list[Statement]:
        """By name alone, so a common name is looked for only in its own file."""
        sources = self._edits.python.items()
        files = [other for other, text in sources if name.encode() in text and not _ELSEWHERE.search(other)]
        call = re.compile(rf"\b{name}[(\[]")
        return [
            item
            for other in (files if len(files) <= 2 * _MOST_CALLERS else [file])
            for item in self._outline(other)
            if item.place.function
            if not isinstance(item.node, FUNCTIONS) and call.search(item.text)
        ]


def _conditions(statements: Iterable[Statement]) -> Iterator[ast.AST]:
    for statement in statements:
        yield from (item.node.test for item in statement.around if isinstance(item.node, ast.If | ast.While))


def _exits(own: Sequence[Statement], changed: Sequence[Statement]) -> Iterator[ast.AST]:
    """The conditions under which it returns before the change."""
    return _conditions(
        item for item in own if item.line < changed[-1].line and isinstance(item.node, ast.Return)
    )


def _assignments(own: Iterable[Statement]) -> dict[str, list[ast.AST]]:
    values = collections.defaultdict[str, list[ast.AST]](list)
    for node in (item.node for item in own):
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            values[node.targets[0].id].append(node.value)
    return values


def _sorted_names(trees: Iterable[ast.AST]) -> tuple[str, ...]:
    return tuple(sorted({name for tree in trees for name in names_in(tree)}))


def _checkpoint_keys(trees: Iterable[ast.AST]) -> Iterator[str]:
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case (
                ast.Attribute(value=owner, attr=key)
                | ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[owner, ast.Constant(value=key), *_])
            ) if _CHECKPOINT.fullmatch(ast.unparse(owner)) and not str(key).endswith("config"):
                yield str(key)
