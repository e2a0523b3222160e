"""The worker of the speculative suite."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from vllm_harness.gpu import installed
from vllm_harness.gpu.errors import Unsupported
from vllm_harness.gpu.log import Log
from vllm_harness.inside.engine.handler import EngineHandler
from vllm_harness.inside.errors import enter_stage, outcome_of
from vllm_harness.inside.gpu_logs import site_of, unless_unsupported
from vllm_harness.inside.logs import captured_warnings
from vllm_harness.inside.plugins import load_plugin
from vllm_harness.inside.speculative.snapshot import run_on_copy
from vllm_harness.records.outcome import Outcome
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
        if installed():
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
            gpu = installed()
            with gpu.mode("values", sanitize=True) if gpu else contextlib.nullcontext(Log()) as log:
                if isinstance(case, VerifyCase):
                    outcome = _attempt("run", lambda: sampler.verify_batch(case))
                else:
                    outcome = _attempt("run", lambda: sampler.sample_sequences(case))
            return _within_bounds(log, unless_unsupported(log, outcome))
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
            return _within_bounds(engine.log, engine.attempt(lambda: Scenario(engine, case).run()))

        # CUDA does not survive a fork, so on a GPU each case has an engine of its own.
        outcome = run_on_copy(serve, _SECONDS_ON_A_COPY) if installed() else None
        if outcome and outcome.verdict != "crashed":
            self._spent = False
            return outcome
        return serve()  # a copy lacks the libraries' threads, and so may crash where the engine would not


def _purpose(case: Any) -> str:
    return case.engine_key() if isinstance(case, RunCase) else case.SUITE


def _attempt(stage: str, job: Callable[[], Mapping[str, object]]) -> Outcome:
    try:
        return Outcome("accepted", stage, facts=dict(job()))
    except Exception as error:
        return outcome_of(error, stage)


def _within_bounds(log: Log, outcome: Outcome) -> Outcome:
    """Add the log of faults. What follows a stray access proves nothing, so that counts as a crash."""
    fault = next((fault for fault in log.faults if fault["kind"] == "stray"), None)
    if fault is None or outcome.verdict == "unsupported":
        return dataclasses.replace(outcome, facts=outcome.facts | {"kernel_faults": list(log.faults)})
    cause = f"{fault['access']} outside {fault['argument']}"
    return Outcome(
        "crashed", "run", f"{cause}, {fault['detail']}", site_of(fault, cause), chosen=outcome.chosen
    )
