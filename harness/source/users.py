"""Finds the functions that a change affects though their own statements are the same.

A change at the top of a file or a class, such as to an import, a constant or a default, runs on import. So do
thousands of other statements, and a record of what each case runs cannot tell who needs it. Its users can.
"""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from vllm_harness.inside.places import FUNCTIONS, Outline, Statement
from vllm_harness.source.edits import Edits, naming
from vllm_harness.source.statements import changed_statements

Function = tuple[str, str]  # a file, and a qualified name

_MOST_FILES = 40  # a name that more files have, such as `dtype`, is looked for only in its own


def affected_functions(edits: Edits) -> set[Function]:
    found = {(place.file, place.function) for place in edits.kernel_users}
    for old, new in edits.outlines(edits.python_files):
        if new.file in edits.base.files:  # what uses a new file has changed too
            found.update(_users_in(edits, old, new))
    for file in set(edits.files) - set(edits.python_files):
        found.update(_readers_of(edits, PurePosixPath(file)))
    return {(file, function) for file, function in found if function}


def callers_of(edits: Edits, functions: Iterable[Function]) -> set[Function]:
    """Return the functions that name one of these, or its class."""
    names = {(file, name) for file, function in functions for name in function.split(".")}
    return {
        user for file, name in names if not name.startswith("__") for user in _users_of(edits, file, name)
    }


def _users_in(edits: Edits, old: Outline, new: Outline) -> Iterator[Function]:
    for bound, _ in _imports(old) ^ _imports(new):
        yield from _users_of(edits, new.file, bound, within_file=True)
    for own, other in ((new, old), (old, new)):
        others = {item.scope for item in other.statements}
        for statement in changed_statements(other, own):
            if isinstance(statement.node, FUNCTIONS):
                if statement.scope not in others and _may_override(edits, statement):
                    yield from _class_users(edits, new, statement.scope.rpartition(".")[0])
            elif not statement.place.function:
                yield from _users_of_statement(edits, statement, new, other)


def _users_of_statement(
    edits: Edits, statement: Statement, new: Outline, other: Outline
) -> Iterator[Function]:
    node = statement.node
    if isinstance(node, ast.Import | ast.ImportFrom | ast.Pass) or statement.text.startswith("__all__"):
        return
    if isinstance(node, ast.ClassDef):
        yield from _class_users(edits, new, f"{statement.scope}.{node.name}".lstrip("."))
    elif statement.scope:
        yield from _class_users(edits, new, statement.scope)
    elif not _assigned(node):
        yield from _functions_of(new)
    for name in _changed_keys(statement, other) or _assigned(node):
        yield from _users_of(edits, new.file, name)


def _imports(outline: Outline) -> set[tuple[str, str]]:
    """Return each name that the top of a file imports, with where it comes from."""
    return {
        ((alias.asname or alias.name).partition(".")[0], f"{getattr(item.node, 'module', '')} {alias.name}")
        for item in outline.statements
        if isinstance(item.node, ast.Import | ast.ImportFrom) and not item.place.function
        for alias in item.node.names
    }


def _assigned(node: ast.AST) -> list[str]:
    targets = getattr(node, "targets", None) or [getattr(node, "target", node)]
    return [target.id for target in targets if isinstance(target, ast.Name)]


def _changed_keys(statement: Statement, other: Outline) -> list[str]:
    """Every case reads a table such as vLLM's environment variables, and few read any one entry of it."""
    names = _assigned(statement.node)
    twin = next((item for item in other.statements if names and _assigned(item.node) == names), None)
    own, theirs = _entries(statement), _entries(twin) if twin else set()
    keys = [key for key, _ in own ^ theirs]
    return keys if own and theirs and all(key.isidentifier() for key in keys) else []


def _entries(statement: Statement) -> set[tuple[str, str]]:
    if not isinstance(table := getattr(statement.node, "value", None), ast.Dict):
        return set()
    return {
        (str(getattr(key, "value", "")), ast.dump(value))
        for key, value in zip(table.keys, table.values, strict=True)
    }


def _may_override(edits: Edits, definition: Statement) -> bool:
    """A method that comes or goes changes what old calls do, if another class has one of its name."""
    name = definition.scope.rpartition(".")[2]
    if not (definition.around and isinstance(definition.around[-1].node, ast.ClassDef)):
        return False
    text = f"def {name}(".encode()
    return name.startswith("__") or any(
        source.count(text) > (file == definition.place.file and definition in edits.statements)
        for file, source in edits.python.items()
    )


def _class_users(edits: Edits, outline: Outline, name: str) -> Iterator[Function]:
    """Whoever uses a class enters one of its methods. Failing that, it is used where it is named."""
    methods = [item for item in _functions_of(outline) if item[1].startswith(f"{name}.")]
    yield from methods
    if not any(function.endswith(("__init__", "__post_init__")) for _, function in methods):
        yield from _functions_of(outline)
        yield from _users_of(edits, outline.file, name.rpartition(".")[2])


def _functions_of(outline: Outline) -> set[Function]:
    return {(outline.file, place.function) for place in outline.places}


def _users_of(edits: Edits, file: str, name: str, *, within_file: bool = False) -> Iterator[Function]:
    """It follows a name through the constants that are made from it, and through kernels."""
    waiting, seen = [(file, name)], {(file, name)}
    while waiting:
        file, name = waiting.pop()
        files = [] if within_file else _files_with(edits, name)
        outlines = map(edits.head.outline, {file, *(files if len(files) <= _MOST_FILES else ())})
        for statement in itertools.chain(*(naming(item.statements, {name}) for item in outlines if item)):
            place = statement.place
            yield place.file, place.function
            if place.is_kernel:
                made = [place.function.partition(".")[0]]
            else:
                made = [] if place.function or _entries(statement) else _assigned(statement.node)
            new = {(place.file, other) for other in made} - seen
            seen |= new
            waiting += new
        within_file = False


def _files_with(edits: Edits, name: str) -> list[str]:
    word, text = re.compile(rb"\b%s\b" % re.escape(name.encode())), name.encode()
    return [file for file, source in edits.python.items() if text in source and word.search(source)]


def _readers_of(edits: Edits, data: PurePosixPath) -> Iterator[Function]:
    """Code finds its data beside it or below it, by the file's name or by its suffix."""
    clue = data.suffix or data.name
    for file, source in edits.python.items():
        is_near = PurePosixPath(file).parent in data.parents[:3] and clue.encode() in source
        if is_near and (outline := edits.head.outline(file)):
            naming_it = {item.place.function for item in outline.statements if clue in item.text}
            # Any function of the file may use a name that is kept at its top.
            yield from _functions_of(outline) if "" in naming_it else ((file, name) for name in naming_it)
