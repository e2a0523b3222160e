"""CUDA's files in the target's environment. Its headers give layouts and numbers, which vary."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import re
from pathlib import Path
from typing import Any

from vllm_harness.gpu.errors import CannotInstall

_C_TYPES: dict[str, Any] = {
    "char": ctypes.c_char,
    "size_t": ctypes.c_size_t,
    "cudaUUID_t": ctypes.c_char * 16,
}


def find(package: str, pattern: str) -> Path:
    spec = importlib.util.find_spec(package)
    folders = map(Path, (spec and spec.submodule_search_locations) or ())
    if not (found := sorted(path for folder in folders for path in folder.glob(pattern))):
        raise CannotInstall(
            f"the software GPU needs a CUDA build of torch, and there is no {package}/{pattern}"
        )
    return found[0]  # CUDA 13 keeps its files under cu13, which sorts before the older names


@functools.cache
def _runtime_header() -> str:
    return re.sub(
        r"(?s)/\*.*?\*/", "", find("nvidia", "*/include/driver_types.h").read_text(errors="replace")
    )


def structure(name: str) -> Any:
    body = re.split(rf"struct __device_builtin__ {name}\s*{{", _runtime_header())[1].partition("}")[0]
    fields = []
    for kind, field, count in re.findall(r"(\w+)\s+(\w+)(?:\[(\d+)\])?;", body):
        member = _C_TYPES.get(kind, ctypes.c_int)
        fields.append((field, member * int(count) if count else member))
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def attribute_numbers() -> dict[str, int]:
    """The driver numbers its attributes as the runtime does."""
    return {
        name: int(number) for name, number in re.findall(r"cudaDevAttr(\w+)\s*=\s*(\d+)", _runtime_header())
    }


def driver_functions() -> set[str]:
    header = find("triton", "backends/nvidia/include/cuda.h").read_text(errors="replace")
    return set(re.findall(r"\bcu[A-Z]\w+", header))
