"""Which cases enter which places. The map is kept between runs, and holds for any tree with those places."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import hashlib
import marshal
import threading
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from vllm_harness.commands.follow.edits import Edits
from vllm_harness.commands.follow.tree import Tree, joint_digest
from vllm_harness.errors import HarnessError
from vllm_harness.files.cache import recent_file
from vllm_harness.files.writing import write_atomically
from vllm_harness.records.probes import BLOCK, file_number, file_of, kind_of
from vllm_harness.strategies.case import Case

_MOST_PLACES = 200_000  # with those of trees long gone; beyond this the map starts again


class Trace(NamedTuple):
    """Sets of places, as bits."""

    own: int = 0
    carried: int = 0  # what ran in its process before it, and may have left something that it uses


class Nearness(enum.IntEnum):
    REACHES = 0
    SAME_FILE = 1  # it must run, and is known to call into a changed file
    IN_DOUBT = 2
    APART = 3


def key_of(suite: str, case: Case) -> str:
    """With no suite, it stands for the case without the further runs that oracles ask for."""
    return f"{suite} {hashlib.sha256(case.key().encode()).hexdigest()[:20]}"


class ReachMap:
    def __init__(self, edits: Edits, *, is_plain: bool) -> None:
        self._edits, self._is_plain = edits, is_plain
        # Why no case can be ruled out, if none can.
        self.doubt = (
            edits.doubt() if is_plain else "the run has its own code, model, method, kernel or device"
        )
        self._path = recent_file("reach", joint_digest([edits.head.surroundings(), str(marshal.version)]))
        self._lock = threading.Lock()
        self._traces: dict[str, list[Trace]] = {}
        self.plans: dict[str, list[str]] = {}  # for each suite, the keys of all its fixed cases
        self._bits: dict[int, int] = {}
        self._checked: dict[int, str] = {}  # for each file, a content that has all the map's places of it
        self._load()
        self.is_new = not self._traces
        self._names = collections.defaultdict[int, list[str]](list)
        for name in sorted(edits.base.files.keys() | edits.head.files.keys()):
            self._names[file_number(name)] += [name] * name.endswith(".py")
        self._not_on_base, self._not_on_head = self._missing_from(edits.base), self._missing_from(edits.head)
        self._launchers = 0 if self.is_new else self.known_of(item.number for item in edits.kernel_users)
        self._in_changed_files = self.in_files(edits.files)

    def nearness(self, key: str) -> Nearness:
        traces = self._traces.get(key, ())
        unsafe = self._not_on_base | self._not_on_head | self._launchers
        if not self.doubt and any(not (trace.own | trace.carried) & unsafe for trace in traces):
            return Nearness.APART
        entered = functools.reduce(int.__or__, (trace.own for trace in traces), 0)
        if entered & ((self._not_on_base ^ self._not_on_head) & self._in_changed_files | self._launchers):
            return Nearness.REACHES
        return Nearness.SAME_FILE if entered & self._in_changed_files else Nearness.IN_DOUBT

    def entered(self, key: str) -> int:
        """As of the latest record."""
        return traces[0].own if (traces := self._traces.get(key)) else 0

    def covering(self, keys: Iterable[str]) -> set[str]:
        """Return those that enter code which none before them does."""
        entered, found = 0, set()
        for key in keys:
            if (own := self.entered(key)) & ~entered:
                found.add(key)
            entered |= own
        return found

    def known_of(self, numbers: Iterable[int]) -> int:
        return _as_bits([self._bits[number] for number in numbers if number in self._bits])

    def in_files(self, names: Iterable[str]) -> int:
        files = set(map(file_number, names))
        return self.known_of(
            item for item in list(self._bits) if file_of(item) in files and kind_of(item) == BLOCK
        )

    def bits_of(self, numbers: Iterable[int]) -> int:
        with self._lock:
            return _as_bits([self._bits.setdefault(number, len(self._bits)) for number in numbers])

    def record(self, key: str, trace: Trace) -> None:
        """One that holds for the base stays, since the next change is likely to start from there."""
        older = (
            item for item in self._traces.get(key, ()) if not (item.own | item.carried) & self._not_on_base
        )
        is_of_head = (trace.own | trace.carried) & self._only_on_head
        self._traces[key] = [trace, *(list(older)[-1:] if is_of_head else ())]

    def save(self) -> None:
        if not self._is_plain:
            return
        head, gone = (
            self._edits.head,
            {file_of(item) for item, bit in self._bits.items() if self._is_gone(bit)},
        )
        checked = {
            file: self._content(head, file)
            for file in set(map(file_of, self._bits)) - gone
            if all(map(head.is_as_it_was, self._names[file]))
        }
        shared: dict[int, int] = {}  # marshal writes one object once
        traces = {
            key: [tuple(shared.setdefault(bits, bits) for bits in trace) for trace in kept]
            for key, kept in self._traces.items()
        }
        stored = marshal.dumps((list(self._bits), checked, traces, self.plans))
        with contextlib.suppress(HarnessError):  # a cache that cannot be written only costs time
            write_atomically(self._path, zlib.compress(stored, 1), durable=False)

    def _is_gone(self, bit: int) -> bool:
        return bool(self._not_on_head >> bit & 1)

    @functools.cached_property
    def _only_on_head(self) -> int:
        files = [name for name in self._edits.files if name.endswith(".py")]
        return self.bits_of(_numbers(self._edits.head, files) - _numbers(self._edits.base, files))

    def _load(self) -> None:
        with contextlib.suppress(OSError, zlib.error, EOFError, ValueError, TypeError):
            numbers, checked, traces, plans = marshal.loads(zlib.decompress(self._path.read_bytes()))
            if len(numbers) < _MOST_PLACES:
                self._traces = {key: [Trace(*item) for item in kept] for key, kept in traces.items()}
                self._bits = {number: bit for bit, number in enumerate(numbers)}
                self._checked, self.plans = checked, plans

    def _missing_from(self, tree: Tree) -> int:
        files = set(map(file_of, self._bits))
        unsure = {file for file in files if self._checked.get(file) != self._content(tree, file)}
        present = _numbers(tree, [name for file in unsure for name in self._names[file]])
        return self.known_of(item for item in self._bits if file_of(item) in unsure and item not in present)

    def _content(self, tree: Tree, file: int) -> str:
        return " ".join(tree.digests.get(name, "-") for name in self._names[file])


def _numbers(tree: Tree, files: Iterable[str]) -> set[int]:
    outlines = (tree.outline(file) for file in files if file in tree.files)
    return {place.number for outline in outlines if outline for place in outline.places}


def _as_bits(positions: list[int]) -> int:
    packed = bytearray(max(positions, default=0) // 8 + 1)
    for position in positions:
        packed[position >> 3] |= 1 << (position & 7)
    return int.from_bytes(packed, "little")
