"""Runs saved findings again."""

from __future__ import annotations

from collections.abc import Sequence

from vllm_harness.errors import HarnessError
from vllm_harness.goldens.golden import Golden
from vllm_harness.goldens.running import run_goldens
from vllm_harness.records.events import Listener, PhaseStarted, ignore
from vllm_harness.records.finding import Finding
from vllm_harness.records.report import Report, SuiteResult
from vllm_harness.runner.search import count_outcome
from vllm_harness.runner.session import Session
from vllm_harness.runner.triage import Triage


def golden_of(finding: Finding, goldens: Sequence[Golden]) -> Golden:
    found = next((golden for golden in goldens if golden.name == finding.where), None)
    if found is None:
        raise HarnessError(f"{finding.id} comes from the golden {finding.where!r}; replay that golden's file")
    return found


def run_replay(
    session: Session, findings: Sequence[Finding], goldens: Sequence[Golden], listener: Listener = ignore
) -> Report:
    """What the oracles see in a saved case is a finding, known or not: the question is if it is there."""
    report = Report("replay", session.target.to_json())
    if goldens:
        run_goldens(session, goldens, report, listener)
    for finding in findings:
        listener(PhaseStarted(finding.suite, f"replaying {finding.id}"))
        trial, violations = session.examine(finding.suite, finding.case, fresh=True)
        count_outcome(report.suites.setdefault(finding.suite, SuiteResult()), trial.outcome)
        for violation in violations:
            Triage(session, finding.suite, report, listener).record(finding.case, violation)
        if trial.outcome.verdict == "unsupported":
            report.problems.append(f"{finding.id} could not be run: {trial.outcome.message}")
        elif not violations:
            report.remarks.append(f"{finding.id} does not reproduce: its case is {trial.outcome.verdict}")
    return report
