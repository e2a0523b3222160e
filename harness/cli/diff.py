"""`vllm-harness diff`."""

from __future__ import annotations

from pathlib import Path

import click

from vllm_harness.cli.shared import (
    Shared,
    acknowledged_option,
    coverage_option,
    parse_duration,
    parse_suites,
    shared_options,
)
from vllm_harness.commands.gate.gate import Gate
from vllm_harness.errors import HarnessError
from vllm_harness.files.acknowledged import read_acknowledged
from vllm_harness.files.saved import read_saved
from vllm_harness.records.report import Report
from vllm_harness.records.suite_names import ALL_SUITES, CHANGE_SUITES, SEARCH_SUITES
from vllm_harness.reports.progress import Progress
from vllm_harness.reports.text import plural
from vllm_harness.runner.comparing.pair import Pair
from vllm_harness.runner.loop import Budget
from vllm_harness.source.edits import NEEDS_A_CHANGE, Edits, can_follow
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
@acknowledged_option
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
    if not (
        suites := [
            name for name in parse_suites(only, (*CHANGE_SUITES, *ALL_SUITES)) if name in SEARCH_SUITES
        ]
    ):
        raise HarnessError(f"diff runs no goldens, history or tests; `check --only {only} --since BASE` does")
    seconds, reasons = parse_duration(budget), read_acknowledged(acknowledged)
    known = shared.known_list()
    saved = [item.case for item in read_saved(cases)] if cases else []
    if cases:
        shared.require_trust(cases, (part for case in saved for part in case.loads_code()))
    with Progress() as progress:
        head, base = resolve_pair(new, old, shared.base, progress.say)
        deadline, edits = Budget(seconds), Edits(base, head)
        progress.say(f"Changed source: {plural(len(edits.python_files), 'file')}")
        narrowed = only is None and not saved and edits.is_only_validation
        left_out = [name for name in suites if narrowed and name != "config"]
        suites = [name for name in suites if name not in left_out]
        if require_coverage is not None and not can_follow(base, head):
            raise HarnessError(f"--require-coverage {NEEDS_A_CHANGE}")
        report = Report("diff", head.to_json(), extra={"base": base.to_json()})
        with Pair(edits, shared.suite_options().focused_on(edits.words), shared.jobs) as pair:
            gate = Gate(
                pair, report, known, progress, Budget() if saved else deadline, reasons, require_coverage
            )
            gate.compare(saved) if saved else gate.run(suites, seed)
    if left_out:
        report.remarks.append(
            f"not compared, as only validation differs: {', '.join(left_out)}; --only runs them"
        )
    return shared.finish(report)
