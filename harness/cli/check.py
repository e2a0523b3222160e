"""`vllm-harness check`."""

from __future__ import annotations

from pathlib import Path

import click

from vllm_harness.cli.shared import Shared, parse_suites, shared_options
from vllm_harness.cli.user_goldens import goldens_option, trusted_goldens
from vllm_harness.gate.check import run_check
from vllm_harness.gate.since import excuse_inherited
from vllm_harness.runner.session import Session
from vllm_harness.targets.resolve import resolve_target


@click.command("check")
@click.option("--only", metavar="SUITE,...", help="Some of: golden, config, kernels, speculative.")
@goldens_option
@click.option("--seed", type=int, help="Accepted for symmetry with fuzz; the cases of check are fixed.")
@click.option("--since", metavar="TARGET", help="Fail only on findings that this target does not have.")
@shared_options(
    "vllm", "base", "jobs", "device", "known", "plugin", "oracles", "model", "method", "kernel", "trust"
)
def command(
    shared: Shared, only: str | None, goldens: tuple[Path, ...], seed: int | None, since: str | None
) -> int:
    """The gate: goldens and fixed cases, with the same result every time."""
    suites, known = parse_suites(only), shared.known_findings()
    shared.require_suites(suites)
    loaded = trusted_goldens(shared, goldens) if "golden" in suites else []
    with shared.session() as (session, progress):
        base = resolve_target(since, shared.base, progress.say) if since else None
        report = run_check(session, suites, loaded, known, progress)
        if base:
            with Session(base, session.options, shared.jobs) as on_base:
                excuse_inherited(report, session, on_base, loaded, progress)
    return shared.finish(report)
