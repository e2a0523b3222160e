"""Takes one engine case through its stages."""

from __future__ import annotations

import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch

from vllm_harness.gpu import installed, tracing
from vllm_harness.gpu.device import ModeName
from vllm_harness.gpu.errors import RankFailed, Unsupported
from vllm_harness.gpu.log import Log
from vllm_harness.gpu.ranks.world import FORKED
from vllm_harness.inside.engine import built_engine, start_up
from vllm_harness.inside.engine.adapters import load_named_adapters
from vllm_harness.inside.engine.config_stage import ServeCommand, UsageError
from vllm_harness.inside.engine.connector_folders import connector_files_in_scratch
from vllm_harness.inside.engine.dummy_weights import keep_scales_positive, load_outlines
from vllm_harness.inside.engine.fitting import does_not_fit, is_out_of_memory
from vllm_harness.inside.engine.forward_passes import handle_forward_passes
from vllm_harness.inside.engine.front_end import FrontEnd
from vllm_harness.inside.engine.gaps import gap_in_simulation
from vllm_harness.inside.engine.ranks import Ranks
from vllm_harness.inside.engine.replicas import Replica
from vllm_harness.inside.engine.settings import read_settings
from vllm_harness.inside.engine.traffic import Traffic
from vllm_harness.inside.engine.values.stage import RunStage
from vllm_harness.inside.engine.values.weights import is_about_the_checkpoint
from vllm_harness.inside.errors import enter_stage, outcome_of, raised_first
from vllm_harness.inside.gpu_logs import facts_of_log, unless_unsupported
from vllm_harness.records.facts.engine import Served
from vllm_harness.records.outcome import KERNEL_FAILURE, ErrorSite, Outcome
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.profiles import PROFILES
from vllm_harness.strategies.engine.runs import SHARING

_MODES: dict[str, ModeName] = {"config": "allocations", "build": "allocations", "run": "values"}


class ValueStage(Protocol):
    """Made before the engine starts, so that it can give the weights."""

    load_format: str

    def run(self, front: FrontEnd) -> Mapping[str, object]: ...


