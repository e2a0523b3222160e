"""What differs between the source of two targets, statement by statement."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterable, Iterator

from vllm_harness.inside.places import Outline, Place, Statement
from vllm_harness.records.changed import Untested
from vllm_harness.records.probes import Probes
from vllm_harness.source import native
from vllm_harness.source.statements import changed_statements
from vllm_harness.source.tree import Tree
from vllm_harness.source.words import changed_words
from vllm_harness.targets.target import Target

NEEDS_A_CHANGE = "needs a change to follow: give a source tree or PATH@GITREF as one side"
_BEYOND_VALIDATION = r"^vllm/(?!config/|engine/arg_utils|entrypoints/|v1/worker/gpu/spec_decode/.*config)"
_MANY_FILES = 40  # beyond this, only the changes to validation say anything about options


def can_follow(base: Target, head: Target) -> bool:
    """Not between two installed releases, whose difference nobody reviews as one change."""
    return bool(base.base or head.base) or base.version == head.version


def is_validation(file: str) -> bool:
    return file.startswith(("vllm/config/", "vllm/engine/arg_utils.py", "vllm/platforms/"))


class Edits:
    """Files are parsed only when they are asked about, since two releases differ in thousands."""

    def __init__(self, base: Target, head: Target) -> None:
        self.base, self.head = Tree(base), Tree(head)
        before, after = self.base.digests, self.head.digests
        # A wheel has files that its build made, such as vllm-rs. A tree that lacks them has not removed them.
        built = {name for name in before.keys() - after.keys() if not (base.base or name.endswith(".py"))}
        self.files = sorted(
            name for name in (before.keys() | after.keys()) - built if before.get(name) != after.get(name)
        )
        self.python_files = [name for name in self.files if name.endswith(".py")]

    @functools.cached_property
    def statements(self) -> list[Statement]:
        """The head's statements that are new or changed."""
        return [
            item for old, new in self.outlines(self.python_files) for item in changed_statements(old, new)
        ]

    @functools.cached_property
    def unbuilt(self) -> list[Untested] | None:
        return native.unbuilt_changes(self.base.target, self.head.target)

    @property
    def untested(self) -> list[Untested]:
        unparsed = "it does not parse, with the harness's own Python"
        return [
            *(self.unbuilt or ()),
            *(Untested(file, native.NOT_BUILT) for file in self.files if file.endswith(native.SUFFIXES)),
            *(Untested(file, unparsed) for file in self.python_files if not self.head.outline(file)),
        ]

    def outlines(self, files: Iterable[str]) -> Iterator[tuple[Outline, Outline]]:
        """Yield both sides of each file that parses on the head."""
        for file in files:
            if new := self.head.outline(file):
                yield self.base.outline(file) or Outline(file, b""), new

    @functools.cached_property
    def words(self) -> frozenset[str]:
        few = len(self.python_files) <= _MANY_FILES
        files = [file for file in self.python_files if few or is_validation(file)]
        return frozenset(word for sides in self.outlines(files) for word in changed_words(*sides))

    def touches(self, pattern: str) -> bool:
        return any(re.search(pattern, file) for file in self.python_files)

    @property
    def is_only_validation(self) -> bool:
        return self.base.environment == self.head.environment and not self.touches(_BEYOND_VALIDATION)

    def probes(self, *, everywhere: bool) -> Probes:
        lines: dict[str, list[int]] = {}
        for statement in self.statements:
            lines.setdefault(statement.place.file, []).append(statement.line)
        return Probes(tuple((file, tuple(numbers)) for file, numbers in lines.items()), everywhere)

    def doubt(self) -> str:
        """Say why no record of what a case runs can clear it of this change. Empty if one can."""
        if self.base.environment != self.head.environment:
            return "the two sides have different environments"
        for file in self.files:
            if file.endswith(".so"):
                return f"{file} differs"
            if file.endswith(".py") and not (self.base.outline(file) and self.head.outline(file)):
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
        for file in self.python_files:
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
                yield from (item.place for item in naming(outline.statements, names))

    @functools.cached_property
    def python(self) -> dict[str, bytes]:
        return {file: self.head.source(file) for file in self.head.files if file.endswith(".py")}


def naming(statements: list[Statement], names: set[str]) -> Iterator[Statement]:
    """Yield the statements that use one of the names, also under an alias."""
    imports = (item.node for item in statements if isinstance(item.node, ast.ImportFrom))
    aliases = {
        alias.asname for node in imports for alias in node.names if alias.name in names and alias.asname
    }
    pattern = re.compile(rf"\b({'|'.join(map(re.escape, names | aliases))})\b")
    for statement in statements:
        is_listing = isinstance(statement.node, ast.ImportFrom) or statement.text.startswith("__all__")
        is_definition = getattr(statement.node, "name", "") in names
        if not (is_listing or is_definition) and pattern.search(statement.text):
            yield statement
