"""A suite: the cases to try, the workers that run them and the oracles that judge them."""

from __future__ import annotations

import dataclasses
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from vllm_harness.files.known import ExpectedGap, read_known
from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.trial import Oracle, Trial
from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.plain import Table
from vllm_harness.targets.target import Target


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
    values: bool = False  # the config search takes only cases whose output is compared

    def focused_on(self, words: Iterable[str]) -> SuiteOptions:
        return dataclasses.replace(self, focus=tuple(sorted(words)))


def absolute_modules(names: Iterable[str]) -> tuple[str, ...]:
    """A worker has another working directory."""
    return tuple(str(Path(name).absolute()) if name.endswith(".py") else name for name in names)


class Suite(ABC):
    NAME: ClassVar[str]
    SHRINK_STEPS: ClassVar[int] = 150  # cases tried for each finding
    FIRST_ROUNDS: ClassVar[int] = 0  # of `first_round`
    SLICES: ClassVar[int] = 4  # of `later_cases`
    SOURCE: ClassVar[str] = ""  # a pattern for the files of vLLM whose change makes it run first, and longer

    CHECK_MINUTES: ClassVar[float] = 1  # of CPU, roughly: it only balances shards
    IS_DIVISIBLE: ClassVar[bool] = False  # among shards; not if `gaps` or `problems` must see every case

    def __init__(self, options: SuiteOptions, run: Callable[[Case], Outcome]) -> None:
        """Keep this cheap: it also happens when a suite only routes one case. `run` is thread-safe."""
        self.options = options
        self.run = run
        self.target: Target | None = None  # a session sets these three
        self.since: Target | None = None  # the base of the change that is being judged
        self.run_on_base: Callable[[Case], Outcome] | None = None  # for a source tree

    @abstractmethod
    def worker(self, case: Any) -> WorkerSpec:
        """The worker for a case whose SUITE is this one."""

    def claims(self, file: str) -> bool:
        return bool(self.SOURCE and re.search(self.SOURCE, file))

    def timeout(self, case: Any) -> float:
        """Seconds of the worker's CPU time after which the case counts as a hang."""
        return 120.0

    def established(self, case: Case, outcome: Outcome) -> Outcome:
        """`unsupported` in place of a failure that may be the fault of the case itself."""
        return outcome

    @abstractmethod
    def oracles(self, case: Case) -> Sequence[Oracle]:
        """The oracles that judge this case."""

    @abstractmethod
    def check_cases(self) -> Sequence[Case]:
        """What `check` runs: the same on every run against one target, so never drawn from Hypothesis."""

    @abstractmethod
    def fuzz_cases(self, seed: int, round_number: int) -> Sequence[Case]:
        """One round of search, some seconds' worth. Called with a new seed until the budget is spent."""

    def exact_cases(self) -> Sequence[Case]:
        """Cases for changed code that have no reference, and so can only be compared with a base."""
        return ()

    def first_round(self, number: int) -> Sequence[Case]:
        """Cases that no seed changes, with which a search opens."""
        return ()

    def later_cases(self) -> Sequence[Case]:
        """What a search runs in slices between its random rounds. It includes all of `check_cases`."""
        return self.check_cases()

    def searches_all_of_check(self) -> bool:
        """False where the user has narrowed `later_cases`."""
        return True

    def expected_gaps(self) -> Sequence[ExpectedGap]:
        """The committed account of what may be unsupported."""
        return read_known(Path(__file__).parent / self.NAME / "unsupported.toml").unsupported

    def gaps(self, *, whole: bool) -> Sequence[str]:
        """What it could not even try. `whole` says that all of `check_cases` has run."""
        return ()

    def kin(self, case: Any) -> str:
        """Cases with the same answer go to the same shard."""
        return str(case.key())

    def bears_on_run(self, case: Any) -> bool:
        """Whether a known finding with this case is about what the user asked to test."""
        return True

    def observe(self, trial: Trial[Any]) -> None:  # noqa: B027
        """See each searched case, in order, on one thread: for steering, and for `notes`."""

    def note_violations(self, trial: Trial[Any], violations: Sequence[Violation]) -> None:  # noqa: B027
        """See, after `observe`, what the oracles found in that case."""

    def notes(self) -> Table:
        """JSON for the reports. The strings under "lines" are shown to the user as they are."""
        return {}

    def problems(self) -> Sequence[str]:
        """Why this run did not do its job, such as a method that could not be exercised. Exit status 2."""
        return ()
