"""A suite: the cases to try, the workers that run them and the oracles that judge them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from vllm_harness.records.outcome import Outcome
from vllm_harness.records.trial import Oracle, Trial
from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.strategies.case import Case


@dataclass(frozen=True)
class SuiteOptions:
    """What the user pointed the suites at. A case copies what it needs, so that it replays alone."""

    device: Literal["cpu", "cuda"] = "cpu"
    plugins: tuple[str, ...] = ()  # module names or .py paths; workers load them with inside.plugins
    models: tuple[str, ...] = ()
    method: str | None = None
    kernel: str | None = None
    oracles: tuple[str, ...] = ()  # modules with the user's own oracles for engine cases
    focus: tuple[str, ...] = ()  # words from changed source, toward which a search may steer


class Suite(ABC):
    NAME: ClassVar[str]
    MAX_UNSUPPORTED: ClassVar[float] = 0.1  # above this share of cases, the run is not to be trusted
    SHRINK_STEPS: ClassVar[int] = 150  # cases tried for each finding
    FIXED_ROUNDS: ClassVar[int] = 0  # first rounds with cases that no seed changes; shards divide them

    def __init__(self, options: SuiteOptions, run: Callable[[Case], Outcome]) -> None:
        """Keep this cheap: it also happens when a suite only routes one case. `run` is thread-safe."""
        self.options = options
        self.run = run

    @abstractmethod
    def worker(self, case: Any) -> WorkerSpec:
        """The worker for a case whose SUITE is this one."""

    def timeout(self, case: Any) -> float:
        """Seconds of the worker's CPU time after which the case counts as a hang."""
        return 120.0

    @abstractmethod
    def oracles(self, case: Case) -> Sequence[Oracle]:
        """The oracles that judge this case."""

    @abstractmethod
    def check_cases(self) -> Sequence[Case]:
        """What `check` runs: the same on every run against one target, so never drawn from Hypothesis."""

    @abstractmethod
    def fuzz_cases(self, seed: int, round_number: int) -> Sequence[Case]:
        """One round of search, some seconds' worth. Called with a new seed until the budget is spent."""

    def can_meet(self, case: Any) -> bool:
        """False if this run cannot come upon the defect that the known finding with this case stands for."""
        return True

    def observe(self, trial: Trial[Any]) -> None:  # noqa: B027
        """See each searched case, in order, on one thread: for steering, and for `notes`."""

    def notes(self) -> dict[str, Any]:
        """JSON for the reports. The strings under "lines" are shown to the user as they are."""
        return {}

    def problems(self) -> Sequence[str]:
        """Why this run did not do its job, such as a method that could not be exercised. Exit status 2."""
        return ()
