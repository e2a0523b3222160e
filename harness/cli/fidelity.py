"""`vllm-harness fidelity`."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import click

from vllm_harness.cli.shared import Shared, shared_options
from vllm_harness.commands.fidelity import record_hardware, run_fidelity
from vllm_harness.errors import HarnessError
from vllm_harness.files.hardware import HardwareRow, read_hardware_rows, write_hardware_rows
from vllm_harness.files.writing import require_writable
from vllm_harness.records.report import Report
from vllm_harness.strategies.engine.case import EngineCase, Stage
from vllm_harness.strategies.engine.requests import USUAL_REQUESTS
from vllm_harness.strategies.engine.runs import run_corpus
from vllm_harness.strategies.gpus import DEFAULT_GPU
from vllm_harness.targets.releases import RELEASE


@click.command("fidelity")
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--upto", type=click.Choice(["serve", "run"]), default="run", show_default=True, help="The last stage."
)
@click.option(
    "--cases",
    type=click.Path(path_type=Path),
    help="With --device cuda: record the cases of this earlier record. Default: check's run cases.",
)
@shared_options("vllm", "base", "jobs", "device", "plugin", "trust")
def command(shared: Shared, file: Path, upto: Stage, cases: Path | None) -> int:
    """Run recorded hardware results on the software GPU. Exits 1 if any disagrees.

    The target is the release on which they were recorded, unless --vllm names another.
    With --device cuda, FILE is a new record, of what this machine's GPU does.
    """
    if cases and shared.device != "cuda":
        raise HarnessError("--cases chooses what to record, so it needs --device cuda")
    report = _record(shared, file, upto, cases) if shared.device == "cuda" else _compare(shared, file, upto)
    headline, *details = (*report.suites["config"].lines, *report.problems)
    lines = [(f"Target: {report.target['description']}", ""), (headline, "bold")]
    return shared.finish(report, [*lines, *((f"  {line}", "") for line in details)])


def _trusted_rows(shared: Shared, file: Path) -> list[HardwareRow]:
    rows = read_hardware_rows(file)
    shared.require_trust(file, (part for row in rows for part in row.case.loads_code()))
    return rows


def _record(shared: Shared, file: Path, upto: Stage, earlier: Path | None) -> Report:
    if file.exists():
        raise HarnessError(
            f"{file} exists, and a record is never overwritten; for its cases, pass it as --cases"
        )
    require_writable(file)
    if earlier:
        cases = [row.case.replace(gpu=DEFAULT_GPU) for row in _trusted_rows(shared, earlier)]
    else:
        cases = [case.replace(requests=case.requests or USUAL_REQUESTS) for case in run_corpus(EngineCase())]
    with shared.session() as (session, progress):
        report, rows = record_hardware(session, cases, upto, listener=progress)
    write_hardware_rows(file, rows)
    return report


def _compare(shared: Shared, file: Path, upto: Stage) -> Report:
    rows = _trusted_rows(shared, file)
    if shared.vllm is None:
        first, *others = sorted({row.vllm for row in rows})
        if others or not RELEASE.fullmatch(first):
            raise HarnessError(f"the rows of {file} are not all of one release; choose a target with --vllm")
        shared = dataclasses.replace(shared, vllm=first)
    with shared.session() as (session, progress):
        return run_fidelity(session, rows, upto, listener=progress)[0]
