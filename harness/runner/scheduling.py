"""Spreads jobs over threads so that each thread stays with one kind of worker for as long as it can."""

from __future__ import annotations

import collections
import contextvars
import queue
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from vllm_harness.workers.deadline import OutOfTime

T = TypeVar("T")


def map_by_group(
    job: Callable[[int], T], groups: Sequence[Hashable], threads: int, stop: Callable[[], bool]
) -> dict[int, T]:
    """Results by index, in order. `groups[index]` names the kind of worker that job `index` needs.

    A job that a deadline cuts short is left out.
    """
    by_group: dict[Hashable, collections.deque[int]] = collections.defaultdict(collections.deque)
    for index, group in enumerate(groups):
        by_group[group].append(index)
    waiting = sorted(by_group.values(), key=len)
    taken: list[collections.deque[int]] = []
    lock, failed = threading.Lock(), threading.Event()
    results: dict[int, T] = {}
    endings: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def refill(own: collections.deque[int]) -> None:
        """Take the largest untouched group, or else the later half of what another thread has left."""
        if waiting:
            own.extend(waiting.pop())
        else:
            fullest = max(taken, key=len)
            own.extendleft([fullest.pop() for _ in range((len(fullest) + 1) // 2)])

    def work(own: collections.deque[int]) -> None:
        try:
            while not (failed.is_set() or stop()):
                with lock:
                    if not own:
                        refill(own)
                    if not own:
                        break
                    index = own.popleft()
                results[index] = job(index)
        except OutOfTime:
            endings.put(None)
        except BaseException as error:
            endings.put(error)
        else:
            endings.put(None)

    taken.extend(collections.deque() for _ in range(min(threads, len(groups))))
    for own in taken:
        threading.Thread(target=contextvars.copy_context().run, args=(work, own), daemon=True).start()
    try:
        for _ in taken:
            if error := endings.get():
                raise error
    finally:
        failed.set()  # after an error or Ctrl-C, the other threads take nothing new
    return dict(sorted(results.items()))
