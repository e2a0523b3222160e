"""`vllm-harness fuzz`."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import secrets
from pathlib import Path

import click

from vllm_harness.cli.shared import SEARCH_OPTIONS, Shared, parse_duration, parse_suites, shared_options
from vllm_harness.commands.fuzz import run_fuzz
from vllm_harness.errors import HarnessError
from vllm_harness.records.suite_names import SEARCH_SUITES
from vllm_harness.runner.campaign.folder import Campaign
from vllm_harness.runner.campaign.shard import Shard
from vllm_harness.strategies.case import Case


@click.command("fuzz", epilog=f"SUITE is {', '.join(SEARCH_SUITES)}, a list of them, or all.")
@click.argument("suite", nargs=-1, required=True)
@click.option("--budget", default="5m", show_default=True, help="How long to search, all suites together.")
@click.option("--seed", type=int, help="Default: a fresh one, which is printed.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="A campaign folder. The search is saved there as it goes, and resumes from there.",
)
@click.option("--shard", metavar="I/N", default="1/1", help="Do part I of N; `report` merges the parts.")
@click.option("--ray", metavar="ADDRESS", help="Run the cases on this Ray cluster.")
@click.option(
    "--stop-at", metavar="REGEX", help="End at the first new finding whose id, place or summary matches."
)
@click.option("--values", is_flag=True, help="Spend the config search on wrong output alone.")
@shared_options(*SEARCH_OPTIONS)
def command(
    shared: Shared,
    suite: tuple[str, ...],
    budget: str,
    seed: int | None,
    out: Path | None,
    shard: str,
    ray: str | None,
    stop_at: str | None,
    values: bool,
) -> int:
    """Search for as long as you like."""
    suites = parse_suites(",".join(suite), SEARCH_SUITES)
    shared = dataclasses.replace(shared, values=values)
    shared.require_suites(suites)
    if values and shared.model:
        raise HarnessError("--values searches with our tiny models; for your own, use `try --upto run`")
    try:
        pattern = re.compile(stop_at) if stop_at else None
    except re.error as error:
        raise HarnessError(f"--stop-at is not a regular expression: {error}") from None
    seconds, part, known = parse_duration(budget), Shard.parse(shard), shared.known_list()
    seed = secrets.randbelow(2**32) if seed is None else seed

    def trusted(case: Case) -> bool:
        return not shared.untrusted(case.loads_code())

    with Campaign(out).locked() if out else contextlib.nullcontext() as campaign:
        if campaign:
            saved = campaign.failing_cases(suites)
            shared.require_trust(campaign.folder, (code for case in saved for code in case.loads_code()))
        with shared.session(ray=ray) as (session, progress):
            report = run_fuzz(
                session, suites, seconds, seed, known, progress, campaign, pattern, part, trusted
            )
    return shared.finish(report)
