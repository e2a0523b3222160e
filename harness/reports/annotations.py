"""What belongs on the lines of a pull request, as SARIF and as GitHub's workflow commands."""

from __future__ import annotations

import json
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from vllm_harness.records.change import changes_of
from vllm_harness.records.changed import ChangeCoverage, coverage_of
from vllm_harness.records.finding import worst_first
from vllm_harness.records.report import Report
from vllm_harness.reports.changed import stretches
from vllm_harness.reports.changes import change_text
from vllm_harness.reports.terminal import conclusion
from vllm_harness.reports.text import printable
from vllm_harness.strategies.plain import Table

_LONGEST_TEXT = 4_000
_NO_PLACE = "vllm/__init__.py"  # GitHub refuses a SARIF result that has no file


@dataclass(frozen=True)
class _Note:
    rule: str
    level: Literal["error", "warning"]
    title: str
    text: str
    file: str
    first: int = 1
    last: int = 1


def render_sarif(report: Report) -> str:
    notes = list(_notes(report))
    invocation = {
        "executionSuccessful": report.exit_status in (0, 1) and not report.problems,
        "exitCode": report.exit_status,
        "exitCodeDescription": conclusion(report),
        "toolExecutionNotifications": [
            {"level": "error", "message": {"text": text}} for text in report.problems
        ],
    }
    rules = [{"id": rule} for rule in dict.fromkeys(note.rule for note in notes)]
    run = {
        "tool": {"driver": {"name": "vllm-harness", "rules": rules}},
        "invocations": [invocation],
        "results": list(map(_result, notes)),
    }
    return json.dumps({"version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _result(note: _Note) -> Table:
    place: Table = {
        "artifactLocation": {"uri": urllib.parse.quote(note.file or _NO_PLACE, errors="replace")},
        "region": {"startLine": note.first, "endLine": note.last},
    }
    # Brackets would make a link.
    text = printable(f"{note.title}: {note.text}"[:_LONGEST_TEXT]).replace("[", "\\[").replace("]", "\\]")
    return {
        "ruleId": note.rule,
        "level": note.level,
        "message": {"text": text},
        "locations": [{"physicalLocation": place}],
    }


def render_annotations(report: Report) -> str:
    lines = []
    for note in _notes(report):
        place = {"file": note.file, "line": str(note.first), "endLine": str(note.last)} if note.file else {}
        pairs = (f"{name}={_escaped(value, ':,')}" for name, value in (place | {"title": note.title}).items())
        lines.append(f"::{note.level} {','.join(pairs)}::{_escaped(note.text[:_LONGEST_TEXT])}")
    lines += [f"::error title=vllm-harness::{_escaped(problem)}" for problem in report.problems]
    lines.append(f"::notice title=vllm-harness::{_escaped(conclusion(report))}")
    return "\n".join(lines) + "\n"


def _escaped(text: str, more: str = "") -> str:
    return printable(text).translate({ord(character): f"%{ord(character):02X}" for character in f"%\n{more}"})


def _notes(report: Report) -> Iterator[_Note]:
    coverage = coverage_of(report) or ChangeCoverage([])
    placed = {item.id: (item.file, item.line, item.line) for item in coverage.locations}

    def place(identifier: str, where: str) -> tuple[str, int, int]:
        return placed.get(identifier) or (where.partition(":")[0] if where.startswith("vllm/") else "", 1, 1)

    for finding in worst_first(report.new_findings):
        text = f"{finding.summary}\n{finding.replay}"
        level: Literal["error", "warning"] = "error" if report.fails_run(finding) else "warning"
        yield _Note(finding.kind, level, finding.id, text, *place(finding.id, finding.where))
    for change in changes_of(report):
        if change.fails_gate:
            text = f"{change_text(change)}\n{change.replay}"
            yield _Note(change.kind, "error", change.id, text, *place(change.id, change.head.where))
    level = "error" if coverage.unmet_percent else "warning"
    for stretch in stretches(coverage):
        yield _Note("not-run", level, "Not run", stretch.reason, stretch.file, stretch.first, stretch.last)
    for item in coverage.not_tested:
        yield _Note("not-tested", "warning", "Not tested", item.reason, item.file)
