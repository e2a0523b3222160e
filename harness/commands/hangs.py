"""A defect that hangs every case would keep the gate busy for days."""

from __future__ import annotations

from collections.abc import Sequence

from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import HANG
from vllm_harness.records.report import Report
from vllm_harness.records.trial import Trial
from vllm_harness.reports.text import plural
from vllm_harness.strategies.case import Case

_MOST_HANGS = 3


class Hangs:
    def __init__(self) -> None:
        self._count = 0

    def note(self, trial: Trial[Case], violations: Sequence[Violation], _seconds: float) -> None:
        error = trial.outcome.error
        is_ours = trial.outcome.verdict == "unsupported" and error is not None and error.exception == HANG
        self._count += is_ours + sum(item.signature == HANG for item in violations)

    def are_too_many(self) -> bool:
        return self._count >= _MOST_HANGS

    def report(self, report: Report, suite: str, left: int) -> None:
        if left:
            cut = f"stopped after {self._count} hangs, with {plural(left, 'case')} not run"
            report.problems.append(f"the {suite} suite {cut}")
