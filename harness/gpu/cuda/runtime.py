"""Loads a CUDA runtime, a driver and a cuBLAS that launch nothing. Host code runs on them, checks and all."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterable
from pathlib import Path

from vllm_harness.gpu import memory
from vllm_harness.gpu.cuda import (
    allocation,
    copies,
    elf,
    headers,
    launches,
    properties,
    stand_ins,
    status,
    streams,
)
from vllm_harness.gpu.cuda.stand_ins import SUCCESS, Function, Native, low, put

# These calls only give something back, or tune for speed, or prepare what only a kernel would read.
_WITHOUT_EFFECT = re.compile(
    r"__cuda|cuInit$|Destroy|Unload|Unregister|FreeHost|AddressFree|CtxRelease|Profiler|Prefetch|Advise"
    r"|CacheConfig|SetLimit|SetDeviceFlags|(Stream|Kernel)SetAttribute|Ctx(Set|Push|Pop)Current|EnablePeerAccess"
    r"|MemSetAccess|GraphUpload|GraphMemTrim|TensorMapEncode|LogsRegisterCallback"
)
_WITH_A_QUERY_RESULT = 12000  # the CUDA from which cuGetProcAddress has a fifth argument


def load_cuda(extensions: Iterable[Path]) -> None:
    """`extensions` may need driver functions that no header names."""
    runtime = headers.find("nvidia", "*/lib/libcudart.so.*")
    major = int(runtime.name.split(".")[2])

    def entry_point(name: int, answer: int, version: int, _flags: int, found: int) -> None:
        text = ctypes.string_at(name).decode()
        is_newer = text == "cuGetProcAddress" and low(version) >= _WITH_A_QUERY_RESULT
        function = getattr(driver, text + "_v2" * is_newer, None)
        address = ctypes.cast(function, ctypes.c_void_p).value if function else stand_ins.unknown(text)
        put(answer, address or 0, ctypes.c_void_p)
        put(found, 0)

    functions: dict[str, Function] = {
        **status.FUNCTIONS | properties.functions(major) | allocation.FUNCTIONS,
        **copies.FUNCTIONS | launches.FUNCTIONS | streams.FUNCTIONS,
        **dict.fromkeys(("cuGetProcAddress_v2", "cudaGetDriverEntryPointByVersion"), entry_point),
        "cudaGetDriverEntryPoint": lambda name, answer, flags, found: entry_point(
            name, answer, 0, flags, found
        ),
        "cuGetProcAddress": lambda name, answer: entry_point(name, answer, 0, 0, 0),
        "cuGetExportTable": Native(returns=status.NOT_SUPPORTED),  # how a runtime inside a library starts
    }
    listed = stand_ins.by_name(functions)

    def function_for(name: str) -> Function | None:
        return listed(name) or (SUCCESS if _WITHOUT_EFFECT.search(name) else None)

    needed = (name for path in extensions for name in elf.functions_of(path, defined=False))
    names = filter(re.compile("cu[A-Z]").match, {*needed, *headers.driver_functions(), *functions})
    driver = stand_ins.load("libcuda.so.1", names, function_for)
    stand_ins.load(runtime.name, elf.functions_of(runtime, defined=True), function_for)
    _load_blas(major)


def _load_blas(major: int) -> None:
    """The real libraries hold a runtime of their own. Every call succeeds, and a product is a launch."""

    def one_algorithm(
        _a: int, _b: int, _c: int, _d: int, _e: int, _f: int, _g: int, _h: int, _i: int, count: int
    ) -> None:
        put(count, 1)

    def multiply() -> None:
        launches.count_launch()

    created = Native({0: ctypes.c_int64(memory.START)})
    own: dict[str, Function] = {
        "cublasLtMatmulAlgoGetHeuristic": one_algorithm,
        "cublasLtGetVersion": Native(returns=10000 * major + 100),
    }

    def function_for(name: str) -> Function:
        if re.search("[Gg]em[mv]|Matmul$", name):
            return multiply
        return own.get(name) or (created if re.search("Create(_v2)?$", name) else SUCCESS)

    for name in ("libcublasLt", "libcublas"):
        library = headers.find("nvidia", f"*/lib/{name}.so.*")
        stand_ins.load(library.name, elf.functions_of(library, defined=True), function_for)
