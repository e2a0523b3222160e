"""What each kind of case must have observed before it counts as a pass."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from vllm_harness.records.outcome import Outcome
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.engine.case import STAGES, EngineCase

Facts = dict[str, Any]
Evidence = dict[str, Callable[[Facts], object]]  # by what it is; the function says whether it is there

NO_EVIDENCE = "there is no evidence of"

_FAULT_LOG: Evidence = {"a log of the kernels' faults": lambda facts: facts["kernel_faults"] is not None}
_SERVED: Evidence = {
    "a finished request": lambda facts: facts["finished_requests"],
    "an end to each kind of request that was sent": lambda facts: (
        facts["sent_requests"] and facts["sent_requests"].keys() <= facts["finished_requests"].keys()
    ),
    **_FAULT_LOG,
}
# An engine case needs that of each stage up to its last.
_OF_STAGE: dict[str, Evidence] = {
    "config": {"a resolved config": lambda facts: facts["settings"]},
    "build": {"a built engine": lambda facts: facts["attention"] is not None},
    "compile": _SERVED,
    "serve": {},
    "run": {"a comparison with transformers": lambda facts: facts["gaps"]["reference"]["rows"]},
}
_COMPARED: Evidence = {"a comparison with the reference": lambda facts: facts["faults"] is not None}
_OF_TYPE: dict[str, Evidence] = {
    "kernel": _COMPARED,
    "operator": _COMPARED,
    "trace": {
        "a step of the scheduler for its requests": lambda facts: (
            facts["counts"]["steps"] or facts["counts"].get("requests") == facts["counts"].get("aborts")
        ),
    },
    "run": {
        "a token that was compared with transformers": lambda facts: any(
            request["best"] for request in facts["requests"]
        ),
        **_FAULT_LOG,
    },
    "verify": {"a verified draft": lambda facts: facts["rows"], **_FAULT_LOG},
    "distribution": {"a sampled token": lambda facts: any(map(any, facts["transitions"])), **_FAULT_LOG},
    # These only ask the target what it has.
    **dict.fromkeys(("survey", "registry-survey", "method-survey"), {}),  # noqa: RUF024
}


def evidence_for(case: Case) -> Evidence:
    if not isinstance(case, EngineCase):
        return _OF_TYPE[case.TYPE]
    stages = STAGES[: STAGES.index(case.upto) + 1]
    return {what: is_there for stage in stages for what, is_there in _OF_STAGE[stage].items()}


def backed_by_evidence(case: Case, outcome: Outcome) -> Outcome:
    """Return the outcome, or `unsupported` in place of an `accepted` that lacks some of its evidence."""
    if outcome.verdict != "accepted" or (missing := next(_missing(case, outcome.facts), None)) is None:
        return outcome
    reason = outcome.facts.get("no_reference")
    cause = f"{NO_EVIDENCE} {missing}" + (f": {reason}" if reason else "")
    return dataclasses.replace(outcome, verdict="unsupported", message=cause)


def _missing(case: Case, facts: Facts) -> Iterator[str]:
    for what, is_there in evidence_for(case).items():
        try:
            if not is_there(facts):
                yield what
        except KeyError:
            yield what
