"""What belongs on the lines of a pull request, as SARIF and as GitHub's workflow commands."""

from __future__ import annotations

import hashlib
import json
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from vllm_harness.records.change import changes_of
from vllm_harness.records.changed import ChangeCoverage, LineNote, coverage_of
from vllm_harness.records.finding import worst_first
from vllm_harness.records.report import Report
from vllm_harness.reports.changed import stretches
from vllm_harness.reports.changes import change_text
from vllm_harness.reports.terminal import conclusion
from vllm_harness.reports.text import printable
from vllm_harness.strategies.plain import Table, from_plain
from vllm_harness.strategies.tree_cases import UndoneFix

_LONGEST_TEXT = 4_000
_NO_PLACE = "vllm/__init__.py"  # GitHub refuses a SARIF result that has no file
_SHOWN = 10  # of each level, by GitHub, for one step
_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_RULES = {
    "fail-open": "vLLM accepts a command that cannot work",
    "ignored-option": "vLLM overrides an option without a word",
    "crash": "vLLM ends in an internal error",
    "assert-guard": "Only an assert refuses this input",
    "bad-advice": "An error gives advice that does not help",
    "inconsistent": "Two things that must agree do not",
    "mismatch": "The output differs from the reference",
    "out-of-bounds": "Memory is used outside its bounds",
    "regression": "A defect that was fixed is back",
    "lost-fix": "The change restores the code from before a fix",
    "undoes-a-fix": "The change undoes a part of a fix",
    "test-failure": "One of vLLM's own tests fails",
    "not-run": "No case ran these changed statements",
    "not-tested": "This changed file cannot be tested",
}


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
    rules = [
        {"id": rule, "shortDescription": {"text": text}, "fullDescription": {"text": f"{text}."}}
        for rule in dict.fromkeys(note.rule for note in notes)
        for text in [_RULES.get(rule, f"vLLM behaves otherwise than on the base: {rule}")]
    ]
    run = {
        "tool": {"driver": {"name": "vllm-harness", "rules": rules}},
        "invocations": [invocation],
        "results": list(map(_result, notes)),
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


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
        "partialFingerprints": {"vllmHarness/v1": _fingerprint(note)},
    }


def _fingerprint(note: _Note) -> str:
    """A finding or a change has an id that outlasts edits. Lines that did not run have only their place."""
    place = f"{note.file}:{note.first}" if note.rule.startswith("not-") else ""
    return hashlib.sha256(f"{note.title} {place}".encode(errors="replace")).hexdigest()[:32]


def render_annotations(report: Report) -> str:
    """GitHub drops all but the first few of each level, so the last of those counts the rest."""
    notes = [*_notes(report), *(_Note("", "error", "vllm-harness", text, "") for text in report.problems)]
    notes.sort(key=lambda note: note.rule.startswith("not-"))
    lines: list[str] = []
    for level in ("error", "warning"):
        own = [note for note in notes if note.level == level]
        if len(own) > _SHOWN:
            rest = f"and {len(own) - _SHOWN + 1} more {level}s: see the job's summary"
            own[_SHOWN - 1 :] = [_Note("", own[0].level, "vllm-harness", rest, "")]
        lines += map(_command, own)
    lines.append(f"::notice title=vllm-harness::{_escaped(conclusion(report))}")
    return "\n".join(lines) + "\n"


def _command(note: _Note) -> str:
    place = {"file": note.file, "line": str(note.first), "endLine": str(note.last)} if note.file else {}
    pairs = (f"{name}={_escaped(value, ':,')}" for name, value in (place | {"title": note.title}).items())
    return f"::{note.level} {','.join(pairs)}::{_escaped(note.text[:_LONGEST_TEXT])}"


def _escaped(text: str, more: str = "") -> str:
    return printable(text).translate({ord(character): f"%{ord(character):02X}" for character in f"%\n{more}"})


def _notes(report: Report) -> Iterator[_Note]:
    """The most important first: findings by severity, changes, untested files, then lines not run."""
    coverage = coverage_of(report) or ChangeCoverage([])
    placed = {item.id: (item.file, item.line, item.line) for item in coverage.locations}
    for finding in report.findings:
        if isinstance(finding.case, UndoneFix) and (lines := finding.case.lines.get(finding.where)):
            placed[finding.id] = finding.where, lines[0], lines[0]

    def place(identifier: str, where: str) -> tuple[str, int, int]:
        return placed.get(identifier) or (
            where.partition(":")[0] if where.startswith(("vllm/", "tests/")) else "",
            1,
            1,
        )

    for finding in worst_first(report.new_findings):
        text = f"{finding.summary}\n{finding.replay}"
        level: Literal["error", "warning"] = "error" if report.fails_run(finding) else "warning"
        yield _Note(finding.kind, level, finding.id, text, *place(finding.id, finding.where))
    for change in changes_of(report):
        if change.is_open:
            text, level = (
                f"{change_text(change)}\n{change.replay}",
                "error" if change.fails_gate else "warning",
            )
            yield _Note(change.kind, level, change.id, text, *place(change.id, change.head.where))
    for note in from_plain(list[LineNote], report.extra.get("line_notes", [])):
        yield _Note(
            "undoes-a-fix",
            "warning",
            f"Undoes a fix in {note.file}",
            note.text,
            note.file,
            note.line,
            note.line,
        )
    for item in coverage.not_tested:
        yield _Note("not-tested", "warning", "Not tested", item.reason, item.file)
    level = "error" if coverage.unmet_percent else "warning"
    for stretch in sorted(stretches(coverage), key=lambda stretch: stretch.first - stretch.last):
        yield _Note("not-run", level, "Not run", stretch.reason, stretch.file, stretch.first, stretch.last)
