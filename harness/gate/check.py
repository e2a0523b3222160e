"""The gate: goldens, then each suite's fixed cases."""

from __future__ import annotations

from collections.abc import Sequence

from vllm_harness.files.known import KnownFinding
from vllm_harness.goldens.golden import Golden
from vllm_harness.goldens.running import run_goldens
from vllm_harness.records.events import Listener, PhaseStarted, ignore
from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import HANG
from vllm_harness.records.report import Report
from vllm_harness.records.trial import Trial
from vllm_harness.reports.text import plural
from vllm_harness.runner.search import Search
from vllm_harness.runner.session import Session
from vllm_harness.runner.triage import Sighting
from vllm_harness.strategies.case import Case

_MOST_HANGS = 3


def run_check(
    session: Session,
    suites: Sequence[str],
    goldens: Sequence[Golden] = (),
    known: Sequence[KnownFinding] = (),
    listener: Listener = ignore,
) -> Report:
    report = Report("check", session.target.to_json())
    for name in suites:
        if name == "golden":
            run_goldens(session, goldens, report, listener)
            continue
        search = Search(session, name, report, listener)
        search.replay_known(known)
        cases = search.suite.check_cases()
        listener(PhaseStarted(name, "running cases", len(cases)))
        sightings = _run_unless_hanging(search, cases)
        listener(PhaseStarted(name, "shrinking and confirming"))
        search.triage.process(sightings)
        search.finish()
    return report


def _run_unless_hanging(search: Search, cases: Sequence[Case]) -> list[Sighting]:
    """A defect that hangs every case would keep the gate busy for days."""
    hangs: list[Violation] = []

    def witness(_trial: Trial[Case], violations: Sequence[Violation], _seconds: float) -> None:
        hangs.extend(item for item in violations if item.signature == HANG and search.triage.wants(item))

    sightings = search.run(cases, lambda: len(hangs) >= _MOST_HANGS, witness)
    if left := len(cases) - search.result.cases:
        cut = f"stopped after {len(hangs)} hangs, with {plural(left, 'case')} not run"
        search.report.problems.append(f"the {search.suite.NAME} suite {cut}")
    return sightings
