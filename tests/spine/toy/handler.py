"""Installed as `toy_handler` in the toy target."""

import os
from pathlib import Path

from vllm import engine

from vllm_harness.gpu.errors import Unsupported
from vllm_harness.inside import child
from vllm_harness.inside.errors import enter_stage, outcome_of
from vllm_harness.inside.handler import Handler
from vllm_harness.records.outcome import Outcome

EVIDENCE = {
    "settings": {"toy": True},
    "attention": [],
    "requests": [{"best": [0]}],
    "kernel_faults": [],
    "sent_requests": {"plain": 1},
    "finished_requests": {"plain": 1},
}


class ToyHandler(Handler):
    def __init__(self, setup):
        super().__init__(setup)
        child.MEMORY_LIMIT = 128 << 20

    def reusable(self, case, outcome):
        return not case.options.get("dirty")

    def run(self, case):
        options = case.options
        if self.setup["log"]:
            with Path(self.setup["log"]).open("a") as log:
                log.write(f"{os.getpid()} {case.key()}\n")
        enter_stage("config")
        if options.get("exotic"):
            raise Unsupported("the toy has no such part")
        try:
            engine.start(options)
        except Exception as error:
            return outcome_of(error, "config")
        facts = {
            **({} if options.get("blind") else EVIDENCE),
            "pid": os.getpid(),
            "cases_seen": engine.cases_seen,
            "environment": dict(os.environ) if options.get("tell") else {},
            "wrong": bool((options.get("wide") and options.get("deep")) or options.get("odd")),
        }
        if options.get("computes"):
            value = engine.compute(options.get("size", 1))
            facts["outputs"] = [
                {"name": "it", "digest": str(value), "sample": [value], "step": 1e-3, "is_layer": False}
            ]
        return Outcome("accepted", "config", facts=facts)
