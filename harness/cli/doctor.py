"""`vllm-harness doctor`."""

from __future__ import annotations

from collections.abc import Iterator

import click

from vllm_harness.cli.shared import Shared, shared_options
from vllm_harness.commands.doctor import run_doctor
from vllm_harness.records.report import Report
from vllm_harness.reports.terminal import Line
from vllm_harness.reports.text import plural


@click.command("doctor")
@shared_options("vllm", "base")
def command(shared: Shared) -> int:
    """List everything in the target that the harness relies on and cannot find. Exits 2 if there is any."""
    with shared.session() as (session, progress):
        report = run_doctor(session, progress)
    return shared.finish(report, _lines(report))


def _lines(report: Report) -> Iterator[Line]:
    yield f"Target: {report.target['description']}", "bold"
    yield from ((f"\n{problem}", "") for problem in report.problems)
    checked = f"{report.extra['checked']} names in vLLM that the harness patches, imports or reads"
    if report.problems:
        found = f"{plural(len(report.problems), 'problem')}, of {checked}"
        yield f"\n{found}. The manual's page on upgrading says how to mend them.", "bold red"
    else:
        yield f"Nothing is missing, of {checked}, and a worker starts.", "bold green"
