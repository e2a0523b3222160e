"""An open-ended search of one suite, in rounds, until the budget is spent."""

from __future__ import annotations

import hashlib
import itertools
import re
import time
from collections.abc import Sequence
from pathlib import Path

from vllm_harness.files.known import KnownFinding
from vllm_harness.records.events import Listener, PhaseStarted, ignore
from vllm_harness.records.finding import Finding
from vllm_harness.records.report import Report
from vllm_harness.runner.search import Search
from vllm_harness.runner.session import Session


def round_seed(seed: int, round_number: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/{round_number}".encode()).digest()[:6])


def matches(pattern: re.Pattern[str], finding: Finding) -> bool:
    return bool(pattern.search(f"{finding.id} {finding.where} {finding.summary}"))


def run_fuzz(
    session: Session,
    suite: str,
    budget: float,
    seed: int,
    known: Sequence[KnownFinding] = (),
    listener: Listener = ignore,
    folder: Path | None = None,
    stop_at: re.Pattern[str] | None = None,
) -> Report:
    """No case starts after `budget` seconds, but what has been seen by then is still shrunk and reported."""
    deadline = time.monotonic() + budget
    report = Report("fuzz", session.target.to_json(), seed=seed)
    search = Search(session, suite, report, listener, folder)

    def sighted() -> bool:
        return stop_at is not None and any(matches(stop_at, finding) for finding in report.new_findings)

    def spent() -> bool:
        return time.monotonic() >= deadline

    search.replay_known(known)
    listener(PhaseStarted(suite, f"searching with seed {seed}"))
    for number in itertools.count():
        if spent() or sighted() or not (cases := search.suite.fuzz_cases(round_seed(seed, number), number)):
            break
        search.triage.process(search.run(cases, spent), sighted)
    search.finish()
    return report
