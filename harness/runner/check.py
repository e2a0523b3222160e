"""The gate: goldens, then each suite's fixed cases."""

from __future__ import annotations

from collections.abc import Sequence

from vllm_harness.files.known import KnownFinding
from vllm_harness.goldens.golden import Golden
from vllm_harness.goldens.running import run_goldens
from vllm_harness.records.events import Listener, PhaseStarted, ignore
from vllm_harness.records.report import Report
from vllm_harness.runner.search import Search
from vllm_harness.runner.session import Session


def run_check(
    session: Session,
    suites: Sequence[str],
    goldens: Sequence[Golden] = (),
    known: Sequence[KnownFinding] = (),
    listener: Listener = ignore,
) -> Report:
    report = Report("check", session.target.to_json())
    for name in suites:
        if name == "golden":
            run_goldens(session, goldens, report, listener)
            continue
        search = Search(session, name, report, listener)
        search.replay_known(known)
        cases = search.suite.check_cases()
        listener(PhaseStarted(name, "running cases", len(cases)))
        sightings = search.run(cases)
        listener(PhaseStarted(name, "shrinking and confirming"))
        search.triage.process(sightings)
        search.finish()
    return report
