"""Turns the software GPU's log into the facts and verdicts of a case."""

from __future__ import annotations

import copy
from typing import Any

from vllm_harness.gpu import installed
from vllm_harness.gpu.log import KernelFault, Log
from vllm_harness.gpu.ranks.world import FORKED
from vllm_harness.records.facts.engine import DeviceLog
from vllm_harness.records.outcome import ErrorSite, Outcome


def facts_of_log(log: Log) -> DeviceLog:
    return DeviceLog(
        launches=dict(sorted(log.launches.items())),
        shared_memory=log.shared_memory,
        operators=sorted(log.operators),
        not_run=sorted(log.not_run),
        not_computed=sorted(log.unsupported),
        kernel_faults=log.faults,
    )


def unless_unsupported(log: Log, outcome: Outcome) -> Outcome:
    """Return the outcome, unless a value was never computed: even an error may come from that."""
    if log.unsupported:
        return Outcome("unsupported", outcome.stage, f"no reference for {', '.join(sorted(log.unsupported))}")
    return outcome


def site_of(fault: KernelFault, cause: str) -> ErrorSite:
    file, _, kernel = fault["where"].rpartition(":")
    return ErrorSite("OutOfBounds", file, kernel, fault["line"], template=cause)


def take_logs(core: Any, keeper: int) -> list[Log]:
    """Return the logs of an engine core's ranks, but for one. Each starts anew, so nothing counts twice."""
    logs = core.model_executor.collective_rpc(_taken, args=(keeper,))
    return list({id(log): log for log in logs if log}.values())


def _taken(_worker: Any, keeper: int) -> Log | None:
    if not (gpu := installed()) or FORKED.rank == keeper:
        return None
    taken = copy.copy(gpu.log)
    vars(gpu.log).update(vars(Log()))
    return taken
