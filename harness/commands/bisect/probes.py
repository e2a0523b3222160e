"""What `bisect` looks at on each target: a saved case or a golden, reduced to plain values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from vllm_harness.files.saved import Saved
from vllm_harness.records.change import Change
from vllm_harness.records.finding import Finding
from vllm_harness.runner.comparing.behaviour import Behaviour, portable
from vllm_harness.runner.comparing.differences import wording
from vllm_harness.runner.goldens import run_golden_check
from vllm_harness.runner.recognising import recognise
from vllm_harness.runner.session import Session
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.suites.golden.format import Golden

# Aspects of a behaviour, weightiest first. A bisection follows the first one in which its ends differ.
Reading = list[dict[str, str]]


class Unreadable(Exception):
    """The simulation cannot run this on this target."""


@dataclass(frozen=True)
class Probe:
    name: str
    read: Callable[[Session], Reading]


def golden_probe(golden: Golden) -> Probe:
    def read(session: Session) -> Reading:
        results = [run_golden_check(session, check) for check in golden.check]
        if any(result.status == "fails" for result in results):
            return [{"golden": "fails"}]
        for result in (result for result in results if result.status == "unsupported"):
            raise Unreadable(result.detail)
        return [
            {"golden": "holds" if any(result.status == "holds" for result in results) else "not applicable"}
        ]

    return Probe(golden.name, read)


def case_probe(saved: Saved) -> Probe:
    def read(session: Session) -> Reading:
        trial, violations = session.examine(saved.suite, saved.case, fresh=True)
        outcome, behaviour = trial.outcome, Behaviour(trial)
        if outcome.verdict == "unsupported":
            raise Unreadable(outcome.message)
        ending = {"verdict": f"{outcome.verdict} at {outcome.stage}"}
        faults = {"faults": ", ".join(sorted({violation.kind for violation in violations})) or "none"}
        values = {
            name: portable(repr(value))
            for table in behaviour.tables().values()
            for name, value in table.items()
        }
        if isinstance(saved, Finding):
            present = recognise(saved.id, saved.case, violations, session.target)
            return [{"finding": "reproduces" if present else "does not reproduce"}, faults, ending]
        if isinstance(saved, Change) and (names := saved.base.values | saved.head.values):
            return [{name: values.get(name, "absent") for name in names}, ending]
        details = values if isinstance(saved.case, EngineCase) else faults
        return [ending, details, {"message": wording(outcome)}]

    return Probe(saved.id, read)
