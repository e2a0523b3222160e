"""The JSON report."""

from __future__ import annotations

import collections
import dataclasses
import json
from typing import get_args

from vllm_harness.files.findings import finding_to_json
from vllm_harness.files.reading import FINDINGS_FORMAT
from vllm_harness.records.finding import worst_first
from vllm_harness.records.outcome import Verdict
from vllm_harness.records.report import Report
from vllm_harness.strategies.plain import Table

VERDICTS = get_args(Verdict)


def counts(report: Report) -> dict[str, int]:
    verdicts: collections.Counter[str] = collections.Counter()
    for suite in report.suites.values():
        verdicts.update(suite.verdicts)
    return {
        "cases": verdicts.total(),
        **{verdict: verdicts[verdict] for verdict in VERDICTS},
        "new": len(report.new_findings),
        "known": len(report.findings) - len(report.new_findings),
        "fixed": len(report.fixed),
    }


def report_to_json(report: Report) -> Table:
    return {
        "format": FINDINGS_FORMAT,
        "command": report.command,
        "target": report.target,
        "exit_status": report.exit_status,
        "interrupted": report.interrupted,
        "fail_on": report.fail_on,
        "seed": report.seed,
        "counts": counts(report),
        **report.extra,
        "findings": [finding_to_json(item) for item in worst_first(report.findings)],
        "goldens": [dataclasses.asdict(golden) for golden in report.goldens],
        "fixed": report.fixed,
        "remarks": report.remarks,
        "problems": report.problems,
        "suites": {name: dataclasses.asdict(suite) for name, suite in report.suites.items()},
    }


def render_json(report: Report) -> str:
    return json.dumps(report_to_json(report), indent=2) + "\n"
