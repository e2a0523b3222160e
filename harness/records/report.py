"""The result of a command: all that the exit status and every report format are made from."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from vllm_harness.records.finding import SEVERITIES, Finding, Severity
from vllm_harness.strategies.plain import Table, from_plain

GoldenStatus = Literal["fails", "unsupported", "holds", "not applicable"]  # the worst first
INTERRUPTED = 130


def badness(status: GoldenStatus) -> int:
    return -get_args(GoldenStatus).index(status)


@dataclass(frozen=True)
class GoldenResult:
    name: str
    status: GoldenStatus
    details: tuple[str, ...] = ()  # a line for each check that did not simply hold


@dataclass
class SuiteResult:
    verdicts: dict[str, int] = field(default_factory=dict)
    unsupported: dict[str, int] = field(default_factory=dict)  # by cause
    notes: Table = field(default_factory=dict)
    seconds: float = 0.0

    @property
    def cases(self) -> int:
        return sum(self.verdicts.values())

    @property
    def lines(self) -> list[str]:
        """The notes that are shown to the user as they are."""
        return from_plain(list[str], self.notes.get("lines", []))


@dataclass
class Report:
    command: str
    target: dict[str, str]
    suites: dict[str, SuiteResult] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    goldens: list[GoldenResult] = field(default_factory=list)
    fixed: list[str] = field(default_factory=list)  # ids of known findings that no longer reproduce
    remarks: list[str] = field(default_factory=list)  # worth knowing, and of no weight in the exit status
    problems: list[str] = field(default_factory=list)  # why the harness could not do its job
    seed: int | None = None
    extra: dict[str, Any] = field(default_factory=dict)  # a command's own keys of the JSON report
    failed: bool = False  # exit status 1 without a finding, as when `try` is refused
    fail_on: Severity = SEVERITIES[-1]  # the mildest that fails the run
    interrupted: bool = False

    @property
    def new_findings(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.known]

    def fails_run(self, finding: Finding) -> bool:
        """`try` asks whether a defect is there, known or not."""
        counts = not finding.known or self.command == "try"
        return counts and finding.rank <= SEVERITIES.index(self.fail_on)

    @property
    def exit_status(self) -> int:
        if self.interrupted:
            return INTERRUPTED
        return 1 if self.failed or any(map(self.fails_run, self.findings)) else 2 if self.problems else 0


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the report so far."""

    def __init__(self, report: Report) -> None:
        report.interrupted = True
        self.report = report


@contextlib.contextmanager
def interruptible(report: Report) -> Iterator[Report]:
    try:
        yield report
    except KeyboardInterrupt:
        raise Interrupted(report) from None
