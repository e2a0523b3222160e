"""Runs traces on a simulated GPU's platform."""

from __future__ import annotations

import dataclasses
import logging

from vllm_harness.inside.engine.model_folders import MODELS_FOLDER
from vllm_harness.inside.engine.preloading import Preloader
from vllm_harness.inside.errors import outcome_of
from vllm_harness.inside.handler import Handler
from vllm_harness.inside.parsed_configs import remember_parsed_configs
from vllm_harness.inside.scheduler.breach import Broken
from vllm_harness.inside.vllm_on_gpu import install_in_worker
from vllm_harness.records.facts.scheduler import TraceFacts
from vllm_harness.records.outcome import ErrorSite, Outcome
from vllm_harness.strategies.engine.case import DEFAULT_GPUS
from vllm_harness.strategies.gpus import DEFAULT_GPU, GPUS
from vllm_harness.strategies.scheduler.case import Trace


class SchedulerHandler(Handler):
    def __init__(self, setup: dict[str, str]) -> None:
        super().__init__(setup)
        install_in_worker(GPUS[DEFAULT_GPU], count=DEFAULT_GPUS)
        # Only now, since these import torch and vLLM.
        from vllm_harness.inside.engine.simulation import import_vllm_on

        import_vllm_on(setup)
        from vllm_harness.inside.scheduler.coverage import Coverage
        from vllm_harness.inside.scheduler.engines import Engines
        from vllm_harness.inside.scheduler.player import Player

        remember_parsed_configs(MODELS_FOLDER)
        logging.disable(logging.CRITICAL)  # a start logs for longer than a trace runs
        self.engines, self._player, self.coverage = Engines(), Player, Coverage()
        self._preloader = Preloader()

    def prepare(self, case: Trace) -> None:
        self._preloader.load_for(case.engine())

    def parts(self, case: Trace) -> set[str]:
        return {"config", "scheduler"}

    def reusable(self, case: Trace, outcome: Outcome) -> bool:
        return True

    def run(self, case: Trace) -> Outcome:
        from vllm_harness.inside.engine.config_stage import UsageError

        self.coverage.clear()
        try:
            core = self.engines.start(case)
        except UsageError as error:
            site = ErrorSite("UsageError", "vllm/engine/arg_utils.py", "parser")
            return Outcome("refused", "config", str(error), site)
        except Exception as error:
            return outcome_of(error, "config")
        self._preloader.note_imports()
        player, outcome, breach = self._player(case, core), Outcome("accepted", "serve"), None
        try:
            player.play()
        except Broken as broken:
            breach = broken.breach
        except Exception as error:
            outcome = outcome_of(error, "serve")
        finally:
            core.scheduler.shutdown()
        worker = player.worker
        counts = dict(+worker.counts, steps=worker.steps)
        facts = TraceFacts(
            breach=breach, blocks=len(worker.pool.pages), counts=counts, lines=self.coverage.lines()
        )
        return dataclasses.replace(outcome, facts=dict(facts))
