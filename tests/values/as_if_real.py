"""A worker that takes the software GPU for a real one, so that the code for hardware runs too."""

import os

from vllm_harness.gpu.device import DEVICE
from vllm_harness.inside.engine.handler import EngineHandler
from vllm_harness.records.outcome import Outcome


class AsIfReal(EngineHandler):
    def __init__(self, setup):
        super().__init__(setup | {"device": "cpu"})

    def run(self, case):
        from vllm_harness.gpu.operators import run_operators
        from vllm_harness.gpu.tracing import skip_tracing
        from vllm_harness.inside.engine.forward_passes import handle_forward_passes

        DEVICE.is_real = DEVICE.computes = True
        skip_tracing()
        run_operators()
        if not (script := case.files.get("script.py")):
            return super().run(case)
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        handle_forward_passes([], DEVICE.rehearsal)
        try:
            exec(script, {"__name__": "__main__"})
        except AssertionError as error:
            return Outcome("crashed", "run", str(error))
        return Outcome("accepted", "run")
