"""`python -O` for some of vLLM's files, without the minute that a whole optimised import would take."""

from __future__ import annotations

import gc
import importlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType


def drop_asserts(files: Iterable[str]) -> None:
    """It changes the process for good."""
    for file in files:
        name = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        if name.startswith("vllm.") or name in sys.modules:
            _recompile(str(importlib.import_module(name).__file__))


def _recompile(path: str) -> None:
    module = compile(Path(path).read_bytes(), path, "exec", dont_inherit=True, optimize=1)
    optimized = {(code.co_qualname, code.co_firstlineno): code for code in _nested(module)}
    gc.unfreeze()  # frozen objects are not listed
    for function in gc.get_objects():
        if type(function) is FunctionType and function.__code__.co_filename == path:
            old = function.__code__
            new = optimized.get((old.co_qualname, old.co_firstlineno))
            if new and new.co_freevars == old.co_freevars:
                function.__code__ = new
    gc.freeze()


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)
