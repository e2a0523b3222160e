"""The `speculative` suite: each method's dispatch, its output and its drafter, and the rejection sampler."""

from __future__ import annotations

import dataclasses
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from hypothesis import strategies as st

from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.trial import Oracle, Trial
from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.draw import draw_examples
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.run_strategies import request_lists
from vllm_harness.strategies.gpus import DEFAULT_GPU
from vllm_harness.strategies.plain import Table
from vllm_harness.strategies.speculative import corpus
from vllm_harness.strategies.speculative import strategies as search
from vllm_harness.strategies.speculative.case import METHOD, VERIFICATION, RunCase
from vllm_harness.strategies.speculative.dispatch import crossed_cases, dispatch_cases, spelling_cases
from vllm_harness.strategies.speculative.method_setups import KNOWN_METHODS, OWN_DRAFT, MethodSetup
from vllm_harness.strategies.speculative.sampler_cases import LOSSY_MODES, DistributionCase, VerifyCase
from vllm_harness.suites.base import Suite, SuiteOptions
from vllm_harness.suites.speculative.methods import Subject, choose_subjects, subject_of, take_survey
from vllm_harness.suites.speculative.oracles import dispatch, drafter_health, losslessness, sampler
from vllm_harness.suites.speculative.tally import Tally

T = TypeVar("T")

_TURNS = 3
_HANDLER = "vllm_harness.inside.speculative.handler:SpeculativeHandler"
# Triton would otherwise multiply float32 matrices with 10 bits of precision.
_ENVIRONMENT = (("TRITON_F32_DEFAULT", "ieee"), ("VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", "1"))

# Causes before their symptoms: a stray write also changes logits, and then perhaps the output.
_HEALTH = (
    losslessness.runs_to_the_end,
    drafter_health.drafts_are_in_the_vocabulary,
    drafter_health.writes_only_its_own_blocks,
    drafter_health.positions_follow_the_sequence,
    drafter_health.logits_equal_a_fresh_prefill,
    drafter_health.drafts_follow_their_logits,
    losslessness.stops_where_asked,
)
_LOSSLESSNESS = (
    losslessness.greedy_output_is_the_models,
    losslessness.greedy_output_is_as_without_speculation,
    losslessness.sampled_output_is_the_models,
    drafter_health.right_drafts_are_accepted,
    losslessness.features_are_honoured,
)


def _first_of(*oracles: Oracle) -> Oracle:
    def first(trial: Trial[Case]) -> list[Violation]:
        return next((found for oracle in oracles if (found := list(oracle(trial)))), [])

    return first


def _draw(strategy: st.SearchStrategy[T], count: int, chance: random.Random) -> list[T]:
    """Picked from many, because Hypothesis starts small and repeats itself, and a case here is costly."""
    examples = draw_examples(strategy, count=10 + 4 * count, seed=chance.getrandbits(48))
    return chance.sample(examples, min(count, len(examples)))


def _search_method(subject: Subject, chance: random.Random) -> Iterator[Case]:
    """One dispatch case, and a few runs that share an engine."""
    yield from _draw(dispatch_cases(subject.setup), 1, chance)
    if subject.obstacle:
        return
    [options] = _draw(search.engine_options(), 1, chance)
    scenarios = _draw(search.scenarios(options=options), 3, chance)
    if chance.random() < 1 / _TURNS:
        scenarios += _draw(search.crowds(), 1, chance)
    scenarios += [
        dataclasses.replace(corpus.WITH_FEATURES, options=options, sampled=drawn)
        for drawn in _draw(request_lists(), 2, chance)
    ]
    yield from map(subject.setup.run_case, scenarios)


