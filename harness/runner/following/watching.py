"""A session on the head that sees which code each case runs."""

from __future__ import annotations

import array
import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from vllm_harness.inside.places import Place, Statement
from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import ErrorSite, Outcome
from vllm_harness.records.probes import ARRAY_TYPE, FACT, LINE, Probes, kind_of, probe_number
from vllm_harness.records.trial import Trial, always
from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.runner.following.reach import ReachMap
from vllm_harness.runner.following.record import Trace, key_of
from vllm_harness.runner.session import Session
from vllm_harness.source.edits import Edits
from vllm_harness.strategies.case import Case
from vllm_harness.suites.base import Suite, SuiteOptions
from vllm_harness.targets.target import Target
from vllm_harness.workers.pool import Pool


@dataclass
class Seen:
    """Of one case, or of all the runs that judging it took."""

    trace: Trace | None = field(default_factory=Trace)  # None if a run left no record
    lines: frozenset[int] = frozenset()  # the probes of changed statements
    error: ErrorSite | None = None

    def add(self, other: Seen) -> None:
        mine, theirs = self.trace, other.trace
        self.trace = mine and theirs and Trace(mine.own | theirs.own, mine.carried | theirs.carried)
        self.lines |= other.lines
        self.error = self.error or other.error


class _ProbedPool(Pool):
    def __init__(self, target: Target, jobs: int, probes: Probes) -> None:
        super().__init__(target, jobs)
        self._probes = probes

    def run(self, spec: WorkerSpec, case: Case, timeout: float, *, fresh: bool = False) -> Outcome:
        """What confirms a finding runs on vLLM exactly as it is written."""
        spec = spec if fresh else dataclasses.replace(spec, probes=self._probes)
        return super().run(spec, case, timeout, fresh=fresh)


class WatchedSession(Session):
    def __init__(self, edits: Edits, options: SuiteOptions, jobs: int | None, *, everywhere: bool) -> None:
        """Without `everywhere`, only the changed files are watched, which is too little for the map."""
        super().__init__(edits.head.target, options, jobs)
        self._pool = _ProbedPool(self.target, self.jobs, edits.probes(everywhere=everywhere))
        # The map knows nothing of the user's own code, nor of what a real GPU makes vLLM choose.
        is_plain = options == SuiteOptions(focus=options.focus)
        self.edits, self.reach = edits, ReachMap(edits, is_plain=is_plain)
        self.since = edits.base.target
        self.seen: dict[str, Seen] = {}  # by the map's keys
        self.launched: set[str] = set()  # compiled kernels, as "vllm/file.py:name"
        self._ran: set[int] = set()
        self._thread = threading.local()
        self._decoded = functools.lru_cache(64)(self._decode)

    def not_run(self) -> list[Statement]:
        return [item for item in self.edits.statements if probe_of(item) not in self._ran]

    def launched_places(self) -> set[Place]:
        """Return the changed kernels that were compiled and launched, whose statements are not followed."""
        kernels = {item.place for item in self.not_run() if item.place.is_kernel and self.launched}
        return {
            place
            for place in kernels
            if set(map(name_of, self.edits.launched_through(place))) & self.launched
        }

    def planned(self, suite: Suite) -> Sequence[Case]:
        """Return a suite's fixed cases, and record which they are and what it takes to list them."""
        with self.gathering(f"{suite.NAME} plan"):
            cases = suite.check_cases()
        self.reach.record.plans[suite.NAME] = [key_of(suite.NAME, case) for case in cases]
        self.remember(f"{suite.NAME} plan")
        return cases

    def remember(self, key: str, *, passed: bool = True) -> None:
        if passed and (seen := self.seen.get(key)) and seen.trace:
            self.reach.remember(key, seen.trace)

    def met_the_change(self, key: str) -> bool:
        """Whether a case that has run can have done something else on the base."""
        seen = self.seen.get(key)
        return not (seen and seen.trace) or bool(seen.lines) or self.reach.is_affected(seen.trace)

    def add_run(self, key: str, own: str, carried: str, *, counts: bool) -> None:
        """Take in the probes of something that did not run on a worker."""
        self.seen.setdefault(key, Seen()).add(self._seen(own, carried, counts=counts))

    @contextlib.contextmanager
    def gathering(self, key: str) -> Iterator[None]:
        """Put all that this thread runs meanwhile under one key."""
        outer, self._thread.seen = getattr(self._thread, "seen", None), (seen := Seen())
        try:
            yield
        finally:
            self._thread.seen = outer
        self.seen[key] = seen
        if outer:
            outer.add(seen)

    def join(self, key: str, parts: Iterable[str]) -> None:
        self.seen[key] = whole = Seen()
        for part in filter(None, map(self.seen.get, parts)):
            whole.add(part)

    def examine(
        self, suite: str, case: Case, *, fresh: bool = False, wanted: Callable[[Violation], bool] = always
    ) -> tuple[Trial[Case], list[Violation]]:
        with contextlib.nullcontext() if fresh else self.gathering(key_of(suite, case)):
            return super().examine(suite, case, fresh=fresh, wanted=wanted)

    def run(self, case: Case, *, fresh: bool = False) -> Outcome:
        outcome = super().run(case, fresh=fresh)
        seen = self._read(outcome)
        if gathered := getattr(self._thread, "seen", None):
            gathered.add(seen)
        elif not fresh:
            self.seen[key_of("", case)] = seen
        return outcome

    def _read(self, outcome: Outcome) -> Seen:
        if not (recorded := outcome.facts.pop(FACT, None)):
            return Seen(None)
        counts = outcome.verdict != "unsupported"  # nothing judges such a case
        seen = self._seen(recorded["own"], recorded["carried"], counts=counts)
        self.launched.update(outcome.facts.get("launches", ()) if counts else ())
        seen.error = outcome.error and dataclasses.replace(outcome.error, traceback="")
        return seen

    def _seen(self, own: str, carried: str, *, counts: bool) -> Seen:
        (entered, lines), (inherited, on_import) = self._decoded(own), self._decoded(carried)
        if counts:
            self._ran |= lines | on_import
        return Seen(Trace(entered, inherited), lines)

    def _decode(self, text: str) -> tuple[int, frozenset[int]]:
        numbers = array.array(ARRAY_TYPE, bytes.fromhex(text))
        lines = frozenset(number for number in numbers if kind_of(number) == LINE)
        return self.reach.bits_of(number for number in numbers if number not in lines), lines


def probe_of(statement: Statement) -> int:
    return probe_number(statement.place.file, statement.line, LINE)


def name_of(kernel: Place) -> str:
    return f"{kernel.file}:{kernel.function.rpartition('.')[2]}"
