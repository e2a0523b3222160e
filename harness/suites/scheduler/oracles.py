"""Oracles for traces. The worker keeps the shadow; these name the promise that it saw broken."""

from __future__ import annotations

from collections.abc import Iterator

from vllm_harness.records.facts import facts_of
from vllm_harness.records.facts.scheduler import Promise, TraceFacts
from vllm_harness.records.finding import Kind, Severity, Violation
from vllm_harness.records.trial import Trial
from vllm_harness.strategies.scheduler.case import Trace

# A breach shows some steps after its cause, so these are only where to start looking.
_SCHEDULE = "vllm/v1/core/sched/scheduler.py:Scheduler.schedule"
_UPDATE = "vllm/v1/core/sched/scheduler.py:Scheduler.update_from_output"
_ALLOCATE = "vllm/v1/core/kv_cache_manager.py:KVCacheManager.allocate_slots"
_FREE = "vllm/v1/core/block_pool.py:BlockPool.free_blocks"


def runs(trial: Trial[Trace]) -> Iterator[Violation]:
    """How a command is refused is for the config suite to judge."""
    if trial.outcome.verdict == "crashed" and (site := trial.outcome.error):
        yield Violation.at("crash", site, trial.outcome.message)


def reads_its_own_slots(trial: Trial[Trace]) -> Iterator[Violation]:
    return _breach(trial, "reads", "mismatch", _ALLOCATE, "wrong-output")


def spares_needed_slots(trial: Trial[Trace]) -> Iterator[Violation]:
    return _breach(trial, "writes", "out-of-bounds", _ALLOCATE, "wrong-output")


def agrees_with_worker(trial: Trial[Trace]) -> Iterator[Violation]:
    return _breach(trial, "protocol", "inconsistent", _SCHEDULE, "wrong-output")


def keeps_limits(trial: Trial[Trace]) -> Iterator[Violation]:
    return _breach(trial, "limits", "out-of-bounds", _SCHEDULE, "outage")


def answers_rightly(trial: Trial[Trace]) -> Iterator[Violation]:
    return _breach(trial, "answers", "mismatch", _UPDATE, "wrong-output")


def requests_end(trial: Trial[Trace]) -> Iterator[Violation]:
    return _breach(trial, "ends", "fail-open", _SCHEDULE, "outage")


def blocks_are_freed(trial: Trial[Trace]) -> Iterator[Violation]:
    return _breach(trial, "frees", "inconsistent", _FREE, "outage")


ORACLES = (
    runs,
    reads_its_own_slots,
    spares_needed_slots,
    agrees_with_worker,
    keeps_limits,
    answers_rightly,
    requests_end,
    blocks_are_freed,
)


def _breach(
    trial: Trial[Trace], promise: Promise, kind: Kind, where: str, severity: Severity
) -> Iterator[Violation]:
    breach = facts_of(TraceFacts, trial.outcome)["breach"] if trial.outcome.verdict == "accepted" else None
    if breach and breach["promise"] == promise:
        yield Violation(
            kind,
            where,
            breach["cause"],
            breach["message"],
            by_features=True,
            expression=breach["condition"],
            severity=severity,
        )
