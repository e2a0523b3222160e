"""Compiles a specialisation of a kernel for the simulated GPU, as far as it takes to know that it fits."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.compiler import make_backend

from vllm_harness.gpu.device import DEVICE
from vllm_harness.gpu.triton.store import remembered


@dataclass(frozen=True)
class Compiled:
    error: str = ""  # why it cannot be
    text: str = ""  # the first IR
    shared_memory: int = 0
    tensor_memory: int = 0
    largest_block: int = 1  # in elements
    multiplies: bool = False
    writes_integers: bool = False
    reads_floats: bool = False


def compiled(source: Any, target: Any, options: dict[str, Any]) -> Compiled:
    """The source's hash covers its text, what it calls, and the types and constants of this launch."""
    settings = sorted((name, str(value)) for name, value in options.items() if name != "extern_libs")
    machine = f"{target} {DEVICE.gpu.shared_memory} {triton.__version__}"
    key = f"{source.fn.fn.__module__} {source.hash()} {machine} {settings}"
    return remembered(key, lambda: _compile(source, target, options), made_by="compiler.py")


def _compile(source: Any, target: Any, given: dict[str, Any]) -> Compiled:
    backend, context = make_backend(target), ir.context()
    options = backend.parse_options(dict(given))
    metadata = {"target": target, **vars(options)}
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    ir.load_dialects(context)
    backend.load_dialects(context)
    try:
        builders = backend.get_codegen_implementation(options)
        module = source.make_ir(target, options, builders, backend.get_module_map(), context)
        module = stages["ttir"](module, metadata) if "ttir" in stages else module
        text = module.str()
        shapes = set(re.findall(r"tensor<((?:\d+x)+)", text))
        largest = max((math.prod(map(int, shape.split("x")[:-1])) for shape in shapes), default=1)
        multiplies = "tt.dot" in text or "ttir" not in stages
        # The later stages take most of the time. Without a product or a copy engine, shared memory holds only
        # what passes between threads, which is at most a few blocks of 8-byte values.
        if multiplies or "descriptor" in text or 16 * largest > DEVICE.gpu.shared_memory:
            stages["llir"](stages["ttgir"](module, metadata), metadata)
    except (triton.TritonError, RuntimeError) as error:
        return Compiled(error=_innermost_reason(error))
    return Compiled(
        text=text if "ttir" in stages else "",
        shared_memory=metadata.get("shared") or 0,
        tensor_memory=metadata.get("tmem_size") or 0,
        largest_block=largest,
        multiplies=multiplies,
        writes_integers=bool(re.search(r"tt\.(store|atomic_\w+) .*ptr<i", text)),
        reads_floats=bool(re.search(r"tt\.load .*ptr<b?f", text)),
    )


def _innermost_reason(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    reason = getattr(error, "error_message", None) or str(error)
    return " ".join(reason.strip().splitlines()[-1:]) or type(error).__name__
