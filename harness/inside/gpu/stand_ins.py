"""Stand-ins for C libraries. Loaded first under a library's name, one is taken for it by all that follow."""

from __future__ import annotations

import ctypes
import inspect
import mmap
import platform
import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_harness.errors import HarnessError
from vllm_harness.inside.gpu import elf

Cell = ctypes.c_int | ctypes.c_int64
_REGISTERS = (7, 6, 2, 1)  # of the first four arguments
_FAILURE = 999  # what CUDA and NCCL call an unknown error
_kept: list[Any] = []
raised: list[BaseException] = []  # by functions that C called, which cannot hand an exception back


@dataclass(frozen=True)
class Native:
    """A function in machine code: for those called on every operation, or while an exception is under way."""

    gives: Mapping[int, Cell] = field(default_factory=dict)  # through the pointer at each of these arguments
    returns: Cell | int = 0
    keeps: Cell | None = None  # its first argument
    clears: bool = False  # the cell that it returns

    def code(self) -> bytes:
        def at(cell: Cell) -> bytes:
            return struct.pack("<Q", ctypes.addressof(cell))

        code = b"" if self.keeps is None else b"\x89\xf8\xa3" + at(self.keeps)
        for argument, cell in self.gives.items():
            wide, register = b"\x48" * (ctypes.sizeof(cell) == 8), _REGISTERS[argument]
            store = wide + b"\xa1" + at(cell) + wide + bytes([0x89, register])
            code += bytes([0x48, 0x85, 0xC0 + 9 * register, 0x74, len(store)]) + store  # unless it is null
        if isinstance(self.returns, int):
            return code + b"\x48\xb8" + struct.pack("<q", self.returns) + b"\xc3"
        code += b"\x48\xb9" + at(self.returns) + b"\x8b\x01"
        return code + (b"\xc7\x01" + bytes(4) if self.clears else b"") + b"\xc3"


Function = Native | Callable[..., int | None]


def put(address: int, value: int | float, kind: Any = ctypes.c_int) -> None:
    """Answer through a pointer, unless it is null."""
    if address:
        kind.from_address(address).value = value


def low(word: int) -> int:
    """Every argument arrives as 64 bits, of which a C int has only the low half."""
    return ctypes.c_int(word).value


def load(
    soname: str, names: Iterable[str], functions: Mapping[str, Function], otherwise: Native
) -> ctypes.CDLL:
    """A name that ends in a version, such as `_v2`, is served by the function without it."""
    if platform.machine() != "x86_64":
        raise HarnessError(f"the software GPU runs on x86-64, not on {platform.machine()}")
    listed = sorted({*names, *functions})
    path = Path("libraries", soname).absolute()
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)  # an older one may be mapped, and must not change under the loader
    path.write_bytes(elf.shared_library(soname, listed))
    library = ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)
    addresses = {id(item): address_of(item) for item in (*functions.values(), otherwise)}
    table = (ctypes.c_uint64 * len(listed)).in_dll(library, elf.TABLE)
    for number, name in enumerate(listed):
        function = functions.get(name) or functions.get(
            name.partition("_v")[0].removesuffix("_ptsz"), otherwise
        )
        table[number] = addresses[id(function)]
    return library


def address_of(function: Function) -> int:
    if isinstance(function, Native):
        page = mmap.mmap(
            -1, mmap.PAGESIZE, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
        )
        page.write(function.code())
        _kept.append((function, page))
        return ctypes.addressof(ctypes.c_char.from_buffer(page))

    def guarded(*words: int) -> int:
        try:
            return function(*words) or 0
        except BaseException as error:
            raised.append(error)
            return _FAILURE

    count = len(inspect.signature(function).parameters)
    _kept.append(callback := ctypes.CFUNCTYPE(ctypes.c_uint64, *[ctypes.c_uint64] * count)(guarded))
    return ctypes.cast(callback, ctypes.c_void_p).value or 0
