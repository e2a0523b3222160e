"""Streams of cases beyond the fixed ones. They count only where the two sides differ."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Sequence

from vllm_harness.commands.gate.fixed_cases import FixedCases
from vllm_harness.commands.gate.judging import Judge
from vllm_harness.records.events import PhaseStarted
from vllm_harness.runner.following.reach import ReachMap
from vllm_harness.runner.loop import Stop, Stream
from vllm_harness.strategies.case import Case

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


def search_stream(judge: Judge, fixed: FixedCases, seed: int) -> Stream:
    """Random cases, for what is left of a budget. In `check`, only of a suite that enters a changed file."""
    watched, suite, rng = judge.pair.watched, judge.pair.head.suite(fixed.name), random.Random(seed)

    def enters_a_changed_file(reach: ReachMap) -> bool:
        places = reach.in_files(judge.pair.edits.files)
        return any(reach.entered(key) & places for key in fixed.known_keys())

    def rounds() -> Rounds:
        if (
            watched
            and judge.finds
            and not (watched.edits.statements and enters_a_changed_file(watched.reach))
        ):
            return
        for number in itertools.count():
            if not (cases := suite.fuzz_cases(rng.getrandbits(48), number)):
                return
            yield cases

    return exploring(judge, fixed.name, "searching", rounds(), 1, batch=50)
