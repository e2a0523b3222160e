"""A worker's handler that runs a case's standalone script, on the interpreter."""

import contextlib
import sys

from vllm_harness.inside.kernels.platform import simulate_gpu
from vllm_harness.records.outcome import Outcome
from vllm_harness.reports.kernel_script import kernel_script

simulate_gpu()  # before torch is imported

from vllm_harness.inside.kernels.handler import KernelHandler  # noqa: E402
from vllm_harness.kernels import interpreter  # noqa: E402


class ScriptHandler(KernelHandler):
    def run(self, case):
        sys.argv[1:] = ["cpu"]
        unlucky = case.relation == "program_order"  # a GPU may run the programs in any order
        try:
            with interpreter.reversed_programs() if unlucky else contextlib.nullcontext():
                exec(kernel_script(case), {"__name__": "__main__"})
        except Exception as error:
            return Outcome("accepted", "script", str(error), facts={"raised": type(error).__name__})
        return Outcome("accepted", "script", facts={"raised": None})
