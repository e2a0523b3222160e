"""How much of a change to the source a run has tested. A report keeps it as plain JSON, key by key."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

from vllm_harness.errors import HarnessError
from vllm_harness.records.report import Report
from vllm_harness.strategies.plain import DataError, Table, from_plain


@dataclass(frozen=True)
class ChangedFile:
    file: str
    lines: list[int]  # where each changed statement begins
    not_run: list[int]


@dataclass(frozen=True)
class Location:
    file: str
    line: int


@dataclass(frozen=True)
class Untested:
    """A changed file whose statements cannot be followed."""

    file: str
    reason: str


@dataclass(frozen=True)
class LeftOut:
    suite: str
    cases: int
    may_reach: bool  # true if the budget left them out, and false if they run no changed code


@dataclass(frozen=True)
class Placed:
    """The line at which to show a finding or a change of behaviour."""

    id: str
    file: str
    line: int


@dataclass(frozen=True)
class LineNote:
    """Something to know about a changed line, which does not fail the run."""

    file: str
    line: int
    text: str


@dataclass(frozen=True)
class ChangeCoverage:
    changed: list[ChangedFile]
    launched: list[Location] = field(
        default_factory=list
    )  # of `not_run`, those in a kernel that was compiled
    not_tested: list[Untested] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    locations: list[Placed] = field(default_factory=list)
    required_coverage: list[float] = field(default_factory=list)  # one for each run that asked

    @property
    def statements(self) -> int:
        return sum(len(item.lines) for item in self.changed)

    @property
    def ran(self) -> int:
        return self.statements - sum(len(item.not_run) for item in self.changed)

    @property
    def is_untested(self) -> bool:
        return not (self.ran or self.launched) and bool(self.statements or self.not_tested)

    @property
    def unmet_percent(self) -> float | None:
        percent = max(self.required_coverage, default=0)
        return (
            percent if percent and (self.is_untested or 100 * self.ran < percent * self.statements) else None
        )

    def to_json(self) -> Table:
        return {
            name: [item if isinstance(item, int | float) else dict(vars(item)) for item in items]
            for name, items in vars(self).items()
        }


def coverage_of(report: Report) -> ChangeCoverage | None:
    """None for a run that followed no change. Of merged runs, a statement ran if it did in any."""
    if "changed" not in report.extra:
        return None
    stored = {key: report.extra[key] for key in ChangeCoverage.__dataclass_fields__ if key in report.extra}
    try:
        coverage = from_plain(ChangeCoverage, stored, "report")
    except DataError as error:
        raise HarnessError(f"the report cannot be shown: {error}") from None
    lines, ran = collections.defaultdict[str, set[int]](set), collections.defaultdict[str, set[int]](set)
    for item in coverage.changed:
        lines[item.file].update(item.lines)
        ran[item.file].update(set(item.lines) - set(item.not_run))
    coverage.changed[:] = [
        ChangedFile(file, sorted(lines[file]), sorted(lines[file] - ran[file])) for file in sorted(lines)
    ]
    coverage.launched[:] = [item for item in coverage.launched if item.line not in ran[item.file]]
    return coverage
