"""A worker's handler whose children each take on a mutant, which saves importing vLLM for every one."""

import contextlib
import importlib
import json
import pkgutil
from pathlib import Path

from vllm_harness.inside.engine.asserts import swap_code
from vllm_harness.inside.scheduler.handler import SchedulerHandler
from vllm_harness.strategies.scheduler.case import Trace


class MutatedScheduler(SchedulerHandler):
    def __init__(self, setup):
        super().__init__(setup)
        from vllm.v1 import core

        from vllm_harness.inside.scheduler.coverage import Coverage
        from vllm_harness.inside.scheduler.engines import engine_key

        self.folder, self.mutated = Path(setup["folder"]), False
        names = (
            module.name
            for module in pkgutil.walk_packages(core.__path__, "vllm.v1.core.")
            if not module.ispkg
        )
        self.coverage = Coverage(tuple(name.removeprefix("vllm.v1.core.") for name in names))
        for data in json.loads((self.folder / "engines.json").read_text()):
            with contextlib.suppress(Exception):  # no config depends on the mutated files
                self.engines.config(engine_key(Trace.from_json(data)))

    def run(self, case):
        if not self.mutated and (file := self.folder / "mutant.json").exists():
            path, source = json.loads(file.read_text())
            module = importlib.import_module(path.removesuffix(".py").replace("/", "."))
            swap_code(module, compile(source, module.__file__, "exec"))
            self.mutated = True
        return super().run(case)
