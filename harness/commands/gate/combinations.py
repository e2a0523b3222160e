"""Combinations of options, for a change to vLLM's validation. Each side brings its options and guards."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Iterable, Iterator
from typing import cast

from vllm_harness.commands.gate.judging import Judge
from vllm_harness.commands.gate.searching import Rounds, exploring
from vllm_harness.records.events import PhaseStarted
from vllm_harness.runner.comparing.lone_options import lone_options
from vllm_harness.runner.comparing.pair import Comparison
from vllm_harness.runner.loop import Stop, Stream
from vllm_harness.runner.session import Session
from vllm_harness.strategies.engine import corpus
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.combinations import Combinations, mention_count
from vllm_harness.strategies.engine.odd_configs import marked_if_odd
from vllm_harness.strategies.gpus import DEFAULT_GPU, GPUS
from vllm_harness.suites.config.plan import ConfigSuite

_SEARCH_SECONDS = 30.0  # with no budget
_CASES_A_ROUND, _MOST_NAMED = 1200, 300


def combination_streams(judge: Judge, seed: int) -> list[Stream]:
    """The first must come before any other. It reads the options, and tries those that the change names."""
    plan = functools.cache(lambda: _Plan(judge, seed))

    def read_options(_stop: Stop) -> bool:
        with judge.in_time("config"):
            named = plan().named
        judge.explore("config", named, judge.budget.is_spent)
        return False

    def rounds(name: str) -> Rounds:
        yield from getattr(plan(), name)()

    about_gpus = any("capability" in word.lower() for word in judge.pair.edits.words)
    streams = [
        Stream(read_options, 1),
        exploring(judge, "config", "combining the main options", rounds("main"), 9, _SEARCH_SECONDS),
        exploring(judge, "config", "searching among the options", rounds("search"), 3, _SEARCH_SECONDS),
    ]
    if about_gpus and judge.budget.is_limited:
        streams.append(
            exploring(judge, "config", "building on other GPUs", rounds("other_gpus"), 4, batch=10)
        )
    return streams


class _Plan:
    def __init__(self, judge: Judge, seed: int) -> None:
        judge.listener(PhaseStarted("config", "reading the options of both sides"))
        pair, self._seed, self._words = judge.pair, seed, judge.pair.edits.words
        self._suites = _config_suite(pair.base), _config_suite(pair.head)
        self._spaces = pair.on_both(lambda session: _config_suite(session).space)
        self._plain = self._suites[1].bases
        self._combinations = [Combinations(plain, self._spaces, self._words) for plain in self._plain]
        self._planned: set[str] = set()
        lone = dict(lone_options(pair, self._spaces, self._plain[0]))
        judge.lone.update(lone)
        judge.watchers.append(self._observe)
        judge.grouping.process("config", lone.values())
        self.named = self._new(itertools.islice(self._combinations[0].named(), _MOST_NAMED))

    def _observe(self, comparison: Comparison) -> None:
        if type(case := comparison.case) is not EngineCase:
            return
        self._suites[0].observe(comparison.base.trial)
        if "accepted" in (comparison.base.outcome.verdict, comparison.head.outcome.verdict):
            for plain, combinations in zip(self._plain, self._combinations, strict=True):
                if plain.model in ("dense", case.model):
                    combinations.note_accepted(case)

    def main(self) -> Iterator[list[EngineCase]]:
        """With the values that only the base's options take."""
        for plain, combinations in zip(self._plain, self._combinations, strict=True):
            yield self._new(combinations.singles())
            yield self._new(combinations.partner_pairs())
            pairs = (case for space in self._spaces for case in corpus.config_pairs(plain, space))
            yield self._new(self._mentioned_first([*combinations.triples(0), *pairs]))
            yield self._new(self._mentioned_first(combinations.triples(1)))
        self._new(self._suites[1].first_configs())
        yield self._new(self._suites[0].first_configs())

    def other_gpus(self) -> Iterator[list[EngineCase]]:
        """Each GPU costs a worker, so the oldest and the newest come first, and their quick cases."""
        by_age = sorted(GPUS, key=lambda name: GPUS[name].sm)
        order = list(dict.fromkeys(itertools.chain(*zip(by_age, reversed(by_age), strict=True))))
        cases = self._mentioned_first(
            case for case in self._suites[1].check_cases() if case.gpu != DEFAULT_GPU
        )
        small = [case.replace(upto="build") for case in cases if len(case.features()) <= 4]
        yield self._new(sorted(small, key=lambda case: order.index(case.gpu)))

    def search(self) -> Iterator[list[EngineCase]]:
        rng, words = random.Random(self._seed), tuple(sorted(self._words))
        while True:
            plain, combinations = rng.choice(list(zip(self._plain, self._combinations, strict=True)))
            cases = list(combinations.steps(rng, _CASES_A_ROUND // 2))
            # A guard that was added is only on the head, and one that was removed only on the base.
            for suite in self._suites:
                aimed = suite.steering.cases(plain, rng, _CASES_A_ROUND // 4, words)
                cases += [marked_if_odd(case.replace(upto="config", gpu=DEFAULT_GPU)) for case in aimed]
            yield self._new(rng.sample(cases, len(cases)))

    def _new(self, cases: Iterable[EngineCase]) -> list[EngineCase]:
        new = {key: case for case in cases if (key := case.key()) not in self._planned}
        self._planned.update(new)
        return list(new.values())

    def _mentioned_first(self, cases: Iterable[EngineCase]) -> list[EngineCase]:
        return sorted(cases, key=lambda case: (case.via != "flags", not mention_count(case, self._words)))


def _config_suite(session: Session) -> ConfigSuite:
    return cast(ConfigSuite, session.suite("config"))
