"""Findings on disk: any JSON file with `format` and `findings`."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

from vllm_harness.errors import HarnessError
from vllm_harness.files.reading import FORMAT, decode, read_json, versioned
from vllm_harness.files.writing import write_atomically
from vllm_harness.records.finding import Finding


def finding_to_json(finding: Finding) -> dict[str, Any]:
    fields = {field.name: getattr(finding, field.name) for field in dataclasses.fields(finding)}
    return fields | {"case": finding.case.to_json()}


def write_finding(path: Path, finding: Finding, target: dict[str, str]) -> None:
    document = {"format": FORMAT, "target": target, "findings": [finding_to_json(finding)]}
    write_atomically(path, json.dumps(document, indent=2) + "\n")


def read_findings(path: Path) -> list[Finding]:
    data = versioned(path, read_json(path))
    if "findings" not in data:
        raise HarnessError(f"{path}: the key 'findings' is missing")
    return decode(list[Finding], data["findings"], path, "findings")
