"""What the software GPU raises, and how to tell whose fault an exception is."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_passing_on: set[CodeType] = set()


class Unsupported(BaseException):
    """The simulation cannot go further. It is not an Exception, so that vLLM's fallbacks cannot catch it."""


class RankFailed(BaseException):
    """Another rank has ended in an error. Its argument is what that rank made of it."""


class CannotInstall(Exception):
    """This machine or this environment cannot have a software GPU."""


class KernelFailure(Exception):
    """The GPU cannot compile a Triton kernel, or cannot launch it."""

    def __init__(self, file: str, kernel: str, cause: str, message: str, compiler_said: str = "") -> None:
        self.file, self.kernel, self.cause = file, kernel, cause
        self.message, self.compiler_said = message, compiler_said

    def __str__(self) -> str:
        return self.message


def passes_on(function: F) -> F:
    """Mark a function of ours that only hands a call on, so that its caller is to blame for what it raises.

    An exception whose innermost frame is any other function of ours is a failure of the harness.
    """
    _passing_on.add(function.__code__)
    return function


def is_passing_on(code: CodeType) -> bool:
    return code in _passing_on
