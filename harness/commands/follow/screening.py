"""Sorts out, of cases that nobody has vetted, those that the change makes worse.

Many of the rest meet old defects or gaps in the simulation, and shrinking those would take the whole run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from vllm_harness.records.finding import Violation
from vllm_harness.records.trial import Trial
from vllm_harness.runner.search import Search, count_outcome
from vllm_harness.runner.session import Session
from vllm_harness.strategies.case import Case


def suspects(search: Search, base: Session, cases: Sequence[Case], stop: Callable[[], bool]) -> list[Case]:
    """The others are counted here, unless neither side can run them."""

    def screen(index: int) -> tuple[Trial[Case], bool]:
        trial, violations = search.triage.examine(cases[index])
        return trial, _is_better_on(base, search.suite.NAME, trial, violations)

    found = []
    for trial, is_suspect in search.session.map(screen, cases, stop).values():
        if is_suspect:
            found.append(trial.case)
        elif trial.outcome.verdict != "unsupported":
            count_outcome(search.result, trial.outcome)
            search.suite.observe(trial)
    return found


def _is_better_on(base: Session, suite: str, trial: Trial[Case], violations: Sequence[Violation]) -> bool:
    is_unsupported = trial.outcome.verdict == "unsupported"
    if not (violations or is_unsupported):
        return False
    causes = {violation.cause for violation in violations}
    before, old = base.examine(suite, trial.case, wanted=lambda violation: violation.cause in causes)
    if is_unsupported:
        return before.outcome.verdict != "unsupported"
    return not causes <= {violation.cause for violation in old}
