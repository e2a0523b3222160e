"""Runs one suite's cases, counts their verdicts and hands what the oracles see to triage."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from vllm_harness.files.known import NOTHING_KNOWN, KnownFinding, KnownList
from vllm_harness.records.events import (
    CaseFinished,
    CaseStarted,
    Listener,
    PhaseStarted,
    StatusChanged,
    ignore,
)
from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.report import Report, SuiteResult
from vllm_harness.records.trial import Trial
from vllm_harness.runner.campaign.notes import merge_notes, with_lines
from vllm_harness.runner.gaps import Gaps
from vllm_harness.runner.session import Session
from vllm_harness.runner.triage import Sighting, Triage
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.plain import Table

Witness = Callable[[Trial[Case], Sequence[Violation], float], None]  # the last is the seconds that it took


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
        known: KnownList = NOTHING_KNOWN,
        folder: Path | None = None,
        base: Session | None = None,
    ) -> None:
        """What `base` has too is known, and what it can run must not be unsupported."""
        self.session, self.suite, self.report = session, session.suite(suite), report
        self.result = report.suites.setdefault(suite, SuiteResult())
        own = [entry for entry in known.finding if entry.suite == suite]
        bearing = [entry for entry in own if self.suite.bears_on_run(entry.case)]
        self.triage = Triage(session, suite, report, listener, bearing, folder, base)
        self.gaps = Gaps(session, suite, known.unsupported, base)
        self._listener = listener
        self.lock = threading.Lock()  # held while a case is counted
        self._clock: float | None = time.monotonic()
        self._earlier_notes: Table = {}

    def carry_on_from(self, earlier: SuiteResult) -> None:
        self.result = self.report.suites[self.suite.NAME] = earlier
        self._earlier_notes = earlier.notes

    @contextlib.contextmanager
    def on_the_clock(self) -> Iterator[None]:
        """For searches that take turns: only the time spent in here is this suite's."""
        self._clock = time.monotonic()
        try:
            yield
        finally:
            with self.lock:
                self._read_clock()
                self._clock = None

    def replay_known(
        self, wanted: Callable[[KnownFinding], bool] = lambda entry: True, seconds: float = math.inf
    ) -> None:
        """Those that there is no time for wait until a case meets them."""
        if count := sum(map(wanted, self.triage.matcher.known)):
            self._listener(PhaseStarted(self.suite.NAME, f"replaying {count} known findings"))
            end = time.monotonic() + seconds
            sightings = self.triage.replay_known(wanted, lambda: time.monotonic() >= end)
            self.triage.process(self.triage.still_open(sightings))

    def run(
        self, cases: Sequence[Case], stop: Callable[[], bool] = lambda: False, witness: Witness | None = None
    ) -> list[Sighting]:
        """`witness` sees each case as soon as it is counted, one at a time but in no fixed order."""

        def examine(index: int) -> tuple[Trial[Case], list[Violation]]:
            began = time.monotonic()
            self._listener(CaseStarted(cases[index].describe))
            trial, violations = self.triage.examine(cases[index])
            if trial.outcome.verdict == "unsupported":
                self.gaps.note(trial.case, trial.outcome.message)
            with self.lock:
                count_outcome(self.result, trial.outcome)
                self._read_clock()
                if witness:
                    witness(trial, violations, time.monotonic() - began)
            self._listener(CaseFinished(self.suite.NAME, trial.outcome.verdict))
            return trial, violations

        sightings: list[Sighting] = []
        for trial, violations in self.session.map(examine, cases, stop).values():
            self.suite.observe(trial)
            self.suite.note_violations(trial, violations)
            sightings += [(trial.case, violation) for violation in violations]
        self._update_result()
        if status := self.result.notes.get("status"):
            self._listener(StatusChanged(self.suite.NAME, str(status)))
        return sightings

    def finish(self, *, whole: bool = True, may_be_hollow: bool = False) -> None:
        """`whole` says that every case of `check` has run."""
        self._update_result()
        for cause in self.suite.gaps(whole=whole):
            self.gaps.note(None, cause)
        self.report.problems += [*self.hollowness(may_be_hollow), *self.suite.problems()]

    def has_lost_cases(self) -> bool:
        return any(self.gaps.problems())

    def hollowness(self, is_allowed: bool = False) -> list[str]:
        """A run that tested too little must not pass for a clean one."""
        nothing = self.result.cases == self.result.verdicts.get("unsupported", 0)
        lost = list(self.gaps.problems(self.result.unsupported))
        return [f"the {self.suite.NAME} suite tested nothing", *lost] if nothing and not is_allowed else lost

    def _read_clock(self) -> None:
        if self._clock is not None:
            now = time.monotonic()
            self.result.seconds += now - self._clock
            self._clock = now

    def _update_result(self) -> None:
        self._read_clock()
        result = self.result
        result.verdicts = dict(sorted(result.verdicts.items()))  # not in the order in which threads finished
        result.unsupported = dict(sorted(result.unsupported.items()))
        result.notes = self.suite.notes()
        if self._earlier_notes:
            lines = [f"latest run: {line}" for line in result.lines]
            result.notes = with_lines(merge_notes(self._earlier_notes, result.notes), lines)
