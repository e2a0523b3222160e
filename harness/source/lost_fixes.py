"""Finds the earlier fixes that a change undoes, wholly or in part.

Code is compared as bags of units (see code_units.py), so that layout, comments and moved lines do not count.
A fix put some units in and took some out. A change undoes it by taking those out and putting these back.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from vllm_harness.source.checkout import Checkout
from vllm_harness.source.code_units import Units, squeezed, units_of
from vllm_harness.source.history import Commit, FileEdit, History
from vllm_harness.targets.git import read_blobs

Bag = collections.Counter[str]
Extent = Literal["restores", "deletes", "partly", "in-tests"]

_PROSE = re.compile(r"^docs/|\.(md|rst|png|jpg|svg|lock)$")
_NOT_THE_PRODUCT = re.compile(r"(^|/)(tests?|examples|benchmarks|\.buildkite|\.github)/")
_WHOLE = 0.9  # of a fix's units
_TELLING = 25  # characters; a shorter line, such as `return None`, may come and go by chance


@dataclass(frozen=True)
class Undoing:
    fix: Commit
    extent: Extent
    lines: dict[str, list[int]]  # on the head, by file; first the file with the most


class _Change:
    """What the change does to one file."""

    def __init__(self, path: str, before: Units, after: Units) -> None:
        self.path, self.before, self.after = path, before, after
        self.removed, self.added = _bag(before) - _bag(after), _bag(after) - _bag(before)

    def lines_of(self, gone: Iterable[str], back: Iterable[str]) -> list[int]:
        """Where code came back; or else the first lines that are left after those that went."""
        if lines := {self._likeliest(unit) for unit in back}:
            return sorted(lines)
        kept = sorted(self._anchors())
        starts = (min(self.before[unit], key=lambda line: len(self._near(line))) for unit in gone)
        return sorted(
            {next((new for old, new in kept if old >= line), kept[-1][1] if kept else 1) for line in starts}
        )

    def _anchors(self) -> Iterator[tuple[int, int]]:
        """Yield both lines of each unit that the change leaves as often as it was."""
        for unit, lines in self.before.items():
            if len(lines) == len(self.after.get(unit, ())):
                yield from zip(lines, self.after[unit], strict=True)

    def _near(self, line: int) -> list[int]:
        return [old for old, _ in self._anchors() if abs(old - line) < 3]

    def _likeliest(self, unit: str) -> int:
        """Of a unit's places on the head, the one that is furthest from where the base had it."""
        kept, old = sorted(self._anchors(), key=lambda pair: pair[1]), self.before.get(unit, [])

        def distance(line: int) -> int:
            was, now = next((pair for pair in reversed(kept) if pair[1] <= line), (0, 0))
            return min((abs(was + line - now - other) for other in old), default=0)

        return max(self.after[unit], key=distance)


def undone_fixes(base: Checkout, head: Checkout, history: History) -> list[Undoing]:
    changes = _changes(base, head)
    edits = list(history.fixes_of(changes))
    patches = history.patches((commit, edit) for commit, edit, _ in edits)
    texts = {path: _texts(change) for path, change in changes.items()}
    likely = {commit.id for commit, edit, now in edits if _may_undo(*texts[now], patches.get(edit[1:], []))}
    names = {(commit.id, edit.path): now for commit, edit, now in edits}
    fixes = {fix: _own_edits(fix) for fix in history.whole(sorted(likely))}
    blobs = read_blobs(
        history.repository, {blob for own in fixes.values() for edit in own for blob in edit[1:] if blob}
    )
    found: list[Undoing] = []
    for fix, own in fixes.items():
        met = [(edit, changes.get(names.get((fix.id, edit.path), edit.path))) for edit in own]
        found += filter(None, [_undoing(fix, met, blobs)])
    return found


def _changes(base: Checkout, head: Checkout) -> dict[str, _Change]:
    """By the file's name on the base. What only moves to another file is neither removed nor added."""
    paths = [path for path in base.differing(head) if not _PROSE.search(path)]
    old, new = (
        {path: units_of(path, text) for path, text in side.read(paths).items()} for side in (base, head)
    )
    fresh = [path for path in paths if path not in base.blobs]
    changes = {}
    for path in (path for path in paths if path in base.blobs):
        shared = {
            other: len(old[path].keys() & new[other].keys()) for other in fresh if path not in head.blobs
        }
        heir = max(shared, key=shared.__getitem__, default=path)
        heir = heir if 2 * shared.get(heir, 0) > len(old[path]) else path
        changes[path] = _Change(heir, old[path], new[heir])
    before, after = (sum(map(_bag, side.values()), Bag()) for side in (old, new))
    for change in changes.values():
        change.removed &= before - after
        change.added &= after - before
    return {path: change for path, change in changes.items() if change.removed or change.added}


def _texts(change: _Change) -> tuple[str, str]:
    return squeezed("".join(change.removed)), squeezed("".join(change.added))


def _may_undo(removed: str, added: str, patch: list[str]) -> bool:
    """A quick look at a fix's lines, since cutting up every version of a file would take minutes."""
    code = [(line[0], squeezed(re.sub(r"(^.| )\s*(#|//) .*", "", line)[1:])) for line in patch]
    lines = [(text, text in (removed if sign == "+" else added)) for sign, text in code if len(text) > 3]
    met = [text for text, is_met in lines if is_met]
    return bool(met) and (4 * len(met) >= len(lines) or max(map(len, met)) >= _TELLING)


def _own_edits(fix: Commit) -> list[FileEdit]:
    """A fix is lost whether or not its test goes with it."""
    code = [edit for edit in fix.edits if not _PROSE.search(edit.path)]
    return [edit for edit in code if not _NOT_THE_PRODUCT.search(edit.path)] or code


def _undoing(
    fix: Commit, edits: list[tuple[FileEdit, _Change | None]], blobs: Mapping[str, bytes]
) -> Undoing | None:
    size = standing = undone = 0
    parts: list[tuple[_Change, Bag, Bag]] = []
    for edit, change in edits:
        old, new = (_bag(units_of(edit.path, blobs.get(blob, b""))) for blob in edit[1:])
        put_in, taken_out = new - old, old - new
        size += put_in.total() + taken_out.total()
        if change:  # later commits may have rewritten some of it
            put_in &= _bag(change.before)
            parts.append((change, put_in & change.removed, taken_out & change.added))
            undone += parts[-1][1].total() + parts[-1][2].total()
        standing += put_in.total() + taken_out.total()
    units = [unit for _, gone, back in parts for unit in (*gone, *back)]
    extent: Extent
    if units and undone >= _WHOLE * standing and 2 * undone >= size:
        extent = "restores" if any(back for _, _, back in parts) else "deletes"
        # Tests and CI follow the world outside, such as a model on the Hub, and go back and forth with it.
        extent = "in-tests" if all(_NOT_THE_PRODUCT.search(edit.path) for edit, _ in edits) else extent
    elif any(len(unit) >= _TELLING for unit in units) and (4 * undone >= size or _puts_back(parts)):
        extent = "partly"
    else:
        return None
    parts.sort(key=lambda part: (not part[2], -part[1].total() - part[2].total()))
    return Undoing(fix, extent, {change.path: change.lines_of(*bags) for change, *bags in parts if any(bags)})


def _puts_back(parts: list[tuple[_Change, Bag, Bag]]) -> bool:
    """Whether, in some file, telling code from before the fix takes the place of the fix's."""
    return any(gone and max(map(len, back), default=0) >= _TELLING for _, gone, back in parts)


def _bag(units: Units) -> Bag:
    return Bag({unit: len(lines) for unit, lines in units.items()})
