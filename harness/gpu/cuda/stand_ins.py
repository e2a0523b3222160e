"""Stand-ins for C libraries. Loaded first under a library's name, one is taken for it by all that follow."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import inspect
import mmap
import os
import platform
import struct
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_harness.gpu import memory
from vllm_harness.gpu.cuda import elf
from vllm_harness.gpu.device import DEVICE
from vllm_harness.gpu.errors import CannotInstall, RankFailed, passes_on
from vllm_harness.gpu.patching import replace

Cell = ctypes.c_int | ctypes.c_int64
NO_STAND_IN = 999  # what CUDA calls an unknown error
_REGISTERS = (7, 6, 2, 1)  # of the first four arguments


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


@dataclass(frozen=True)
class Switched:
    """A function that is called too often to be in Python, and needs Python only during graph capture."""

    usual: Native
    capturing: Callable[..., int | None]


Function = Native | Switched | Callable[..., int | None]
SUCCESS = Native()
_switches: list[tuple[Any, int, tuple[int, int]]] = []  # a library's table, a place in it, and two addresses
_in_python: list[tuple[Any, int]] = []


def switch(*, capturing: bool) -> None:
    for table, number, addresses in _switches:
        table[number] = addresses[capturing]


def put(address: int, value: int | float, kind: Any = ctypes.c_int) -> None:
    """Answer through a pointer, unless it is null."""
    if address:
        kind.from_address(address).value = value


def put_text(address: int, text: str) -> None:
    ctypes.memmove(address, content := text.encode() + b"\0", len(content))


def low(word: int) -> int:
    """Every argument arrives as 64 bits, of which a C int has only the low half."""
    return ctypes.c_int(word).value


def load(soname: str, names: Iterable[str], function_for: Callable[[str], Function | None]) -> ctypes.CDLL:
    """Load a library with these names. A call of one that has no function is logged by name, and fails."""
    if platform.machine() != "x86_64":
        raise CannotInstall(f"the software GPU runs on x86-64, not on {platform.machine()}")
    listed = sorted(set(names))
    path = write_once(DEVICE.folder / "libraries" / soname, lambda: elf.shared_library(soname, listed))
    library = ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)
    _load_in_place_of(soname, path)
    table = (ctypes.c_uint64 * len(listed)).in_dll(library, elf.TABLE)
    for number, name in enumerate(listed):
        function = function_for(name)
        if isinstance(function, Switched):
            _switches.append((table, number, (address_of(function.usual), address_of(function.capturing))))
            function = function.usual
        table[number] = address_of(function) if function else unknown(name)
        if not isinstance(function, Native):
            _in_python.append((table, number))
    return library


def _load_in_place_of(soname: str, path: Path) -> None:
    """Some packages load the real library, or a renamed copy of it, by its path."""
    usual = ctypes._dlopen  # type: ignore[attr-defined]

    @passes_on
    def dlopen(name: Any, *mode: int) -> Any:
        is_ours = name and Path(os.fsdecode(name)).name.partition(".")[0] == soname.partition(".")[0]
        return usual(str(path) if is_ours else name, *mode)

    replace(ctypes, "_dlopen", dlopen)


def by_name(functions: Mapping[str, Function]) -> Callable[[str], Function | None]:
    """Return a lookup in which a name with a version, such as `_v2`, also finds the function without it."""
    return lambda name: functions.get(name) or functions.get(name.partition("_v")[0].partition("_pt")[0])


def write_once(path: Path, content: Callable[[], bytes]) -> Path:
    """Write an executable file, unless another process has. Its own copy may be in use, and must stay."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as partial:
            partial.write(content())
            Path(partial.name).chmod(0o755)
            with contextlib.suppress(FileExistsError):
                path.hardlink_to(partial.name)
    return path


@atexit.register
def _leave_python() -> None:
    """C++ destructors free memory and events after Python has gone, when its functions cannot be called."""
    switch(capturing=False)
    for table, number in _in_python:
        table[number] = address_of(SUCCESS)


def unknown(name: str) -> int:
    """Return the address of a function that only logs its name, and fails."""
    return _callback(functools.partial(_fail, f"the call {name}"), 0)


def _fail(what: str) -> int:
    with contextlib.suppress(BaseException):  # a log may raise, and C cannot hand an exception back
        DEVICE.log.add_unsupported(what)
    return NO_STAND_IN


_addresses: dict[int, int] = {}


def address_of(function: Native | Callable[..., int | None]) -> int:
    if id(function) not in _addresses:
        memory.keep_for_ever(function)
        _addresses[id(function)] = _mapped(function) if isinstance(function, Native) else _guarded(function)
    return _addresses[id(function)]


def _mapped(function: Native) -> int:
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    page.write(function.code())
    memory.keep_for_ever(page)
    return ctypes.addressof(ctypes.c_char.from_buffer(page))


def _guarded(function: Callable[..., int | None]) -> int:
    return _callback(functools.partial(call_from_c, function), len(inspect.signature(function).parameters))


def call_from_c(function: Callable[..., int | None], *words: int) -> int:
    try:
        return function(*words) or 0
    except RankFailed:  # the world keeps it
        return NO_STAND_IN
    except BaseException as error:
        return _fail(f"a call to CUDA, in which the harness failed ({type(error).__name__}: {error})")


def _callback(function: Callable[..., int], arguments: int) -> int:
    memory.keep_for_ever(
        callback := ctypes.CFUNCTYPE(ctypes.c_uint64, *[ctypes.c_uint64] * arguments)(function)
    )
    return ctypes.c_void_p.from_buffer(callback).value or 0
