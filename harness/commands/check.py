"""The gate: goldens, then each suite's fixed cases."""

from __future__ import annotations

from collections.abc import Sequence

from vllm_harness.commands.hangs import Hangs
from vllm_harness.commands.since import excuse_inherited_goldens
from vllm_harness.files.known import NOTHING_KNOWN, KnownList
from vllm_harness.records.events import Listener, PhaseStarted, ignore
from vllm_harness.records.report import Report, interruptible
from vllm_harness.runner.goldens import run_goldens
from vllm_harness.runner.search import Search
from vllm_harness.runner.session import Session
from vllm_harness.suites.golden.format import Golden


def run_check(
    session: Session,
    suites: Sequence[str],
    goldens: Sequence[Golden] = (),
    known: KnownList = NOTHING_KNOWN,
    listener: Listener = ignore,
    base: Session | None = None,
) -> Report:
    """What `base` has too is known."""
    extra = {"base": base.target.to_json()} if base else {}
    with interruptible(Report("check", session.target.to_json(), extra=extra)) as report:
        for name in suites:
            if name == "golden":
                run_goldens(session, goldens, report, listener)
                if base:
                    excuse_inherited_goldens(report, session, base, goldens)
                continue
            search = Search(session, name, report, listener, known, base=base)
            search.replay_known()
            cases = search.suite.check_cases()
            listener(PhaseStarted(name, "running cases", len(cases)))
            hangs = Hangs()
            sightings = search.run(cases, hangs.are_too_many, hangs.note)
            hangs.report(report, name, len(cases) - search.result.cases)
            listener(PhaseStarted(name, "shrinking and confirming"))
            search.triage.process(sightings)
            search.finish(whole=search.result.cases == len(cases))
    return report
