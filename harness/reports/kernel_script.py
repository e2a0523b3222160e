"""A kernel case as a script for a real GPU, which needs torch and vLLM and nothing of ours."""

from __future__ import annotations

from vllm_harness.errors import HarnessError
from vllm_harness.kernels.adapters.registry import ADAPTERS
from vllm_harness.reports.standalone import Ours, standalone
from vllm_harness.strategies.kernel.case import KernelCase

_DRIVERS = "inside.drivers.kernels"


def kernel_script(case: KernelCase) -> str:
    """Return a script that raises if the kernel is wrong. Of a relation's forms, it runs the case's own."""
    if case.spec is None:
        raise HarnessError(
            f"{case.kernel} is not one of vLLM's kernels; `vllm-harness replay` runs its cases"
        )
    module, adapter = ADAPTERS[case.kernel].split(":")
    kernel = Ours(f"kernels.adapters.{module}", adapter)
    heading = (
        f"{case.describe()}. To see an access out of bounds, run this under compute-sanitizer with "
        "PYTORCH_NO_CUDA_MEMORY_CACHING=1."
    )
    if case.relation == "program_order":
        heading = f"A run may pass by luck, since the result depends on the order of the programs. {heading}"
    if case.spec.writes_cache:
        return standalone(heading, Ours(_DRIVERS, "check_cache_write"), {"case": case, "kernel": kernel})
    allowed = 0.2 if case.fp8_query or case.fp8_output else 0.05 if case.dtype == "bfloat16" else 0.01
    data = {"case": case, "allowed": allowed, "kernel": kernel}
    return standalone(heading, Ours(_DRIVERS, "check_attention"), data)
