"""What differs between the source of two targets, statement by statement."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator

from vllm_harness.commands.follow import native
from vllm_harness.commands.follow.statements import changed_statements
from vllm_harness.commands.follow.tree import Tree
from vllm_harness.inside.places import Place, Statement
from vllm_harness.records.changed import Untested
from vllm_harness.records.probes import Probes
from vllm_harness.targets.target import Target

NEEDS_A_CHANGE = "needs a change to follow: give a source tree or PATH@GITREF as one side"


def can_follow(base: Target, head: Target) -> bool:
    """Not between two installed releases, whose difference nobody reviews as one change."""
    return bool(base.base or head.base) or base.version == head.version


class Edits:
    def __init__(self, base: Target, head: Target) -> None:
        self.base, self.head = Tree(base), Tree(head)
        before, after = self.base.digests, self.head.digests
        self.files = sorted(
            name for name in before.keys() | after.keys() if before.get(name) != after.get(name)
        )
        unbuilt = native.unbuilt_changes(base, head)
        self.compares_native = unbuilt is not None
        self.untested = unbuilt or []
        self.statements: list[Statement] = []
        for file in self.files:
            self._read(file)

    def _read(self, file: str) -> None:
        if file.endswith(native.SUFFIXES):
            self.untested.append(Untested(file, native.NOT_BUILT))
        elif not file.endswith(".py"):
            return
        elif new := self.head.outline(file):
            self.statements += changed_statements(
                self.base.outline(file) or self.base.outline("") or new, new
            )
        else:
            self.untested.append(Untested(file, "it does not parse, with the harness's own Python"))

    def probes(self, *, everywhere: bool) -> Probes:
        lines: dict[str, list[int]] = {}
        for statement in self.statements:
            lines.setdefault(statement.place.file, []).append(statement.line)
        return Probes(tuple((file, tuple(numbers)) for file, numbers in lines.items()), everywhere)

    def doubt(self) -> str:
        """Why no record of what a case runs can clear it of this change. Empty if one can."""
        if self.base.environment != self.head.environment:
            return "the two sides have different environments"
        for file in self.files:
            if not file.endswith(".py"):
                return f"{file} is not Python"
            if file not in self.base.files or file not in self.head.files:
                return f"{file} was {'added' if file in self.head.files else 'removed'}"
            if not (self.base.outline(file) and self.head.outline(file)):
                return f"{file} does not parse"
        return ""

    @functools.cached_property
    def kernel_users(self) -> set[Place]:
        """The head's places that name a changed kernel, or a kernel that calls one.

        A compiled kernel runs no Python, so a case is seen only to reach the code that launches it.
        """
        found: set[Place] = set()
        waiting = list(self._changed_kernels())
        while waiting:
            users = set(self._users_of(waiting)) - found
            found |= users
            waiting = [place for place in users if place.is_kernel]
        return found

    def launched_through(self, kernel: Place) -> set[Place]:
        """The kernel, and those that call it."""
        found, waiting = {kernel}, [kernel]
        while waiting := [item for item in set(self._users_of(waiting)) - found if item.is_kernel]:
            found.update(waiting)
        return found

    def _changed_kernels(self) -> Iterator[Place]:
        for file in filter(lambda name: name.endswith(".py"), self.files):
            old, new = self.base.outline(file), self.head.outline(file)
            kept = {place.number for place in old.places} if old else set()
            yield from (
                item for item in (new.places if new else ()) if item.is_kernel and item.number not in kept
            )

    def _users_of(self, kernels: list[Place]) -> Iterator[Place]:
        # One inside a class or a function has a name such as `kernel`, which says nothing elsewhere.
        for kernel in kernels:
            owner, outline = kernel.function.rpartition(".")[0], self.head.outline(kernel.file)
            if owner and outline:
                yield from (item for item in outline.places if f"{item.function}.".startswith(f"{owner}."))
        if not (names := {kernel.function for kernel in kernels if "." not in kernel.function}):
            return
        for file, source in self.python.items():
            if any(name.encode() in source for name in names) and (outline := self.head.outline(file)):
                yield from _naming(outline.statements, names)

    @functools.cached_property
    def python(self) -> dict[str, bytes]:
        return {file: self.head.source(file) for file in self.head.files if file.endswith(".py")}


def _naming(statements: list[Statement], names: set[str]) -> Iterator[Place]:
    imports = (item.node for item in statements if isinstance(item.node, ast.ImportFrom))
    aliases = {
        alias.asname for node in imports for alias in node.names if alias.name in names and alias.asname
    }
    pattern = re.compile(rf"\b({'|'.join(names | aliases)})\b")
    for statement in statements:
        is_listing = isinstance(statement.node, ast.ImportFrom) or statement.text.startswith("__all__")
        is_definition = getattr(statement.node, "name", "") in names
        if not (is_listing or is_definition) and pattern.search(statement.text):
            yield statement.place
