"""Runs goldens on a target."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_harness.records.events import (
    CaseFinished,
    CaseStarted,
    FindingConfirmed,
    Listener,
    PhaseStarted,
    ignore,
)
from vllm_harness.records.finding import Finding, Violation
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.report import GoldenResult, GoldenStatus, Report, SuiteResult, badness
from vllm_harness.runner.saving import replay_command
from vllm_harness.runner.search import count_outcome
from vllm_harness.runner.session import Session
from vllm_harness.runner.triage import also_on
from vllm_harness.suites.golden.features import missing_feature, should_apply
from vllm_harness.suites.golden.format import Check, Golden
from vllm_harness.suites.golden.oracles import differences
from vllm_harness.workers.deadline import OutOfTime


@dataclass(frozen=True)
class CheckResult:
    check: Check
    status: GoldenStatus
    detail: str = ""
    outcome: Outcome | None = None
    fails_on_base: bool = False

    @property
    def line(self) -> str:
        label = "" if self.status == "fails" else f"{self.status}: "
        return f"{self.check.title}: {label}{self.detail}"


def run_golden_check(session: Session, check: Check, base: Session | None = None) -> CheckResult:
    """A failure is confirmed in a fresh process, unless `base` fails in the same words."""
    result = _first_attempt(session, check)
    if result.status != "fails":
        return result
    if base and (theirs := _first_attempt(base, check)).line == result.line:
        return dataclasses.replace(result, fails_on_base=True)
    if result.outcome and _attempt(session, check, fresh=True).status != "fails":
        return CheckResult(check, "unsupported", f"it failed once only: {result.detail}", result.outcome)
    is_old = base is not None and theirs.status == "fails" == run_golden_check(base, check).status
    return dataclasses.replace(result, fails_on_base=is_old)


def _first_attempt(session: Session, check: Check) -> CheckResult:
    if session.target.is_at_least(check.until):
        return CheckResult(check, "not applicable", f"changed on purpose in {check.until}")
    if feature := missing_feature(session.target, check):
        if should_apply(session.target, check):
            return CheckResult(check, "fails", f"the target has lost {feature}")
        return CheckResult(check, "not applicable", f"the target lacks {feature}")
    return _attempt(session, check, fresh=False)


def _attempt(session: Session, check: Check, *, fresh: bool) -> CheckResult:
    expectations = (check.expect, *check.or_expect)
    violations: list[Violation] = []
    if any(expect.clean for expect in expectations):
        trial, violations = session.examine(check.suite or check.case.SUITE, check.case, fresh=fresh)
        outcome = trial.outcome
    else:
        outcome = session.verdict_on(check.case, fresh=fresh)
    if outcome.verdict == "unsupported":
        return CheckResult(check, "unsupported", outcome.message, outcome)
    found = [differences(expect, outcome, violations) for expect in expectations]
    if all(found):
        return CheckResult(check, "fails", "; ".join(found[0]), outcome)
    return CheckResult(check, "holds", outcome=outcome)


def run_goldens(
    session: Session,
    goldens: Sequence[Golden],
    report: Report,
    listener: Listener = ignore,
    *,
    base: Session | None = None,
    is_part: bool = False,
) -> None:
    """Add each golden's result to the report, and a finding for each one that fails.

    It is known if `base` fails each of the same checks, so a fork needs no list of them.
    With `is_part`, others may yet run, so it is no problem if none of these applies.
    """
    began = time.monotonic()
    checks = [check for golden in goldens for check in golden.check]
    listener(PhaseStarted("golden", f"running {len(goldens)} goldens", len(checks)))

    def run(index: int) -> CheckResult:
        listener(CaseStarted(lambda: checks[index].title))
        result = run_golden_check(session, checks[index], base)
        listener(CaseFinished("golden", result.outcome.verdict if result.outcome else "not run"))
        return result

    finished = session.map(run, [check.case for check in checks])
    if len(finished) < len(checks):
        raise OutOfTime
    results = iter(finished.values())
    suite = report.suites.setdefault("golden", SuiteResult())
    for golden in goldens:
        own = [next(results) for _ in golden.check]
        for result in own:
            if result.outcome:
                count_outcome(suite, result.outcome)
        status = max((result.status for result in own), key=badness)
        details = tuple(result.line for result in own if result.status != "holds")
        report.goldens.append(GoldenResult(golden.name, status, details))
        if failures := [result for result in own if result.status == "fails"]:
            finding = _finding(session, golden, failures)
            if base and all(result.fails_on_base for result in failures):
                finding = dataclasses.replace(finding, known=True, reason=also_on(base, finding))
            report.findings.append(finding)
            listener(FindingConfirmed(finding))
        report.problems += [
            f"the golden {golden.name} could not be run: {result.check.title}: {result.detail}"
            for result in own
            if result.status == "unsupported"
        ]
    if not (suite.cases or is_part):
        report.problems.append("the golden suite tested nothing")
    suite.seconds += time.monotonic() - began


def _finding(session: Session, golden: Golden, failures: Sequence[CheckResult]) -> Finding:
    first = failures[0]
    others = f" (and {len(failures) - 1} more of its checks)" if len(failures) > 1 else ""
    return Finding(
        id=Violation("regression", golden.name, golden.name, "").id_for(first.check.case),
        kind="regression",
        suite="golden",
        summary=f"{golden.name}: {first.line}{others} [{first.check.case.describe()}]",
        where=golden.name,
        known=False,
        case=first.check.case,
        replay=replay_command(session, golden.path, trust=bool(golden.loads_code())),
        severity=golden.severity,
    )
