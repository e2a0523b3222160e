"""The gate: goldens, then each suite's fixed cases."""

from __future__ import annotations

from collections.abc import Sequence

from vllm_harness.commands.hangs import Hangs
from vllm_harness.files.known import NOTHING_KNOWN, KnownList
from vllm_harness.records.events import Listener, PhaseStarted, ignore
from vllm_harness.records.report import Report, interruptible
from vllm_harness.runner.campaign.shard import WHOLE, Shard
from vllm_harness.runner.dividing import Division
from vllm_harness.runner.goldens import run_goldens
from vllm_harness.runner.search import Search
from vllm_harness.runner.session import Session
from vllm_harness.strategies.plain import Table
from vllm_harness.suites.golden.format import Golden


def run_check(
    session: Session,
    suites: Sequence[str],
    goldens: Sequence[Golden] = (),
    known: KnownList = NOTHING_KNOWN,
    listener: Listener = ignore,
    base: Session | None = None,
    shard: Shard = WHOLE,
    into: Report | None = None,
) -> Report:
    """What `base` has too is known. `into` is a report to carry on with."""
    extra: Table = {"base": base.target.to_json()} if base else {}
    division = Division(session, suites, shard)
    with interruptible(into or Report("check", session.target.to_json(), extra=extra)) as report:
        if shard.count > 1:
            extra["shards"] = [str(shard)]
        for name in filter(division.touches, suites):
            if name == "golden":
                run_goldens(session, goldens, report, listener, base=base)
            else:
                _run_suite(Search(session, name, report, listener, known, base=base), division, listener)
        if not report.suites:
            report.remarks.append(f"nothing was tested, since no case falls to shard {shard}")
    return report


def _run_suite(search: Search, division: Division, listener: Listener) -> None:
    name = search.suite.NAME
    search.replay_known(lambda entry: division.holds(name, entry.case))
    every = search.suite.check_cases()
    cases = [case for case in every if division.holds(name, case)]
    if every and not cases:
        del search.report.suites[name]
        return
    listener(PhaseStarted(name, "running cases", len(cases)))
    hangs = Hangs()
    sightings = search.run(cases, hangs.are_too_many, hangs.note)
    hangs.report(search.report, name, len(cases) - search.result.cases)
    listener(PhaseStarted(name, "shrinking and confirming"))
    search.triage.process(search.triage.still_open(sightings))
    search.finish(whole=search.result.cases == len(every))
