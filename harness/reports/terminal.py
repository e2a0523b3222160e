"""The report on standard output."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.text import Text

from vllm_harness.records.change import SET_APART, Change, changes_of
from vllm_harness.records.changed import ChangeCoverage, coverage_of
from vllm_harness.records.report import GoldenResult, Report, SuiteResult
from vllm_harness.reports import changed
from vllm_harness.reports import changes as wording
from vllm_harness.reports.findings import groups, is_minor
from vllm_harness.reports.json_report import VERDICTS
from vllm_harness.reports.text import clipped, plural, printable

Line = tuple[str, str]  # the text, and its style

_GOLDEN_STYLES = {"holds": "green", "fails": "bold red", "unsupported": "yellow", "not applicable": "yellow"}
_CAUSES_SHOWN, _KNOWN_SHOWN, _SCREEN_LINES = 8, 5, 40
_FILES_SHOWN = 40


class ForgivingConsole(Console):
    """A reader that has left, such as `head`, changes neither the run nor its exit status."""

    def on_broken_pipe(self) -> None:
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def print_lines(lines: Iterable[Line], console: Console | None = None) -> None:
    console = console or ForgivingConsole(soft_wrap=True)
    for text, style in lines:
        console.print(Text(printable(text), style=style))


def report_lines(report: Report, *, verbose: bool = True) -> list[Line]:
    """Unless `verbose`, known findings are only counted, and a pass is cut down to about one screen."""
    lines = list(_report_lines(report, lists_known=verbose, is_brief=False))
    if verbose or report.exit_status or sum(1 + text.count("\n") for text, _ in lines) <= _SCREEN_LINES:
        return lines
    return list(_report_lines(report, lists_known=False, is_brief=True))


def _report_lines(report: Report, *, lists_known: bool, is_brief: bool) -> Iterator[Line]:
    if "base" in report.extra:
        yield f"Base: {report.extra['base']['description']}", "bold"
    yield f"Target: {report.target['description']}", "bold"
    if verdict := verdict_text(report):
        yield verdict, "bold"
    yield from _overview(report) if is_brief else _each_suite(report)
    yield from _change_lines(changes_of(report))
    yield from finding_lines(report, lists_known=lists_known)
    yield from ((f"\n{text.capitalize()}.", "bold") for text in [wording.outputs_text(report)] if text)
    if coverage := coverage_of(report):
        yield from _coverage_lines(coverage)
    yield "", ""
    status = 2 if coverage and coverage.is_untested and not report.exit_status else report.exit_status
    yield conclusion(report), {0: "bold green", 1: "bold red"}.get(status, "bold yellow")


def _each_suite(report: Report) -> Iterator[Line]:
    for name, suite in report.suites.items():
        yield from _suite_lines(name, suite)
        if name == "golden":
            yield from _golden_lines(report.goldens)


def _overview(report: Report) -> Iterator[Line]:
    yield "\nChecked (--verbose tells more of each):", "bold"
    yield from ((f"  {suite_summary(name, suite)}", "") for name, suite in report.suites.items())
    gaps = []
    if idle := [golden.name for golden in report.goldens if golden.status != "holds"]:
        gaps.append(f"{plural(len(idle), 'golden')}: {', '.join(idle)}")
    for name, suite in report.suites.items():
        if causes := sorted(suite.unsupported, key=lambda cause: (-suite.unsupported[cause], cause)):
            others = f", for {len(causes)} causes such as" if causes[1:] else ","
            gaps.append(f"{name}: {sum(suite.unsupported.values()):,} unsupported{others} {causes[0]}")
    yield from [("\nNot checked:", "bold")] * bool(gaps)
    yield from ((f"  {clipped(gap, 160)}", "yellow") for gap in gaps)


def finding_lines(report: Report, *, lists_known: bool = True) -> Iterator[Line]:
    for title, members in groups(report.new_findings):
        yield f"\nNew: {title}", "bold"
        for finding in members:
            style = "bold red" if report.fails_run(finding) else "yellow"
            gap, text = ("", clipped(finding.summary, 400)) if is_minor(finding) else ("\n", finding.summary)
            yield f"{gap}  {finding.id}  in {finding.where}", style
            yield "    " + text.replace("\n", "\n    "), ""
            yield f"    {finding.replay}", "cyan"
    known = list(groups(finding for finding in report.findings if finding.known))
    if not lists_known and sum(len(members) for _, members in known) > _KNOWN_SHOWN:
        yield "\nKnown findings, which do not fail the run (--verbose lists them):", "bold"
        yield from ((f"  {title}", "dim") for title, _ in known)
        known = []
    for title, members in known:
        yield f"\nKnown, which does not fail the run: {title}", "bold"
        width = 70 if is_minor(members[0]) else 200
        yield from ((f"  {item.id:<30}  {clipped(item.reason, width)}", "dim") for item in members)
    if report.fixed:
        yield "\nKnown findings that do not reproduce here (fixed, or not yet there):", "bold"
        yield from ((f"  {identifier}", "green") for identifier in report.fixed)
    yield from ((f"\nNote: {remark}", "yellow") for remark in report.remarks)
    yield from ((f"\nProblem: {problem}", "bold yellow") for problem in report.problems)


def conclusion(report: Report) -> str:
    coverage = coverage_of(report)
    found = _what_was_found(
        dataclasses.replace(report, failed=False) if coverage and coverage.unmet_percent else report
    )
    if advisory := sum(change.is_open and change.advisory for change in changes_of(report)):
        found = f"{found.removesuffix('.')}; behaviour changed in {plural(advisory, 'way')}."
    if found.startswith("Passed") and (outputs := wording.outputs_text(report)).startswith("output is bit"):
        found = f"{found.removesuffix('.')}; {outputs}."
    return changed.headline(coverage, found) if coverage else found


def _what_was_found(report: Report) -> str:
    new = len(report.new_findings)
    defects = sum(finding.known and finding.reachable for finding in report.findings)
    known = f", {defects} known" if defects else ""
    if report.interrupted:
        return f"Interrupted, so this is not a pass: {plural(new, 'new finding')} by then."
    is_a_diff = report.command != "check" and not any(change.advisory for change in changes_of(report))
    if "changes" in report.extra and is_a_diff and not new and report.exit_status != 2:
        return wording.changes_conclusion(changes_of(report))
    if report.exit_status == 1:
        return f"Failed: {plural(new, 'new finding')}{known}." if new else "Failed."
    if report.exit_status == 2:
        return "Incomplete: the harness could not do the whole job, so this is not a pass."
    if new:
        return f"Passed: {plural(new, 'new finding')}, all milder than {report.fail_on}{known}."
    return f"Passed: no new findings{known}."


def verdict_text(report: Report) -> str:
    """For a report of `try`; otherwise empty."""
    if "verdict" not in report.extra:
        return ""
    ending = f"{report.extra['verdict']} at {report.extra.get('stage')}"
    return f"{ending}: {message}" if (message := report.extra.get("message")) else ending


def suite_summary(name: str, suite: SuiteResult) -> str:
    shares = ", ".join(f"{suite.verdicts[item]:,} {item}" for item in VERDICTS if suite.verdicts.get(item))
    return f"{name}: {plural(suite.cases, 'case')} in {suite.seconds:.0f} s ({shares or 'none ran'})"


def _suite_lines(name: str, suite: SuiteResult) -> Iterator[Line]:
    yield f"\n{suite_summary(name, suite)}", "bold"
    yield from ((f"  {line}", "") for line in suite.lines)
    causes = sorted(suite.unsupported.items(), key=lambda item: (-item[1], item[0]))
    for cause, count in causes[:_CAUSES_SHOWN]:
        yield f"  {count:,} unsupported: {clipped(cause, 160)}", "yellow"
    if rest := causes[_CAUSES_SHOWN:]:
        yield (
            f"  {sum(count for _, count in rest):,} unsupported for other causes; --json lists them",
            "yellow",
        )


def _change_lines(changes: list[Change]) -> Iterator[Line]:
    for title, members in wording.sections(changes):
        yield f"\n{title}", "bold"
        for change in members:
            if change.is_open:
                yield f"\n  {change.id}", "bold red" if change.fails_gate else "yellow"
                yield "    " + wording.change_text(change).replace("\n", "\n    "), ""
                yield f"    {change.replay}", "cyan"
            elif change.kind in SET_APART:
                yield f"  {clipped(change.summary, 160)}", "dim"
            else:
                yield f"  {change.id} is acknowledged: {clipped(change.acknowledged, 110)}", "dim"
    if failing := [change for change in changes if change.fails_gate]:
        yield f"\n{wording.HOW_TO_ACKNOWLEDGE}\n{wording.acknowledgement(failing[0])}", "dim"


def _coverage_lines(coverage: ChangeCoverage) -> Iterator[Line]:
    yield f"\nThe change: {changed.share_text(coverage)}", "bold"
    rows = changed.untested_rows(coverage)
    yield from ((f"  {clipped(place, 400)}  {why}", "yellow") for place, why in rows[:_FILES_SHOWN])
    if rows[_FILES_SHOWN:]:
        yield f"  and {len(rows) - _FILES_SHOWN:,} more; --json lists them", "yellow"
    yield from ((f"  {line}", "") for line in changed.left_out_lines(coverage))


def _golden_lines(goldens: Iterable[GoldenResult]) -> Iterator[Line]:
    for golden in goldens:
        yield f"  {golden.status:<15} {golden.name}", _GOLDEN_STYLES[golden.status]
        yield from ((f"      {clipped(detail, 400)}", "") for detail in golden.details)
