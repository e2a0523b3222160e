"""Compares the software GPU with what real ones did."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_harness.files.hardware import HardwareRow
from vllm_harness.records.events import Listener, PhaseStarted, ignore
from vllm_harness.records.finding import Violation, severity_of
from vllm_harness.records.report import Report, SuiteResult, interruptible
from vllm_harness.records.trial import Trial
from vllm_harness.runner.search import count_outcome
from vllm_harness.runner.session import Session
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.engine.case import Stage
from vllm_harness.strategies.engine.requests import Request
from vllm_harness.strategies.plain import to_plain

# What the hardware served. It sampled the last of them.
RECORDED_REQUESTS = (
    *(Request(prompt=length, new=16) for length in (1, 7, 33, 150)),
    *(Request(prompt=length, new=16, shared=length) for length in (450, 300)),
)


@dataclass(frozen=True)
class Comparison:
    n: int
    hardware: str
    simulated: str
    agrees: bool
    command: str
    detail: str  # the error or the finding, and its place


def run_fidelity(
    session: Session, rows: Sequence[HardwareRow], upto: Stage = "serve", listener: Listener = ignore
) -> tuple[Report, list[Comparison]]:
    report = Report("fidelity", session.target.to_json())
    result = report.suites.setdefault("config", SuiteResult())
    cases = [row.case.replace(upto="serve" if upto == "run" else upto) for row in rows]
    not_judged: dict[int, str] = {}

    def examine(index: int) -> tuple[Trial[Case], list[Violation]]:
        trial, violations = session.examine("config", cases[index])
        if upto == "run" and trial.outcome.verdict == "accepted":
            ran, more = session.examine(
                "config", cases[index].replace(upto="run", requests=RECORDED_REQUESTS)
            )
            if ran.outcome.verdict != "unsupported":
                return ran, [*violations, *more]
            not_judged[rows[index].n] = ran.outcome.message
        return trial, violations

    listener(PhaseStarted("config", f"running {len(rows)} recorded cases"))
    with interruptible(report):
        examined = session.map(examine, cases)
    comparisons = []
    for index, (trial, violations) in sorted(examined.items()):
        row, outcome = rows[index], trial.outcome
        count_outcome(result, outcome)
        simulated = {"accepted": "served", "crashed": "died"}.get(outcome.verdict, outcome.verdict)
        message, where = outcome.message, outcome.error.where if outcome.error else ""
        for violation in violations if simulated == "served" else ():
            if (severity := severity_of(violation.kind, violation.severity)) != "rough-edge":
                simulated = "died" if severity == "outage" else severity
                message, where = violation.message, violation.where
        raised = f"{outcome.error.exception}: {message}" if outcome.error else message
        stopped = {simulated, row.result} <= {"died", "refused"}
        agrees = (simulated == row.result or stopped) and where.endswith(row.where)
        agrees &= all(part in raised for part in row.error.split(": ", 1))
        detail = f"{message} ({where})" if where else message
        comparisons.append(Comparison(row.n, row.result, simulated, agrees, row.case.describe(), detail))
    unseen = [f"row {n}: its output was not judged: {cause}" for n, cause in sorted(not_judged.items())]
    result.notes = {"lines": [*agreement_lines(comparisons), *unseen]}
    report.extra = {"rows": [to_plain(comparison) for comparison in comparisons]}
    report.failed = not all(comparison.agrees for comparison in comparisons)
    return report, comparisons


def agreement_lines(comparisons: Sequence[Comparison]) -> list[str]:
    totals = collections.Counter(comparison.hardware for comparison in comparisons)
    agreed = collections.Counter(comparison.hardware for comparison in comparisons if comparison.agrees)
    lines = [f"{agreed.total()} of {totals.total()} rows agree with the hardware"]
    lines += [f"{result}: {agreed[result]} of {count}" for result, count in totals.most_common()]
    return lines + [
        f"row {item.n}: the hardware says {item.hardware}, the software GPU {item.simulated}: {item.command}"
        + (f"; {item.detail}" if item.detail else "")
        for item in comparisons
        if not item.agrees
    ]
