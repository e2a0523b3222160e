"""Runs a job on a copy of this process, so that one engine serves many cases and each finds it as new."""

from __future__ import annotations

import os
import pickle
import signal
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def run_on_copy(job: Callable[[], T], seconds: int) -> T | None:
    """None if the job raised, died or ran out of time. Run it again in place to learn why."""
    reading, writing = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            signal.alarm(seconds)
            with os.fdopen(writing, "wb") as pipe:
                pipe.write(pickle.dumps(job()))
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        reply = pipe.read()
    result: T | None = pickle.loads(reply) if os.waitpid(pid, 0)[1] == 0 else None
    return result
