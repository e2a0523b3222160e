"""Marks as known the findings that a base target has too, so that a fork needs no list of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from vllm_harness.gate.replay import golden_of
from vllm_harness.goldens.golden import Golden
from vllm_harness.goldens.running import run_golden_check
from vllm_harness.records.events import Listener, PhaseStarted, ignore
from vllm_harness.records.finding import Finding, same_defect
from vllm_harness.records.report import Report
from vllm_harness.runner.session import Session


def excuse_inherited(
    report: Report, head: Session, base: Session, goldens: Sequence[Golden], listener: Listener = ignore
) -> None:
    """Only the findings are replayed on the base, so it costs little. One that it cannot run stays new."""
    report.extra["base"] = base.target.to_json()
    new = report.new_findings
    if not new:
        return
    listener(PhaseStarted("base", "replaying the findings", len(new)))

    def is_inherited(index: int) -> bool:
        if new[index].suite == "golden":
            return _fails_alike(golden_of(new[index], goldens), head, base)
        return _reproduces(new[index], base, report)

    inherited = {
        new[index].id
        for index, answer in base.map(is_inherited, [item.case for item in new]).items()
        if answer
    }
    reason = f"also on the base, {base.target.describe()}"
    report.findings = [
        dataclasses.replace(finding, known=True, reason=f"{reason}: {finding.summary}")
        if finding.id in inherited
        else finding
        for finding in report.findings
    ]


def _reproduces(finding: Finding, base: Session, report: Report) -> bool:
    trial, violations = base.examine(finding.suite, finding.case, fresh=True)
    if trial.outcome.verdict == "unsupported":
        report.remarks.append(
            f"{finding.id} counts as new, since the base cannot run it: {trial.outcome.message}"
        )
    return any(same_defect(violation.id_for(finding.case), finding.id) for violation in violations)


def _fails_alike(golden: Golden, head: Session, base: Session) -> bool:
    """Check by check: a golden that the base breaks in one place does not excuse breaking it in another."""
    broken = (check for check in golden.check if run_golden_check(head, check).status == "fails")
    return all(run_golden_check(base, check).status == "fails" for check in broken)
