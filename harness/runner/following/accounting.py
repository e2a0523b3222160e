"""Puts into a report which changed statements ran, and where its findings belong."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from vllm_harness.records.change import Change, changes_of
from vllm_harness.records.changed import ChangeCoverage, ChangedFile, LeftOut, Location, Placed
from vllm_harness.records.finding import Finding
from vllm_harness.records.report import Report
from vllm_harness.runner.following.record import key_of
from vllm_harness.runner.following.watching import WatchedSession, name_of, probe_of
from vllm_harness.strategies.case import Case


def add_coverage(
    report: Report,
    session: WatchedSession,
    left_out: Sequence[LeftOut],
    required: float | None,
    blamed: Mapping[str, tuple[str, int]],
) -> None:
    """`blamed` has the file and line of the hunk that causes a finding or a change, by its id."""
    edits, not_run = session.edits, session.not_run()
    missed = set(not_run)
    by_file = [
        (file, list(own)) for file, own in itertools.groupby(edits.statements, lambda item: item.place.file)
    ]
    launched = session.launched_places()
    coverage = ChangeCoverage(
        changed=[
            ChangedFile(file, [item.line for item in own], [item.line for item in own if item in missed])
            for file, own in by_file
        ],
        launched=[Location(item.place.file, item.line) for item in not_run if item.place in launched],
        not_tested=edits.untested,
        left_out=[item for item in left_out if item.cases],
        locations=list(_locations(report, session, blamed)),
        required_coverage=[] if required is None else [required],
    )
    report.extra |= coverage.to_json()
    report.failed |= coverage.unmet_percent is not None
    if edits.unbuilt is None:
        report.remarks.append(
            "C++ and CUDA sources are not built, and the base has none to compare them with"
        )
    if data := [name for name in edits.files if not name.endswith((".py", ".so"))]:
        named = {item.file for item in edits.untested}
        if data := [name for name in data if name not in named]:
            more = f" and {len(data) - 3} more" if len(data) > 3 else ""
            report.remarks.append(f"whether any case read these is not known: {', '.join(data[:3])}{more}")


def _locations(
    report: Report, session: WatchedSession, blamed: Mapping[str, tuple[str, int]]
) -> Iterator[Placed]:
    items: list[Finding | Change] = [*report.new_findings, *changes_of(report)]
    for item in items:
        suite = item.case.SUITE if item.suite == "golden" else item.suite
        if item.id in blamed:
            yield Placed(item.id, *blamed[item.id])
        elif location := _location(session, suite, item.case):
            yield Placed(item.id, location.file, location.line)


def _location(session: WatchedSession, suite: str, case: Case) -> Location | None:
    """A review shows only what lies on changed lines, so one that the case ran comes before its error's."""
    seen = session.seen.get(key_of(suite, case)) or session.seen.get(key_of("", case))
    if seen is None:
        return None
    error = Location(seen.error.file, seen.error.line) if seen.error and seen.error.line else None
    ran = [item for item in session.edits.statements if probe_of(item) in seen.lines]
    ran = ran or [
        item
        for item in session.edits.statements
        if item.place.is_kernel and name_of(item.place) in session.launched
    ]
    before = [item for item in ran if error and item.place.file == error.file and item.line <= error.line]
    chosen = before[-1:] or [item for item in ran if item.place.function][:1] or ran[:1]
    return Location(chosen[0].place.file, chosen[0].line) if chosen else error
