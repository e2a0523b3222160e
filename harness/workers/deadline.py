"""A time after which whoever waits for a worker gives up, so that one long case cannot outlast a budget."""

from __future__ import annotations

import contextlib
import contextvars
import math
import select
import time
from collections.abc import Iterator
from typing import Any

_deadline = contextvars.ContextVar("deadline", default=math.inf)


class OutOfTime(Exception):
    """The case was given up, and counts as not run."""


@contextlib.contextmanager
def until(moment: float) -> Iterator[None]:
    """`moment` is by `time.monotonic`. It holds for the threads of `Session.map` too."""
    token = _deadline.set(moment)
    try:
        yield
    finally:
        _deadline.reset(token)


def require_time() -> None:
    if time.monotonic() >= _deadline.get():
        raise OutOfTime


def wait_for(stream: Any, seconds: float = math.inf) -> bool:
    """Return whether the stream can be read within `seconds`. Raise OutOfTime if the deadline comes first."""
    seconds = max(0.0, min(seconds, _deadline.get() - time.monotonic()))
    if select.select([stream], [], [], None if seconds == math.inf else seconds)[0]:
        return True
    require_time()
    return False
