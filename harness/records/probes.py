"""What a worker records of the code that runs: numbers, each for a place or for a changed statement."""

from __future__ import annotations

import zlib
from dataclasses import dataclass

FACT = "probes"  # an outcome's {"own", "carried"}: each the hex of an array of these numbers
ARRAY_TYPE = "Q"
# A number's two lowest bits. Its upper half names the file.
BLOCK, MODULE, LINE = range(3)


@dataclass(frozen=True)
class Probes:
    lines: tuple[tuple[str, tuple[int, ...]], ...] = ()  # by file, where each changed statement begins
    everywhere: bool = True  # otherwise only those files get probes


def file_number(file: str) -> int:
    return zlib.crc32(file.encode(errors="replace"))


def probe_number(file: str, within: int, kind: int) -> int:
    return file_number(file) << 32 | (within << 2 | kind) & 0xFFFFFFFF


def file_of(number: int) -> int:
    return number >> 32


def kind_of(number: int) -> int:
    return number & 3
