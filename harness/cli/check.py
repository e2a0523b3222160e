"""`vllm-harness check`."""

from __future__ import annotations

from pathlib import Path

import click

from vllm_harness.cli.shared import (
    SEARCH_OPTIONS,
    Shared,
    coverage_option,
    parse_duration,
    parse_suites,
    shared_options,
)
from vllm_harness.cli.user_goldens import goldens_option, trusted_goldens
from vllm_harness.commands.check import run_check
from vllm_harness.commands.diff.source import changed_source
from vllm_harness.commands.follow.edits import NEEDS_A_CHANGE, Edits, can_follow
from vllm_harness.commands.follow.gate import Gate
from vllm_harness.commands.follow.remembering import RememberingSession
from vllm_harness.commands.follow.watching import WatchedSession
from vllm_harness.errors import HarnessError
from vllm_harness.records.suite_names import ALL_SUITES
from vllm_harness.reports.progress import Progress
from vllm_harness.runner.campaign.shard import Shard
from vllm_harness.runner.session import Session
from vllm_harness.targets.resolve import resolve_pair


@click.command("check")
@click.option("--only", metavar="SUITE,...", help=f"Some of: {', '.join(ALL_SUITES)}.")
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
    help="With --since: start no case after this long. Default: all that may reach the change, and a search.",
)
@click.option("--shard", metavar="I/N", default="1/1", help="Do part I of N; `report` merges the parts.")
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
    require_coverage: float | None,
) -> int:
    """The gate: goldens and fixed cases, with the same result every time."""
    suites, known = parse_suites(only), shared.known_list()
    shared.require_suites(suites)
    seconds = None if budget is None else parse_duration(budget)
    follows = "--budget" if seconds else "--require-coverage" if require_coverage is not None else ""
    if follows and not since:
        raise HarnessError(f"{follows} needs --since BASE")
    if (part := Shard.parse(shard)).count > 1 and since:
        raise HarnessError("--shard divides the whole check; to shorten one with --since, use --budget")
    loaded = trusted_goldens(shared, goldens) if "golden" in suites else []
    if not since:
        with shared.session() as (session, progress):
            report = run_check(session, suites, loaded, known, progress, shard=part)
        return shared.finish(report)
    with Progress() as progress:
        head, base = resolve_pair(shared.vllm, since, shared.base, progress.say)
        if can_follow(base, head):
            edits = Edits(base, head)
            options = shared.suite_options(focus=tuple(sorted(changed_source(base, head).words)))
            with (
                RememberingSession(edits.base, options, shared.jobs) as old,
                WatchedSession(edits, options, shared.jobs, everywhere=True) as watched,
            ):
                gate = Gate(watched, old, known, progress, seconds)
                report = gate.run(suites, loaded, seed or 0, require_coverage)
        elif follows:
            raise HarnessError(f"{follows} {NEEDS_A_CHANGE}")
        else:
            options = shared.suite_options()
            with (
                Session(base, options, shared.jobs) as before,
                Session(head, options, shared.jobs) as session,
            ):
                report = run_check(session, suites, loaded, known, progress, before)
    return shared.finish(report)
