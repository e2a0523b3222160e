"""A worker's handler that times one of vLLM's kernels, on our interpreter or on Triton's own."""

import time

from vllm_harness.inside.handler import Handler
from vllm_harness.inside.kernels.platform import simulate_gpu
from vllm_harness.records.outcome import Outcome

simulate_gpu()  # before torch is imported

from vllm_harness.kernels import interpreter  # noqa: E402
from vllm_harness.kernels.adapters.registry import load_adapter  # noqa: E402
from vllm_harness.kernels.examination import examine  # noqa: E402


class TimedInterpreter(Handler):
    def __init__(self, setup):
        super().__init__(setup)
        if setup["interpreter"] == "ours":
            interpreter.install(bounds_checks=True)

    def reusable(self, case, outcome):
        return True

    def run(self, case):
        facts = {}

        def timed(batch):
            began = time.process_time()
            lse = load_adapter(case.kernel)(batch)
            facts["seconds"] = time.process_time() - began
            return lse

        facts["faults"] = examine(timed, case)["faults"]
        return Outcome("accepted", "kernel", facts=facts)
