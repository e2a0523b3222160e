"""The HTML report: one page, with no script and nothing to fetch."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import resources

from vllm_harness.records.change import SET_APART, Change, changes_of
from vllm_harness.records.changed import ChangeCoverage, coverage_of
from vllm_harness.records.finding import Finding
from vllm_harness.records.report import Report, SuiteResult
from vllm_harness.reports import changed
from vllm_harness.reports import changes as wording
from vllm_harness.reports.bug_report import bug_report
from vllm_harness.reports.elements import Html, folded, table, tag
from vllm_harness.reports.findings import groups, is_minor
from vllm_harness.reports.html_coverage import (
    architectures_section,
    guards_section,
    kernel_section,
    matrix_section,
)
from vllm_harness.reports.json_report import VERDICTS
from vllm_harness.reports.terminal import conclusion, verdict_text

_META = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_NOTES_SHOWN = 3
_STATUS_CLASSES = {0: "accepted", 1: "crashed"}
_GOLDEN_CLASSES = {"holds": "accepted", "fails": "crashed"}


def render_html(report: Report) -> str:
    style = Html((resources.files(__package__) / "page.css").read_text())
    head = tag(
        "head",
        _META,
        tag("title", f"vllm-harness {report.command}: {conclusion(report)}"),
        tag("style", style),
    )
    config, kernels = (report.suites.get(name, SuiteResult()).notes for name in ("config", "kernels"))
    body = tag(
        "body",
        _header(report),
        _findings(report),
        _changes(changes_of(report)),
        _changed(coverage) if (coverage := coverage_of(report)) else "",
        _suites(report),
        _goldens(report),
        matrix_section(config),
        architectures_section(report.suites.get("models", SuiteResult()).notes),
        kernel_section(kernels),
        guards_section(config),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"


def _header(report: Report) -> Html:
    facts = [f"Base: {report.extra['base']['description']}"] if "base" in report.extra else []
    facts += [f"Target: {report.target['description']}"]
    facts += [f"Seed: {report.seed}"] if report.seed is not None else []
    facts += filter(None, [verdict_text(report)])
    is_hollow = not report.exit_status and (coverage := coverage_of(report)) and coverage.is_untested
    notes = [tag("p", f"Note: {remark}", class_="notice") for remark in report.remarks]
    return tag(
        "header",
        tag("h1", f"vllm-harness {report.command}"),
        tag(
            "p",
            conclusion(report),
            id="conclusion",
            class_="unsupported" if is_hollow else _STATUS_CLASSES.get(report.exit_status, "unsupported"),
        ),
        (tag("p", fact) for fact in facts),
        (tag("p", f"Problem: {problem}", class_="notice unsupported") for problem in report.problems),
        folded(f"{len(notes)} notes", notes) if len(notes) > _NOTES_SHOWN else notes,
    )


def _findings(report: Report) -> Iterator[Html]:
    if new := report.new_findings:
        yield tag("section", tag("h2", f"New findings ({len(new)})"), _ranked(new, report), id="findings")
    known = [finding for finding in report.findings if finding.known]
    fixed = [tag("li", tag("code", identifier)) for identifier in report.fixed]
    if known or fixed:
        yield tag(
            "section",
            tag("h2", "Known findings, which do not fail the run"),
            _ranked(known, report),
            folded(f"{len(fixed)} do not reproduce here", tag("ul", fixed)) if fixed else "",
            id="known",
        )


def _ranked(findings: list[Finding], report: Report) -> Iterator[Html]:
    for title, members in groups(findings):
        if is_minor(members[0]):
            rows = ([tag("td", _finding(finding, report))] for finding in members)
            parts = [table(["Finding"], rows)]
        else:
            parts = [_finding(finding, report) for finding in members]
        yield from [folded(title, parts)] if members[0].known else [tag("h3", title), *parts]


def _finding(finding: Finding, report: Report) -> Html:
    return tag(
        "article",
        tag("h3", finding.id, tag("small", f" in {finding.where}")),
        (tag("p", text, class_="message") for text in (finding.summary, finding.reason) if text),
        tag("pre", finding.replay, class_="copy") if finding.replay else "",
        folded(
            "Bug report, to paste into an issue",
            tag("pre", bug_report(finding, report.target), class_="copy"),
        ),
        class_="quiet" if finding.known else "",
    )


def _changes(changes: list[Change]) -> Iterator[Html]:
    for title, members in wording.sections(changes):
        articles = [_change(change) for change in members]
        body = [folded("Show them", articles)] if members[0].kind in SET_APART else articles
        yield tag("section", tag("h2", title), body, id=members[0].kind)


def _change(change: Change) -> Html:
    sides = [tag("td", text, class_="message half") for text in wording.side_texts(change)]
    return tag(
        "article",
        tag(
            "h3",
            change.id,
            tag("small", f" acknowledged: {change.acknowledged}" if change.acknowledged else ""),
        ),
        tag("p", tag("code", change.case.describe())),
        tag("p", change.cause) if change.cause else "",
        table(["Base", "Head"], [sides]),
        tag("pre", change.replay, class_="copy") if change.replay else "",
        folded(
            "Acknowledge it",
            tag("p", wording.HOW_TO_ACKNOWLEDGE),
            tag("pre", wording.acknowledgement(change), class_="copy"),
        )
        if change.fails_gate
        else "",
        class_="" if change.is_open else "quiet",
    )


def _changed(coverage: ChangeCoverage) -> Html:
    rows = [[tag("td", text, class_="message") for text in row] for row in changed.untested_rows(coverage)]
    return tag(
        "section",
        tag("h2", f"The change: {changed.share_text(coverage)}"),
        table(["File and lines", "Why they are not tested"], rows) if rows else "",
        (tag("p", line) for line in changed.left_out_lines(coverage)),
        id="changed",
    )


def _suites(report: Report) -> Iterator[Html]:
    def row(name: str, suite: SuiteResult) -> list[Html]:
        numbers = [
            suite.cases,
            *(suite.verdicts.get(verdict, 0) for verdict in VERDICTS),
            round(suite.seconds),
        ]
        return [tag("td", name), *(tag("td", f"{number:,}", class_="number") for number in numbers)]

    if report.suites:
        lines = [f"{name}: {line}" for name, suite in report.suites.items() for line in suite.lines]
        causes = [
            tag("li", f"{name}: {count:,} times, {cause}")
            for name, suite in report.suites.items()
            for cause, count in sorted(suite.unsupported.items(), key=lambda item: -item[1])
        ]
        yield tag(
            "section",
            tag("h2", "Suites"),
            table(
                ["Suite", "Cases", *map(str.capitalize, VERDICTS), "Seconds"],
                (row(*item) for item in report.suites.items()),
            ),
            tag("ul", (tag("li", line) for line in lines)),
            folded("Why cases were unsupported", tag("ul", causes)) if causes else "",
            id="suites",
        )


def _goldens(report: Report) -> Iterator[Html]:
    rows = [
        [
            tag("td", golden.name),
            tag("td", golden.status, class_=_GOLDEN_CLASSES.get(golden.status, "unsupported")),
            tag("td", "\n".join(golden.details), class_="message rest"),
        ]
        for golden in report.goldens
    ]
    if rows:
        yield tag("section", tag("h2", "Goldens"), table(["Golden", "Status", "Details"], rows), id="goldens")
