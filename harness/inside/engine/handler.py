"""Runs engine cases on a simulated GPU."""

from __future__ import annotations

import dataclasses
import os
import traceback
from typing import Any

from vllm_harness.inside.engine.asserts import drop_asserts
from vllm_harness.inside.engine.build_stage import StartUp, start_engine
from vllm_harness.inside.engine.built_engine import choices, engine_facts
from vllm_harness.inside.engine.config_stage import ServeCommand, UsageError
from vllm_harness.inside.engine.gaps import gap_in_simulation
from vllm_harness.inside.engine.isolation import Baseline
from vllm_harness.inside.engine.model_folders import MODELS_FOLDER
from vllm_harness.inside.engine.preloading import Preloader
from vllm_harness.inside.engine.settings import read_settings
from vllm_harness.inside.engine.simulation import import_vllm_on
from vllm_harness.inside.errors import enter_stage, outcome_of, raised_first
from vllm_harness.inside.handler import Handler, Unsupported
from vllm_harness.inside.logs import captured_warnings
from vllm_harness.inside.parsed_configs import remember_parsed_configs
from vllm_harness.records.outcome import ErrorSite, Outcome
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.engine.case import EngineCase


@dataclasses.dataclass
class _Progress:
    stage: str = "config"
    config: Any = None
    start_up: StartUp = dataclasses.field(default_factory=StartUp)
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)

    def enter(self, stage: str) -> None:
        self.stage = stage
        enter_stage(stage)


class EngineHandler(Handler):
    def __init__(self, setup: dict[str, str]) -> None:
        super().__init__(setup)
        self._node, self._read_early = import_vllm_on(setup)
        self._serve = ServeCommand()
        remember_parsed_configs(MODELS_FOLDER)
        self._preloader = Preloader()
        self._baseline = Baseline()

    def prepare(self, case: Case) -> None:
        if isinstance(case, EngineCase):
            self._preloader.load_for(case)
            self._baseline.find_caches()

    def needs_fresh_child(self, case: Case) -> bool:
        return isinstance(case, EngineCase) and case.upto != "config"

    def reusable(self, case: Case, outcome: Outcome) -> bool:
        return outcome.stage == "config" and not getattr(case, "optimized", ())

    def run(self, case: Case) -> Outcome:
        if not isinstance(case, EngineCase):
            from vllm_harness.inside.engine.survey import survey

            return Outcome("accepted", "config", facts=survey(self._serve.parser))
        self._baseline.restore()
        missed = {name: case.env[name] for name in self._read_early & set(case.env) if name not in os.environ}
        os.environ.update(case.env)
        drop_asserts(case.optimized)
        self._node.gpus = case.gpus
        progress = _Progress()
        informed: list[str] = []
        with captured_warnings(informed) as warnings:
            outcome = self._attempt(case, progress)
        self._preloader.note_imports()
        chosen = choices(progress.config, progress.start_up) if progress.config else {}
        facts = progress.facts | {"informed": [line[:400] for line in informed if "with config:" not in line]}
        facts |= {"restart_with_env": missed} if missed else {}
        return dataclasses.replace(outcome, warnings=tuple(warnings), chosen=chosen, facts=facts)

    def _attempt(self, case: EngineCase, progress: _Progress) -> Outcome:
        try:
            self._run_stages(case, progress)
        except UsageError as error:
            progress.facts["raised_first"] = raised_first(error)
            site = ErrorSite(
                "UsageError", "vllm/engine/arg_utils.py", "parser", template=str(error).split(":")[0]
            )
            return Outcome("refused", "config", str(error), site)
        except (Exception, SystemExit, Unsupported) as error:
            outcome = outcome_of(error, progress.stage)
            progress.facts["raised_first"] = raised_first(error)
            if outcome.verdict != "unsupported" and (cause := gap_in_simulation(error, outcome, case)):
                site = ErrorSite(
                    type(error).__name__, traceback="".join(traceback.format_exception(error))[-6000:]
                )
                return Outcome("unsupported", progress.stage, cause, site)
            return outcome
        if failures := progress.facts.get("kernel_failures"):
            site = ErrorSite(
                "KernelFailure", failures[0]["file"], failures[0]["kernel"], template=failures[0]["cause"]
            )
            return Outcome("crashed", "compile", failures[0]["message"], site)
        return Outcome("accepted", progress.stage)

    def _run_stages(self, case: EngineCase, progress: _Progress) -> None:
        progress.enter("config")
        config = self._serve.engine_config(case)
        progress.facts["settings"], progress.facts["unreadable"] = read_settings(config)
        progress.config = config
        if case.upto == "config":
            return
        progress.enter("build")
        start_engine(config, self._node, progress.start_up, graph_fallback=case.graph_fallback)
        progress.facts["settings"], progress.facts["unreadable"] = read_settings(config)
        progress.facts |= engine_facts(config, progress.start_up)
        if case.upto == "compile":
            from vllm_harness.inside.engine.compile_stage import compile_attention

            progress.enter("compile")
            progress.facts |= compile_attention(config, progress.start_up.runner, self._node.gpu)
