"""`check --since`: the goldens and fixed cases that a change can reach, then a search near them."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import random
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from vllm_harness.commands.follow.accounting import add_coverage
from vllm_harness.commands.follow.aiming import Aiming
from vllm_harness.commands.follow.reach import Nearness, key_of
from vllm_harness.commands.follow.screening import suspects
from vllm_harness.commands.follow.steering import Compass
from vllm_harness.commands.follow.tree import joint_digest
from vllm_harness.commands.follow.watching import WatchedSession, probe_of
from vllm_harness.commands.hangs import Hangs
from vllm_harness.commands.since import excuse_inherited_goldens
from vllm_harness.files.known import KnownList
from vllm_harness.inside.places import Statement
from vllm_harness.records.changed import LeftOut
from vllm_harness.records.events import Listener, PhaseStarted
from vllm_harness.records.finding import Violation
from vllm_harness.records.report import Report, interruptible
from vllm_harness.records.trial import Trial
from vllm_harness.reports.text import plural
from vllm_harness.runner.goldens import run_goldens
from vllm_harness.runner.search import Search
from vllm_harness.runner.session import Session
from vllm_harness.strategies.case import Case
from vllm_harness.suites.golden.format import Golden

SEARCH_SECONDS = 30.0  # with no budget
_AIMED_ROUNDS, _AIMED_SECONDS_EACH, _MOST_AIMED_SECONDS = 3, 25.0, 600.0  # likewise
_SEARCHED_SHARE = 4  # one in so many of the drawn cases is run
_LEAST_SEARCHED = 10


@dataclass(eq=False)
class _Part:
    """One suite's share of the run."""

    name: str
    search: Search
    cases: dict[str, Case] | None = (
        None  # the fixed and then the searched, by key; None until they are listed
    )
    waiting: dict[str, Nearness] = field(default_factory=dict)
    apart: int = 0
    hangs: Hangs = field(default_factory=Hangs)


