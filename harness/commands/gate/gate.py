"""Asks what a change did. `check --since` and `diff` differ in their streams, and in what fails the run.

The cheapest and most telling checks come first: the tree's own tests, the fewest cases that cover the changed
statements, the goldens, the other cases that reach the change, and then a search.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from vllm_harness.commands.gate.combinations import combination_streams
from vllm_harness.commands.gate.fixed_cases import FixedCases
from vllm_harness.commands.gate.golden_stream import ReachedGoldens, known_stream
from vllm_harness.commands.gate.judging import Judge
from vllm_harness.commands.gate.own_tests import OwnTests
from vllm_harness.commands.gate.pointing import Pointer
from vllm_harness.commands.gate.reporting import add_changes
from vllm_harness.commands.gate.searching import exact_stream, search_stream
from vllm_harness.files.known import KnownList
from vllm_harness.records.change import Change
from vllm_harness.records.changed import LeftOut
from vllm_harness.records.events import BudgetSet, Listener, PhaseStarted
from vllm_harness.records.report import Report, interruptible
from vllm_harness.reports.text import plural
from vllm_harness.runner.comparing.pair import Pair
from vllm_harness.runner.following.accounting import add_coverage
from vllm_harness.runner.loop import Budget, Stream, run_streams
from vllm_harness.source.edits import is_validation
from vllm_harness.strategies.case import Case
from vllm_harness.suites.golden.format import Golden


class Gate:
    def __init__(
        self,
        pair: Pair,
        report: Report,
        known: KnownList,
        listener: Listener,
        budget: Budget,
        acknowledged: Mapping[str, str],
        required: float | None = None,
    ) -> None:
        """The report's command tells the two apart. `required` is the coverage that is asked for."""
        self._pair, self._report, self._budget = pair, report, budget
        self._acknowledged, self._required = acknowledged, required
        self.judge = Judge(pair, report, known, listener, budget, finds=report.command == "check")
        self._fixed: list[FixedCases] = []
        self._goldens: ReachedGoldens | None = None
        self._tests: OwnTests | None = None

    def run(
        self, suites: Sequence[str], seed: int, goldens: Sequence[Golden] = (), tests: OwnTests | None = None
    ) -> Report:
        judge, watched = self.judge, self._pair.watched
        judge.listener(BudgetSet(self._budget.ends))
        self._report.seed, self._tests = seed, tests
        self._fixed = sorted(
            (FixedCases(judge, name) for name in suites if name != "golden"), key=_claimed_first
        )
        self._goldens = ReachedGoldens(judge, watched, goldens) if watched and "golden" in suites else None
        with interruptible(self._report):
            try:
                run_streams(list(self._streams(seed)), self._budget)
            finally:
                if watched and judge.finds:
                    watched.reach.save()
            self._finish()
        return self._report

    def compare(self, saved: Sequence[Case]) -> Report:
        """Compare only these cases, with no search."""
        with interruptible(self._report):
            for name in dict.fromkeys(case.SUITE for case in saved):
                cases = [case for case in saved if name == case.SUITE]
                self.judge.listener(PhaseStarted(name, "comparing saved cases", len(cases)))
                self.judge.run_fixed(name, cases, lambda: False)
                gaps = self._report.suites[name].unsupported
                self._report.problems += [
                    f"a saved case could not be compared: {gap}" for gap in sorted(gaps)
                ]
            self._finish()
        return self._report

    def _streams(self, seed: int) -> Iterator[Stream]:
        judge, watched, suites = self.judge, self._pair.watched, self._fixed
        config = next((fixed for fixed in suites if fixed.name == "config"), None)
        combines = not judge.finds or any(map(is_validation, self._pair.edits.python_files))
        options, *combinations = combination_streams(judge, seed) if config and combines else [None]
        yield from [self._tests.stream()] if self._tests else ()
        yield from [options] if options else ()
        for fixed in suites:
            yield from (fixed.leading(), exact_stream(judge, fixed))
        yield from [self._goldens.stream()] if self._goldens else ()
        yield from filter(None, combinations[:1])
        yield from (stream for fixed in suites for stream in fixed.reaching())
        if watched and judge.finds and not self._budget.is_limited:
            yield from (known_stream(judge, watched, fixed.name) for fixed in suites)
        yield from (fixed.stale() for fixed in suites)
        yield from filter(None, combinations[1:])
        for fixed in suites:
            if self._budget.is_limited and not (fixed is config and combines):
                yield search_stream(judge, fixed, seed)
            yield fixed.newly_listed() if judge.finds else fixed.others()

    def _finish(self) -> None:
        judge, report, watched = self.judge, self._report, self._pair.watched
        parts: list[FixedCases | ReachedGoldens | OwnTests | None] = [
            *self._fixed,
            self._goldens,
            self._tests,
        ]
        left_out = [item for part in parts if part for item in part.left_out()]
        for name in list(judge.searches):
            self._finish_suite(name, sum(item.cases for item in left_out if item.suite == name), left_out)
        if judge.finds:
            report.problems += [
                *self._shortfalls(left_out),
                *(self._goldens.problems() if self._goldens else ()),
            ]
        report.remarks += [
            f"not reported, since a fresh process did not repeat it: {summary}"
            for summary in judge.grouping.unsteady.values()
        ]
        changes = [*judge.grouping.changes, *(self._tests.changes if self._tests else ())]
        blamed = self._point_at_hunks(changes)
        add_changes(report, self._pair, changes, self._acknowledged, judge.outputs)
        if watched:
            add_coverage(report, watched, left_out, self._required, blamed)
            if judge.finds and (doubt := watched.reach.doubt):
                report.remarks.append(f"no case was ruled out, since {doubt}")

    def _point_at_hunks(self, changes: list[Change]) -> dict[str, tuple[str, int]]:
        if not self._pair.watched:
            return {}
        pointer, findings = (
            Pointer(self._pair.watched, self._pair.base, self.judge.listener),
            self._report.findings,
        )
        findings[:] = [
            item if item.known or item.suite == "history" else pointer.at_finding(item) for item in findings
        ]
        with self._budget:
            changes[:] = map(pointer.at_change, changes)
        return {name: (hunk.file, hunk.line) for name, hunk in pointer.blamed.items()}

    def _finish_suite(self, name: str, not_run: int, left_out: Sequence[LeftOut]) -> None:
        judge, report, search = self.judge, self._report, self.judge.searches[name]
        if not judge.finds:
            self._add_notes(name)
            if search.result.cases == search.result.verdicts.get("unsupported", 0):
                report.problems.append(f"the {name} suite compared nothing")
            report.problems += search.gaps.problems()
        elif search.result.cases or not not_run:
            with search.on_the_clock():
                # The few that a change reaches may all be of a sort that is expected not to run.
                search.finish(whole=not not_run, may_be_hollow=bool(not_run))
            if judge.hangs[name].are_too_many():
                cut = sum(item.cases for item in left_out if item.suite == name and item.may_reach)
                judge.hangs[name].report(report, name, cut)
        elif not any(finding.suite == name for finding in report.findings):
            del report.suites[name]

    def _add_notes(self, suite: str) -> None:
        """Of the suite's own notes, the lines speak of a whole run, but the tables hold for any cases."""
        is_tallied = suite != "speculative" and (suite != "config" or self.judge.watchers)
        notes = self._pair.head.suite(suite).notes() if is_tallied else {}
        depths = [f"{count:,} {depth}" for (name, depth), count in self.judge.depths.items() if name == suite]
        lines = [f"by depth: {', '.join(depths)}"] if len(depths) > 1 else []
        fixed = (item for own in self._fixed if own.name == suite for item in own.left_out())
        if cut := sum(item.cases for item in fixed if item.may_reach):
            lines.append(f"the budget ended before {plural(cut, 'fixed case')} had run")
        self._report.suites[suite].notes = notes | {"lines": lines}

    def _shortfalls(self, left_out: Sequence[LeftOut]) -> Iterator[str]:
        """A budget that ends before the change is covered leaves no pass."""
        watched, advice = self._pair.watched, "raise --budget, or leave it out"
        launched = watched.launched_places() if watched else set()
        missed = [item for item in watched.not_run() if item.place not in launched] if watched else []
        for item in left_out:
            if not (item.may_reach and item.cases) or self.judge.hangs[item.suite].are_too_many():
                continue
            result = self._report.suites.get(item.suite)
            if missed:
                cause = f"no case has yet run {plural(len(missed), 'changed statement')}"
            elif not (result and result.cases):
                cause = "no time for the first"
            elif watched and not watched.edits.statements:
                cause = "the change has no statement that could show what ran"
            else:
                continue
            waiting = f"{item.cases:,} {item.suite} cases still to run"
            yield f"the budget ended with {waiting}, and {cause}; {advice}"
        for fixed in (fixed for fixed in self._fixed if fixed.is_unplanned):
            yield f"the budget ended before the {fixed.name} cases were chosen; {advice}"


def _claimed_first(fixed: FixedCases) -> bool:
    return not fixed.is_claimed


def acknowledge(report: Report, reasons: Mapping[str, str]) -> None:
    """Mark as known each lost fix and each failing test that was meant."""
    for index, finding in enumerate(report.findings):
        if finding.suite in ("history", "tests") and finding.id in reasons:
            reason = f"acknowledged: {reasons[finding.id]}"
            report.findings[index] = dataclasses.replace(finding, known=True, reason=reason)
