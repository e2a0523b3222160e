"""Runs engine cases on a simulated GPU."""

from __future__ import annotations

import dataclasses
import os
import re
import shutil

from vllm_harness.errors import HarnessError
from vllm_harness.gpu import installed
from vllm_harness.inside.engine.asserts import drop_asserts
from vllm_harness.inside.engine.isolation import Baseline
from vllm_harness.inside.engine.model_folders import MODELS_FOLDER
from vllm_harness.inside.engine.preloading import Preloader
from vllm_harness.inside.handler import Handler
from vllm_harness.inside.logs import captured_warnings
from vllm_harness.inside.parsed_configs import remember_parsed_configs
from vllm_harness.inside.vllm_on_gpu import install_in_worker
from vllm_harness.records.outcome import Outcome
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.engine.case import DEFAULT_GPUS, STAGES, EngineCase
from vllm_harness.strategies.gpus import GPUS
from vllm_harness.strategies.models.case import RegistrySurvey

_OF_THE_SIMULATION = re.compile("autotune cache entries")  # nothing is timed here, so nothing is tuned


def _require_real_gpu() -> None:
    import torch

    if not torch.cuda.device_count():  # which asks NVML, and so leaves CUDA to be started after the fork
        raise HarnessError("--device cuda needs a GPU, and the target's torch finds none")


class EngineHandler(Handler):
    def __init__(self, setup: dict[str, str]) -> None:
        super().__init__(setup)
        gpu = GPUS[setup["gpu"]].with_memory(int(setup.get("memory", 0)))
        _require_real_gpu() if setup.get("device") == "cuda" else install_in_worker(gpu, count=DEFAULT_GPUS)
        # Only now, since these import torch.
        from vllm_harness.inside.engine.config_stage import ServeCommand
        from vllm_harness.inside.engine.simulation import import_vllm_on
        from vllm_harness.inside.engine.stages import Stages

        self._read_early = import_vllm_on(setup)
        self._serve, self._stages = ServeCommand(), Stages
        remember_parsed_configs(MODELS_FOLDER)
        self._preloader = Preloader()
        self._baseline = Baseline()

    def prepare(self, case: Case) -> None:
        # An import may start CUDA, and a real one does not survive the fork.
        if isinstance(case, EngineCase) and installed():
            self._preloader.load_for(case)
            self._baseline.find_caches()

    def parts(self, case: Case) -> set[str]:
        if not isinstance(case, EngineCase):
            return {"config", "architectures" if isinstance(case, RegistrySurvey) else "options"}
        stages = {"serve" if stage == "compile" else stage for stage in STAGES[: STAGES.index(case.upto) + 1]}
        command = " ".join([*case.options, *case.arguments, case.yaml])
        wanted = {
            "platforms": case.platform != "cuda",
            "lora": "lora" in command and "serve" in stages,
            "ranks": re.search(r"parallel|(^| )-?(tp|pp|dp|dcp|pcp)\b", command) and "build" in stages,
            "replicas": re.search(r"data.parallel|(^| )-?dp\b", command) and "serve" in stages,
            "eplb": "move-experts" in case.exercises and "run" in stages,
        }
        return stages | {part for part, is_needed in wanted.items() if is_needed}

    def needs_fresh_child(self, case: Case) -> bool:
        return isinstance(case, EngineCase) and case.upto != "config"

    def reusable(self, case: Case, outcome: Outcome) -> bool:
        return outcome.stage == "config" and not getattr(case, "optimized", ())

    def run(self, case: Case) -> Outcome:
        if isinstance(case, RegistrySurvey):
            from vllm_harness.inside.models.survey import survey_registry

            return Outcome("accepted", "config", facts=survey_registry(case.names))
        if not isinstance(case, EngineCase):
            from vllm_harness.inside.engine.survey import survey

            return Outcome("accepted", "config", facts=survey(self._serve.parser))
        self._baseline.restore()
        missed = {name: case.env[name] for name in self._read_early & set(case.env) if name not in os.environ}
        os.environ.update(case.env)
        drop_asserts(case.optimized)
        if case.upto != "config":  # what an earlier case left there holds no code, and vLLM would warn of it
            shutil.rmtree("torch_compile_cache", ignore_errors=True)
        stages = self._stages(case, self._serve)
        informed: list[str] = []
        with captured_warnings(informed) as warnings:
            outcome = stages.attempt()
        self._preloader.note_imports()
        lines = [line[:400] for line in informed if "with config:" not in line]
        own = tuple(text for text in warnings if not (installed() and _OF_THE_SIMULATION.search(text)))
        facts = stages.facts | {"informed": lines, "restart_with_env": missed}
        return dataclasses.replace(outcome, warnings=own, chosen=stages.choices(), facts=facts)
