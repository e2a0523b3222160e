"""Cuts a change into hunks, and makes a target in which some of them are undone."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass

from vllm_harness.inside.places import Statement
from vllm_harness.source.edits import Edits
from vllm_harness.targets.overlay import edited_target
from vllm_harness.targets.target import Target


@dataclass(frozen=True)
class Hunk:
    file: str
    start: int  # the index of its first line on the head
    end: int
    before: tuple[bytes, ...]  # the base's lines
    statements: tuple[Statement, ...]  # the changed ones that it touches

    @property
    def line(self) -> int:
        return self.start + 1

    @property
    def function(self) -> str:
        return self.statements[0].scope


def hunks_of(edits: Edits) -> list[Hunk]:
    """Return those that change a statement."""
    hunks = []
    for file in dict.fromkeys(item.place.file for item in edits.statements):
        old, new = (tree.source(file).splitlines(keepends=True) for tree in (edits.base, edits.head))
        own = [item for item in edits.statements if item.place.file == file]
        for action, first, last, start, end in difflib.SequenceMatcher(None, old, new).get_opcodes():
            # A neighbour stands for statements that were only removed.
            reach = 0 if end > start else 2
            touched = tuple(
                item for item in own if item.line <= end + reach and _last_line(item) > start - reach
            )
            if action != "equal" and touched:
                hunks.append(Hunk(file, start, end, tuple(old[first:last]), touched))
    return hunks


def without(edits: Edits, hunks: Iterable[Hunk]) -> Target:
    files: dict[str, list[bytes]] = {}
    for hunk in sorted(hunks, key=lambda hunk: -hunk.start):
        lines = files.setdefault(hunk.file, edits.head.source(hunk.file).splitlines(keepends=True))
        lines[hunk.start : hunk.end] = hunk.before
    texts = {file: b"".join(lines).decode(errors="replace") for file, lines in files.items()}
    return edited_target(edits.head.target, texts)


def _last_line(statement: Statement) -> int:
    """Of its head, if it holds blocks."""
    decorators = len(getattr(statement.node, "decorator_list", ()))
    return statement.line + max(0, statement.text.count("\n") - decorators)
