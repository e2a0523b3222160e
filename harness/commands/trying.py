"""The verdict on one `vllm serve` command."""

from __future__ import annotations

from vllm_harness.files.known import NOTHING_KNOWN, KnownList
from vllm_harness.records.events import Listener, PhaseStarted, ignore
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.report import Report, SuiteResult
from vllm_harness.runner.search import count_outcome
from vllm_harness.runner.session import Session
from vllm_harness.runner.triage import Triage
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.plain import to_plain


def run_try(
    session: Session,
    case: EngineCase,
    *,
    generate: bool = False,
    known: KnownList = NOTHING_KNOWN,
    listener: Listener = ignore,
) -> tuple[Report, Outcome]:
    """With `generate`, an accepted case goes on to the `run` stage. Nothing is shrunk."""
    report = Report("try", session.target.to_json())
    listener(PhaseStarted("config", f"starting vLLM on a simulated {case.gpu}"))
    outcome = _examine(session, case, known, report)
    if generate and outcome.verdict == "accepted":
        from vllm_harness.suites.speculative.plan import run_case_for

        listener(PhaseStarted("speculative", "generating tokens"))
        ran = _examine(session, run_case_for(case), known, report)
        outcome = Outcome(
            ran.verdict,
            ran.stage,
            ran.message,
            ran.error,
            outcome.warnings,
            outcome.chosen,
            outcome.facts | ran.facts,
        )
    if outcome.verdict == "unsupported":
        report.problems.append(f"the simulation cannot finish the {outcome.stage} stage: {outcome.message}")
    report.failed = outcome.verdict in ("refused", "crashed")
    report.extra = {
        "verdict": outcome.verdict,
        "stage": outcome.stage,
        "message": outcome.message,
        "warnings": list(outcome.warnings),
        "chosen": outcome.chosen,
        "case": case.to_json(),
        "outcome": to_plain(outcome),
    }
    if memory := outcome.facts.get("memory"):
        report.extra["memory"] = memory
    return report, outcome


def _examine(session: Session, case: Case, known: KnownList, report: Report) -> Outcome:
    trial, violations = session.examine(case.SUITE, case, fresh=True)
    count_outcome(report.suites.setdefault(case.SUITE, SuiteResult()), trial.outcome)
    triage = Triage(session, case.SUITE, report, ignore, known.finding)
    for violation in violations:
        triage.record(case, violation)
    return trial.outcome
