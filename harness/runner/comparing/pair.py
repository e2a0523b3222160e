"""Two targets that are given the same cases."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self, TypeVar

from vllm_harness.runner.comparing.behaviour import Behaviour, observe
from vllm_harness.runner.comparing.differences import Difference, differences
from vllm_harness.runner.following.remembering import RememberingSession
from vllm_harness.runner.following.watching import WatchedSession
from vllm_harness.runner.session import Session
from vllm_harness.source.edits import Edits, can_follow
from vllm_harness.strategies.case import Case
from vllm_harness.suites.base import SuiteOptions

T = TypeVar("T")


@dataclass(frozen=True)
class Comparison:
    case: Case
    base: Behaviour
    head: Behaviour
    differences: list[Difference]

    @property
    def gap(self) -> str | None:
        """Why the two sides cannot be compared, if they cannot."""
        outcomes = (self.head.outcome, self.base.outcome)
        return next((outcome.message for outcome in outcomes if outcome.verdict == "unsupported"), None)


class Pair:
    """Thread-safe. Use it as a context manager."""

    def __init__(
        self, edits: Edits, options: SuiteOptions, jobs: int | None = None, *, checks: bool = False
    ) -> None:
        """With `checks`, the head records all that its cases run, and its oracles are left to the caller."""
        self.edits, self._judged = edits, not checks
        self.base: Session = RememberingSession(edits.base, options, jobs)
        follows = can_follow(edits.base.target, edits.head.target)
        self.watched = WatchedSession(edits, options, jobs, everywhere=checks) if follows else None
        self.head = self.watched or Session(edits.head.target, options, jobs)
        self._beside = ThreadPoolExecutor(1) if self.head.jobs > 1 else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.base.close()
        self.head.close()
        if self._beside:
            self._beside.shutdown(cancel_futures=True)

    def on_both(self, job: Callable[[Session], T]) -> tuple[T, T]:
        """The base's result and the head's."""
        if self._beside is None:
            return job(self.base), job(self.head)
        on_base = self._beside.submit(contextvars.copy_context().run, job, self.base)
        on_head = job(self.head)
        return on_base.result(), on_head

    def compare(self, case: Case, *, fresh: bool = False, together: bool = True) -> Comparison:
        """Without `together`, the sides take turns, for a caller that keeps every core busy by itself."""
        job = functools.partial(observe, case=case, fresh=fresh, judged=self._judged)
        return self.comparison(*(self.on_both(job) if together else (job(self.base), job(self.head))))

    def comparison(self, base: Behaviour, head: Behaviour) -> Comparison:
        comparison = Comparison(head.trial.case, base, head, [])
        if comparison.gap is None:
            comparison.differences.extend(differences(base, head, (self.base.target, self.head.target)))
        return comparison