class SpeculativeSuite(Suite):
    NAME = "speculative"
    FIRST_ROUNDS = 1
    SHRINK_STEPS = 40
    CHECK_MINUTES = 3
    SOURCE = r"spec_decode|sample|v1/core/|runner"

    def __init__(self, options: SuiteOptions, run: Callable[[Case], Outcome]) -> None:
        super().__init__(options, run)
        self._survey = functools.cache(functools.partial(take_survey, run))
        self._tally = Tally()
        self._setups: dict[tuple[str, tuple[str, ...]], MethodSetup] = {}  # by method and plugins

    @functools.cached_property
    def _subjects(self) -> list[Subject]:
        subjects = choose_subjects(self.options, self._survey(self.options.plugins), self.run)
        if not self.options.models:
            self._setups |= {(item.method.name, self.options.plugins): item.setup for item in subjects}
        return subjects

    def _modes(self, *, lossy: bool) -> list[str]:
        """The sampler is the same for every method, so a search of one method leaves it alone."""
        modes = {} if self.options.method else self._survey(self.options.plugins).modes
        return [mode for mode, known in modes.items() if known and (mode in LOSSY_MODES) == lossy]

    def worker(self, case: Case) -> WorkerSpec:
        device = self.options.device
        gpu = case.gpu if isinstance(case, RunCase) and device == "cpu" else DEFAULT_GPU
        setup = {"gpu": gpu, "platform": "cuda", "plugins": "[]", "device": device}
        return WorkerSpec(_HANDLER, tuple(setup.items()), _ENVIRONMENT, real_gpu=device == "cuda")

    def timeout(self, case: Case) -> float:
        return (900 if self.options.device == "cuda" else 240) + (
            case.samples * case.length * case.steps / 50 if isinstance(case, DistributionCase) else 0
        )

    def oracles(self, case: Case) -> Sequence[Oracle]:
        if isinstance(case, EngineCase):
            return self._dispatch_oracles(case)
        if isinstance(case, RunCase):
            lossy = case.options.get(VERIFICATION) in LOSSY_MODES
            return [_first_of(*_HEALTH, *(() if lossy else _LOSSLESSNESS))]
        if not isinstance(case, VerifyCase | DistributionCase) or case.mode in LOSSY_MODES:
            return [losslessness.runs_to_the_end]
        if isinstance(case, VerifyCase):
            return [losslessness.runs_to_the_end, sampler.greedy_is_exact, sampler.emits_drafts_and_one_more]
        return [
            _first_of(
                losslessness.runs_to_the_end, sampler.output_is_unbiased, sampler.accepts_as_often_as_it_can
            )
        ]

    def _dispatch_oracles(self, case: EngineCase) -> list[Oracle]:
        survey = self._survey(case.plugins)
        method = next((item for item in survey.methods if item.name == case.options.get(METHOD)), None)
        if method is None:
            return []
        if (key := (method.name, case.plugins)) not in self._setups:
            self._setups[key] = subject_of(method, survey, self.run, case.plugins).setup
        setup = self._setups[key]
        oracles: list[Oracle] = [
            functools.partial(dispatch.gets_its_own_speculator, method=method, survey=survey)
        ]
        if case.replace(upto="build") == setup.engine_case():
            oracles.append(functools.partial(dispatch.is_let_through, method=method))
        if method.has_speculator:
            guessed = method.name not in KNOWN_METHODS and case.draft != OWN_DRAFT
            oracles.append(
                functools.partial(dispatch.does_not_crash, control=setup.engine_case() if guessed else None)
            )
        return [
            _first_of(
                *oracles, dispatch.is_refused_only_for_what_was_asked, dispatch.draft_setting_takes_effect
            )
        ]

    def check_cases(self) -> Sequence[Case]:
        cases: list[Case] = []
        for subject in self._subjects:
            setup = subject.setup
            cases.append(setup.engine_case())
            if subject.starts:
                cases += [*crossed_cases(setup), *spelling_cases(setup)]
            if not subject.obstacle:
                crowd = [corpus.CROWD] if subject.method.needs_draft or setup.target else []
                cramped = corpus.CRAMPED_HYBRID if setup.target else corpus.CRAMPED
                cases += map(setup.run_case, (corpus.SERVED, cramped, *crowd))
        for mode in self._modes(lossy=False):
            cases += [*corpus.exact_cases(mode), *corpus.statistical_cases(mode)]
        return [*cases, *self._with_features(), *map(corpus.control_case, self._modes(lossy=True))]

    def _with_features(self) -> list[RunCase]:
        """For the user's own methods. The config suite has such cases for the built-in ones."""
        return [item.setup.run_case(corpus.WITH_FEATURES) for item in self._required() if not item.obstacle]

    def fuzz_cases(self, seed: int, round_number: int) -> Sequence[Case]:
        """The methods take turns, a few to a round, so that a short search still reaches every part."""
        chance = random.Random(seed)
        cases: list[Case] = []
        starting = [subject for subject in self._subjects if subject.starts]
        for turn in range(_TURNS * round_number, _TURNS * (round_number + 1)) if starting else ():
            cases += _search_method(starting[turn % len(starting)], chance)
        if modes := self._modes(lossy=False):
            cases += _draw(search.verify_cases(modes=modes), 30, chance)
            mode = modes[round_number % len(modes)]
            cases += _draw(search.distribution_cases(modes=[mode]), 1, chance)
        return cases

    def first_round(self, number: int) -> Sequence[Case]:
        return [
            *(case for mode in self._modes(lossy=False) for case in corpus.exact_cases(mode)),
            *(subject.setup.engine_case() for subject in self._subjects),
            *map(corpus.control_case, self._modes(lossy=True)),
            *(item.setup.run_case(corpus.CACHED) for item in self._required() if not item.obstacle),
            *self._with_features(),
        ]

    def bears_on_run(self, case: Case) -> bool:
        if not self.options.method:
            return True
        lineage = {name for item in self._subjects for name in (item.method.name, *item.method.lineage)}
        return isinstance(case, EngineCase | RunCase) and case.options.get(METHOD) in {None, *lineage}

    def gaps(self, *, whole: bool) -> Sequence[str]:
        return list(self._tally.gaps(self._subjects, self._survey(self.options.plugins), whole=whole))

    def observe(self, trial: Trial[Case]) -> None:
        self._tally.add(trial)

    def notes(self) -> Table:
        return self._tally.notes(self._subjects, self._survey(self.options.plugins))

    def problems(self) -> Sequence[str]:
        return list(self._tally.problems(self._required()))

    def _required(self) -> list[Subject]:
        """Those that the user brought must run, however short the search."""
        return [subject for subject in self._subjects if self.options.method or subject.method.plugged]
