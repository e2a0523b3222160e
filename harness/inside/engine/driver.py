"""A stand-in for the CUDA driver library, so that vLLM's real compiled extensions load.

It is written out byte by byte, because a user's machine may have no C compiler.
"""

from __future__ import annotations

import ctypes
import mmap
import platform
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from vllm_harness.errors import HarnessError

_SONAME = b"libcuda.so.1"
# The ELF machine number, and a function that returns CUDA_ERROR_NO_DEVICE (100).
_MACHINES = {
    "x86_64": (62, bytes.fromhex("b864000000c3")),
    "aarch64": (183, bytes.fromhex("800c8052c0035fd6")),
}
_HEADER, _SEGMENT, _SECTION, _SYMBOL = map(
    struct.Struct, ("<16sHHIQQQIHHHHHH", "<IIQQQQQQ", "<IIQQQQIIQQ", "<IBBHQQ")
)
_DYNAMIC_SYMBOLS = 11
_PAGE = 1 << 16


def load_stand_in_driver(vllm_folder: Path) -> None:
    """Loaded first under the driver's name, it also hides a real GPU."""
    extensions = [*vllm_folder.glob("*.so"), *vllm_folder.glob("vllm_flash_attn/*.so")]
    symbols = {symbol for path in extensions for symbol in driver_symbols(path)}
    library = Path(_SONAME.decode()).absolute()
    library.unlink(missing_ok=True)  # an older one may be mapped, and must not change under the loader
    library.write_bytes(shared_library(sorted(symbols)))
    ctypes.CDLL(str(library), mode=ctypes.RTLD_GLOBAL)


def driver_symbols(path: Path) -> Iterator[bytes]:
    """The functions of the driver API (cuInit and its like) that a shared library needs."""
    with path.open("rb") as file:
        if file.read(4) != b"\x7fELF":
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
            header = _HEADER.unpack_from(image)
            sections = [
                _SECTION.unpack_from(image, header[6] + index * _SECTION.size) for index in range(header[12])
            ]
            for _, kind, _, _, offset, size, link, *_ in sections:
                if kind != _DYNAMIC_SYMBOLS:
                    continue
                for name_offset, _, _, defined_in, _, _ in _SYMBOL.iter_unpack(image[offset : offset + size]):
                    start = sections[link][4] + name_offset
                    if (
                        not defined_in
                        and image[start : start + 2] == b"cu"
                        and image[start + 2 : start + 3].isupper()
                    ):
                        yield image[start : image.find(b"\0", start)]


def shared_library(symbols: Iterable[bytes]) -> bytes:
    """An ELF library in which every symbol is one function that says "no device"."""
    if platform.machine() not in _MACHINES:
        raise HarnessError(
            f"the simulated GPU runs on {' and '.join(_MACHINES)}, not on {platform.machine()}"
        )
    machine, code = _MACHINES[platform.machine()]
    code_at = _HEADER.size + 4 * _SEGMENT.size
    strings, table = b"\0" + _SONAME + b"\0", bytes(_SYMBOL.size)
    for symbol in symbols:
        table += _SYMBOL.pack(len(strings), 0x12, 0, 1, code_at, len(code))  # a global function
        strings += symbol + b"\0"
    count = len(table) // _SYMBOL.size
    # One hash bucket, whose chain runs from the last symbol down to the first.
    hashes = struct.pack(f"<{count + 3}I", 1, count, count - 1, 0, *range(count - 1))
    table_at = code_at + 8
    hashes_at = table_at + len(table)
    strings_at = hashes_at + len(hashes)
    end = strings_at + len(strings)
    dynamic_at = -(-end // _PAGE) * _PAGE
    tags = {4: hashes_at, 5: strings_at, 6: table_at, 10: len(strings), 11: _SYMBOL.size, 14: 1, 0: 0}
    dynamic = b"".join(struct.pack("<QQ", *entry) for entry in tags.items())
    writable = (6, dynamic_at, dynamic_at, dynamic_at, len(dynamic), len(dynamic))
    head = _HEADER.pack(
        b"\x7fELF\2\1\1", 3, machine, 1, 0, _HEADER.size, 0, 0, _HEADER.size, _SEGMENT.size, 4, 0, 0, 0
    )
    segments = (
        _SEGMENT.pack(1, 5, 0, 0, 0, end, end, _PAGE)  # PT_LOAD, executable
        + _SEGMENT.pack(1, *writable, _PAGE)  # PT_LOAD
        + _SEGMENT.pack(2, *writable, 8)  # PT_DYNAMIC
        + _SEGMENT.pack(0x6474E551, 6, 0, 0, 0, 0, 0, 16)  # PT_GNU_STACK: the stack need not be executable
    )
    return (head + segments + code.ljust(8, b"\0") + table + hashes + strings).ljust(
        dynamic_at, b"\0"
    ) + dynamic
