"""Two targets that are given the same cases."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self, TypeVar

from vllm_harness.commands.diff.behaviour import Behaviour, observe
from vllm_harness.commands.diff.differences import Difference, differences
from vllm_harness.commands.follow.edits import Edits
from vllm_harness.commands.follow.remembering import RememberingSession
from vllm_harness.commands.follow.tree import Tree
from vllm_harness.commands.follow.watching import WatchedSession
from vllm_harness.runner.session import Session
from vllm_harness.strategies.case import Case
from vllm_harness.suites.base import SuiteOptions
from vllm_harness.targets.target import Target
from vllm_harness.workers.machine import default_jobs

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
    """Thread-safe. Each side gets half of the jobs. Use it as a context manager."""

    def __init__(
        self,
        base: Target,
        head: Target,
        options: SuiteOptions,
        jobs: int | None = None,
        edits: Edits | None = None,
    ) -> None:
        """With `edits`, the head is watched for the changed statements that it runs."""
        jobs = jobs or default_jobs()
        each = max(1, jobs // 2)
        self.base: Session = RememberingSession(edits.base if edits else Tree(base), options, each)
        self.watched = WatchedSession(edits, options, each, everywhere=False) if edits else None
        self.head = self.watched or Session(head, options, each)
        self._beside = ThreadPoolExecutor(each) if jobs > 1 else None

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
        on_base = self._beside.submit(job, self.base)
        on_head = job(self.head)
        return on_base.result(), on_head

    def compare(self, case: Case, *, fresh: bool = False) -> Comparison:
        base, head = self.on_both(functools.partial(observe, case=case, fresh=fresh))
        comparison = Comparison(case, base, head, [])
        if comparison.gap is None:
            comparison.differences.extend(differences(base, head, (self.base.target, self.head.target)))
        return comparison

    def compare_all(
        self, cases: Sequence[Case], stop: Callable[[], bool] = lambda: False
    ) -> list[Comparison]:
        """Once `stop()` is true, the rest are left out."""
        return list(self.head.map(lambda index: self.compare(cases[index]), cases, stop).values())
