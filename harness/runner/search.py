"""Runs one suite's cases, counts their verdicts and hands what the oracles see to triage."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from vllm_harness.files.known import KnownFinding
from vllm_harness.records.events import CaseFinished, Listener, PhaseStarted, StatusChanged, ignore
from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.report import Report, SuiteResult
from vllm_harness.records.trial import Trial
from vllm_harness.runner.session import Session
from vllm_harness.runner.triage import Sighting, Triage
from vllm_harness.strategies.case import Case


def count_outcome(result: SuiteResult, outcome: Outcome) -> None:
    result.verdicts[outcome.verdict] = result.verdicts.get(outcome.verdict, 0) + 1
    if outcome.verdict == "unsupported":
        result.unsupported[outcome.message] = result.unsupported.get(outcome.message, 0) + 1


class Search:
    def __init__(
        self,
        session: Session,
        suite: str,
        report: Report,
        listener: Listener = ignore,
        folder: Path | None = None,
    ) -> None:
        self.session, self.suite, self.report = session, session.suite(suite), report
        self.result = report.suites.setdefault(suite, SuiteResult())
        self.triage = Triage(session, suite, report, listener, folder)
        self._listener = listener
        self._clock = time.monotonic()

    def replay_known(self, known: Iterable[KnownFinding]) -> None:
        if entries := [entry for entry in known if entry.suite == self.suite.NAME]:
            self._listener(PhaseStarted(self.suite.NAME, f"replaying {len(entries)} known findings"))
            self.triage.replay_known(entries)

    def run(self, cases: Sequence[Case], stop: Callable[[], bool] = lambda: False) -> list[Sighting]:
        def examine(index: int) -> tuple[Trial[Case], list[Violation]]:
            trial, violations = self.session.examine(self.suite.NAME, cases[index], wanted=self.triage.wants)
            self._listener(CaseFinished(self.suite.NAME, trial.outcome.verdict))
            return trial, violations

        sightings: list[Sighting] = []
        for trial, violations in self.session.map(examine, cases, stop).values():
            count_outcome(self.result, trial.outcome)
            self.suite.observe(trial)
            sightings += [(trial.case, violation) for violation in violations]
        self._update_result()
        if status := self.result.notes.get("status"):
            self._listener(StatusChanged(self.suite.NAME, status))
        return sightings

    def finish(self) -> None:
        """Say so if the run was hollow: it must not pass for a clean one."""
        self._update_result()
        name, cases = self.suite.NAME, self.result.cases
        unsupported = self.result.verdicts.get("unsupported", 0)
        if cases == unsupported:
            self.report.problems.append(f"the {name} suite tested nothing")
        elif unsupported > self.suite.MAX_UNSUPPORTED * cases:
            self.report.problems.append(
                f"{unsupported} of {cases} {name} cases were unsupported, "
                f"over the limit of {self.suite.MAX_UNSUPPORTED:.0%}"
            )
        self.report.problems += self.suite.problems()

    def _update_result(self) -> None:
        now = time.monotonic()
        self.result.seconds += now - self._clock
        self._clock = now
        self.result.notes = self.suite.notes()
