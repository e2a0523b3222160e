"""Findings on disk: any JSON file with `format` and `findings`."""

from __future__ import annotations

import json
from pathlib import Path

from vllm_harness.files.reading import FINDINGS_FORMAT
from vllm_harness.files.reports import read_report
from vllm_harness.files.writing import write_atomically
from vllm_harness.records.finding import Finding
from vllm_harness.strategies.plain import Table


def finding_to_json(finding: Finding) -> Table:
    return vars(finding) | {"case": finding.case.to_json()}


def write_finding(path: Path, finding: Finding, target: dict[str, str]) -> None:
    document = {"format": FINDINGS_FORMAT, "target": target, "findings": [finding_to_json(finding)]}
    write_atomically(path, json.dumps(document, indent=2) + "\n")


def read_findings(path: Path) -> list[Finding]:
    return read_report(path).findings
