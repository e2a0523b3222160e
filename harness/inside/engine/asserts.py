"""`python -O` for some of vLLM's files, without the minute that a whole optimised import would take."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from vllm_harness.inside.probes import parsed

# Where decorators keep the function that they wrap.
_WRAPPED = ("__func__", "__wrapped__", "fget", "func")


def drop_asserts(files: Iterable[str]) -> None:
    """It changes the process for good."""
    for file in files:
        name = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        if name.startswith("vllm.") or name in sys.modules:
            _recompile(importlib.import_module(name))


def _recompile(module: ModuleType) -> None:
    path = str(module.__file__)
    swap_code(module, compile(parsed(path), path, "exec", dont_inherit=True, optimize=1))


def swap_code(module: ModuleType, whole: CodeType) -> None:
    """Gives a module's functions their code from another compilation of its file."""
    compiled = {(code.co_qualname, code.co_firstlineno): code for code in _nested(whole)}
    for function in _functions(module, module.__name__, set()):
        old = function.__code__
        new = compiled.get((old.co_qualname, old.co_firstlineno))
        if new and old.co_filename == whole.co_filename and new.co_freevars == old.co_freevars:
            function.__code__ = new


def _functions(item: Any, module: str, seen: set[int]) -> Iterator[FunctionType]:
    if id(item) in seen:
        return
    seen.add(id(item))
    if isinstance(item, FunctionType):
        yield item
    if isinstance(item, type | ModuleType):
        home = vars(item).get("__module__" if isinstance(item, type) else "__name__")
        inner = list(vars(item).values()) if home == module else []
    else:
        inner = [_plain_attribute(item, name) for name in _WRAPPED]
    for member in inner:
        yield from _functions(member, module, seen)


def _plain_attribute(item: Any, name: str) -> Any:
    """Bypasses `__getattr__`, with which lazy modules and placeholders would answer anything."""
    try:
        return object.__getattribute__(item, name)
    except AttributeError:
        return None


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)
