"""One report from several: the shards of a search, or any runs that belong together."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from vllm_harness.records.changed import coverage_of
from vllm_harness.records.finding import SEVERITIES, Finding
from vllm_harness.records.report import GoldenResult, Report, SuiteResult, badness
from vllm_harness.runner.campaign.notes import merge_notes, with_lines
from vllm_harness.runner.campaign.shard import Shard

T = TypeVar("T")

_MISSING_SHARDS = "these shards are missing: "


def merge_reports(named: Mapping[str, Report]) -> Report:
    """`named` has a label for each run, such as its file. A run that is given twice counts once."""
    runs: dict[str, Report] = {}
    for label, report in named.items():
        if not (report.suites and any(_same_run(report, other) for other in runs.values())):
            runs[label] = report
    reports = list(runs.values())
    findings = _findings(finding for report in named.values() for finding in report.findings)
    found = {finding.id for finding in findings}
    merged = Report(
        command=_common([report.command for report in reports], "report"),
        target=_target(reports),
        suites={
            name: _suite({label: run.suites[name] for label, run in runs.items() if name in run.suites})
            for name in _distinct(report.suites for report in reports)
        },
        findings=findings,
        goldens=_goldens(golden for report in reports for golden in report.goldens),
        fixed=[item for item in _distinct(report.fixed for report in reports) if item not in found],
        remarks=_distinct(report.remarks for report in reports),
        problems=_distinct(report.problems for report in reports),
        seed=_common([report.seed for report in reports], None),
        failed=any(report.failed for report in reports),
        fail_on=max((report.fail_on for report in reports), key=SEVERITIES.index),
    )
    merged.problems += [f"{label} was interrupted" for label, run in runs.items() if run.interrupted]
    _add_extras(merged, reports)
    if coverage := coverage_of(merged):
        merged.extra |= coverage.to_json()
    _check_shards(merged)
    return merged


def _same_run(first: Report, second: Report) -> bool:
    return (first.target, first.seed, first.suites) == (second.target, second.seed, second.suites)


def _distinct(lists: Iterable[Iterable[T]]) -> list[T]:
    return list({repr(item): item for items in lists for item in items}.values())


def _common(values: Sequence[T], otherwise: T) -> T:
    return values[0] if all(value == values[0] for value in values) else otherwise


def _target(reports: Sequence[Report]) -> dict[str, str]:
    return {
        key: "; ".join(_distinct([report.target[key]] for report in reports if key in report.target))
        for key in _distinct(report.target for report in reports)
    }


def _suite(parts: Mapping[str, SuiteResult]) -> SuiteResult:
    results = list(parts.values())
    if len(results) == 1:
        return results[0]
    notes = functools.reduce(merge_notes, (result.notes for result in results))
    lines = [f"{label}: {line}" for label, part in parts.items() for line in part.lines]
    return SuiteResult(
        verdicts=_total(result.verdicts for result in results),
        unsupported=_total(result.unsupported for result in results),
        notes=with_lines(notes, lines),
        seconds=sum(result.seconds for result in results),
    )


def _total(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    return dict(sum(map(collections.Counter, counts), collections.Counter()))


def _findings(findings: Iterable[Finding]) -> list[Finding]:
    """One for each id, with its smallest case. It is new if any run had it as new."""
    best: dict[str, Finding] = {}
    for finding in sorted(findings, key=lambda item: (item.id, item.known, len(item.case.key()))):
        best.setdefault(finding.id, finding)
    return list(best.values())


def _goldens(results: Iterable[GoldenResult]) -> list[GoldenResult]:
    worst: dict[str, GoldenResult] = {}
    for result in results:
        kept = worst.get(result.name, result)
        worst[result.name] = max(kept, result, key=lambda item: badness(item.status))
    return list(worst.values())


def _add_extras(merged: Report, reports: Sequence[Report]) -> None:
    """Lists are joined. Any other key has one value, or else each run's in a list."""
    for key in _distinct(report.extra for report in reports):
        values = [report.extra[key] for report in reports if key in report.extra]
        if all(isinstance(value, list) for value in values):
            merged.extra[key] = _distinct(values)
        elif all(value == values[0] for value in values):
            merged.extra[key] = values[0]
        else:
            merged.extra[f"{key}_by_run"] = values


def _check_shards(merged: Report) -> None:
    """A shard whose job died leaves no report, and must not pass for one that found nothing."""
    merged.problems = [problem for problem in merged.problems if not problem.startswith(_MISSING_SHARDS)]
    given = merged.extra.get("shards")
    present = {Shard.parse(str(text)) for text in given} if isinstance(given, list) else set()
    counts = sorted({shard.count for shard in present})
    every = (Shard(index, count) for count in counts for index in range(1, count + 1))
    if missing := [str(shard) for shard in every if shard not in present]:
        merged.problems.append(_MISSING_SHARDS + ", ".join(missing))
