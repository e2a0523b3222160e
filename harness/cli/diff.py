"""`vllm-harness diff`."""

from __future__ import annotations

from pathlib import Path

import click

from vllm_harness.cli.shared import Shared, coverage_option, parse_duration, parse_suites, shared_options
from vllm_harness.commands.diff.pair import Pair
from vllm_harness.commands.diff.reporting import add_changes
from vllm_harness.commands.diff.running import Diff
from vllm_harness.commands.diff.source import changed_source
from vllm_harness.commands.follow.accounting import add_coverage
from vllm_harness.commands.follow.edits import NEEDS_A_CHANGE, Edits, can_follow
from vllm_harness.errors import HarnessError
from vllm_harness.files.acknowledged import read_acknowledged
from vllm_harness.files.saved import read_saved
from vllm_harness.records.report import interruptible
from vllm_harness.records.suite_names import ALL_SUITES, SEARCH_SUITES
from vllm_harness.reports.progress import Progress
from vllm_harness.reports.text import plural
from vllm_harness.targets.resolve import resolve_pair

_FILE = click.Path(path_type=Path)


@click.command("diff")
@click.argument("old", metavar="BASE")
@click.argument("new", metavar="HEAD")
@click.option("--only", metavar="SUITE,...", help=f"Some of: {', '.join(SEARCH_SUITES)}.")
@click.option("--budget", default="3m", show_default=True, help="How long to compare.")
@click.option(
    "--seed", type=int, default=0, show_default=True, help="Of the search that follows the fixed cases."
)
@click.option("--acknowledged", multiple=True, type=_FILE, help="A file of the changes that were meant.")
@click.option("--cases", type=_FILE, help="Compare only the cases in this JSON file.")
@coverage_option
@shared_options("base", "jobs", "device", "plugin", "model", "known", "trust")
def command(
    shared: Shared,
    old: str,
    new: str,
    only: str | None,
    budget: str,
    seed: int,
    acknowledged: tuple[Path, ...],
    cases: Path | None,
    require_coverage: float | None,
) -> int:
    """What HEAD does differently from BASE. Both are targets, such as 0.36.0, a checkout or PATH@GITREF."""
    # One `only` in pyproject.toml serves `check` too, so it may name the goldens.
    if not (suites := [name for name in parse_suites(only, ALL_SUITES) if name in SEARCH_SUITES]):
        raise HarnessError("diff runs no goldens; `check --only golden --since BASE` compares those")
    seconds, reasons = parse_duration(budget), read_acknowledged(acknowledged)
    expected = shared.known_list().unsupported
    saved = [item.case for item in read_saved(cases)] if cases else []
    if cases:
        shared.require_trust(cases, (part for case in saved for part in case.loads_code()))
    with Progress() as progress:
        head, base = resolve_pair(new, old, shared.base, progress.say)
        source = changed_source(base, head)
        progress.say(f"Changed source: {plural(len(source.files), 'file')}")
        narrowed = only is None and not saved and source.is_only_validation
        left_out = [name for name in suites if narrowed and name != "config"]
        suites = [name for name in suites if name not in left_out]
        edits = Edits(base, head) if can_follow(base, head) else None
        if require_coverage is not None and not edits:
            raise HarnessError(f"--require-coverage {NEEDS_A_CHANGE}")
        options = shared.suite_options(focus=tuple(sorted(source.words)))
        with Pair(base, head, options, shared.jobs, edits) as pair:
            diff = Diff(pair, seconds, progress, expected)
            with interruptible(diff.report):
                changes = diff.compare(saved) if saved else diff.search(suites, source, seed)
            add_changes(diff.report, pair, changes, reasons)
            if pair.watched:
                add_coverage(diff.report, pair.watched, diff.left_out, require_coverage)
    if left_out:
        diff.report.remarks.append(
            f"not compared, as only validation differs: {', '.join(left_out)}; --only runs them"
        )
    return shared.finish(diff.report)
