"""Marks as known the goldens that a base target fails too, so that a fork needs no list of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from vllm_harness.commands.replay import golden_of
from vllm_harness.records.report import Report
from vllm_harness.runner.goldens import run_golden_check
from vllm_harness.runner.session import Session
from vllm_harness.suites.golden.format import Golden


def excuse_inherited_goldens(report: Report, head: Session, base: Session, goldens: Sequence[Golden]) -> None:
    for index, finding in enumerate(report.findings):
        is_theirs = finding.suite == "golden" and any(golden.name == finding.where for golden in goldens)
        if is_theirs and _fails_alike(golden_of(finding, goldens), head, base):
            reason = f"also on the base, {base.target.describe()}: {finding.summary}"
            report.findings[index] = dataclasses.replace(finding, known=True, reason=reason)


def _fails_alike(golden: Golden, head: Session, base: Session) -> bool:
    """Check by check: a golden that the base breaks in one place does not excuse breaking it in another."""
    broken = (check for check in golden.check if run_golden_check(head, check).status == "fails")
    return all(run_golden_check(base, check).status == "fails" for check in broken)
