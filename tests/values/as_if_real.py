"""A worker that takes the software GPU for a real one, so that the code for hardware runs too."""

import os

from vllm_harness.gpu import machine
from vllm_harness.inside.engine.handler import EngineHandler
from vllm_harness.inside.gpu_logs import unless_unsupported
from vllm_harness.records.outcome import Outcome


class AsIfReal(EngineHandler):
    def __init__(self, setup):
        super().__init__(setup | {"device": "cpu"})
        self.gpu = machine._installed.pop()

    def run(self, case):
        from vllm_harness.gpu.tracing import skip_tracing
        from vllm_harness.inside.engine.forward_passes import run_passes_within

        skip_tracing()
        run_passes_within(self.gpu.rehearsal)
        with self.gpu.mode("values") as log:
            return unless_unsupported(log, self._run(case))

    def _run(self, case):
        if not (script := case.files.get("script.py")):
            return super().run(case)
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        try:
            exec(script, {"__name__": "__main__"})
        except AssertionError as error:
            return Outcome("crashed", "run", str(error))
        return Outcome("accepted", "run")
