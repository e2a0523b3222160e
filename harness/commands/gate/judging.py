"""Runs cases on both sides of a change, and hands what they show to triage and to the grouping of changes."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence

from vllm_harness.commands.hangs import Hangs
from vllm_harness.files.known import KnownList
from vllm_harness.records.events import CaseFinished, CaseStarted, Listener, PhaseStarted
from vllm_harness.records.finding import Violation
from vllm_harness.records.report import Report
from vllm_harness.records.trial import Trial
from vllm_harness.runner.comparing.behaviour import Behaviour, observe
from vllm_harness.runner.comparing.grouping import Grouping
from vllm_harness.runner.comparing.outputs import results_of
from vllm_harness.runner.comparing.pair import Comparison, Pair
from vllm_harness.runner.following.record import key_of
from vllm_harness.runner.loop import Budget, Stop
from vllm_harness.runner.search import Search, count_outcome
from vllm_harness.strategies.case import Case


class Judge:
    """With `finds`, as in `check`, the head's oracles give findings. Without, they are only compared."""

    def __init__(
        self, pair: Pair, report: Report, known: KnownList, listener: Listener, budget: Budget, *, finds: bool
    ) -> None:
        self.pair, self.report, self.listener, self.budget, self.finds = pair, report, listener, budget, finds
        self._known = known
        self.grouping = Grouping(pair, budget.is_spent, listener)
        self.searches: dict[str, Search] = {}
        self.hangs = collections.defaultdict[str, Hangs](Hangs)
        self.lone: set[str] = set()  # options that only one side has: a case with one would always differ
        self.watchers: list[Callable[[Comparison], None]] = []
        self.outputs: dict[str, bool] = {}  # for each case that computed some, whether they are identical
        self.depths = collections.Counter[tuple[str, str]]()

    def search(self, suite: str) -> Search:
        if suite not in self.searches:
            head, base = self.pair.head, self.pair.base
            self.searches[suite] = Search(head, suite, self.report, self.listener, self._known, base=base)
            self.searches[suite].triage.is_overdue = self.budget.is_spent
        return self.searches[suite]

    def run_fixed(
        self, suite: str, cases: Sequence[Case], stop: Stop, *, leading: bool = False
    ) -> list[Case]:
        """Run cases that the suite vouches for, and return those that ran."""
        if not self.finds:
            return self.explore(suite, cases, stop, are_fixed=True)
        trials, failed = self._examine(suite, cases, stop)
        sound = [
            trial for trial in trials if trial.case.key() not in failed and self._can_compare(trial.case)
        ]
        # A second engine is costly, so it is built only for output, and for the cases that cover the change.
        chosen = [
            item for item in sound if leading or getattr(item.case, "upto", "") in ("", "config", "run")
        ]
        self._compare_with_base(suite, [trial for trial in chosen if self._may_differ(suite, trial)])
        return [trial.case for trial in trials]

    def explore(
        self, suite: str, cases: Sequence[Case], stop: Stop, *, are_fixed: bool = False
    ) -> list[Case]:
        """Run cases that may meet old defects or gaps. Only one on which the sides differ gives findings."""
        search, usable = self.search(suite), list(filter(self._can_compare, cases))

        def compare(index: int) -> Comparison:
            self.listener(CaseStarted(usable[index].describe))
            comparison = self.pair.compare(usable[index], together=False)
            self.listener(CaseFinished(suite, comparison.head.outcome.verdict))
            return comparison

        with search.on_the_clock():
            with self.in_time(suite):
                comparisons = list(self.pair.head.map(compare, usable, stop).values())
            for comparison in comparisons:
                self._count(search, comparison, are_fixed)
        suspects = [item.case for item in comparisons if self.finds and _is_worse(item)]
        failed = self._examine(suite, suspects, lambda: False, are_counted=True)[1] if suspects else set()
        with search.on_the_clock():
            self._settle(suite, [item for item in comparisons if item.case.key() not in failed])
        return [
            *(item.case for item in comparisons),
            *(case for case in cases if not self._can_compare(case)),
        ]

    def may_stop(self, suite: str) -> bool:
        """However short the budget of a diff, each suite gets to compare something."""
        return self.finds or bool(self.search(suite).result.cases)

    def in_time(self, suite: str) -> Budget:
        return self.budget if self.may_stop(suite) else Budget()

    def _can_compare(self, case: Case) -> bool:
        return self.lone.isdisjoint(case.features())

    def _examine(
        self, suite: str, cases: Sequence[Case], stop: Stop, *, are_counted: bool = False
    ) -> tuple[list[Trial[Case]], set[str]]:
        """Apply the suite's oracles. Return the trials, and the keys of the cases with new violations."""
        search, hangs, trials = self.search(suite), self.hangs[suite], list[Trial[Case]]()

        def witness(trial: Trial[Case], violations: Sequence[Violation], seconds: float) -> None:
            hangs.note(trial, violations, seconds)
            trials.append(trial)
            search.result.verdicts[trial.outcome.verdict] -= are_counted

        with search.on_the_clock():
            with Budget() if are_counted else self.budget:
                sightings = search.run(cases, lambda: hangs.are_too_many() or stop(), witness)
            sightings = search.triage.still_open(sightings)
            failed = {case.key() for case, _ in sightings}
            if sightings:
                self.listener(PhaseStarted(suite, "shrinking and confirming"))
                search.triage.process(sightings)
            if not are_counted:
                own = (item for item in sightings if not search.triage.is_shared_with_base(*item))
                self._remember(search, trials, {case.key() for case, _ in own})
        return trials, failed

    def _remember(self, search: Search, trials: Sequence[Trial[Case]], failed: set[str]) -> None:
        """A case that the change breaks is not recorded: it may have stopped before its usual code."""
        if not (watched := self.pair.watched):
            return
        has_lost_cases = functools.cache(search.has_lost_cases)
        for trial in trials:
            is_lost = trial.outcome.verdict == "unsupported" and has_lost_cases()
            key = key_of(search.suite.NAME, trial.case)
            watched.remember(key, passed=trial.case.key() not in failed and not is_lost)

    def _may_differ(self, suite: str, trial: Trial[Case]) -> bool:
        watched = self.pair.watched
        return watched is None or watched.met_the_change(key_of(suite, trial.case))

    def _compare_with_base(self, suite: str, trials: Sequence[Trial[Case]]) -> None:
        def compare(index: int) -> Comparison:
            case = trials[index].case
            if (
                trials[index].outcome.verdict == "unsupported"
            ):  # it may have values, and lack only a reference
                return self.pair.compare(case, together=False)
            return self.pair.comparison(observe(self.pair.base, case, judged=False), Behaviour(trials[index]))

        with self.search(suite).on_the_clock():
            with self.budget:
                comparisons = self.pair.base.map(compare, [trial.case for trial in trials])
            self._settle(suite, list(comparisons.values()))

    def _settle(self, suite: str, comparisons: Sequence[Comparison]) -> None:
        for item in comparisons:
            if (results := results_of(item.head.outcome)) and (before := results_of(item.base.outcome)):
                self.outputs[item.case.key()] = results == before
        self.grouping.process(suite, comparisons)

    def _count(self, search: Search, comparison: Comparison, is_fixed: bool) -> None:
        base, head, case = comparison.base.outcome, comparison.head.outcome, comparison.case
        can_run = base.verdict != "unsupported"
        if can_run or is_fixed or head.verdict != "unsupported":
            count_outcome(search.result, head if can_run or self.finds else base)
        self.depths[search.suite.NAME, getattr(case, "upto", case.TYPE)] += can_run
        if head.verdict == "unsupported" and not self.finds and (can_run or is_fixed):
            search.gaps.note(case, head.message)
        for watcher in self.watchers:
            watcher(comparison)
        if search.suite.NAME != "config" or self.watchers:  # which would have to ask for the options
            search.suite.observe(comparison.head.trial)


def _is_worse(comparison: Comparison) -> bool:
    base, head = comparison.base.outcome, comparison.head.outcome
    return bool(comparison.differences) or head.verdict == "unsupported" != base.verdict
