"""`vllm-harness fuzz`."""

from __future__ import annotations

import re
import secrets
from pathlib import Path

import click

from vllm_harness.cli.shared import Shared, parse_duration, shared_options
from vllm_harness.errors import HarnessError
from vllm_harness.runner.fuzz import run_fuzz
from vllm_harness.suites.registry import check_suite_name


@click.command("fuzz")
@click.argument("suite")
@click.option("--budget", default="5m", show_default=True, help="How long to search.")
@click.option("--seed", type=int, help="Default: a fresh one, which is printed.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="Keep the findings here.")
@click.option("--method", metavar="NAME", help="The speculative method to test. Default: all.")
@click.option("--kernel", metavar="MODULE:ATTR", help="Test your own attention kernel.")
@click.option(
    "--stop-at", metavar="REGEX", help="End at the first new finding whose id, place or summary matches."
)
@shared_options("vllm", "base", "jobs", "device", "known", "plugin", "model", "trust")
def command(
    shared: Shared,
    suite: str,
    budget: str,
    seed: int | None,
    out: Path | None,
    method: str | None,
    kernel: str | None,
    stop_at: str | None,
) -> int:
    """Search one SUITE (config, kernels or speculative) for as long as you like."""
    check_suite_name(suite)
    for option, value, owner in (("--method", method, "speculative"), ("--kernel", kernel, "kernels")):
        if value and suite != owner:
            raise HarnessError(f"{option} belongs to `fuzz {owner}`")
    try:
        pattern = re.compile(stop_at) if stop_at else None
    except re.error as error:
        raise HarnessError(f"--stop-at is not a regular expression: {error}") from None
    seconds, known = parse_duration(budget), shared.known_findings()
    seed = secrets.randbelow(2**32) if seed is None else seed
    with shared.session(method=method, kernel=kernel) as (session, progress):
        report = run_fuzz(session, suite, seconds, seed, known, progress, out, pattern)
    return shared.finish(report)
