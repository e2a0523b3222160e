"""Runs saved findings again."""

from __future__ import annotations

import time
from collections.abc import Sequence

from vllm_harness.errors import HarnessError
from vllm_harness.records.events import CaseFinished, Listener, PhaseStarted, ignore
from vllm_harness.records.finding import Finding, Violation
from vllm_harness.records.report import Report, SuiteResult, interruptible
from vllm_harness.records.trial import Trial
from vllm_harness.reports.text import plural
from vllm_harness.runner.goldens import run_goldens
from vllm_harness.runner.recognising import recognise
from vllm_harness.runner.search import count_outcome
from vllm_harness.runner.session import Session
from vllm_harness.runner.triage import Triage
from vllm_harness.strategies.case import Case
from vllm_harness.suites.golden.format import Golden


def golden_of(finding: Finding, goldens: Sequence[Golden]) -> Golden:
    found = next((golden for golden in goldens if golden.name == finding.where), None)
    if found is None:
        raise HarnessError(f"{finding.id} comes from the golden {finding.where!r}; replay that golden's file")
    return found


def run_replay(
    session: Session, findings: Sequence[Finding], goldens: Sequence[Golden], listener: Listener = ignore
) -> Report:
    """What the oracles see in a saved case is a finding, known or not: the question is if it is there."""
    with interruptible(Report("replay", session.target.to_json())) as report:
        if goldens:
            run_goldens(session, goldens, report, listener)
        if findings:
            _replay(session, findings, report, listener)
    return report


def _replay(session: Session, findings: Sequence[Finding], report: Report, listener: Listener) -> None:
    listener(PhaseStarted("replay", f"running {plural(len(findings), 'case')}", len(findings)))

    def examine(index: int) -> tuple[Trial[Case], list[Violation], float]:
        began = time.monotonic()
        trial, violations = session.examine(findings[index].suite, findings[index].case, fresh=True)
        listener(CaseFinished("replay", trial.outcome.verdict))
        return trial, violations, time.monotonic() - began

    for index, (trial, violations, seconds) in session.map(examine, [item.case for item in findings]).items():
        finding = findings[index]
        result = report.suites.setdefault(finding.suite, SuiteResult())
        result.seconds += seconds
        count_outcome(result, trial.outcome)
        for violation in violations:
            Triage(session, finding.suite, report, listener).record(finding.case, violation)
        if trial.outcome.verdict == "unsupported":
            report.problems.append(f"{finding.id} could not be run: {trial.outcome.message}")
        elif not recognise(finding.id, finding.case, violations, session.target):
            instead = "shows another defect" if violations else f"is {trial.outcome.verdict}"
            report.remarks.append(f"{finding.id} does not reproduce: its case {instead}")
