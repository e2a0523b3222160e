"""`vllm-harness report`."""

from __future__ import annotations

from pathlib import Path

import click

from vllm_harness.cli.shared import Shared, shared_options
from vllm_harness.files.reports import read_report
from vllm_harness.runner.campaign.folder import Campaign
from vllm_harness.runner.campaign.merging import merge_reports


@click.command("report")
@click.argument("runs", metavar="DIR_OR_JSON...", nargs=-1, required=True, type=click.Path(path_type=Path))
@shared_options("fail_on")
def command(shared: Shared, runs: tuple[Path, ...]) -> int:
    """Merge and render earlier runs: campaign folders and JSON reports. Nothing is run."""
    reports = {str(path): Campaign(path).report() if path.is_dir() else read_report(path) for path in runs}
    return shared.finish(merge_reports(reports))
