"""Which kind of worker a case needs."""

from __future__ import annotations

from dataclasses import dataclass

from vllm_harness.records.probes import Probes


@dataclass(frozen=True)
class WorkerSpec:
    """Cases with equal specs share workers. A new spec costs a fresh import of vLLM, so keep them few."""

    handler: str  # "module:Class", a subclass of vllm_harness.inside.handler.Handler
    setup: tuple[tuple[str, str], ...] = ()  # given to the handler, as a dict
    env: tuple[tuple[str, str], ...] = ()  # set before the interpreter starts
    real_gpu: bool = False  # otherwise the machine's GPUs are hidden
    probes: Probes | None = None  # to record which code each case runs
