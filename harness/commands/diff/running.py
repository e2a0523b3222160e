"""Runs a diff within its budget, and accounts for what it compared."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Sequence

from vllm_harness.commands.diff.grouping import Grouping
from vllm_harness.commands.diff.nearest import NearestFirst
from vllm_harness.commands.diff.pair import Comparison, Pair
from vllm_harness.commands.diff.plan import EnginePlan, Stream, aimed_streams, result_streams
from vllm_harness.commands.diff.source import ChangedSource
from vllm_harness.files.known import ExpectedGap
from vllm_harness.records.change import Change
from vllm_harness.records.changed import LeftOut
from vllm_harness.records.events import CaseFinished, Listener, PhaseStarted, ignore
from vllm_harness.records.report import Report, SuiteResult
from vllm_harness.records.suite_names import SEARCH_SUITES
from vllm_harness.runner.gaps import Gaps
from vllm_harness.runner.search import count_outcome
from vllm_harness.strategies.case import Case

_SEARCH_SHARE = 0.85  # of the budget; the rest is for the last case, and for shrinking what it showed


class Diff:
    def __init__(
        self, pair: Pair, budget: float, listener: Listener = ignore, expected: Sequence[ExpectedGap] = ()
    ) -> None:
        began = time.monotonic()
        self._pair, self._listener = pair, listener
        self._search_ends = began + _SEARCH_SHARE * budget
        self._grouping = Grouping(pair, overdue=lambda: time.monotonic() > began + budget)
        self._engines: EnginePlan | None = None
        self._runnable: collections.Counter[tuple[str, str]] = collections.Counter()
        self._gaps = {name: Gaps(pair.head, name, expected, pair.base) for name in SEARCH_SUITES}
        self.left_out: list[LeftOut] = []
        self.report = Report("diff", pair.head.target.to_json(), extra={"base": pair.base.target.to_json()})

    def search(self, suites: Sequence[str], source: ChangedSource, seed: int) -> list[Change]:
        self.report.seed = seed
        others = [name for name in suites if name != "config"]
        streams = [stream for name in others for stream in result_streams(self._pair, name, source, seed)]
        if "config" in suites:
            self._listener(PhaseStarted("config", "reading the options of both sides"))
            self._engines = EnginePlan(self._pair, source, seed)
            self._grouping.process("config", self._engines.lone.values())
            # The other suites are slow to start. Whatever they overrun comes out of the later streams.
            first, *later = self._engines.streams()
            streams = [first, *streams, *later]
        streams += aimed_streams(
            self._pair, suites, self._engines.lone.keys() if self._engines else set(), seed
        )
        if (watched := self._pair.watched) and watched.edits.files:
            nearest = NearestFirst(watched, seed)
            for stream in streams:
                stream.nearest = nearest
        waiting = self._share_time(streams)
        spare = [
            Stream(item.suite, "the other cases", iter([item.apart]), 1, 50) for item in streams if item.apart
        ]
        for stream in self._share_time(spare):
            stream.next_batch()
        for name in suites:
            count = sum(len(stream.pending) for stream in spare if stream.suite == name)
            self.left_out.append(LeftOut(name, count, may_reach=False))
        for name in suites:
            self._add_notes(
                name, [stream.title for stream in waiting if stream.suite == name and not stream.endless]
            )
        return self._finish(suites)

    def _share_time(self, streams: list[Stream]) -> list[Stream]:
        """Gives those that the time did not suffice for."""
        # What one stream leaves of its share goes to the later ones, and then to those that were cut short.
        waiting = streams
        while waiting:
            weights = [stream.weight for stream in waiting]
            shares = [weight / sum(weights[index:]) for index, weight in enumerate(weights)]
            waiting = [
                stream for stream, share in zip(waiting, shares, strict=True) if self._draw(stream, share)
            ]
            if time.monotonic() >= self._search_ends:
                break
        return waiting

    def compare(self, saved: Sequence[Case]) -> list[Change]:
        """Only these cases, with no search."""
        suites = list(dict.fromkeys(case.SUITE for case in saved))
        for name in suites:
            cases = [case for case in saved if name == case.SUITE]
            self._listener(PhaseStarted(name, "comparing saved cases", len(cases)))
            gaps = {comparison.gap for comparison in self._run(name, cases, lambda: False)} - {None}
            self.report.problems += [
                f"a saved case could not be compared: {gap}" for gap in sorted(map(str, gaps))
            ]
        return self._finish(suites)

    def _draw(self, stream: Stream, share: float) -> bool:
        """Run a stream for its share of the time that is left. False once it has no more cases."""
        now = time.monotonic()
        ends = now + share * (self._search_ends - now)
        result = self.report.suites.setdefault(stream.suite, SuiteResult())
        if share < 1 and ends - now < stream.least_seconds:
            return True
        self._listener(PhaseStarted(stream.suite, f"comparing {stream.title}"))
        # However short the budget, each suite gets to compare something.
        while time.monotonic() < ends or not result.cases:
            began = time.monotonic()
            if not (cases := stream.next_batch()):
                return False
            result.seconds += time.monotonic() - began
            batch = cases if result.cases else cases[:1]
            compared = self._run(
                stream.suite, batch, lambda: bool(result.cases) and time.monotonic() >= ends, stream.explores
            )
            stream.done(comparison.case for comparison in compared)
        return True

    def _run(
        self, suite: str, cases: Sequence[Case], stop: Callable[[], bool], explores: bool = False
    ) -> list[Comparison]:
        began = time.monotonic()
        result = self.report.suites.setdefault(suite, SuiteResult())
        comparisons = self._pair.compare_all(cases, stop)
        for comparison in comparisons:
            base, head = comparison.base.outcome, comparison.head.outcome
            outcome = base if base.verdict == "unsupported" else head
            count_outcome(result, outcome)
            self._listener(CaseFinished(suite, outcome.verdict))
            depth = suite, getattr(comparison.case, "upto", comparison.case.TYPE)
            self._runnable[depth] += base.verdict != "unsupported"
            if head.verdict == "unsupported" and not (explores and base.verdict == "unsupported"):
                self._gaps[suite].note(comparison.case, head.message)
            if suite == "config" and self._engines:
                self._engines.observe(comparison)
                self._pair.base.suite(suite).observe(comparison.base.trial)
            if suite != "config" or self._engines:
                self._pair.head.suite(suite).observe(comparison.head.trial)
        self._grouping.process(suite, comparisons)
        result.seconds += time.monotonic() - began
        return comparisons

    def _add_notes(self, suite: str, unfinished: Sequence[str]) -> None:
        """Of the suite's own notes, the lines speak of a whole run, but the tables hold for any cases."""
        notes = {} if suite == "speculative" else self._pair.head.suite(suite).notes()
        depths = [f"{count:,} {depth}" for (name, depth), count in self._runnable.items() if name == suite]
        lines = [f"by depth: {', '.join(depths)}"] if len(depths) > 1 else []
        lines += [f"the budget ended before these did: {'; '.join(unfinished)}"] if unfinished else []
        self.report.suites[suite].notes = notes | {"lines": lines}

    def _finish(self, suites: Sequence[str]) -> list[Change]:
        for name in suites:
            result = self.report.suites[name]
            if result.cases == result.verdicts.get("unsupported", 0):
                self.report.problems.append(f"the {name} suite compared nothing")
            self.report.problems += self._gaps[name].problems()
        self.report.remarks += [
            f"not reported, since a fresh process did not repeat it: {summary}"
            for summary in self._grouping.unsteady.values()
        ]
        return self._grouping.changes
