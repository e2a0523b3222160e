"""One suite's fixed cases, as streams: first those that cover a change, then the rest that may reach it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

from vllm_harness.commands.gate.judging import Judge
from vllm_harness.records.changed import LeftOut
from vllm_harness.records.events import PhaseStarted
from vllm_harness.runner.following.reach import Nearness
from vllm_harness.runner.following.record import key_of
from vllm_harness.runner.loop import Stop, Stream
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.combinations import mention_count
from vllm_harness.strategies.gpus import DEFAULT_GPU

# Each lane has its own share of a budget, or the many shallow cases would leave no time to serve. The numbers
# are its weight, and how many of its cases run between two looks at the results.
_LANES = {"cases": (4, 300), "output": (3, 4), "builds": (2, 10), "builds on other GPUs": (1, 10)}
_STALE_SECONDS = 60.0  # with no budget
_MOST_LEADING = 4  # of a kind, beyond those that cover the change


class FixedCases:
    def __init__(self, judge: Judge, name: str) -> None:
        self._judge, self.name = judge, name
        self._suite, self._watched = judge.pair.head.suite(name), judge.pair.watched
        self._done: set[str] = set()
        self._cases: dict[str, Case] | None = None
        self._nearness = functools.cache(self._nearness_of)
        self.is_claimed = any(map(self._suite.claims, judge.pair.edits.files))

    @property
    def cases(self) -> dict[str, Case]:
        """By key. Even to list them takes a worker."""
        if self._cases is None:
            self._judge.listener(PhaseStarted(self.name, "choosing cases"))
            with self._judge.search(self.name).on_the_clock(), self._judge.in_time(self.name):
                listed = self._watched.planned(self._suite) if self._watched else self._suite.check_cases()
            self._cases = {key_of(self.name, case): case for case in listed}
        return self._cases

    @property
    def is_listed(self) -> bool:
        return self._cases is not None

    def known_keys(self) -> Sequence[str]:
        """Return those that are recorded, unless the change may have added some."""
        recorded = self._watched.reach.record.plans.get(self.name) if self._watched else None
        is_trusted = not self.is_claimed and self._nearness(f"{self.name} plan") > Nearness.MAY_REACH
        return recorded if recorded and is_trusted and self._cases is None else list(self.cases)

    def leading(self) -> Stream:
        return self._stream("the cases that cover the change", self._leading, 6 + 6 * self.is_claimed, 6)

    def reaching(self) -> Iterator[Stream]:
        for lane, (weight, batch) in _LANES.items():
            choose = functools.partial(self._in_lane, lane, (Nearness.REACHES, Nearness.MAY_REACH))
            yield self._stream(f"running {lane}", choose, weight * (1 + self.is_claimed), batch)

    def stale(self) -> Stream:
        """An old record may not know that a case has come to run the change."""

        def choose() -> list[str]:
            is_wanted = self._watched and any(item.place.function for item in self._watched.not_run())
            return self._in_order(self._waiting((Nearness.STALE,))) if is_wanted else []

        return self._stream("running cases whose record is out of date", choose, 1, 20, _STALE_SECONDS)

    def newly_listed(self) -> Stream:
        """A search may list the target's own cases, among which are some that the record has never seen."""
        return self._stream(
            "running cases that have no record",
            lambda: self._in_order(self._waiting((Nearness.REACHES, Nearness.MAY_REACH))),
            2,
            20,
        )

    def others(self) -> Stream:
        return self._stream("running the other cases", lambda: self._waiting(tuple(Nearness)), 0.2, 50)

    def left_out(self) -> Iterator[LeftOut]:
        recorded = self._watched.reach.record.plans.get(self.name, []) if self._watched else []
        waiting = [key for key in (recorded if self._cases is None else self._cases) if key not in self._done]
        near = sum(self._nearness(key) <= Nearness.MAY_REACH for key in waiting)
        yield LeftOut(self.name, near, may_reach=True)
        yield LeftOut(self.name, len(waiting) - near, may_reach=False)

    @property
    def is_unplanned(self) -> bool:
        """Whether the budget ended before it was known which of its cases reach the change."""
        plan_is_apart = self._nearness(f"{self.name} plan") > Nearness.MAY_REACH
        return not self.is_listed and (self.is_claimed or not plan_is_apart)

    def _nearness_of(self, key: str) -> Nearness:
        return self._watched.reach.nearness(key) if self._watched else Nearness.MAY_REACH

    def _waiting(self, wanted: Sequence[Nearness]) -> list[str]:
        def chosen() -> list[str]:
            return [
                key for key in self.known_keys() if key not in self._done and self._nearness(key) in wanted
            ]

        # The list that counts is the target's own.
        return sorted(chosen(), key=self._nearness) if chosen() and self.cases else []

    def _in_lane(self, lane: str, wanted: Sequence[Nearness]) -> list[str]:
        return self._in_order([key for key in self._waiting(wanted) if _lane_of(self.cases[key]) == lane])

    def _in_order(self, keys: list[str]) -> list[str]:
        """First come those that the change names, and those that enter code which no other does."""
        novel = self._watched.reach.novel(keys) if self._watched else set()
        return sorted(keys, key=lambda key: (self._nearness(key), -self._mentions(key), key not in novel))

    def _mentions(self, key: str) -> int:
        case, edits = self.cases[key], self._judge.pair.edits
        if isinstance(case, EngineCase):
            return mention_count(case, edits.words)
        where = getattr(getattr(case, "spec", None), "where", "")
        return where.partition(":")[0] in edits.files or getattr(case, "method", "") in edits.words

    def _leading(self) -> list[str]:
        """Values come first, since they show the most. Of like cases, the cheapest stands for all."""
        if not (watched := self._watched) or not watched.edits.files:
            return []
        reach, waiting = watched.reach, self._in_order(self._waiting((Nearness.REACHES, Nearness.MAY_REACH)))
        waiting.sort(key=lambda key: _cost(self.cases[key]))
        values = [key for key in waiting if _lane_of(self.cases[key]) == "output"]
        # A change to a suite's own files, such as a model's, brings cases that have no record.
        new = [key for key in (*values, *waiting) if key not in reach.record.traces and self.is_claimed]
        chosen = [*new[:_MOST_LEADING], *reach.covering(values), *reach.covering(waiting)]
        chosen += [key for key in waiting if self._mentions(key)][:_MOST_LEADING]
        if files := {item.place.file for item in watched.not_run() if not item.place.function}:
            importers = reach.covering(self.known_keys(), importing=files) and self.cases
            chosen += reach.covering(
                sorted(importers, key=lambda key: _cost(self.cases[key])), importing=files
            )
        return list(dict.fromkeys(chosen))

    def _stream(
        self, title: str, choose: Callable[[], list[str]], weight: float, batch: int, seconds: float = 0
    ) -> Stream:
        judge, chosen = self._judge, functools.cache(choose)

        def advance(stop: Stop) -> bool:
            while keys := [key for key in chosen() if key not in self._done]:
                if judge.hangs[self.name].are_too_many():
                    return False
                if stop() and judge.may_stop(self.name):
                    return True
                judge.listener(PhaseStarted(self.name, title, len(chosen())))
                cases = [self.cases[key] for key in keys[: batch if judge.may_stop(self.name) else 1]]
                leading = choose == self._leading
                ran = judge.run_fixed(
                    self.name, cases, lambda: stop() and judge.may_stop(self.name), leading=leading
                )
                self._done.update(key_of(self.name, case) for case in ran)
            return False

        return Stream(advance, weight, seconds or float("inf"))


def _lane_of(case: Case) -> str:
    if not isinstance(case, EngineCase) or case.upto == "config":
        return "cases"
    return "output" if case.upto == "run" else "builds" if case.gpu == DEFAULT_GPU else "builds on other GPUs"


def _cost(case: Case) -> tuple[bool, bool, int]:
    """Another GPU takes a worker of its own, and tracing takes several times as long as the rest."""
    depth = ("", "config", "build", "compile", "serve", "run").index(getattr(case, "upto", ""))
    return getattr(case, "gpu", DEFAULT_GPU) != DEFAULT_GPU, getattr(case, "traced", False), depth
