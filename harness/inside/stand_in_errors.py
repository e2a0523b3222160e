"""Recognises an error that vLLM meets because something of ours stands where its own object would."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Iterator
from types import CodeType, FunctionType

_OURS = "vllm_harness."
_STAND_INS = tuple(f"{_OURS}{package}." for package in ("gpu", "inside", "kernels"))
_BAD_CALL = re.compile(r"([\w.<>]+)\(\) (takes|got|missing) ")
_ABSTRACT = re.compile(r"Can't instantiate abstract class (\w+)")


def failed_stand_in(error: BaseException) -> str:
    """Return what a stand-in lacks, if that is the error. Python raises these in the caller's frame."""
    if isinstance(error, AttributeError) and error.name:
        kind = error.obj if isinstance(error.obj, type) else type(error.obj)
        if kind.__module__.startswith(_OURS):
            return f"our stand-in {kind.__name__} has no {error.name}"
    found = isinstance(error, TypeError) and (_BAD_CALL.match(str(error)) or _ABSTRACT.match(str(error)))
    if found and found[1] in _own_names():
        return f"our stand-in does not fit: {error}"
    if missing := next(_results_never_computed(error), None):
        return f"the case needs the result of {missing}, which needs nvcc"
    return ""


def _results_never_computed(error: BaseException) -> Iterator[str]:
    """Yield the kernels whose stand-in results were at hand where the error arose."""
    for frame, _ in list(traceback.walk_tb(error.__traceback__))[-1:]:
        for value in list(frame.f_locals.values()):
            for item in value[:16] if type(value) in (list, tuple) else [value]:
                if type(item).__module__.startswith(_OURS) and getattr(item, "never_computed", None):
                    yield item.never_computed


def _own_names() -> Iterator[str]:
    """Yield the qualified name of each class and function in those of our modules that are loaded."""
    for name, module in list(sys.modules.items()):
        for item in vars(module).values() if name.startswith(_STAND_INS) else ():
            if isinstance(item, type | FunctionType) and item.__module__ == name:
                yield item.__qualname__
                for member in vars(item).values() if isinstance(item, type) else [item]:
                    yield from _names_in(member.__code__) if isinstance(member, FunctionType) else ()


def _names_in(code: CodeType) -> Iterator[str]:
    yield code.co_qualname
    for constant in code.co_consts:
        yield from _names_in(constant) if isinstance(constant, CodeType) else ()
