"""The worker of the speculative suite."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from vllm_harness.inside.engine.handler import EngineHandler
from vllm_harness.inside.errors import enter_stage, outcome_of
from vllm_harness.inside.gpu.device import DEVICE
from vllm_harness.inside.handler import Unsupported
from vllm_harness.inside.logs import captured_warnings
from vllm_harness.inside.plugins import load_plugin
from vllm_harness.inside.speculative.snapshot import run_on_copy
from vllm_harness.records.outcome import ErrorSite, Outcome
from vllm_harness.strategies.plain import to_plain
from vllm_harness.strategies.speculative.case import MethodSurvey, RunCase
from vllm_harness.strategies.speculative.sampler_cases import DistributionCase, VerifyCase

if TYPE_CHECKING:
    from vllm_harness.inside.speculative.engine import Engine

_SECONDS_ON_A_COPY = 120
# Warnings about how the harness starts vLLM, which a user would not get.
_OUR_DOING = re.compile("global random seed|Enforce eager|Inductor compilation|tokenizer is not|ID_RANDOM")


class SpeculativeHandler(EngineHandler):
    """A child serves either sampler cases or the run cases of one engine.

    What imports torch is imported late, since the software GPU has to come first.
    """

    def __init__(self, setup: dict[str, str]) -> None:
        super().__init__(setup)
        self._forked_for: str | None = None
        self._engine: Engine | None = None
        self._warned: list[str] = []
        self._spent = False
        if not DEVICE.is_real:
            importlib.import_module("vllm.v1.worker.gpu.spec_decode.speculator")

    def prepare(self, case: Any) -> None:
        self._forked_for = _purpose(case)
        super().prepare(case.engine_case() if isinstance(case, RunCase) else case)

    def parts(self, case: Any) -> set[str]:
        if isinstance(case, RunCase):
            return {"drafts", *super().parts(case.engine_case())}
        return {"config", "methods", "sampler"}

    def needs_fresh_child(self, case: Any) -> bool:
        return _purpose(case) != self._forked_for

    def reusable(self, case: Any, outcome: Outcome) -> bool:
        return not self._spent

    def run(self, case: Any) -> Outcome:
        from vllm_harness.inside.speculative import sampler, survey

        enter_stage("run")
        if isinstance(case, VerifyCase | DistributionCase):
            use_the_gpu()
            DEVICE.faults.clear()
            if isinstance(case, VerifyCase):
                return _within_bounds(_attempt("run", lambda: sampler.verify_batch(case)))
            return _within_bounds(_attempt("run", lambda: sampler.sample_sequences(case)))
        self._spent = True
        for name in case.plugins:
            load_plugin(name)
        if isinstance(case, MethodSurvey):
            return _attempt("config", lambda: to_plain(survey.survey()))
        if not survey.has_config_classes():
            raise Unsupported("the run stage needs vLLM 0.34.0 or later")
        with captured_warnings() as warned:
            outcome = self._run_on_engine(case)
        self._warned += [line for line in warned if not _OUR_DOING.search(line)]
        return dataclasses.replace(outcome, warnings=tuple(self._warned))

    def _run_on_engine(self, case: RunCase) -> Outcome:
        from vllm_harness.inside.speculative.engine import Engine
        from vllm_harness.inside.speculative.scenario import Scenario

        if self._engine is None:
            self._engine = Engine(case, self._serve)
            started = self._engine.start()
            self._preloader.note_imports()
            if started.verdict != "accepted":
                return started
        engine = self._engine

        def serve() -> Outcome:
            return _within_bounds(engine.attempt(lambda: Scenario(engine, case).run()))

        # CUDA does not survive a fork, so on a GPU each case has an engine of its own.
        outcome = None if DEVICE.is_real else run_on_copy(serve, _SECONDS_ON_A_COPY)
        self._spent = outcome is None
        return outcome or serve()


@functools.cache
def use_the_gpu() -> None:
    from vllm_harness.inside.gpu.operators import run_operators

    if not DEVICE.is_real:
        DEVICE.computes = DEVICE.poisons = True
        run_operators()


def _purpose(case: Any) -> str:
    return case.engine_key() if isinstance(case, RunCase) else case.SUITE


def _attempt(stage: str, job: Callable[[], Mapping[str, object]]) -> Outcome:
    try:
        outcome = Outcome("accepted", stage, facts=dict(job()))
    except Exception as error:
        outcome = outcome_of(error, stage)
    return DEVICE.unless_not_computed(outcome)


def _within_bounds(outcome: Outcome) -> Outcome:
    """Add the log of faults. What follows a stray access proves nothing, so that counts as a crash."""
    fault = next((fault for fault in DEVICE.faults if fault["kind"] == "stray"), None)
    if fault is None or outcome.verdict == "unsupported":
        return dataclasses.replace(outcome, facts=outcome.facts | {"kernel_faults": list(DEVICE.faults)})
    file, _, kernel = fault["where"].rpartition(":")
    access = f"{fault['access']} outside {fault['argument']}"
    site = ErrorSite("OutOfBounds", file, kernel, fault["line"], template=access)
    return Outcome("crashed", "run", f"{access}, {fault['detail']}", site, chosen=outcome.chosen)
