"""`vllm-harness bisect`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from vllm_harness.cli.shared import Shared, shared_options
from vllm_harness.commands.bisect.probes import Probe, case_probe, golden_probe
from vllm_harness.commands.bisect.search import Bisection, Boundary
from vllm_harness.commands.replay import golden_of
from vllm_harness.files.saved import read_saved
from vllm_harness.records.finding import Finding
from vllm_harness.records.report import Report
from vllm_harness.reports.progress import Progress
from vllm_harness.reports.terminal import Line
from vllm_harness.reports.text import clipped
from vllm_harness.runner.session import Session
from vllm_harness.suites.golden.format import read_golden, read_goldens
from vllm_harness.targets.history import Step, steps_between
from vllm_harness.targets.resolve import resolve_target


@click.command("bisect")
@click.argument("file", type=click.Path(path_type=Path))
@click.argument("good")
@click.argument("bad")
@click.option("--id", "ids", multiple=True, help="Only this finding or change of the file.")
@shared_options("base", "jobs", "device", "plugin", "oracles", "trust")
def command(shared: Shared, file: Path, good: str, bad: str, ids: tuple[str, ...]) -> int:
    """The first release or commit at which a saved case changes.

    FILE is a golden, or the JSON of a finding, a diff or a try. GOOD and BAD are two release numbers, or two
    commits as PATH@GITREF, in either order.
    """
    probes = _probes(shared, file, ids)
    with Progress() as progress:
        steps = steps_between(good, bad, progress.say)

        def open_session(step: Step) -> Session:
            progress.say(f"Testing {step.label}")
            return Session(
                resolve_target(step.spec, shared.base, progress.say), shared.suite_options(), shared.jobs
            )

        bisection = Bisection(steps, probes, open_session)
        boundaries = {probe.name: bisection.boundary(probe) for probe in probes}
    found = [boundary for boundary in boundaries.values() if boundary]
    span = f"{steps[0].label} and {steps[-1].label}"
    report = Report("bisect", {"name": steps[-1].spec, "description": f"between {span}"})
    report.problems = [f"{name} behaves the same on {span}" for name, item in boundaries.items() if not item]
    skipped = [f"Skipped {step.label}: {clipped(cause, 300)}" for step, cause in bisection.skipped.items()]
    report.remarks = [*map(_answer, found), *skipped]
    report.extra = {
        "boundaries": [dataclasses.asdict(boundary) for boundary in found],
        "skipped": [dataclasses.asdict(step) | {"cause": cause} for step, cause in bisection.skipped.items()],
    }
    return shared.finish(report, _lines(found, [*skipped, *report.problems]))


def _probes(shared: Shared, file: Path, ids: Sequence[str]) -> list[Probe]:
    if file.suffix.lower() == ".toml":
        golden = read_golden(file)
        shared.require_trust(file, golden.loads_code())
        return [golden_probe(golden)]
    saved = read_saved(file, ids)
    shared.require_trust(
        file, (part for item in saved if item.suite != "golden" for part in item.case.loads_code())
    )
    return [
        golden_probe(golden_of(item, read_goldens()))
        if isinstance(item, Finding) and item.suite == "golden"
        else case_probe(item)
        for item in saved
    ]


def _answer(boundary: Boundary) -> str:
    skipped = "".join(f", or at the skipped {step.label}" for step in boundary.untested)
    return f"{boundary.name} first changes at {boundary.first_changed.label}{skipped}"


def _lines(boundaries: Sequence[Boundary], warnings: Sequence[str]) -> Iterator[Line]:
    yield from ((warning, "yellow") for warning in warnings)
    for boundary in boundaries:
        yield _answer(boundary), "bold"
        for name, value in boundary.before.items():
            yield f"  {name}: {clipped(boundary.after[name], 200)}; before it, {clipped(value, 200)}", ""
