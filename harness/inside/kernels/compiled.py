"""Runs cases on the software GPU, where each launch is compiled for a real target and then checked."""

from __future__ import annotations

import dataclasses

import torch

from vllm_harness.inside.gpu.device import DEVICE
from vllm_harness.inside.gpu.operators import run_operators
from vllm_harness.inside.kernels.handler import STAGE, AnyCase, KernelHandler, import_kernel_of
from vllm_harness.records.facts.engine import FAULT_NAMES
from vllm_harness.records.outcome import ErrorSite, Outcome


class CompiledHandler(KernelHandler):
    def __init__(self, setup: dict[str, str]) -> None:
        super().__init__(setup | {"device": "cuda"})
        import vllm.platforms  # noqa: F401

    def prepare(self, case: AnyCase) -> None:
        import_kernel_of(case)

    def run(self, case: AnyCase) -> Outcome:
        if not DEVICE.computes:
            DEVICE.computes = DEVICE.poisons = True
            run_operators()
        DEVICE.faults, DEVICE.not_computed = [], set()
        DEVICE.launches.clear()
        outcome = super().run(case)
        outcome = dataclasses.replace(outcome, facts={**outcome.facts, "launches": dict(DEVICE.launches)})
        torch.cuda.empty_cache()
        if DEVICE.not_computed:
            return Outcome("unsupported", STAGE, f"no reference for {', '.join(sorted(DEVICE.not_computed))}")
        for fault in DEVICE.faults[:1]:
            what = f"{FAULT_NAMES[fault['kind']]} in a {fault['access']} through {fault['argument']}"
            file, _, function = fault["where"].rpartition(":")
            site = ErrorSite("OutOfBounds", file, function, fault["line"], template=what)
            message = f"{what}, {fault['detail']} (line {fault['line']})"
            return dataclasses.replace(outcome, verdict="crashed", message=message, error=site)
        return outcome

    def reusable(self, case: AnyCase, outcome: Outcome) -> bool:
        """A stray store may have spoilt anything."""
        return not DEVICE.faults
