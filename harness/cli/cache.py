"""`vllm-harness cache`."""

from __future__ import annotations

import time

import click
from rich import filesize

from vllm_harness.errors import HarnessError
from vllm_harness.files.cache import cache_root
from vllm_harness.reports.text import plural
from vllm_harness.strategies.plain import suggestion
from vllm_harness.targets.pruning import Part, cache_parts
from vllm_harness.targets.releases import RELEASE_COST
from vllm_harness.workers import warm

_DAY_SECONDS = 86400
_SHARED = "uv's cache shares files with releases; `uv cache clean` frees them once the releases are gone."


@click.group("cache")
def command() -> None:
    """List or prune the installed releases and other cached files."""


@command.command("list")
def list_parts() -> None:
    """Show what the cache holds, with sizes."""
    parts = cache_parts()
    click.echo(f"Cache: {cache_root()}" + ("" if parts else " (empty)"))
    if parts:
        click.echo(f"{'NAME':<14}{'SIZE':>10}{'UNSHARED':>10}  LAST USED")
    for part in parts:
        total, own = map(filesize.decimal, part.size())
        day = time.strftime("%Y-%m-%d", time.localtime(part.last_used()))
        state = "in use" if part.is_in_use() else "an interrupted install" if part.is_unfinished else ""
        click.echo(f"{part.name:<14}{total:>10}{own:>10}  {day}  {state}".rstrip())
    click.echo(f"A further release takes {RELEASE_COST}.")


@command.command("stop")
def stop() -> None:
    """End the workers that --keep-warm left running."""
    click.echo(f"Stopped {plural(warm.end_all(), 'warm worker')}.")


@command.command("prune")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option(
    "--unused-for",
    "days",
    metavar="DAYS",
    type=click.FloatRange(0),
    default=30,
    show_default=True,
    help="With no NAME, remove what has not been used for this long.",
)
@click.option("--all", "everything", is_flag=True, help="Remove all that is not in use.")
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
def prune(names: tuple[str, ...], days: float, everything: bool, dry_run: bool) -> None:
    """Remove the named parts, or else old ones and interrupted installs. What a run is using stays."""
    parts = _chosen(names, 0 if everything else days)
    kept = []
    for part in parts:
        if not part.is_in_use() if dry_run else part.remove():
            click.echo(f"{'Would remove' if dry_run else 'Removed'} {part.name}")
        else:
            kept.append(part.name)
    if kept and names:
        raise HarnessError(f"in use by a run, and so kept: {', '.join(kept)}")
    if kept:
        click.echo(f"In use by a run, and so kept: {', '.join(kept)}")
    if not parts:
        click.echo("Nothing to remove.")
    elif any(part.is_release and part.name not in kept for part in parts):
        click.echo(_SHARED)


def _chosen(names: tuple[str, ...], days: float) -> list[Part]:
    parts = {part.name: part for part in cache_parts()}
    if unknown := [name for name in names if name not in parts]:
        hint = suggestion(unknown[0], parts) if parts else "it is empty"
        raise HarnessError(f"the cache holds no {unknown[0]!r}; {hint}")
    if names:
        return [parts[name] for name in dict.fromkeys(names)]
    cutoff = time.time() - days * _DAY_SECONDS
    return [part for part in parts.values() if part.is_unfinished or part.last_used() <= cutoff]
