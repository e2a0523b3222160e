"""What a worker records of the code that runs: numbers, each for a place or for a changed statement."""

from __future__ import annotations

import zlib
from dataclasses import dataclass

FACT = "probes"  # an outcome's {"own", "carried"}: each the hex of an array of these numbers
ARRAY_TYPE = "Q"
# A number has 24 bits for the file, 14 for the function, 24 for the place or line, and 2 for one of these.
BLOCK, MODULE, LINE = range(3)


@dataclass(frozen=True)
class Probes:
    lines: tuple[tuple[str, tuple[int, ...]], ...] = ()  # by file, where each changed statement begins
    everywhere: bool = True  # otherwise only those files get probes


def file_number(file: str) -> int:
    return zlib.crc32(file.encode(errors="replace")) & 0xFFFFFF


def function_number(file: str, function: str) -> int:
    """`function` is a qualified name, and empty for the top of the file."""
    return file_number(file) << 14 | zlib.crc32(function.encode()) & 0x3FFF


def probe_number(file: str, within: int, kind: int, function: str = "") -> int:
    return function_number(file, function) << 26 | (within & 0xFFFFFF) << 2 | kind


def file_of(number: int) -> int:
    return number >> 40


def function_of(number: int) -> int:
    return number >> 26


def kind_of(number: int) -> int:
    return number & 3
