"""The `config` suite."""

from __future__ import annotations

import json
from typing import Any

from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.suites.base import Suite


class ConfigSuite(Suite):
    NAME = "config"

    def worker(self, case: Any) -> WorkerSpec:
        setup = {"gpu": case.gpu, "platform": case.platform, "plugins": json.dumps(case.plugins)}
        return WorkerSpec("vllm_harness.inside.engine.handler:EngineHandler", tuple(setup.items()))

    def oracles(self, case):
        return []

    def check_cases(self):
        return []

    def fuzz_cases(self, seed, round_number):
        return []
