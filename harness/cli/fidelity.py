"""`vllm-harness fidelity`."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import click

from vllm_harness.cli.shared import Shared, shared_options
from vllm_harness.commands.fidelity import run_fidelity
from vllm_harness.errors import HarnessError
from vllm_harness.files.hardware import read_hardware_rows
from vllm_harness.targets.releases import RELEASE


@click.command("fidelity")
@click.argument("file", type=click.Path(path_type=Path))
@shared_options("vllm", "base", "jobs", "plugin", "trust")
def command(shared: Shared, file: Path) -> int:
    """Run recorded hardware results on the software GPU. Exits 1 if any disagrees.

    The target is the release on which they were recorded, unless --vllm names another.
    """
    rows = read_hardware_rows(file)
    shared.require_trust(file, (part for row in rows for part in row.case.loads_code()))
    if shared.vllm is None:
        first, *others = sorted({row.vllm for row in rows})
        if others or not RELEASE.fullmatch(first):
            raise HarnessError(f"the rows of {file} are not all of one release; choose a target with --vllm")
        shared = dataclasses.replace(shared, vllm=first)
    with shared.session() as (session, progress):
        report, _ = run_fidelity(session, rows, listener=progress)
    headline, *details = report.suites["config"].lines
    lines = [(f"Target: {report.target['description']}", ""), (headline, "bold")]
    return shared.finish(report, [*lines, *((f"  {line}", "") for line in details)])
