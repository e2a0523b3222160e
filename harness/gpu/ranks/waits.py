"""Tells when forked ranks are in a deadlock, from a table in memory that they share."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Iterator, Sequence

_STATE, _SENT, _RECEIVED = _COLUMNS = range(3)
_AT_WORK, _IDLE, _IN_A_COLLECTIVE = range(3)


class Waits:
    """Make it before the fork. Each rank then writes only its own row."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self._ranks = list(ranks)
        self._table = memoryview(mmap.mmap(-1, 8 * len(_COLUMNS) * len(ranks))).cast("q")
        self._last_look: list[int] = []

    def _cell(self, rank: int, column: int) -> int:
        return self._ranks.index(rank) * len(_COLUMNS) + column

    def note_sent(self, rank: int) -> None:
        self._table[self._cell(rank, _SENT)] += 1

    def note_received(self, rank: int) -> None:
        self._table[self._cell(rank, _RECEIVED)] += 1

    @contextlib.contextmanager
    def waiting(self, rank: int, in_collective: bool) -> Iterator[None]:
        self._table[self._cell(rank, _STATE)] = _IN_A_COLLECTIVE if in_collective else _IDLE
        try:
            yield
        finally:
            self._table[self._cell(rank, _STATE)] = _AT_WORK

    def is_first_in_a_deadlock(self, rank: int) -> bool:
        """Return whether all wait with no message on its way, and this is the lowest rank in a collective.

        The table is not read at one instant, so it must be the same as at the last look.
        """
        before, self._last_look = self._last_look, self._table.tolist()
        states, sent, received = (self._last_look[column :: len(_COLUMNS)] for column in _COLUMNS)
        if before != self._last_look or _AT_WORK in states or sum(sent) != sum(received):
            return False
        return _IN_A_COLLECTIVE in states and self._ranks[states.index(_IN_A_COLLECTIVE)] == rank
