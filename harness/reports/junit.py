"""The JUnit report. It has a failure or an error exactly when the exit status is not 0."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

from vllm_harness.records.change import changes_of
from vllm_harness.records.changed import coverage_of
from vllm_harness.records.finding import Finding, worst_first
from vllm_harness.records.report import Report
from vllm_harness.reports.bug_report import bug_report
from vllm_harness.reports.changed import untested_rows
from vllm_harness.reports.changes import change_text
from vllm_harness.reports.terminal import conclusion, suite_summary
from vllm_harness.reports.text import clipped, printable

Result = Literal["passed", "failure", "error", "skipped"]
_COUNTED: dict[str, Result] = {"failures": "failure", "errors": "error", "skipped": "skipped"}


@dataclass(frozen=True)
class _Test:
    suite: str
    name: str
    result: Result
    message: str = ""
    text: str = ""


def render_junit(report: Report) -> str:
    tests = list(_tests(report))
    if report.failed and all(test.result != "failure" for test in tests):
        tests.append(
            _Test(
                report.command,
                report.command,
                "failure",
                str(report.extra.get("message") or conclusion(report)),
            )
        )
    totals = {
        name: count for name, count in _counts(tests).items() if name != "skipped"
    }  # Jenkins refuses it
    root = _element(None, "testsuites", name=f"vllm-harness {report.command}", **totals)
    for name in dict.fromkeys(test.suite for test in tests):
        own = [test for test in tests if test.suite == name]
        seconds = report.suites[name].seconds if name in report.suites else 0
        suite = _element(root, "testsuite", name=name, time=f"{seconds:.3f}", **_counts(own))
        _element(_element(suite, "properties"), "property", name="target", value=report.target["description"])
        for test in own:
            case = _element(suite, "testcase", classname=f"vllm-harness.{name}", name=test.name)
            if test.result != "passed":
                _element(case, test.result, message=clipped(test.message, 400)).text = printable(test.text)
            elif test.text:
                _element(case, "system-out").text = printable(test.text)
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def _tests(report: Report) -> Iterator[_Test]:
    for name, suite in report.suites.items():
        unsupported = suite.verdicts.get("unsupported", 0)
        if suite.cases > unsupported:
            yield _Test(
                name,
                "cases ran",
                "passed",
                text="\n".join([suite_summary(name, suite), *suite.lines]),
            )
        if unsupported:
            causes = "\n".join(f"{count:,}: {cause}" for cause, count in suite.unsupported.items())
            yield _Test(name, "unsupported cases", "skipped", f"{unsupported:,} could not be run", causes)
    yield from (_of_finding(finding, report) for finding in worst_first(report.findings))
    # A golden that fails is among the findings.
    for golden in (golden for golden in report.goldens if golden.status != "fails"):
        result: Result = "passed" if golden.status == "holds" else "skipped"
        yield _Test("golden", golden.name, result, golden.status, "\n".join(golden.details))
    for change in changes_of(report):
        why = (
            ""
            if change.fails_gate
            else f"acknowledged ({change.acknowledged}): "
            if change.acknowledged
            else "a change of behaviour: "
            if change.is_open
            else "set apart: "
        )
        text = f"{change_text(change)}\n\n{change.replay}"
        yield _Test(change.suite, change.id, "skipped" if why else "failure", why + change.summary, text)
    if (coverage := coverage_of(report)) and (rows := untested_rows(coverage)):
        text = "\n".join(f"{place}  {why}" for place, why in rows)
        result = "failure" if coverage.unmet_percent else "skipped"
        yield _Test("change", "every changed statement ran", result, conclusion(report), text)
    for number, problem in enumerate(report.problems, 1):
        yield _Test("harness", f"problem {number}", "error", problem, problem)
    if report.interrupted:
        yield _Test("harness", "interrupted", "error", conclusion(report), conclusion(report))
    if report.remarks:
        yield _Test("harness", "notes", "passed", text="\n".join(report.remarks))


def _of_finding(finding: Finding, report: Report) -> _Test:
    name = finding.where if finding.suite == "golden" else finding.id
    if not report.fails_run(finding):
        why = f"known: {finding.reason}" if finding.known else f"milder than {report.fail_on}"
        return _Test(finding.suite, name, "skipped", why, finding.summary)
    text = f"{finding.replay}\n\n{bug_report(finding, report.target)}"
    return _Test(finding.suite, name, "failure", f"{finding.severity}: {finding.summary}", text)


def _counts(tests: list[_Test]) -> dict[str, str]:
    counts = {name: sum(test.result == result for test in tests) for name, result in _COUNTED.items()}
    return {name: str(count) for name, count in {"tests": len(tests), **counts}.items()}


def _element(parent: ElementTree.Element | None, tag: str, /, **attributes: str) -> ElementTree.Element:
    """XML has no way to write most control characters, so they are spelled out."""
    element = ElementTree.Element(tag, {name: printable(value) for name, value in attributes.items()})
    if parent is not None:
        parent.append(element)
    return element
