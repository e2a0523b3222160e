"""Reads a JSON report back."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from vllm_harness.errors import HarnessError
from vllm_harness.files.reading import decode, read_json, versioned
from vllm_harness.records.report import Report

_OWN_KEYS = {field.name for field in dataclasses.fields(Report)} - {"extra", "failed"}
_DERIVED_KEYS = {"counts", "exit_status"}


def read_report(path: Path) -> Report:
    """Any JSON with `format` and `findings` will do. Keys that a command added become `extra` again."""
    data = versioned(path, read_json(path))
    if "findings" not in data:
        raise HarnessError(f"{path}: the key 'findings' is missing")
    own = {key: value for key, value in data.items() if key in _OWN_KEYS}
    report = decode(Report, {"command": "report", "target": {}} | own, path)
    report.target.setdefault("description", report.target.get("name", "unknown"))
    report.extra = {key: value for key, value in data.items() if key not in _OWN_KEYS | _DERIVED_KEYS}
    report.failed = data.get("exit_status") == 1 and not report.new_findings
    for name, suite in report.suites.items():
        decode(list[str], suite.notes.get("lines", []), path, f"suites.{name}.notes.lines")
    return report
