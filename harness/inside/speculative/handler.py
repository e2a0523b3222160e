"""The worker of the speculative suite."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

from vllm_harness.inside.errors import enter_stage
from vllm_harness.inside.handler import Handler, Unsupported
from vllm_harness.inside.logs import captured_warnings
from vllm_harness.inside.plugins import load_plugin
from vllm_harness.inside.speculative import platform, sampler, survey
from vllm_harness.inside.speculative.engine import Engine, argument_parser
from vllm_harness.inside.speculative.failures import failure
from vllm_harness.inside.speculative.scenario import Scenario
from vllm_harness.inside.speculative.snapshot import run_on_copy
from vllm_harness.kernels import interpreter
from vllm_harness.records.outcome import Outcome
from vllm_harness.strategies.plain import to_plain
from vllm_harness.strategies.speculative.case import MethodSurvey, RunCase
from vllm_harness.strategies.speculative.sampler_cases import DistributionCase, VerifyCase

_SECONDS_ON_A_COPY = 60
# Warnings about how the harness starts vLLM, which a user would not get.
_OUR_DOING = re.compile(
    "LD_PRELOAD|global random seed|Enforce eager|Inductor compilation|tokenizer is not|ID_RANDOMIZATION"
)
# What vLLM would otherwise import anew for each engine. A target that lacks one is merely slower.
_ENGINE_MODULES = (
    "transformers.models.qwen2.modeling_qwen2",
    "transformers.models.qwen3.modeling_qwen3",
    "vllm.compilation.backends",
    "vllm.distributed.elastic_ep.elastic_execute",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.models.llama_eagle",
    "vllm.model_executor.models.llama_eagle3",
    "vllm.model_executor.models.qwen3_dspark",
    "vllm.renderers.hf",
    "vllm.v1.engine.llm_engine",
    "vllm.v1.worker.gpu_worker",
)


class SpeculativeHandler(Handler):
    """A child serves either sampler cases or the run cases of one engine."""

    def __init__(self, setup: dict[str, str]) -> None:
        super().__init__(setup)
        self._device = setup["device"]
        self._forked_for: str | None = None
        self._engine: Engine | None = None
        self._started = Outcome("accepted", "build")
        self._spent = False
        if self._device == "cpu":
            interpreter.install()
            if survey.has_config_classes():
                platform.simulate_device()
        importlib.import_module("vllm.v1.worker.gpu.spec_decode.speculator")

    def prepare(self, case: Any) -> None:
        self._forked_for = _purpose(case)
        if isinstance(case, RunCase) and survey.has_config_classes():
            _prepare_for_engines()

    def needs_fresh_child(self, case: Any) -> bool:
        return _purpose(case) != self._forked_for

    def reusable(self, case: Any, outcome: Outcome) -> bool:
        return not self._spent

    def run(self, case: MethodSurvey | RunCase | VerifyCase | DistributionCase) -> Outcome:
        enter_stage("run")
        if isinstance(case, VerifyCase):
            return _attempt("run", lambda: sampler.verify_batch(case, self._device))
        if isinstance(case, DistributionCase):
            return _attempt("run", lambda: sampler.sample_sequences(case, self._device))
        self._spent = True
        plugins = [load_plugin(name) for name in case.plugins]
        if isinstance(case, MethodSurvey):
            return _attempt("config", lambda: to_plain(survey.survey()))
        if not survey.has_config_classes():
            raise Unsupported("the run stage needs vLLM 0.34.0 or later")
        if self._engine is None:
            enter_stage("build")
            self._started = _attempt("build", lambda: self._start(case), plugins)
            if self._engine is None:
                return self._started
            enter_stage("run")
        outcome = self._serve(self._engine, case, plugins)
        warnings = (*self._started.warnings, *outcome.warnings)
        return dataclasses.replace(outcome, warnings=warnings, chosen=self._engine.chosen())

    def _start(self, case: RunCase) -> dict[str, Any]:
        self._engine = Engine(case)
        return {}

    def _serve(self, engine: Engine, case: RunCase, plugins: Sequence[ModuleType]) -> Outcome:
        def serve() -> Outcome:
            return _attempt("run", lambda: Scenario(engine, case).run(), plugins)

        # CUDA does not survive a fork, so on a GPU each case has an engine of its own.
        outcome = run_on_copy(serve, _SECONDS_ON_A_COPY) if self._device == "cpu" else None
        self._spent = outcome is None
        return outcome or serve()


def _purpose(case: Any) -> str:
    return case.engine_key() if isinstance(case, RunCase) else case.SUITE


@functools.cache
def _prepare_for_engines() -> None:
    for name in _ENGINE_MODULES:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    platform.inspect_models_in_process()
    argument_parser()


def _attempt(
    stage: str, job: Callable[[], Mapping[str, object]], plugins: Sequence[ModuleType] = ()
) -> Outcome:
    with captured_warnings() as warned:
        try:
            outcome = Outcome("accepted", stage, facts=dict(job()))
        except Exception as error:
            outcome = failure(error, stage, plugins)
    return dataclasses.replace(
        outcome, warnings=tuple(line for line in warned if not _OUR_DOING.search(line))
    )