class Gate:
    def __init__(
        self,
        session: WatchedSession,
        base: Session,
        known: KnownList,
        listener: Listener,
        budget: float | None = None,
    ) -> None:
        """With no `budget`, every fixed case that may reach the change is run."""
        self._session, self._base, self._known, self._listener = session, base, known, listener
        self._reach, self._has_budget = session.reach, budget is not None
        self._ends = time.monotonic() + (budget or math.inf)
        self._left_out: list[LeftOut] = []
        self._report = Report("check", session.target.to_json(), extra={"base": base.target.to_json()})

    def run(
        self, suites: Sequence[str], goldens: Sequence[Golden], seed: int, required: float | None
    ) -> Report:
        with interruptible(self._report) as report:
            try:
                parts = [self._plan(name) for name in suites if name != "golden"]
                if "golden" in suites:
                    self._run_goldens(goldens)
                self._run_fixed(parts)
                for part in parts:
                    self._finish(part)
            finally:
                self._reach.save()
            if self._session.edits.statements and not any(part.hangs.are_too_many() for part in parts):
                self._report.seed = seed
                aiming = [part for part in parts if part.search.suite.AIMS]
                has_aimed = self._aim(aiming, seed)
                done = aiming if has_aimed and not self._has_budget else []
                self._search_near([part for part in parts if part not in done], seed)
            self._account(parts, required)
        return report

    def _plan(self, name: str) -> _Part:
        search = Search(self._session, name, self._report, self._listener, self._known, base=self._base)
        part, planned = _Part(name, search), self._reach.plans.get(name, ())
        with search.on_the_clock():
            # Even to list a suite's cases takes a worker. But a change to its own files may add to the list.
            is_apart = planned and all(self._is_apart(key) for key in (f"{name} plan", *planned))
            if is_apart and not self._claims_a_file(part):
                part.apart = len(planned)
            else:
                nearness = {key: self._reach.nearness(key) for key in self._listed(part)}
                part.waiting = {key: value for key, value in nearness.items() if value != Nearness.APART}
                part.apart = len(nearness) - len(part.waiting)
        return part

    def _claims_a_file(self, part: _Part) -> bool:
        return any(map(part.search.suite.claims, self._session.edits.files))

    def _listed(self, part: _Part) -> dict[str, Case]:
        if part.cases is None:
            self._listener(PhaseStarted(part.name, "choosing cases"))
            with self._session.gathering(f"{part.name} plan"):
                part.cases = {key_of(part.name, case): case for case in part.search.suite.check_cases()}
            self._reach.plans[part.name] = list(part.cases)
            self._record(f"{part.name} plan")
        return part.cases

    def _is_apart(self, key: str) -> bool:
        return self._reach.nearness(key) == Nearness.APART

    def _record(self, key: str, *, passed: bool = True) -> None:
        """What did not pass is run every time, so that it is never out of a report."""
        if passed and (seen := self._session.seen.get(key)) and seen.trace:
            self._reach.record(key, seen.trace)

    def _run_goldens(self, goldens: Sequence[Golden]) -> None:
        chosen = [golden for golden in goldens if not self._is_apart(_golden_key(golden))]
        self._left_out.append(LeftOut("golden", len(goldens) - len(chosen), may_reach=False))
        if goldens and not chosen:
            return
        run_goldens(self._session, chosen, self._report, self._listener)
        if len(chosen) < len(goldens):
            self._allow_hollow("golden")
        excuse_inherited_goldens(self._report, self._session, self._base, chosen)
        for golden, result in zip(chosen, self._report.goldens, strict=True):
            own = (
                key_of(suite, item.case)
                for item in golden.check
                for suite in ("", item.suite or item.case.SUITE)
            )
            self._session.join(_golden_key(golden), own)
            self._record(_golden_key(golden), passed=result.status == "holds")

    def _run_fixed(self, parts: Sequence[_Part]) -> None:
        for part in parts:
            self._replay_known(part)
        # With a budget, a lane gets its share of each step's time, and then whatever the others left.
        for nearness, shared in itertools.product(Nearness, (True, False)):
            busy = [part for part in parts if nearness in part.waiting.values()]
            busy.sort(key=lambda part: (not self._claims_a_file(part), len(part.waiting)))
            lanes = [(part, keys) for part in busy for keys in self._lanes(part, nearness)]
            for index, (part, keys) in enumerate(lanes):
                self._run(part, self._in_order(part, keys), self._share(len(lanes) - index if shared else 1))

    def _lanes(self, part: _Part, nearness: Nearness) -> Iterable[list[str]]:
        """With a budget, one for each last stage, or the many shallow cases would leave no time to serve."""
        cases, lanes = self._listed(part), collections.defaultdict(list)
        for key, value in part.waiting.items():
            if value == nearness:
                lanes[getattr(cases[key], "upto", "") if self._has_budget else ""].append(key)
        return lanes.values()

    def _replay_known(self, part: _Part) -> None:
        """Only those that the change can reach, and with no budget. The rest wait until one is met."""
        if part.waiting:
            entries = {key_of(part.name, entry.case): entry for entry in part.search.triage.matcher.known}
            chosen = [] if self._has_budget else [key for key in entries if not self._is_apart(key)]
            with part.search.on_the_clock():
                part.search.replay_known(lambda entry: key_of(part.name, entry.case) in chosen)
            for key in chosen:
                self._record(key)

    def _in_order(self, part: _Part, keys: list[str]) -> list[Case]:
        """Where time may run out: first what the change names, and what enters code that no other has."""
        cases = self._listed(part)
        if self._has_budget:
            compass, covering = Compass(self._session), self._reach.covering(keys)
            keys = sorted(keys, key=lambda key: (not compass.mentions(cases[key]), key not in covering))
        return [cases[key] for key in keys]

    def _share(self, among: int) -> Callable[[], bool]:
        now = time.monotonic()
        ends = now + (self._ends - now) / among
        return lambda: time.monotonic() >= ends

    def _run(
        self, part: _Part, cases: Sequence[Case], time_is_up: Callable[[], bool], title: str = ""
    ) -> None:
        search, unclear = part.search, dict[str, bool]()

        def witness(trial: Trial[Case], violations: Sequence[Violation], seconds: float) -> None:
            part.hangs.note(trial, violations, seconds)
            key, is_unsupported = key_of(part.name, trial.case), trial.outcome.verdict == "unsupported"
            if part.waiting.pop(key, None) is None:
                return
            if violations or is_unsupported:
                unclear[key] = is_unsupported
            else:
                self._record(key)  # at once, so that an interrupted run leaves what it learnt

        def stop() -> bool:
            # However short the budget, each suite gets to run something.
            return part.hangs.are_too_many() or (bool(search.result.cases) and time_is_up())

        if stop():
            return
        with search.on_the_clock():
            self._listener(PhaseStarted(part.name, title or "running cases", None if title else len(cases)))
            sightings = search.triage.still_open(search.run(cases, stop, witness))
            failed = {key_of(part.name, case) for case, _ in sightings}
            has_lost_cases = any(unclear.values()) and search.has_lost_cases()
            for key, is_unsupported in unclear.items():
                self._record(key, passed=key not in failed and not (is_unsupported and has_lost_cases))
            if sightings:
                self._listener(PhaseStarted(part.name, "shrinking and confirming"))
                search.triage.process(sightings)

    def _finish(self, part: _Part) -> None:
        search, report = part.search, self._report
        if search.result.cases or not part.apart:
            with search.on_the_clock():
                search.finish(whole=not (part.apart or part.waiting))
        if part.apart:
            self._allow_hollow(part.name)
        if part.hangs.are_too_many():
            part.hangs.report(report, part.name, len(part.waiting))
        else:
            self._left_out.append(LeftOut(part.name, len(part.waiting), may_reach=True))
            if part.waiting and (shortfall := self._shortfall(part)):
                report.problems.append(
                    f"the budget ended with {len(part.waiting):,} {part.name} cases still to run, "
                    f"and {shortfall}; raise --budget, or leave it out"
                )
        self._left_out.append(LeftOut(part.name, part.apart, may_reach=False))

    def _shortfall(self, part: _Part) -> str:
        """Why the cases that have run do not cover the change, if they do not."""
        if part.search.result.cases <= self._session.jobs:
            return "no time for more than its first"
        if missed := self._session.not_run():
            return f"no case has yet run {plural(len(missed), 'changed statement')}"
        return (
            "" if self._session.edits.statements else "the change has no statement that could show what ran"
        )

    def _allow_hollow(self, suite: str) -> None:
        """The few that a change reaches may all be of a sort that is expected not to run."""
        with contextlib.suppress(ValueError):
            self._report.problems.remove(f"the {suite} suite tested nothing")

    def _aim(self, parts: Sequence[_Part], seed: int) -> bool:
        """Whether there was anything to aim at. With a budget, it may take half of what is left."""
        aiming, by_name = Aiming(self._session, seed), {part.name: part for part in parts}
        if not (count := len(aiming.functions())) or not parts or time.monotonic() >= self._ends:
            return False
        ends = time.monotonic() + min(count * _AIMED_SECONDS_EACH, _MOST_AIMED_SECONDS)
        time_is_up = self._share(2) if self._has_budget else lambda: time.monotonic() >= ends
        tried, has_aimed = {part.name: self._listed(part) for part in parts}, False
        for _ in range(10 * _AIMED_ROUNDS if self._has_budget else _AIMED_ROUNDS):
            for name, cases in aiming.round(tried, self._in_findings()):
                part, has_aimed = by_name[name], True
                self._listener(PhaseStarted(name, "aiming at the changed functions"))
                with part.search.on_the_clock():
                    found = suspects(part.search, self._base, cases, time_is_up)
                if found:
                    self._run(part, found, lambda: False, "examining what only the change fails")
                if time_is_up() or part.hangs.are_too_many():
                    return True
        return has_aimed

    def _in_findings(self) -> list[Statement]:
        """The changed statements that the case of a new finding ran."""
        keys = (key_of(suite, item.case) for item in self._report.new_findings for suite in ("", item.suite))
        lines = {line for key in keys if (seen := self._session.seen.get(key)) for line in seen.lines}
        return [item for item in self._session.edits.statements if probe_of(item) in lines]

    def _search_near(self, parts: Sequence[_Part], seed: int) -> None:
        """With no budget, it goes beyond one round only while some changed statement has yet to run."""
        rng = random.Random(seed)
        self._ends = self._ends if self._has_budget else time.monotonic() + SEARCH_SECONDS
        near, rounds = self._nearest(parts), collections.Counter[str]()
        while near and time.monotonic() < self._ends:
            part = near.pop(0)
            is_done = rounds[part.name] and not (self._has_budget or self._session.not_run())
            if is_done or part.hangs.are_too_many() or self._report.new_findings:
                continue
            time_is_up, tried = self._share(len(near) + 1), self._listed(part)
            with part.search.on_the_clock():
                drawn = part.search.suite.fuzz_cases(rng.getrandbits(48), rounds[part.name])
                aimed = Compass(self._session).aimed(part.name, tried, drawn, rng)
            rounds[part.name] += 1
            if cases := aimed[: max(_LEAST_SEARCHED, len(aimed) // _SEARCHED_SHARE)]:
                self._run(part, cases, time_is_up, "searching near the change")
                tried |= {key_of(part.name, case): case for case in cases}
                near.append(part)

    def _nearest(self, parts: Sequence[_Part]) -> list[_Part]:
        """The suites that entered a changed function, or else a changed file, or else that claim one."""
        compass = Compass(self._session)
        closeness = [
            [compass.closeness(key) for key in self._reach.plans.get(part.name, ())] for part in parts
        ]
        for level in (0, 1):
            if near := [
                part for part, own in zip(parts, closeness, strict=True) if any(item[level] for item in own)
            ]:
                return near
        return list(filter(self._claims_a_file, parts))

    def _account(self, parts: Sequence[_Part], required: float | None) -> None:
        report = self._report
        for part in parts:
            if part.apart and not part.search.result.cases:
                del report.suites[part.name]
        if self._reach.doubt:
            report.remarks.append(f"no case was ruled out, since {self._reach.doubt}")
        elif self._reach.is_new:
            report.remarks.append(
                "no case was ruled out, since this run is the first to record what each reaches"
            )
        add_coverage(report, self._session, self._left_out, required)


def _golden_key(golden: Golden) -> str:
    return f"golden {joint_digest(map(repr, golden.check))}"
