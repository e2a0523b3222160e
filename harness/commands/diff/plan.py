"""Which cases a diff runs, and how its time is shared between them."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import cast

from vllm_harness.commands.diff.lone_options import lone_options
from vllm_harness.commands.diff.nearest import NearestFirst
from vllm_harness.commands.diff.pair import Comparison, Pair
from vllm_harness.commands.diff.source import ChangedSource
from vllm_harness.commands.follow.aiming import Aiming
from vllm_harness.commands.follow.reach import key_of
from vllm_harness.runner.session import Session
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.engine import corpus
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.combinations import Combinations, mention_count
from vllm_harness.strategies.engine.odd_configs import marked_if_odd
from vllm_harness.strategies.gpus import DEFAULT_GPU, GPUS
from vllm_harness.strategies.kernel.case import KernelCase
from vllm_harness.strategies.operator.case import OperatorCase
from vllm_harness.strategies.speculative.case import RunCase
from vllm_harness.suites.config.plan import ConfigSuite

_WORKER_START_SECONDS = 15
_A_RELEASES_FILES = 200  # such a change touches everything, and so points nowhere
_CASES_A_ROUND = 1200


@dataclass
class Stream:
    """A round is made only once the one before it has run, so it can build on those results."""

    suite: str
    title: str
    rounds: Iterator[Sequence[Case]]
    weight: float  # its share of the time
    batch: int  # cases between two looks at the differences
    endless: bool = False
    least_seconds: float = 0  # a smaller share would go on starting workers, so it is left to others
    builds_on_results: bool = False  # so that a case is of use even if it cannot reach the change
    explores: bool = False  # its cases may well be beyond the simulation, on both sides
    nearest: NearestFirst | None = None
    pending: list[Case] = field(default_factory=list)
    apart: list[Case] = field(default_factory=list)  # they run no changed code, and wait for spare time

    def next_batch(self) -> list[Case]:
        """Empty at the end. Cases stay pending until `done` is told of them."""
        while not self.pending and (cases := next(self.rounds, None)) is not None:
            self.pending = self._arranged(cases)
        return self.pending[: self.batch]

    def _arranged(self, cases: Sequence[Case]) -> list[Case]:
        if self.nearest is None or self.explores:
            return list(cases)
        if self.endless:
            return self.nearest.drawn(self.suite, cases)
        near, apart = self.nearest.fixed(self.suite, cases)
        if self.builds_on_results:
            return near + apart
        self.apart += apart
        return near

    def done(self, cases: Iterable[Case]) -> None:
        finished = set(map(id, cases))
        self.pending = [case for case in self.pending if id(case) not in finished]


def result_streams(pair: Pair, name: str, source: ChangedSource, seed: int) -> list[Stream]:
    """The cases of any suite but `config`. Of the fixed ones, the nearest come first."""
    suite = pair.head.suite(name)

    def urgency(case: Case) -> tuple[bool, bool]:
        if isinstance(case, KernelCase | OperatorCase):
            return not (case.spec and case.spec.where.partition(":")[0] in source.files), False
        return getattr(case, "method", "") not in source.words, isinstance(case, RunCase)

    def fixed() -> Iterator[Sequence[Case]]:
        yield sorted(suite.check_cases(), key=urgency)

    rng = random.Random(seed)
    drawn = (suite.fuzz_cases(rng.getrandbits(48), number) for number in itertools.count())
    weight = 12 if source.touches(suite.SOURCE) and len(source.files) < _A_RELEASES_FILES else 3
    return [
        Stream(name, "the fixed cases", fixed(), weight, 50),
        Stream(name, "a search", itertools.takewhile(bool, drawn), weight / 6, 50, endless=True),
    ]


def aimed_streams(pair: Pair, suites: Sequence[str], lone: Set[str], seed: int) -> Iterator[Stream]:
    """For each suite that aims. `lone` has the options that only one side has."""
    if not pair.watched or not (aiming := Aiming(pair.watched, seed)).functions():
        return
    names = [name for name in suites if pair.head.suite(name).AIMS]

    def rounds(own: str) -> Iterator[Sequence[Case]]:
        tried = {
            name: {key_of(name, case): case for case in pair.head.suite(name).check_cases()} for name in names
        }
        has_cases = True
        while has_cases:
            has_cases = False
            for _, cases in aiming.round(tried, only=own):
                has_cases = True
                yield [case for case in cases if lone.isdisjoint(case.features())]

    for name in names:
        yield Stream(
            name, "cases for each changed function", rounds(name), 12, 300, endless=True, explores=True
        )


class EnginePlan:
    """The cases of the config suite. Each side contributes its own options and guards."""

    def __init__(self, pair: Pair, source: ChangedSource, seed: int) -> None:
        self._source, self._seed = source, seed
        self._suites = _config_suite(pair.base), _config_suite(pair.head)
        self._spaces = pair.on_both(lambda session: _config_suite(session).space)
        self._plain = self._suites[1].bases
        self._combinations = [Combinations(plain, self._spaces, source.words) for plain in self._plain]
        self._planned: set[str] = set()
        self.lone = dict(lone_options(pair, self._spaces, self._plain[0]))

    def observe(self, comparison: Comparison) -> None:
        case = cast(EngineCase, comparison.case)
        if "accepted" in (comparison.base.outcome.verdict, comparison.head.outcome.verdict):
            for plain, combinations in zip(self._plain, self._combinations, strict=True):
                if plain.model in ("dense", case.model):
                    combinations.note_accepted(case)

    def streams(self) -> list[Stream]:
        about_gpus = any("capability" in word.lower() for word in self._source.words)
        about_builds = not self._source.is_only_validation
        on_default_gpu = self._rounds(lambda: self._fixed(_is_build_on_default_gpu))
        each_option = self._rounds(lambda: self._fixed(lambda case: case.upto == "config"))
        return [
            Stream(
                "config",
                "combinations of the main options",
                self._main_combinations(),
                9,
                300,
                builds_on_results=True,
            ),
            Stream("config", "each option", each_option, 4, 300),
            Stream("config", "builds", on_default_gpu, 3 if about_builds else 1, 10),
            Stream(
                "config",
                "builds on other GPUs",
                self._rounds(self._other_gpus),
                4 if about_gpus else 1,
                10,
                least_seconds=_WORKER_START_SECONDS,
            ),
            Stream("config", "a steered search", self._search(), 2, 300, endless=True),
        ]

    def _rounds(self, make: Callable[[], Iterable[EngineCase]]) -> Iterator[Sequence[Case]]:
        yield self._new(make())

    def _new(self, cases: Iterable[EngineCase]) -> list[EngineCase]:
        """Those that no stream has had, and that both sides have the options for."""
        new = {
            key: case
            for case in cases
            if (key := case.key()) not in self._planned and not case.features() & self.lone.keys()
        }
        self._planned.update(new)
        return list(new.values())

    def _mentioned_first(self, cases: Iterable[EngineCase]) -> list[EngineCase]:
        return sorted(
            cases, key=lambda case: (case.via != "flags", not mention_count(case, self._source.words))
        )

    def _main_combinations(self) -> Iterator[Sequence[Case]]:
        for plain, combinations in zip(self._plain, self._combinations, strict=True):
            yield self._new(combinations.singles())
            yield self._new(combinations.partner_pairs())
            pairs = (case for space in self._spaces for case in corpus.config_pairs(plain, space))
            yield self._new(self._mentioned_first([*combinations.triples(0), *pairs]))
            yield self._new(self._mentioned_first(combinations.triples(1)))

    def _fixed(self, wanted: Callable[[EngineCase], bool]) -> list[EngineCase]:
        cases = (case for suite in reversed(self._suites) for case in _engine_cases(suite.check_cases()))
        return self._mentioned_first(filter(wanted, cases))

    def _other_gpus(self) -> list[EngineCase]:
        """Each GPU costs a worker, so the oldest and the newest come first, and their quick cases."""
        by_age = sorted(GPUS, key=lambda name: GPUS[name].sm)
        order = list(dict.fromkeys(itertools.chain(*zip(by_age, reversed(by_age), strict=True))))
        cases = self._fixed(lambda case: case.gpu != DEFAULT_GPU)
        small = [case.replace(upto="build") for case in cases if len(case.features()) <= 4]
        return [
            case for part in (small, cases) for case in sorted(part, key=lambda case: order.index(case.gpu))
        ]

    def _search(self) -> Iterator[Sequence[Case]]:
        rng, words = random.Random(self._seed), tuple(self._source.words)
        while True:
            plain, combinations = rng.choice(list(zip(self._plain, self._combinations, strict=True)))
            cases = list(combinations.steps(rng, _CASES_A_ROUND // 2))
            # A guard that was added is only on the head, and one that was removed only on the base.
            for suite in self._suites:
                aimed = suite.steering.cases(plain, rng, _CASES_A_ROUND // 4, words)
                cases += [marked_if_odd(case.replace(upto="config", gpu=DEFAULT_GPU)) for case in aimed]
            yield self._new(rng.sample(cases, len(cases)))


def _config_suite(session: Session) -> ConfigSuite:
    return cast(ConfigSuite, session.suite("config"))


def _engine_cases(cases: Sequence[Case]) -> Sequence[EngineCase]:
    return cast(Sequence[EngineCase], cases)


def _is_build_on_default_gpu(case: EngineCase) -> bool:
    return case.upto != "config" and case.gpu == DEFAULT_GPU
