"""The GPU's memory: one range of the host's addresses, whose pages cost nothing until they are touched."""

from __future__ import annotations

import ctypes
import functools
import mmap

SIZE = 1 << 42
GRANULE = 2 << 20
MOST_POISONED = 4 << 20  # bytes; touching a larger buffer would cost more than the case
_NO_RESERVE = 0x4000
_libc = ctypes.CDLL(None)
_mappings: list[mmap.mmap] = []


def reserve(size: int) -> int:
    _mappings.append(pages := mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE))
    return ctypes.addressof(ctypes.c_char.from_buffer(pages))


START = -(-reserve(SIZE + GRANULE) // GRANULE) * GRANULE
_next = START + GRANULE


def take(size: int) -> int:
    """Addresses are never used again, so that a stale pointer finds nothing of another's."""
    global _next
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
    if last - first < 16 * mmap.PAGESIZE or not START <= address < START + SIZE:
        ctypes.memset(address, 0, size)
        return
    ctypes.memset(address, 0, first - address)
    ctypes.memset(last, 0, address + size - last)
    _libc.madvise(ctypes.c_void_p(first), ctypes.c_size_t(last - first), mmap.MADV_DONTNEED)


def poison(address: int, size: int) -> None:
    """All ones is a NaN in every float format."""
    ctypes.memset(address, 0xFF, size)


@functools.cache
def shadow(scale: int) -> int:
    return reserve(scale * SIZE)
