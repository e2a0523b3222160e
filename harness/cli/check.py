"""`vllm-harness check`."""

from __future__ import annotations

from pathlib import Path

import click

from vllm_harness.cli.shared import (
    SEARCH_OPTIONS,
    Shared,
    acknowledged_option,
    coverage_option,
    parse_duration,
    parse_suites,
    shared_options,
)
from vllm_harness.cli.user_goldens import goldens_option, trusted_goldens
from vllm_harness.commands.check import run_check
from vllm_harness.commands.gate.checking import CheckSince
from vllm_harness.errors import HarnessError
from vllm_harness.files.acknowledged import read_acknowledged
from vllm_harness.records.suite_names import ALL_SUITES, CHANGE_SUITES
from vllm_harness.reports.progress import Progress
from vllm_harness.runner.campaign.shard import Shard


@click.command("check")
@click.option(
    "--only",
    metavar="SUITE,...",
    help=f"Some of: {', '.join(ALL_SUITES)}; with --since, also history and tests.",
)
@goldens_option
@click.option("--seed", type=int, help="Of the search that --since adds; the other cases are fixed.")
@click.option(
    "--since",
    metavar="TARGET",
    help="Run what the change from this target can reach, and fail only on findings that it does not have.",
)
@click.option(
    "--budget",
    metavar="TIME",
    help="With --since: stop after this long. Default: all that may reach the change, and a search.",
)
@click.option("--shard", metavar="I/N", default="1/1", help="Do part I of N; `report` merges the parts.")
@click.option("--allow-downloads", is_flag=True, help="Let the tree's own tests use the network.")
@acknowledged_option
@coverage_option
@shared_options(*SEARCH_OPTIONS)
def command(
    shared: Shared,
    only: str | None,
    goldens: tuple[Path, ...],
    seed: int | None,
    since: str | None,
    budget: str | None,
    shard: str,
    allow_downloads: bool,
    acknowledged: tuple[Path, ...],
    require_coverage: float | None,
) -> int:
    """The gate: goldens and fixed cases, with the same result every time."""
    suites, known = parse_suites(only, (*CHANGE_SUITES, *ALL_SUITES)), shared.known_list()
    shared.require_suites(suites)
    seconds = None if budget is None else parse_duration(budget)
    needs = {
        "--budget": seconds,
        "--require-coverage": require_coverage is not None,
        "--allow-downloads": allow_downloads,
        f"the {suites[0]} suite": set(suites) <= set(CHANGE_SUITES),
    }
    for option in (option for option, is_given in needs.items() if is_given and not since):
        raise HarnessError(f"{option} needs --since BASE")
    if require_coverage is not None and suites == ["history"]:
        raise HarnessError("--require-coverage needs a suite that runs code, and history runs none")
    if (part := Shard.parse(shard)).count > 1 and since:
        raise HarnessError("--shard divides the whole check; to shorten one with --since, use --budget")
    loaded = trusted_goldens(shared, goldens) if "golden" in suites else []
    if not since:
        with shared.session() as (session, progress):
            with_cases = [name for name in suites if name not in CHANGE_SUITES]
            report = run_check(session, with_cases, loaded, known, progress, shard=part)
        return shared.finish(report)
    check = CheckSince(
        shared.vllm,
        since,
        shared.base,
        suites,
        loaded,
        known,
        read_acknowledged(acknowledged),
        shared.suite_options(),
        shared.jobs,
        seed or 0,
        seconds,
        require_coverage,
        allow_downloads,
    )
    with Progress() as progress:
        report = check.run(progress)
    return shared.finish(report)
