"""Reads the symbols of a shared library, and writes one with no compiler, for x86-64."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

TABLE = "stand_in_table"  # a word for each function, in order: the address that it jumps to
_HEADER, _SEGMENT, _SECTION, _SYMBOL = map(
    struct.Struct, ("<16sHHIQQQIHHHHHH", "<IIQQQQQQ", "<IIQQQQIIQQ", "<IBBHQQ")
)
_DYNAMIC_SYMBOLS = 11
_PAGE = 1 << 12
_JUMP_BYTES = 8


def functions_of(path: Path, *, defined: bool) -> Iterator[str]:
    """Those that the library gives, or those that it needs."""
    with path.open("rb") as file:
        if file.read(4) != b"\x7fELF":
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
            header = _HEADER.unpack_from(image)
            sections = [_SECTION.unpack_from(image, header[6] + n * _SECTION.size) for n in range(header[12])]
            for _, kind, _, _, offset, size, link, *_ in sections:
                symbols = (
                    _SYMBOL.iter_unpack(image[offset : offset + size]) if kind == _DYNAMIC_SYMBOLS else ()
                )
                for name, info, _, section, _, _ in symbols:
                    if name and bool(section) == defined and (info & 15 == 2 or not defined):
                        start = sections[link][4] + name
                        yield image[start : image.find(b"\0", start)].decode()


def _hash(name: str) -> int:
    value = 0
    for byte in name.encode():
        value = (value << 4) + byte
        value = (value ^ (value >> 24 & 0xF0)) & 0x0FFFFFFF
    return value


def shared_library(soname: str, functions: Sequence[str]) -> bytes:
    """NVIDIA's libraries version each symbol with their own name, and their users ask for that."""
    names = [*functions, TABLE]
    strings = b"\0" + b"".join(name.encode() + b"\0" for name in (soname, *names))
    buckets, chains = [0] * (2 * len(names) + 1), [0]
    for number, name in enumerate(names, 1):
        bucket = _hash(name) % len(buckets)
        chains.append(buckets[bucket])
        buckets[bucket] = number
    hashes = struct.pack(f"<{2 + len(buckets) + len(chains)}I", len(buckets), len(chains), *buckets, *chains)
    definitions = b"".join(
        struct.pack("<4H3I2I", 1, flags, number, 1, _hash(soname), 20, following, 1, 0)
        for flags, number, following in ((1, 1, 28), (0, 2, 0))
    )
    versions = struct.pack(f"<{len(chains)}H", 0, *[2] * len(names))

    code_at = _HEADER.size + 4 * _SEGMENT.size
    symbols_at = code_at + _JUMP_BYTES * len(functions)
    hashes_at = symbols_at + _SYMBOL.size * len(chains)
    definitions_at = hashes_at + len(hashes)
    versions_at = definitions_at + len(definitions)
    strings_at = versions_at + len(versions)
    end = strings_at + len(strings)
    dynamic_at = -(-end // _PAGE) * _PAGE
    tags = {4: hashes_at, 5: strings_at, 6: symbols_at, 10: len(strings), 11: _SYMBOL.size, 14: 1}
    tags |= {0x6FFFFFF0: versions_at, 0x6FFFFFFC: definitions_at, 0x6FFFFFFD: 2, 0: 0}
    dynamic = b"".join(struct.pack("<QQ", *entry) for entry in tags.items())
    table_at = dynamic_at + len(dynamic)
    data = dynamic + bytes(8 * len(functions))

    # Jumps and table words are equally long, so each jump is the same distance from its word.
    code = (b"\xff\x25" + struct.pack("<i", table_at - code_at - 6) + b"\xcc\xcc") * len(functions)
    symbols, name_at = [bytes(_SYMBOL.size)], len(soname) + 2
    for number, name in enumerate(names):
        info, address = (0x11, table_at) if name == TABLE else (0x12, code_at + _JUMP_BYTES * number)
        symbols.append(_SYMBOL.pack(name_at, info, 0, 1, address, _JUMP_BYTES))
        name_at += len(name) + 1
    head = _HEADER.pack(
        b"\x7fELF\2\1\1", 3, 62, 1, 0, _HEADER.size, 0, 0, _HEADER.size, _SEGMENT.size, 4, 0, 0, 0
    )
    segments = (
        _SEGMENT.pack(1, 5, 0, 0, 0, end, end, _PAGE)  # loaded, executable
        + _SEGMENT.pack(
            1, 6, dynamic_at, dynamic_at, dynamic_at, len(data), len(data), _PAGE
        )  # loaded, writable
        + _SEGMENT.pack(2, 6, dynamic_at, dynamic_at, dynamic_at, len(dynamic), len(dynamic), 8)
        + _SEGMENT.pack(0x6474E551, 6, 0, 0, 0, 0, 0, 16)  # the stack need not be executable
    )
    text = b"".join([head, segments, code, *symbols, hashes, definitions, versions, strings])
    return text.ljust(dynamic_at, b"\0") + data
