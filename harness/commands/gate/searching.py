"""Streams of cases that are made for a change: aimed at its functions, or drawn and steered toward it."""

from __future__ import annotations

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence

from vllm_harness.commands.gate.fixed_cases import FixedCases
from vllm_harness.commands.gate.judging import Judge
from vllm_harness.records.events import PhaseStarted
from vllm_harness.runner.following.aiming import Aiming
from vllm_harness.runner.following.record import key_of
from vllm_harness.runner.following.steering import Compass
from vllm_harness.runner.loop import Stop, Stream
from vllm_harness.strategies.case import Case

SEARCH_SECONDS = 30.0  # with no budget
_AIMED_ROUNDS, _AIMED_SECONDS_EACH, _MOST_AIMED_SECONDS = 3, 25.0, 120.0  # likewise
_SEARCHED_SHARE, _LEAST_SEARCHED = 4, 10  # one in so many of the drawn cases is run

Rounds = Iterator[Sequence[Case]]


def exploring(
    judge: Judge,
    suite: str,
    title: str,
    rounds: Rounds,
    weight: float,
    seconds: float = math.inf,
    batch: int = 300,
) -> Stream:
    """A round is made only once the one before it has run, so it can build on those results."""
    pending: list[Case] = []

    def advance(stop: Stop) -> bool:
        while not (judge.report.new_findings or judge.hangs[suite].are_too_many()):
            if stop():
                return True
            if not pending:
                with judge.budget:
                    if (cases := next(rounds, None)) is None:
                        return False
                pending.extend(cases)
                continue
            judge.listener(PhaseStarted(suite, title))
            ran = set(map(id, judge.explore(suite, pending[:batch], stop)))
            pending[:] = [case for case in pending if id(case) not in ran]
        return False

    return Stream(advance, weight, seconds)


def exact_stream(judge: Judge, fixed: FixedCases) -> Stream:
    """Cases that have no reference, and so can only be compared with the base."""

    def rounds() -> Rounds:
        if fixed.is_claimed:
            yield judge.pair.head.suite(fixed.name).exact_cases()

    return exploring(
        judge, fixed.name, "comparing output with the base", rounds(), 6 * fixed.is_claimed or 0.1
    )


def aimed_streams(judge: Judge, suites: Sequence[FixedCases], seed: int) -> Iterator[Stream]:
    if not (watched := judge.pair.watched) or not (
        count := len((aiming := Aiming(watched, seed)).functions())
    ):
        return
    aimers = [fixed for fixed in suites if watched.suite(fixed.name).AIMS]

    @functools.cache
    def tried() -> dict[str, dict[str, Case]]:
        return {
            fixed.name: dict(fixed.cases) for fixed in aimers if fixed.name == "config" or fixed.is_listed
        }

    def rounds(own: str) -> Rounds:
        for _ in range(10 * _AIMED_ROUNDS if judge.budget.is_limited else _AIMED_ROUNDS):
            if own in tried():
                yield from (cases for _, cases in aiming.round(tried(), only=own))

    seconds = min(count * _AIMED_SECONDS_EACH, _MOST_AIMED_SECONDS)
    for fixed in aimers:
        yield exploring(judge, fixed.name, "aiming at the changed functions", rounds(fixed.name), 4, seconds)


def search_stream(judge: Judge, fixed: FixedCases, seed: int) -> Stream:
    """With no budget, it goes beyond one round only while some changed statement has yet to run."""
    watched, suite, rng = judge.pair.watched, judge.pair.head.suite(fixed.name), random.Random(seed)

    def rounds() -> Rounds:
        if (
            watched
            and judge.finds
            and not (watched.edits.statements and _came_near(Compass(watched).closeness, fixed))
        ):
            return
        tried = dict(fixed.cases)
        for number in itertools.count():
            if number and watched and not (judge.budget.is_limited or watched.not_run()):
                return
            cases = suite.fuzz_cases(rng.getrandbits(48), number)
            if watched and watched.edits.files:
                aimed = Compass(watched).aimed(fixed.name, tried, cases, rng)
                cases = aimed[: max(_LEAST_SEARCHED, len(aimed) // _SEARCHED_SHARE)]
                tried |= {key_of(fixed.name, case): case for case in cases}
            if not cases:
                return
            yield cases

    return exploring(judge, fixed.name, "searching near the change", rounds(), 1, SEARCH_SECONDS, 50)


def _came_near(closeness: Callable[[str], tuple[int, bool]], fixed: FixedCases) -> bool:
    return any(any(closeness(key)) for key in fixed.known_keys())
