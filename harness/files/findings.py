"""Findings on disk: any JSON file with `format` and `findings`."""

from __future__ import annotations

import dataclasses
import json
import shlex
from pathlib import Path
from typing import Any

from vllm_harness.errors import HarnessError
from vllm_harness.files.reading import FINDINGS_FORMAT, decode, read_json, versioned
from vllm_harness.files.writing import write_atomically
from vllm_harness.records.finding import Finding


def finding_to_json(finding: Finding) -> dict[str, Any]:
    fields = {field.name: getattr(finding, field.name) for field in dataclasses.fields(finding)}
    return fields | {"case": finding.case.to_json()}


def write_finding(path: Path, finding: Finding, target: dict[str, str]) -> None:
    document = {"format": FINDINGS_FORMAT, "target": target, "findings": [finding_to_json(finding)]}
    write_atomically(path, json.dumps(document, indent=2) + "\n")


def read_findings(path: Path) -> list[Finding]:
    data = versioned(path, read_json(path), FINDINGS_FORMAT)
    if "findings" not in data:
        raise HarnessError(f"{path}: the key 'findings' is missing")
    target = decode(dict[str, str], data.get("target", {}), path, "target")
    findings = decode(list[Finding], data["findings"], path, "findings")
    return [with_own_command(finding, path, target, only=len(findings) > 1) for finding in findings]


def with_own_command(finding: Finding, path: Path, target: dict[str, str], *, only: bool) -> Finding:
    """A stored command is someone's text, which could do anything. Trust, too, is for the reader to give."""
    words = ["vllm-harness", "replay", str(path.absolute()), *(["--id", finding.id] if only else [])]
    for option, key in (("--vllm", "name"), ("--base", "base")):
        words += [option, target[key]] if target.get(key) else []
    words += ["--device", "cuda"] if " --device cuda" in finding.replay else []
    return dataclasses.replace(finding, replay=shlex.join(words))
