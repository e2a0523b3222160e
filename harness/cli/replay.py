"""`vllm-harness replay`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click

from vllm_harness.cli.shared import Shared, shared_options
from vllm_harness.commands.replay import golden_of, run_replay
from vllm_harness.errors import HarnessError
from vllm_harness.files.findings import read_findings
from vllm_harness.files.saved import with_workers
from vllm_harness.records.finding import Finding
from vllm_harness.suites.golden.format import Golden, read_golden, read_goldens


def read_saved_cases(shared: Shared, file: Path, ids: Sequence[str]) -> tuple[list[Finding], list[Golden]]:
    """The findings and goldens that a file stands for, once they are known to be safe to run."""
    if file.suffix.lower() == ".toml":
        golden = read_golden(file)
        shared.require_trust(file, golden.loads_code())
        return [], [golden]
    saved = read_findings(file)
    if not saved:
        raise HarnessError(f"{file} holds no findings, so there is nothing to run")
    for unknown in set(ids) - {finding.id for finding in saved}:
        raise HarnessError(f"{file} has no finding with the id {unknown!r}")
    saved = with_workers([finding for finding in saved if not ids or finding.id in ids], file)
    findings = [finding for finding in saved if finding.suite != "golden"]
    shared.require_trust(file, (part for finding in findings for part in finding.case.loads_code()))
    return findings, [golden_of(finding, read_goldens()) for finding in saved if finding.suite == "golden"]


@click.command("replay")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--id", "ids", multiple=True, help="Only this finding of the file.")
@shared_options("vllm", "base", "jobs", "device", "known", "plugin", "oracles", "trust", "fail_on")
def command(shared: Shared, file: Path, ids: tuple[str, ...]) -> int:
    """Run a golden, or the findings in a JSON file, again. Exits 1 while any reproduces, known or not."""
    findings, goldens = read_saved_cases(shared, file, ids)
    with shared.session() as (session, progress):
        report = run_replay(session, findings, goldens, progress)
    return shared.finish(report)
