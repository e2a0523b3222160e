"""Runs cases on the software GPU, where each launch is compiled for a real target and then checked."""

from __future__ import annotations

import dataclasses

import torch

from vllm_harness.gpu import installed
from vllm_harness.gpu.log import fault_cause, fault_message
from vllm_harness.inside.gpu_logs import site_of, unless_unsupported
from vllm_harness.inside.kernels.handler import AnyCase, KernelHandler, import_kernel_of
from vllm_harness.records.outcome import Outcome


class CompiledHandler(KernelHandler):
    def __init__(self, setup: dict[str, str]) -> None:
        super().__init__(setup | {"device": "cuda"})
        self._has_strayed = False
        import vllm.platforms  # noqa: F401

    def prepare(self, case: AnyCase) -> None:
        import_kernel_of(case)

    def run(self, case: AnyCase) -> Outcome:
        gpu = installed()
        assert gpu
        with gpu.mode("values", sanitize=True) as log:
            outcome = super().run(case)
        outcome = dataclasses.replace(outcome, facts={**outcome.facts, "launches": dict(log.launches)})
        torch.cuda.empty_cache()
        self._has_strayed = bool(log.faults)
        for fault in log.faults[:1]:
            site = site_of(fault, fault_cause(fault))
            outcome = dataclasses.replace(
                outcome, verdict="crashed", message=fault_message(fault), error=site
            )
        return unless_unsupported(log, outcome)

    def reusable(self, case: AnyCase, outcome: Outcome) -> bool:
        """A stray store may have spoilt anything."""
        return not self._has_strayed
