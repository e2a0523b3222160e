"""`vllm-harness check`."""

from __future__ import annotations

import contextlib
from pathlib import Path

import click

from vllm_harness.cli.shared import SEARCH_OPTIONS, Shared, parse_suites, shared_options
from vllm_harness.cli.user_goldens import goldens_option, trusted_goldens
from vllm_harness.commands.check import run_check
from vllm_harness.records.suite_names import ALL_SUITES
from vllm_harness.runner.session import Session
from vllm_harness.targets.resolve import resolve_target


@click.command("check")
@click.option("--only", metavar="SUITE,...", help=f"Some of: {', '.join(ALL_SUITES)}.")
@goldens_option
@click.option("--seed", type=int, help="Accepted for symmetry with fuzz; the cases of check are fixed.")
@click.option("--since", metavar="TARGET", help="Fail only on findings that this target does not have.")
@shared_options(*SEARCH_OPTIONS)
def command(
    shared: Shared, only: str | None, goldens: tuple[Path, ...], seed: int | None, since: str | None
) -> int:
    """The gate: goldens and fixed cases, with the same result every time."""
    suites, known = parse_suites(only), shared.known_list()
    shared.require_suites(suites)
    loaded = trusted_goldens(shared, goldens) if "golden" in suites else []
    with shared.session() as (session, progress), contextlib.ExitStack() as sessions:
        base = None
        if since:
            target = resolve_target(since, shared.base, progress.say)
            base = sessions.enter_context(Session(target, session.options, shared.jobs))
        report = run_check(session, suites, loaded, known, progress, base)
    return shared.finish(report)
