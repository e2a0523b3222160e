"""Reads a JSON report back."""

from __future__ import annotations

import dataclasses
import shlex
from pathlib import Path

from vllm_harness.errors import HarnessError
from vllm_harness.files.reading import FINDINGS_FORMAT, decode, read_json, versioned
from vllm_harness.records.change import Change
from vllm_harness.records.finding import Finding
from vllm_harness.records.report import Report
from vllm_harness.records.suite_names import CHANGE_SUITES

_OWN_KEYS = {field.name for field in dataclasses.fields(Report)} - {"extra", "failed"}
_DERIVED_KEYS = {"counts", "exit_status"}


def read_report(path: Path) -> Report:
    """Any JSON with `format` and `findings` will do. Keys that a command added become `extra` again."""
    data = versioned(path, read_json(path), FINDINGS_FORMAT)
    if "findings" not in data:
        raise HarnessError(f"{path}: the key 'findings' is missing")
    own = {key: value for key, value in data.items() if key in _OWN_KEYS}
    report = decode(Report, {"command": "report", "target": {}} | own, path)
    report.target.setdefault("description", report.target.get("name", "unknown"))
    report.extra = {key: value for key, value in data.items() if key not in _OWN_KEYS | _DERIVED_KEYS}
    report.failed = data.get("exit_status") == 1 and not any(map(report.fails_run, report.findings))
    several = len(report.findings) > 1
    report.findings = [_replayed_again(item, path, report, only=several) for item in report.findings]
    for key in ("changes", "set_apart"):
        if key in report.extra:
            changes = decode(list[Change], report.extra[key], path, key)
            report.extra[key] = [_compared_again(item, path, report).to_json() for item in changes]
    for name, suite in report.suites.items():
        decode(list[str], suite.notes.get("lines", []), path, f"suites.{name}.notes.lines")
    return report


def _replayed_again(finding: Finding, path: Path, report: Report, *, only: bool) -> Finding:
    """A stored command is someone's text, which could do anything. Trust, too, is for the reader to give."""
    if finding.suite in CHANGE_SUITES:
        return dataclasses.replace(finding, replay=_checked_again(finding.suite, path, report))
    target = report.target
    words = ["vllm-harness", "replay", str(path.absolute()), *(["--id", finding.id] if only else [])]
    for option, key in (("--vllm", "name"), ("--base", "base")):
        words += [option, target[key]] if target.get(key) else []
    words += ["--device", "cuda"] if " --device cuda" in finding.replay else []
    return dataclasses.replace(finding, replay=shlex.join(words))


def _compared_again(change: Change, path: Path, report: Report) -> Change:
    if change.suite in CHANGE_SUITES:
        return dataclasses.replace(change, replay=_checked_again(change.suite, path, report))
    base = decode(dict[str, str], report.extra.get("base", {}), path, "base")
    lender = report.target.get("base") or base.get("base")
    words = [
        "vllm-harness",
        "diff",
        "--cases",
        str(path.absolute()),
        *([f"--base={lender}"] if lender else []),
    ]
    sides = [base.get("name", "BASE"), report.target.get("name", "HEAD")]
    return dataclasses.replace(change, replay=shlex.join([*words, "--", *sides]))


def _checked_again(suite: str, path: Path, report: Report) -> str:
    base = decode(dict[str, str], report.extra.get("base", {}), path, "base")
    named = {
        "--vllm": report.target.get("name"),
        "--base": report.target.get("base"),
        "--since": base.get("name"),
    }
    options = (f"{option}={value}" for option, value in named.items() if value)
    return shlex.join(["vllm-harness", "check", "--only", suite, *options])
