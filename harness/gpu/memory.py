"""The GPU's memory: one range of the host's addresses, whose pages cost nothing until they are touched."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import threading
from pathlib import Path

SIZE = 1 << 42
GRANULE = 2 << 20
MOST_POISONED = 4 << 20  # bytes; touching a larger buffer would cost more than the case
_NO_RESERVE = 0x4000
_libc = ctypes.CDLL(None)


def free_pages(size: int) -> mmap.mmap:
    """Zeros, which may be more than the machine has."""
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)


def keep_for_ever(item: object) -> None:
    """Keep an object through Python's shutdown, after which the destructors of C++ libraries still run."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(item))


def reserve(size: int) -> int:
    keep_for_ever(pages := free_pages(size))
    return ctypes.addressof(ctypes.c_char.from_buffer(pages))


START = -(-reserve(SIZE + GRANULE) // GRANULE) * GRANULE
_next = START + GRANULE
_taking = threading.Lock()


def holds(address: int) -> bool:
    return START <= address < START + SIZE


def take(size: int) -> int:
    """Return new addresses. None is ever used again, so that a stale pointer finds nothing of another's."""
    global _next
    with _taking:
        start, _next = _next, _next + (size // GRANULE + 2) * GRANULE
    if _next > START + SIZE:
        raise MemoryError
    return start


def clear(address: int, size: int) -> None:
    """Zeros, without touching the pages that lie wholly inside."""
    first, last = (
        -(-address // mmap.PAGESIZE) * mmap.PAGESIZE,
        (address + size) // mmap.PAGESIZE * mmap.PAGESIZE,
    )
    if last - first < 16 * mmap.PAGESIZE or not holds(address):
        ctypes.memset(address, 0, size)
        return
    ctypes.memset(address, 0, first - address)
    ctypes.memset(last, 0, address + size - last)
    _libc.madvise(ctypes.c_void_p(first), ctypes.c_size_t(last - first), mmap.MADV_DONTNEED)


def is_untouched(address: int, size: int) -> bool:
    """Whether these are zeros that cost nothing. Of the pages, it reads only those at the two ends."""
    first, last = -(-address // mmap.PAGESIZE), (address + size) // mmap.PAGESIZE
    if last <= first or not holds(address):
        return False
    ends = ((address, first * mmap.PAGESIZE), (last * mmap.PAGESIZE, address + size))
    with contextlib.suppress(OSError), Path("/proc/self/pagemap").open("rb", buffering=0) as pages:
        # The top two bits of each entry say that the page is in memory, or swapped out.
        states = os.pread(pages.fileno(), 8 * (last - first), 8 * first)[7::8]
        is_absent = len(states) == last - first and max(states) < 0x40
        return is_absent and not any(ctypes.string_at(start, end - start).strip(b"\0") for start, end in ends)
    return False


def poison(address: int, size: int) -> None:
    """All ones is a NaN in every float format."""
    ctypes.memset(address, 0xFF, size)


@functools.cache
def shadow(scale: int) -> int:
    """Return a second range, with `scale` bytes for each byte of the GPU's memory."""
    return reserve(scale * SIZE)


def host_has_room(size: int) -> bool:
    """Whether this machine can compute a tensor of `size` bytes, which takes several times as much."""
    return size < 1 << 28 or 4 * size < os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
