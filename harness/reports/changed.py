"""The words in which every format tells how much of a change to the source was tested."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from vllm_harness.records.changed import ChangeCoverage
from vllm_harness.reports.text import plural

NOT_RUN = "no case ran this"
LAUNCHED = "in a kernel that was compiled and launched, where statements are not followed"
_LONGEST_GAP = 3  # lines; a wider one may hold statements that did not change


class Stretch(NamedTuple):
    """Changed statements in a row that were not seen to run."""

    file: str
    first: int
    last: int
    reason: str

    @property
    def lines(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first}-{self.last}"


def share_text(coverage: ChangeCoverage) -> str:
    return f"ran {coverage.ran:,} of {plural(coverage.statements, 'changed statement')}"


def headline(coverage: ChangeCoverage, conclusion: str) -> str:
    """`conclusion` is what the run found, which says nothing of what it tested."""
    parts = [share_text(coverage) if coverage.statements else "no Python statement changed"]
    if coverage.launched:
        parts.append(f"{len(coverage.launched):,} more are in kernels that were compiled")
    if coverage.not_tested:
        parts.append(f"{plural(len(coverage.not_tested), 'changed file')} not tested")
    if cut := sum(item.cases for item in coverage.left_out if item.may_reach):
        parts.append(f"the budget left out {plural(cut, 'case')}")
    if percent := coverage.unmet_percent:
        parts.append(f"{percent:g}% must run")
    passed, found = conclusion.startswith("Passed: "), conclusion.removeprefix("Passed: ").rstrip(".")
    if not passed:
        parts += ["the change was not tested"] * coverage.is_untested
        return "; ".join([found, *parts]) + "."
    if coverage.is_untested:
        opening = "Failed: the change was not tested" if percent else "The change was not tested"
        return f"{opening}: {'; '.join([*parts, found])}."
    return f"Failed: {'; '.join([*parts, found])}." if percent else f"Passed: {'; '.join([found, *parts])}."


def stretches(coverage: ChangeCoverage) -> Iterator[Stretch]:
    launched = {(item.file, item.line) for item in coverage.launched}
    for item in coverage.changed:
        current, not_run = None, set(item.not_run)
        for line in item.lines:
            reason = "" if line not in not_run else LAUNCHED if (item.file, line) in launched else NOT_RUN
            if current and current.reason == reason and line - current.last <= _LONGEST_GAP:
                current = current._replace(last=line)
                continue
            if current:
                yield current
            current = Stretch(item.file, line, line, reason) if reason else None
        if current:
            yield current


def untested_rows(coverage: ChangeCoverage) -> list[tuple[str, str]]:
    """A file with its lines, and why they count as not tested."""
    lines: dict[tuple[str, str], list[str]] = {}
    for stretch in stretches(coverage):
        lines.setdefault((stretch.file, stretch.reason), []).append(stretch.lines)
    rows = [(f"{file}:{', '.join(own)}", reason) for (file, reason), own in lines.items()]
    return rows + [(item.file, f"not tested: {item.reason}") for item in coverage.not_tested]


def left_out_lines(coverage: ChangeCoverage) -> Iterator[str]:
    for may_reach, why in (
        (True, "Left out for lack of time, though they may reach the change"),
        (False, "Left out, since they run no changed code (plain `check` runs them)"),
    ):
        counts = [
            plural(item.cases, "golden" if item.suite == "golden" else f"{item.suite} case")
            for item in coverage.left_out
            if item.may_reach == may_reach
        ]
        if counts:
            yield f"{why}: {', '.join(counts)}"
