"""What the target's version of a kernel has."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

_recordings: list[list[Callable[[], object]]] = []


class Lacks(Exception):
    """The target's kernel is without something that the case needs. That is no verdict on the kernel."""


def find(name: str, *modules: str) -> Any:
    """The function, from the first of the modules that has it. A module that fails to import is an error."""
    for module in modules:
        if _exists(module) and hasattr(importlib.import_module(module), name):
            return getattr(importlib.import_module(module), name)
    raise Lacks(f"the target has no {name}")


@functools.cache
def _exists(module: str) -> bool:
    package = module.rpartition(".")[0]
    return (not package or _exists(package)) and importlib.util.find_spec(module) is not None


def need(function: Callable[..., object], *parameters: str) -> None:
    for parameter in parameters:
        if parameter not in inspect.signature(function).parameters:
            raise Lacks(f"the target's {function.__name__} takes no {parameter}")


def call(function: Callable[..., T], *positional: object, **named: object) -> T:
    need(function, *named)
    for calls in _recordings:
        calls.append(functools.partial(function, *positional, **named))
    return function(*positional, **named)


@contextlib.contextmanager
def recorded_calls() -> Iterator[list[Callable[[], object]]]:
    """An adapter's last call is the kernel itself, which can then be timed without its preparation."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()