class Stages:
    """Its facts and choices are filled in on the way, so that a refused start still has them."""

    def __init__(
        self,
        case: EngineCase,
        command: ServeCommand,
        values: Callable[[EngineCase, Any], ValueStage] = RunStage,
    ) -> None:
        self._case, self._command, self._make_values = case, command, values
        self._stage = "config"
        self._gpu, self.log = installed(), Log()
        self._config: Any = None
        self._executor: Any = None
        self._captured: list[str] = []
        self._checkpoints: list[str] = []
        self._values: ValueStage | None = None
        self.facts: dict[str, Any] = {"raised_first": []}

    def attempt(self) -> Outcome:
        return self._attempt(self._run)

    def carry_on(self, job: Callable[[], Mapping[str, object]]) -> Outcome:
        """More work for an engine that is up. The outcome has the job's facts."""
        facts: dict[str, Any] = {}
        with self._running_the_model():
            outcome = self._attempt(lambda: facts.update(job()))
        return outcome if outcome.verdict == "unsupported" else dataclasses.replace(outcome, facts=facts)

    def _attempt(self, job: Callable[[], object]) -> Outcome:
        if self._gpu is None:
            return self._outcome_of(job)
        mode = _MODES.get(self._case.upto, "shapes")
        with self._gpu.mode(mode, sanitize=mode == "values", count=self._case.gpus, log=self.log):
            outcome = self._outcome_of(job)
        stage = "run" if mode == "values" and self.log.unsupported else outcome.stage
        return unless_unsupported(self.log, dataclasses.replace(outcome, stage=stage))

    def _outcome_of(self, job: Callable[[], object]) -> Outcome:
        try:
            job()
        except (Exception, SystemExit, Unsupported, RankFailed) as error:
            if FORKED.failure:
                site = ErrorSite("Exit", template="Exit")
                return FORKED.failure.args[0] or Outcome("crashed", self._stage, "another rank died", site)
            self.facts["raised_first"] = raised_first(error)
            executor = self._executor and self._executor.latest
            if (
                self._case.upto != "build"
                and executor
                and (executor.available_bytes or is_out_of_memory(error))
            ):
                self.facts["memory"] = built_engine.memory_of(executor)
            return self._judged(error)
        return Outcome("accepted", self._case.upto)

    def choices(self) -> dict[str, str]:
        runner = getattr(self._executor and self._executor.latest, "runner", None)
        return built_engine.choices(self._config, runner) if self._config else {}

    def _enter(self, stage: str) -> None:
        self._stage = stage
        enter_stage(stage)

    @contextlib.contextmanager
    def _running_the_model(self) -> Iterator[None]:
        """The stage is left as it is after an error, which is then known to have come from a forward pass."""
        before = self._stage
        self._enter(self._case.upto)
        yield
        self._enter(before)

    @contextlib.contextmanager
    def _rehearsing(self) -> Iterator[None]:
        with self._running_the_model(), self._gpu.rehearsal() if self._gpu else contextlib.nullcontext():
            yield

    def _judged(self, error: BaseException) -> Outcome:
        if isinstance(error, UsageError):
            site = ErrorSite(
                "UsageError", "vllm/engine/arg_utils.py", "parser", template=str(error).split(":")[0]
            )
            return Outcome("refused", "config", str(error), site)
        outcome = outcome_of(error, self._stage)
        if self._stage == "build" and is_out_of_memory(error):
            return does_not_fit(outcome)
        if outcome.error and outcome.error.exception == KERNEL_FAILURE:
            return dataclasses.replace(outcome, stage="compile")
        if outcome.verdict != "unsupported" and (cause := gap_in_simulation(error, outcome, self._case)):
            site = ErrorSite(
                type(error).__name__, traceback="".join(traceback.format_exception(error))[-6000:]
            )
            return Outcome("unsupported", self._stage, cause, site)
        if outcome.verdict == "refused" and is_about_the_checkpoint(error):
            return dataclasses.replace(outcome, verdict="crashed")
        return outcome

    def _run(self) -> None:
        case = self._case
        self._enter("config")
        if self._gpu is None:
            major, minor = torch.cuda.get_device_capability()
            self.facts |= {"hardware": torch.cuda.get_device_name(), "sm": 10 * major + minor}
            if case.model in PROFILES or case.upto == "run":  # the others are judged on whether they fit
                case = case.replace(defaults=SHARING | case.defaults)
        config = self._command.engine_config(case)
        self.facts["settings"], self.facts["unreadable"] = read_settings(config)
        self._config = config
        if case.upto == "config":
            return
        self._enter("build")
        serves = case.upto != "build"
        sampled: list[str] = []
        if serves and self._gpu:
            start_up.sample_capture_sizes(sampled)
            start_up.sample_warm_up_sizes(sampled)
        ranks = Ranks.of(config, serves=serves)
        core = self._start(serves, ranks)
        self.facts["settings"], self.facts["unreadable"] = read_settings(config)
        self.facts |= built_engine.engine_facts(config, core.model_executor.runner, self._captured)
        if serves:
            others = ranks.cores[1 : ranks.real_replicas]
            self._serve(FrontEnd(core, others, is_offline=case.via == "python"), sampled)

    def _start(self, serves: bool, ranks: Ranks) -> Any:
        from vllm_harness.inside.engine.executor import RanksExecutor

        self._executor, RanksExecutor.ranks = RanksExecutor, ranks
        handle_forward_passes(self._captured, self._rehearsing if serves else None)
        if not self._case.graph_fallback:
            start_up.keep_configured_graph_mode(self._config)
        if self._case.upto == "run":
            self._values = self._make_values(self._case, self._config)
        if self._gpu:
            tracing.trace() if serves and self._case.traced else tracing.skip_tracing()
        keep_scales_positive()
        self.facts["checkpoints"] = self._checkpoints  # also if loading one fails
        load_format = (
            self._values.load_format
            if self._values
            else load_outlines(self._case, self._config, self._checkpoints)
        )
        with connector_files_in_scratch(self._config), ranks.forked(self._judged):
            core = start_up.start_engine(self._config, RanksExecutor, load_format, ranks)
            if ranks.own_replica:
                with self._running_the_model():
                    Replica(core).follow(ranks.first_core)
        return core

    def _serve(self, front: FrontEnd, sampled: list[str]) -> None:
        named = self._command.adapters if self._config.lora_config and not self._values else ()
        adapters, idle = load_named_adapters(front, named)
        traffic = Traffic(front, self._case, adapters)
        with self._running_the_model():
            if self._values:
                self.facts |= self._values.run(front)
            else:
                traffic.serve(briefly=self._case.upto == "compile")
        front.merge_logs_of_other_ranks(self.log)
        memory, tokens = built_engine.memory_facts(front.core)
        self.facts |= Served(
            **facts_of_log(self.log),
            not_compiled=built_engine.not_triton(self._config),
            sampled=sampled,
            traced=self._case.traced,
            traffic=dict(+front.seen),
            sent_requests=dict(+front.sent),
            finished_requests=dict(front.finished),
            refused_requests=front.refused,
            idle_adapters=idle,
            server_options=self._command.server_options(self._case),
            checkpoints=self._checkpoints,
            memory=memory,
            kv_cache_tokens=tokens,
        )
