"""`vllm-harness check`."""

from __future__ import annotations

from pathlib import Path

import click

from vllm_harness.cli.shared import Shared, parse_suites, shared_options
from vllm_harness.goldens.golden import built_in_folder, read_goldens
from vllm_harness.runner.check import run_check


@click.command("check")
@click.option("--only", metavar="SUITE,...", help="Some of: golden, config, kernels, speculative.")
@click.option(
    "--goldens", multiple=True, type=click.Path(path_type=Path), help="A folder of your own goldens."
)
@click.option("--seed", type=int, help="Accepted for symmetry with fuzz; the cases of check are fixed.")
@shared_options("vllm", "base", "jobs", "device", "known", "plugin", "model", "trust")
def command(shared: Shared, only: str | None, goldens: tuple[Path, ...], seed: int | None) -> int:
    """The gate: goldens and fixed cases, with the same result every time."""
    suites, known = parse_suites(only), shared.known_findings()
    loaded = read_goldens(goldens) if "golden" in suites else []
    for golden in loaded:
        if golden.path.parent != built_in_folder().resolve():
            shared.require_trust(golden.path, golden.loads_code())
    with shared.session() as (session, progress):
        report = run_check(session, suites, loaded, known, progress)
    return shared.finish(report)
