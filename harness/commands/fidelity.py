"""Records what a real GPU does, and compares the software GPU with such a record."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from vllm_harness.errors import HarnessError
from vllm_harness.files.hardware import HardwareRow, Result
from vllm_harness.records.events import Listener, PhaseStarted, ignore
from vllm_harness.records.finding import severity_of
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.report import Report, SuiteResult, interruptible
from vllm_harness.reports.text import plural
from vllm_harness.runner.search import count_outcome
from vllm_harness.runner.session import Session
from vllm_harness.strategies.engine.case import EngineCase, Stage
from vllm_harness.strategies.engine.requests import Request
from vllm_harness.strategies.engine.runs import SHARING, hardware_obstacle
from vllm_harness.strategies.gpus import find_gpu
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
    not_judged: str = ""  # why its output could not be; such a row neither agrees nor disagrees


@dataclass(frozen=True)
class _Observed:
    outcome: Outcome
    result: str  # as in a row, or "unsupported"
    message: str
    where: str
    not_judged: str = ""  # why its output was not

    @property
    def raised(self) -> str:
        error = self.outcome.error
        named = error and not self.message.startswith(error.exception)
        return f"{error.exception}: {self.message}" if error and named else self.message


def _observe(session: Session, case: EngineCase, upto: Stage) -> _Observed:
    """A case that brings no requests gets those of the first record."""
    trial, violations = session.examine(
        "config", case.replace(upto="serve" if upto == "run" else upto, requests=())
    )
    outcome, not_judged = trial.outcome, ""
    if upto == "run" and outcome.verdict == "accepted":
        ran, more = session.examine(
            "config", case.replace(upto="run", requests=case.requests or RECORDED_REQUESTS)
        )
        if ran.outcome.verdict == "unsupported":
            not_judged = ran.outcome.message
        else:
            outcome, violations = ran.outcome, [*violations, *more]
    result = {"accepted": "served", "crashed": "died"}.get(outcome.verdict, outcome.verdict)
    message, where = outcome.message, outcome.error.where if outcome.error else ""
    for violation in violations if result == "served" else ():
        if (severity := severity_of(violation.kind, violation.severity)) != "rough-edge":
            result = "died" if severity == "outage" else severity
            message, where = violation.message, violation.where
    return _Observed(outcome, result, message, where, not_judged)


def _observe_all(
    session: Session, cases: Sequence[EngineCase], upto: Stage, report: Report
) -> dict[int, _Observed]:
    result = report.suites.setdefault("config", SuiteResult())
    with interruptible(report):
        observed = session.map(lambda index: _observe(session, cases[index], upto), cases)
    for item in observed.values():
        count_outcome(result, item.outcome)
    return dict(sorted(observed.items()))


def run_fidelity(
    session: Session, rows: Sequence[HardwareRow], upto: Stage = "serve", listener: Listener = ignore
) -> tuple[Report, list[Comparison]]:
    report, comparisons = Report("fidelity", session.target.to_json()), []
    listener(PhaseStarted("config", f"running {len(rows)} recorded cases"))
    for index, seen in _observe_all(session, [row.case for row in rows], upto, report).items():
        row = rows[index]
        stopped = {seen.result, row.result} <= {"died", "refused"}
        agrees = (seen.result == row.result or stopped) and seen.where.endswith(row.where)
        agrees &= all(part in seen.raised for part in row.error.split(": ", 1))
        detail = f"{seen.message} ({seen.where})" if seen.where else seen.message
        # Whether it serves at all can be told without its output.
        unjudged = (
            seen.not_judged if row.result not in ("died", "refused") and seen.result == "served" else ""
        )
        compared = (row.n, row.result, seen.result, agrees and not unjudged)
        comparisons.append(Comparison(*compared, row.case.describe(), detail, unjudged))
    report.suites["config"].notes = {"lines": agreement_lines(comparisons)}
    if comparisons and all(comparison.not_judged for comparison in comparisons):
        report.problems.append("the output of no row could be judged")
    report.extra = {"rows": [to_plain(comparison) for comparison in comparisons]}
    report.failed = not all(comparison.agrees or comparison.not_judged for comparison in comparisons)
    return report, comparisons


def record_hardware(
    session: Session, cases: Sequence[EngineCase], upto: Stage = "run", listener: Listener = ignore
) -> tuple[Report, list[HardwareRow]]:
    """What the session's real GPU does with each case that it can take."""
    report, rows = Report("fidelity", session.target.to_json()), []
    taken = [case for case in cases if not hardware_obstacle(case.replace(upto=upto))]
    listener(PhaseStarted("config", f"recording {len(taken)} cases on the GPU"))
    observed = _observe_all(session, taken, upto, report)
    for index, seen in observed.items():
        if seen.result == "unsupported" or seen.not_judged or not (sm := seen.outcome.facts.get("sm")):
            continue
        try:
            gpu = find_gpu(f"sm{sm}").name
        except ValueError:
            raise HarnessError(
                f"no simulated GPU is like this one (SM{sm}), so its record has no use"
            ) from None
        failure = (seen.outcome.error.exception, seen.where) if seen.outcome.error else ("", "")
        case = taken[index].replace(options=SHARING | taken[index].options)
        rows.append(
            HardwareRow(cast(Result, seen.result), case, gpu, report.target["version"], index, *failure)
        )
    counts = collections.Counter(row.result for row in rows)
    lines = [
        f"{len(rows)} of {len(cases)} cases recorded",
        *(f"{name}: {count}" for name, count in counts.items()),
    ]
    report.suites["config"].notes = {"lines": lines}
    if len(rows) < len(taken):
        report.problems.append(f"{len(taken) - len(rows)} cases could not be judged on the GPU")
    return report, rows


def agreement_lines(comparisons: Sequence[Comparison]) -> list[str]:
    unjudged = [comparison for comparison in comparisons if comparison.not_judged]
    comparisons = [comparison for comparison in comparisons if not comparison.not_judged]
    totals = collections.Counter(comparison.hardware for comparison in comparisons)
    agreed = collections.Counter(comparison.hardware for comparison in comparisons if comparison.agrees)
    lines = [f"{agreed.total()} of {totals.total()} rows agree with the hardware"]
    lines += [f"{result}: {agreed[result]} of {count}" for result, count in totals.most_common()]
    if unjudged:
        lines.append(f"{plural(len(unjudged), 'more row')} served, with output that could not be judged")
    lines += [f"row {item.n}: its output was not judged: {item.not_judged}" for item in unjudged]
    return lines + [
        f"row {item.n}: the hardware says {item.hardware}, the software GPU {item.simulated}: {item.command}"
        + (f"; {item.detail}" if item.detail else "")
        for item in comparisons
        if not item.agrees
    ]
