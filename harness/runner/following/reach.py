"""Decides, from the record of what each case has run, which cases can reach a change.

A place is a stretch of code that is entered only at its start: see inside/places.py. A trace is the set of
places that a case entered. A place's number tells its file and its function, so a trace that was taken on
another tree still says which functions its case enters.
"""

from __future__ import annotations

import enum
import functools
import threading
from collections.abc import Iterable, Sequence

from vllm_harness.records.probes import BLOCK, file_number, file_of, function_number, function_of, kind_of
from vllm_harness.runner.following.record import Record, Trace
from vllm_harness.source.edits import Edits
from vllm_harness.source.tree import Tree
from vllm_harness.source.users import Function, affected_functions, callers_of

_MOST_FILES = 300  # nearly every case reaches a larger change


class Nearness(enum.IntEnum):
    REACHES = 0  # it enters a changed place, or a function that uses something changed
    MAY_REACH = 1  # it has no record, or the change ran in its process before it
    STALE = 2  # it came near the change on an older tree, whose code there was different
    APART = 3


class ReachMap:
    def __init__(self, edits: Edits, *, is_plain: bool) -> None:
        """Without `is_plain`, the record knows nothing of the run's cases, and is left as it is."""
        self._edits, self._is_plain = edits, is_plain
        # Why no case can be ruled out, if none can.
        self.doubt = (
            edits.doubt() if is_plain else "the run has its own code, model, method, kernel or device"
        )
        if len(edits.files) > _MOST_FILES:
            self.doubt = self.doubt or f"over {_MOST_FILES} files differ"
        self.record = Record.of(edits.head)
        self._lock = threading.Lock()
        self._bits = {number: bit for bit, number in enumerate(self.record.numbers)}
        self._recorded = list(self._bits)  # before this run
        self._on_base, self._on_head = (
            _numbers(tree, edits.python_files) for tree in (edits.base, edits.head)
        )
        self._affected = affected_functions(edits) if len(edits.files) <= _MOST_FILES else set()
        self._changed = self._changed_places()

    def _changed_places(self) -> int:
        """In a changed function, a place counts unless both sides have it. One from an older tree counts."""
        same = self._on_base & self._on_head
        edited = {function_of(item) for item in self._on_base ^ self._on_head if kind_of(item) == BLOCK}
        affected = {function_number(*item) for item in self._affected}
        return self.known_of(
            number
            for number in self._recorded
            if (function := function_of(number)) in affected or (function in edited and number not in same)
        )

    @functools.cached_property
    def _stale_places(self) -> int:
        """Recorded places that the base no longer has, in the changed files and in the change's callers."""
        edits = self._edits
        changed: set[Function] = {(item.place.file, item.place.function) for item in edits.statements}
        callers = callers_of(edits, (item for item in changed if item[1]))
        present = self._on_base | self._on_head | _numbers(edits.base, {file for file, _ in callers})
        files, near = set(map(file_number, edits.python_files)), {function_number(*item) for item in callers}
        return self.known_of(
            number
            for number in self._recorded
            if kind_of(number) == BLOCK and number not in present
            if file_of(number) in files or function_of(number) in near
        )

    def nearness(self, key: str) -> Nearness:
        own, carried = self._entered_ever(key)
        if own & self._changed:
            return Nearness.REACHES
        if self.doubt or key not in self.record.traces or carried & self._changed:
            return Nearness.MAY_REACH
        return Nearness.STALE if own & self._stale_places else Nearness.APART

    def is_affected(self, trace: Trace) -> bool:
        """Whether a trace of the head has changed code, or a function that uses some."""
        return bool(
            self.doubt or (trace.own | trace.carried) & (self._changed | self._only_on_head | self._users)
        )

    @functools.cached_property
    def _users(self) -> int:
        """With the places that this run is the first to enter."""
        files = {file for file, _ in self._affected}
        wanted = {function_number(*item) for item in self._affected}
        return self.bits_of(item for item in _numbers(self._edits.head, files) if function_of(item) in wanted)

    def _entered_ever(self, key: str) -> Trace:
        own = carried = 0
        for trace in self.record.traces.get(key, ()):
            own, carried = own | trace.own, carried | trace.carried
        return Trace(own, carried)

    def entered(self, key: str) -> int:
        """Return the places of the case's latest trace."""
        return traces[0].own if (traces := self.record.traces.get(key)) else 0

    def covering(self, keys: Sequence[str], importing: Iterable[str] = ()) -> list[str]:
        """Return few cases that enter all the changed places that these do. Of equals, the first is taken.

        With `importing`, they instead import each of those files.
        """
        wanted = self.in_files(importing, on_import=True) if importing else self._changed
        first: dict[int, str] = {}
        for key in keys:
            own, carried = self._entered_ever(key)
            first.setdefault((own | carried if importing else own) & wanted, key)
        found = []
        while best := max(first, key=lambda places: (places & wanted).bit_count(), default=0) & wanted:
            found.append(next(key for places, key in first.items() if places & wanted == best))
            wanted &= ~best
        return found

    def novel(self, keys: Iterable[str]) -> set[str]:
        """Return the cases that enter code which none before them does."""
        entered, found = 0, set()
        for key in keys:
            if (own := self.entered(key)) & ~entered:
                found.add(key)
            entered |= own
        return found

    def known_of(self, numbers: Iterable[int]) -> int:
        return _as_bits([self._bits[number] for number in numbers if number in self._bits])

    def in_files(self, names: Iterable[str], *, on_import: bool = False) -> int:
        files = set(map(file_number, names))
        numbers = (number for number in list(self._bits) if file_of(number) in files)
        return self.known_of(number for number in numbers if (kind_of(number) != BLOCK) == on_import)

    def bits_of(self, numbers: Iterable[int]) -> int:
        with self._lock:
            return _as_bits([self._bits.setdefault(number, len(self._bits)) for number in numbers])

    def remember(self, key: str, trace: Trace) -> None:
        """A trace of code that only the head has leaves an older one in place: the change may never land."""
        is_of_head = (trace.own | trace.carried) & self._only_on_head
        self.record.traces[key] = [trace, *(self.record.traces.get(key, [])[-1:] if is_of_head else ())]

    @functools.cached_property
    def _only_on_head(self) -> int:
        return self.bits_of(item for item in self._on_head - self._on_base if kind_of(item) == BLOCK)

    def save(self) -> None:
        if self._is_plain:
            with self._lock:
                self.record.numbers = list(self._bits)
            self.record.save(self._edits.head.target)


def _numbers(tree: Tree, files: Iterable[str]) -> set[int]:
    outlines = (tree.outline(file) for file in files if file in tree.files)
    return {place.number for outline in outlines if outline for place in outline.places}


def _as_bits(positions: list[int]) -> int:
    packed = bytearray(max(positions, default=0) // 8 + 1)
    for position in positions:
        packed[position >> 3] |= 1 << (position & 7)
    return int.from_bytes(packed, "little")
