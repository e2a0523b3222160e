"""The scheduler suite: traces on the real scheduler and cache managers, with no model."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from vllm_harness.records.outcome import Outcome
from vllm_harness.records.trial import Oracle, Trial
from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.draw import draw_examples
from vllm_harness.strategies.plain import Table
from vllm_harness.strategies.scheduler.case import Trace
from vllm_harness.strategies.scheduler.corpus import plain_traces, seeded_traces
from vllm_harness.strategies.scheduler.strategies import traces
from vllm_harness.suites.base import Suite, SuiteOptions
from vllm_harness.suites.scheduler.oracles import ORACLES
from vllm_harness.suites.scheduler.tally import Tally

HANDLER = "vllm_harness.inside.scheduler.handler:SchedulerHandler"
_ENGINES_OF_CHECK = 132
_ENGINES_A_ROUND = 33
_DRAWN_A_ROUND = 10


class SchedulerSuite(Suite):
    NAME = "scheduler"
    FIRST_ROUNDS = 1
    SHRINK_STEPS = 600
    SOURCE = r"v1/(core/|request|kv_cache|engine/core)"

    def __init__(self, options: SuiteOptions, run: Callable[[Case], Outcome]) -> None:
        super().__init__(options, run)
        self.tally = Tally()

    def worker(self, case: Trace) -> WorkerSpec:
        return WorkerSpec(HANDLER, (("platform", "cuda"), ("plugins", "[]")))

    def timeout(self, case: Trace) -> float:
        """The first trace of a model imports its class."""
        return 40.0

    def oracles(self, case: Case) -> Sequence[Oracle]:
        return ORACLES if isinstance(case, Trace) else ()

    def check_cases(self) -> Sequence[Case]:
        return [*plain_traces(), *seeded_traces(0, _ENGINES_OF_CHECK)]

    def first_round(self, number: int) -> Sequence[Case]:
        return plain_traces()

    def fuzz_cases(self, seed: int, round_number: int) -> Sequence[Case]:
        """Most come from the seed alone, since Hypothesis draws a trace more slowly than vLLM runs one."""
        return [
            *seeded_traces(seed, _ENGINES_A_ROUND),
            *draw_examples(traces(), count=_DRAWN_A_ROUND, seed=seed),
        ]

    def gaps(self, *, whole: bool) -> Sequence[str]:
        refused = self.tally.always_refused() if whole else ()
        return [f"every trace with {feature} was refused" for feature in refused]

    def observe(self, trial: Trial[Trace]) -> None:
        self.tally.add(trial)

    def notes(self) -> Table:
        return self.tally.notes()
