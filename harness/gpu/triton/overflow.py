"""Offsets that wrap at 32 bits. A few programs of a large launch show them, and touch no memory."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Sequence

from vllm_harness.gpu.triton.emitter import width_of
from vllm_harness.gpu.triton.programs import Fault, Pointer, Program

_LIMIT = 1 << 31
# Which rows a program takes may be for a table to say, and past 2**32 half of the offsets are positive again.
_SCATTERED = 24
_FAR = _LIMIT >> 4  # elements before a tensor; an index of -1 lands nearer, a wrap mostly further


def can_wrap(arguments: Sequence[Pointer | float]) -> bool:
    return any(isinstance(item, Pointer) and _from_here(item).size >= _LIMIT for item in arguments)


def has_wrapped(fault: Fault, arguments: Sequence[Pointer | float]) -> bool:
    """It lies far before its tensor, and would lie inside with 2**32 elements more."""
    pointer = None if fault.is_race or fault.site.origin is None else arguments[fault.site.origin]
    if not isinstance(pointer, Pointer):
        return False
    width = width_of(fault.site.element)
    offset = (fault.address - pointer.address) // width
    return -_LIMIT <= offset < -_FAR and (offset + 2 * _LIMIT) * width < _from_here(pointer).size


def wraps_in(program: Program, arguments: Sequence[Pointer | float], grid: Sequence[int]) -> list[Fault]:
    """Other stray accesses are not judged, since they may come from a value that was never computed."""
    packed = program.packed([_from_here(item) if isinstance(item, Pointer) else item for item in arguments])
    return [
        fault
        for number in _extreme_programs(grid)
        for fault in program.run(packed, grid, range(number, number + 1), races=False, stores=False)
        if has_wrapped(fault, arguments)
    ]


def _from_here(pointer: Pointer) -> Pointer:
    """Without what lies before it, which in a shared buffer is another tensor."""
    return Pointer(pointer.address, pointer.address, max(0, pointer.start + pointer.size - pointer.address))


def _extreme_programs(grid: Sequence[int]) -> list[int]:
    ends = itertools.product(*((0, size - 1) for size in grid))
    corners = {x + grid[0] * (y + grid[1] * z) for x, y, z in ends}
    return sorted(corners.union(random.Random(0).choices(range(math.prod(grid)), k=_SCATTERED)))
