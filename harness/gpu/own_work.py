"""Tells the harness's own work from vLLM's, so that our time, memory and crashes are never laid on vLLM.

A process that compiles a kernel or computes a reference says so in a page that it shares with the worker.
The worker looks at that page while it waits for a case.
"""

from __future__ import annotations

import mmap
import os
import struct
from pathlib import Path

_NOTE = struct.Struct("<I124p")  # a process, and what it is doing
_SLOTS = 256  # so that the ranks of a case, whose process ids are close together, have one each
_page = mmap.mmap(-1, _SLOTS * _NOTE.size)  # shared with every fork


class OwnWork:
    """A context in which the harness works for itself. `what` is such as "compiling _filter_kernel"."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        process = os.getpid()
        self._at = process % _SLOTS * _NOTE.size
        self._before = _page[self._at : self._at + _NOTE.size]
        _NOTE.pack_into(_page, self._at, process, self._what.encode())

    def __exit__(self, *_: object) -> None:
        _page[self._at : self._at + _NOTE.size] = self._before


def own_work(*, of: int | None = None) -> str:
    """Return what the process `of`, or else any live process, is doing for the harness. Empty if nothing."""
    for process, what in _NOTE.iter_unpack(_page[:]):
        if what and (process == of if of else Path(f"/proc/{process}").exists()):
            return str(what.decode(errors="replace"))
    return ""


def forget_own_work() -> None:
    """Clear what killed processes have left."""
    _page[:] = bytes(len(_page))
