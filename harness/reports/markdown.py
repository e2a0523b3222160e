"""The Markdown report, short enough for a comment on a pull request."""

from __future__ import annotations

from collections.abc import Iterator

from vllm_harness.records.change import SET_APART, Change, changes_of
from vllm_harness.records.changed import ChangeCoverage, coverage_of
from vllm_harness.records.finding import worst_first
from vllm_harness.records.report import Report
from vllm_harness.reports import changed
from vllm_harness.reports import changes as wording
from vllm_harness.reports.bug_report import bug_report
from vllm_harness.reports.findings import groups, is_minor
from vllm_harness.reports.markup import code, fenced, folded
from vllm_harness.reports.terminal import conclusion, suite_summary, verdict_text
from vllm_harness.reports.text import plural

MAX_CHARACTERS = 60_000  # GitHub refuses a comment of over 65,536
_LONGEST_TEXT = 2_000
_ROWS_A_BLOCK = 50


def render_markdown(report: Report) -> str:
    """The weightiest blocks come first, so that those that do not fit matter least."""
    kept: list[str] = []
    room, left_out = MAX_CHARACTERS, 0
    for block in _blocks(report):
        if len(block) + 2 <= room:
            kept.append(block)
            room -= len(block) + 2
        else:
            left_out += 1
    if left_out:
        kept.append(f"Left out for length: {plural(left_out, 'part')}. The HTML and JSON reports have all.")
    return "\n\n".join(kept) + "\n"


def _blocks(report: Report) -> Iterator[str]:
    yield f"## vllm-harness: {conclusion(report)}"
    facts = [f"Base: {code(report.extra['base']['description'])}"] if "base" in report.extra else []
    facts += [f"Target: {code(report.target['description'])}"]
    facts += [code(suite_summary(name, suite)) for name, suite in report.suites.items()]
    yield _bullets(facts)
    yield from (f"**Problem:** {code(problem)}" for problem in report.problems)
    if verdict := verdict_text(report):
        yield fenced(verdict[:_LONGEST_TEXT])
    new = worst_first(report.new_findings)
    for title, members in groups(new):
        yield f"### {title}"
        if is_minor(members[0]):
            yield from (
                f"- {code(item.id)} {code(item.summary)}\n  {code(item.replay, 2000)}" for item in members
            )
            continue
        for finding in members:
            text = f"{finding.summary[:_LONGEST_TEXT]}\n\n{finding.replay}"
            yield f"#### {code(finding.id)} in {code(finding.where)}\n\n{fenced(text)}"
    yield from _change_blocks(changes_of(report))
    if coverage := coverage_of(report):
        yield from _coverage_blocks(coverage)
    yield from (f"Note: {code(remark)}" for remark in report.remarks)
    for title, items in _lists(report).items():
        if items:
            yield folded(f"{title} ({len(items)})", _bullets(items))
    for finding in new:
        yield folded(
            f"Bug report: {finding.kind}", f"{code(finding.id)}\n\n{bug_report(finding, report.target)}"
        )


def _change_blocks(changes: list[Change]) -> Iterator[str]:
    for title, members in wording.sections(changes):
        if members[0].kind in SET_APART:
            yield folded(title, _bullets([code(change.summary, 200) for change in members]))
            continue
        yield f"### {title}"
        for change in members:
            if change.acknowledged:
                yield f"{code(change.id)} is acknowledged: {code(change.acknowledged)}"
            else:
                text = f"{wording.change_text(change)[:_LONGEST_TEXT]}\n\n{change.replay}"
                yield f"{code(change.id)}\n\n{fenced(text)}"
    if failing := [change for change in changes if change.fails_gate]:
        yield f"{wording.HOW_TO_ACKNOWLEDGE}\n\n{fenced(wording.acknowledgement(failing[0]), 'toml')}"


def _coverage_blocks(coverage: ChangeCoverage) -> Iterator[str]:
    yield f"### The change: {changed.share_text(coverage)}"
    rows = [f"{code(place)} {code(why)}" for place, why in changed.untested_rows(coverage)]
    yield from (_bullets(rows[start : start + _ROWS_A_BLOCK]) for start in range(0, len(rows), _ROWS_A_BLOCK))
    yield from map(code, changed.left_out_lines(coverage))


def _lists(report: Report) -> dict[str, list[str]]:
    return {
        **{
            f"Known: {title.partition(' (')[0]}": [
                f"{code(item.id)} {code(item.reason, 200)}" for item in members
            ]
            for title, members in groups(item for item in report.findings if item.known)
        },
        "Known findings that do not reproduce here": [code(identifier) for identifier in report.fixed],
        "Goldens": [f"{golden.status}: {code(golden.name)}" for golden in report.goldens],
        "Causes of unsupported cases": [
            f"{count:,} {code(cause, 200)}"
            for suite in report.suites.values()
            for cause, count in suite.unsupported.items()
        ],
        "Notes of the suites": [
            code(f"{name}: {line}") for name, suite in report.suites.items() for line in suite.lines
        ],
    }


def _bullets(items: list[str]) -> str:
    return "\n".join(f"- {item}" for item in items)
