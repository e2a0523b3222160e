"""The gate's loop: it gives each stream of checks its turn, in order, and shares a budget between them."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vllm_harness.workers.deadline import OutOfTime, until

Stop = Callable[[], bool]

_SHORTEST_TURN = 2.0  # seconds


class Budget:
    """The time of one run. In a `with` block, a case that is still running when it ends is given up."""

    def __init__(self, seconds: float | None = None) -> None:
        self.ends = time.monotonic() + (seconds or math.inf)
        self.is_limited = seconds is not None
        self._blocks: list[contextlib.AbstractContextManager[None]] = []

    def is_spent(self) -> bool:
        return time.monotonic() >= self.ends

    def left(self) -> float | None:
        return max(1e-6, self.ends - time.monotonic()) if self.is_limited else None

    def __enter__(self) -> None:
        self._blocks.append(until(self.ends))
        self._blocks[-1].__enter__()

    def __exit__(self, *_: object) -> None:
        self._blocks.pop().__exit__(None, None, None)


@dataclass(frozen=True, eq=False)
class Stream:
    advance: Callable[[Stop], bool]  # runs checks until it is told to stop, and returns whether any are left
    weight: float  # its share of a budget
    seconds: float = math.inf  # with no budget, it is stopped after so long


def run_streams(streams: Sequence[Stream], budget: Budget) -> None:
    """What a stream leaves of its share goes to the later ones, and to those that were cut short."""
    waiting = list(streams)
    while waiting:
        for stream in list(waiting):
            left, share = budget.ends - time.monotonic(), stream.weight / sum(item.weight for item in waiting)
            seconds = min(left, max(share * left, _SHORTEST_TURN)) if budget.is_limited else stream.seconds
            with contextlib.suppress(OutOfTime):
                if not (stream.advance(_after(seconds, budget)) and budget.is_limited):
                    waiting.remove(stream)
        if budget.is_spent():
            return


def _after(seconds: float, budget: Budget) -> Stop:
    ends = time.monotonic() + seconds
    return lambda: time.monotonic() >= min(ends, budget.ends)
