"""Turns the fixes that a change undoes into findings and notes."""

from __future__ import annotations

import contextlib
import re
import shlex
import time

from vllm_harness.errors import HarnessError
from vllm_harness.records.changed import LineNote
from vllm_harness.records.events import FindingConfirmed, Listener, PhaseStarted
from vllm_harness.records.finding import Finding, Violation
from vllm_harness.records.report import Report, SuiteResult
from vllm_harness.reports.text import plural
from vllm_harness.source.checkout import Checkout
from vllm_harness.source.history import Commit, History
from vllm_harness.source.lost_fixes import Undoing, undone_fixes
from vllm_harness.strategies.tree_cases import UndoneFix
from vllm_harness.targets.git import git

_WHAT = {
    "restores": "restores the code from before",
    "deletes": "deletes what was added by",
    "in-tests": "undoes, outside vLLM's own code,",
    "partly": "undoes a part of",
}
_LINES_SHOWN = 12


def check_history(base: Checkout | None, head: Checkout | None, report: Report, listener: Listener) -> str:
    """Add the suite's results to the report. If history cannot be checked, return why."""
    if not (base and head):
        return "both sides must be source trees or commits"
    began, base = time.monotonic(), base.as_parent_of(head)
    if not (owner := next((side for side in (base, head) if side.tip), None)):
        return "git holds neither side"
    listener(PhaseStarted("history", "looking for fixes that the change undoes"))
    history = History(owner.root, owner.tip)
    more = shlex.join(["git", "-C", str(owner.root), "fetch", "--unshallow", "--filter=blob:none"])
    if (depth := history.shallow_since()).startswith("1 commit"):
        return f"the clone is shallow, with {depth}; to fetch the rest: {more}"
    try:
        undone = undone_fixes(base, head, history)
    except HarnessError as error:
        return str(error)
    if depth:
        report.remarks.append(f"the clone is shallow, so history covers {depth}; to fetch the rest: {more}")
    messages = _messages(base, head)
    for item in undone:
        if any(_says_it_reverts(message, item.fix) for message in messages):
            report.remarks.append(f"the change reverts {_name(item.fix)}, and a commit message says so")
        elif item.extent == "restores":
            report.findings.append(_finding(item, base, head))
            listener(FindingConfirmed(report.findings[-1]))
        else:
            _add_note(report, item)
    lines = [f"compared with the fixes in the history of {plural(len(base.differing(head)), 'changed file')}"]
    report.suites["history"] = SuiteResult({"accepted": 1}, {}, {"lines": lines}, time.monotonic() - began)
    return ""


def _messages(base: Checkout, head: Checkout) -> list[str]:
    """Those of the change's own commits."""
    with contextlib.suppress(HarnessError):  # the two may be of different repositories
        if head.tip:
            commits = f"{base.tip}..{head.tip}" if base.tip else f"{head.tip}^!"
            text = git(head.root, "log", "--no-show-signature", "-z", "--format=%B", commits, "--")
            return text.decode(errors="replace").split("\0")
    return []


def _says_it_reverts(message: str, fix: Commit) -> bool:
    """It must name this fix, in the sentence that speaks of reverting: by commit, title or pull request."""
    title = re.sub(r"\s*\(#\d+\)$", "", fix.title)
    for text in re.findall(r"(?is)\brevert(?:s|ed|ing)?\b(.*?)(?:\n\n|\Z)", message):
        commits = re.findall(r"\b[0-9a-f]{7,64}\b", text)
        numbers = [int(number) for number in re.findall(r"(?:#|pull/)(\d+)", text)]
        if f'"{title}' in text or fix.pull_request in numbers or any(map(fix.id.startswith, commits)):
            return True
    return False


def _name(fix: Commit) -> str:
    return f'the fix {fix.id[:10]}, "{fix.title}"'


def _text(item: Undoing) -> str:
    places = (
        f"{file}:{', '.join(map(str, lines[:_LINES_SHOWN]))}{', ...' * (len(lines) > _LINES_SHOWN)}"
        for file, lines in item.lines.items()
    )
    return f"the change {_WHAT[item.extent]} {_name(item.fix)}, at {'; '.join(places)}"


def _add_note(report: Report, item: Undoing) -> None:
    report.remarks.append(_text(item))
    notes = [LineNote(file, lines[0], _text(item)) for file, lines in item.lines.items()]
    report.extra.setdefault("line_notes", []).extend(map(vars, notes))


def _finding(item: Undoing, base: Checkout, head: Checkout) -> Finding:
    fix, file = item.fix, next(iter(item.lines))
    case = UndoneFix(fix.id, fix.title, fix.pull_request, item.lines)
    advice = f'If that is meant, write "This reverts commit {fix.id}." in a commit message, or acknowledge it'
    return Finding(
        id=Violation("lost-fix", "history", fix.id, "").id_for(case),
        kind="lost-fix",
        suite="history",
        summary=f"{_text(item)}. {advice}",
        where=file,
        known=False,
        case=case,
        replay=shlex.join(
            ["vllm-harness", "check", "--only", "history", "--vllm", head.name, "--since", base.name]
        ),
    )
