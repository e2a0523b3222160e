"""The `config` suite: validation never fails open, and says no with a message that helps."""

from __future__ import annotations

import functools
import itertools
import json
import random
from collections.abc import Iterable, Sequence
from typing import Any

from vllm_harness.errors import HarnessError
from vllm_harness.files.models import read_model
from vllm_harness.records.trial import Oracle, Trial
from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.engine import corpus
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.odd_configs import marked_if_odd
from vllm_harness.strategies.engine.option_space import OptionSpace, Survey
from vllm_harness.strategies.engine.profiles import PROFILES, TARGETS
from vllm_harness.strategies.engine.runs import hardware_obstacle, run_corpus, run_grid
from vllm_harness.strategies.engine.steering import Steering
from vllm_harness.strategies.gpus import DEFAULT_GPU, GPUS
from vllm_harness.strategies.plain import Table, from_plain
from vllm_harness.suites.base import Suite
from vllm_harness.suites.config.oracles.advice import bad_advice
from vllm_harness.suites.config.oracles.equivalence import inconsistent
from vllm_harness.suites.config.oracles.errors import assert_guard, crash
from vllm_harness.suites.config.oracles.ignored import ignored_option
from vllm_harness.suites.config.oracles.rules import FAIL_OPEN
from vllm_harness.suites.config.oracles.users import load_oracles
from vllm_harness.suites.config.oracles.values import wrong_output
from vllm_harness.suites.config.tally import Coverage, fired_sites

_HANDLER = "vllm_harness.inside.engine.handler:EngineHandler"
# Cases in one round of search. One that is served costs as much as two hundred configs.
_STEERED, _RANDOM, _BUILT, _RUN = 3000, 300, 12, 6


class ConfigSuite(Suite):
    NAME = "config"
    FIRST_ROUNDS, SLICES = 1, 10
    SHRINK_STEPS = 60
    CHECK_MINUTES, IS_DIVISIBLE = 19, True

    def worker(self, case: EngineCase | Survey) -> WorkerSpec:
        setup = {"gpu": case.gpu, "platform": case.platform, "plugins": json.dumps(case.plugins)}
        real_gpu = self._is_on_hardware(case)
        setup |= {"memory": str(size)} if (size := getattr(case, "gpu_memory_mib", 0)) else {}
        setup |= {"device": "cuda"} if real_gpu else {}
        # A worker watches when vLLM reads its own switches; other libraries may read theirs on import.
        foreign = sorted(item for item in getattr(case, "env", {}).items() if not item[0].startswith("VLLM_"))
        return WorkerSpec(_HANDLER, tuple(setup.items()), tuple(foreign), real_gpu=real_gpu)

    def kin(self, case: EngineCase) -> str:
        """Each GPU costs a worker."""
        return case.key() if case.gpu == DEFAULT_GPU else case.gpu

    def _is_on_hardware(self, case: Case) -> bool:
        return self.options.device == "cuda" and isinstance(case, EngineCase) and not hardware_obstacle(case)

    def timeout(self, case: Case) -> float:
        if self._is_on_hardware(case):
            return 900.0  # Inductor and nvcc run
        if getattr(case, "upto", "config") != "config" and getattr(case, "model", "") not in PROFILES:
            return 900.0  # a user's model may have a hundred layers
        return 60.0 if getattr(case, "upto", "") == "config" else 240.0

    def oracles(self, case: Case) -> Sequence[Oracle]:
        if not isinstance(case, EngineCase):
            return ()
        # Anything else that is wrong shows in its plain twin, unless it lies in how requests are sent.
        if (case.via != "flags" or case.defaults) and case.upto != "run":
            return (inconsistent,)
        users = [oracle for module in self.options.oracles for oracle in load_oracles(module)]
        own = (wrong_output, assert_guard, bad_advice, inconsistent, *users)
        ignored = functools.partial(ignored_option, documentation=self._documentation)
        return (bad_advice,) if case.odd_config else (crash, *FAIL_OPEN, ignored, *own)

    @functools.cached_property
    def space(self) -> OptionSpace:
        outcome = self.run(Survey(plugins=self.options.plugins))
        if outcome.verdict != "accepted":
            raise HarnessError(f"cannot read the target's options: {outcome.message}")
        return from_plain(OptionSpace, outcome.facts)

    @functools.cached_property
    def bases(self) -> list[EngineCase]:
        """The plainest case, for each model that the user named or else for ours."""
        models = [read_model(model) for model in self.options.models] or [("dense", {})]
        return [
            EngineCase(model=name, model_config=config, plugins=self.options.plugins)
            for name, config in models
        ]

    def _documentation(self, name: str) -> str:
        return next((option.documentation for option in self.space.options if option.name == name), "")

    def check_cases(self) -> Sequence[EngineCase]:
        cases = [*self._first_builds(), *self.first_configs()]
        if not self.options.models:
            cases += corpus.covering_cases(self.bases[0])
            cases += run_corpus(self.bases[0])
        return _distinct(cases)

    def first_round(self, number: int) -> Sequence[Case]:
        return () if self.options.values else _distinct(self.first_configs())

    def later_cases(self) -> Sequence[Case]:
        if self.options.values:
            return _distinct([*run_grid(self.bases[0]), *run_corpus(self.bases[0])])
        return _distinct([*self._likeliest_first(), *self.check_cases()])

    def fuzz_cases(self, seed: int, round_number: int) -> Sequence[Case]:
        rng = random.Random(seed)
        if self.options.values:
            return _distinct(self._random_runs(rng))
        steered = self.steering.cases(rng.choice(self.bases), rng, _STEERED, self.options.focus)
        return _distinct([*steered, *self._random_cases(rng), *self._random_runs(rng)])

    def searches_all_of_check(self) -> bool:
        return not self.options.values

    def observe(self, trial: Trial[Any]) -> None:
        case, outcome = trial.case, trial.outcome
        self._coverage.add(trial)
        if case.via != "flags" or case.defaults:
            return
        if outcome.error:
            self.steering.note_refusal(case, fired_sites(outcome), outcome.message)
        elif outcome.verdict == "accepted" and outcome.stage == "config":
            self.steering.learn(case, outcome.facts["settings"])

    def notes(self) -> Table:
        return self._coverage.notes()

    @functools.cached_property
    def _coverage(self) -> Coverage:
        return Coverage(self.space)

    @functools.cached_property
    def steering(self) -> Steering:
        return Steering(self.space, self.run(self.bases[0].replace(upto="config")).facts.get("settings", {}))

    def _likeliest_first(self) -> Iterable[EngineCase]:
        """Each GPU costs a worker, so only the one that can do least comes early."""
        oldest = min(GPUS.values(), key=lambda gpu: gpu.sm).name
        for base in self.bases:
            yield from corpus.own_heads(base, self.space)
            yield from corpus.largest_steps(base)  # few, and like no other case
            yield from (case for case in corpus.single_changes(base, self.space) if case.gpu == DEFAULT_GPU)
            yield from (case for case in corpus.triton_grid(base) if case.gpu == oldest)
        yield from () if self.options.models else run_grid(self.bases[0])
        for base in self.bases:
            yield from corpus.triton_grid(base)
            yield from itertools.chain(corpus.target_levels(base, self.space), corpus.other_drafts(base))

    def _first_builds(self) -> Iterable[EngineCase]:
        for base in self.bases:
            traced = list(corpus.traced_models(base))
            # A traced start enters all that the same start does untraced.
            covered = [case.replace(traced=False) for case in traced[1:]]
            yield from (case for case in corpus.single_changes(base, self.space) if case not in covered)
            yield from itertools.chain(corpus.triton_grid(base), corpus.own_heads(base, self.space), traced)
            yield from corpus.largest_steps(base)

    def first_configs(self) -> Iterable[EngineCase]:
        for base in self.bases:
            yield from itertools.chain(
                corpus.config_pairs(base, self.space), corpus.option_cases(base, self.space)
            )
        if not self.options.models:
            yield from corpus.guard_cases(self.bases[0])

    def _random_cases(self, rng: random.Random) -> Iterable[EngineCase]:
        # Here, because `try` and `check` need no Hypothesis, and it takes a while to import.
        from vllm_harness.strategies.draw import draw_examples
        from vllm_harness.strategies.engine.strategies import engine_cases

        models = (
            self.bases if self.options.models else [self.bases[0].replace(model=name) for name in TARGETS]
        )
        configs = engine_cases(
            gpus=[DEFAULT_GPU], models=models, upto="config", max_options=3, space=self.space
        )
        for case in draw_examples(configs, count=_RANDOM, seed=rng.getrandbits(32)):
            yield case.replace(via=rng.choices(("flags", "yaml", "python"), (8, 1, 1))[0])
        builds = engine_cases(models=models, space=self.space)
        # Hypothesis begins with small examples and varies them, so a sample of a longer run is more diverse.
        drawn = draw_examples(builds, count=25 * _BUILT, seed=rng.getrandbits(32))
        yield from (case.replace(upto="serve") for case in rng.sample(drawn, min(len(drawn), _BUILT)))

    def _random_runs(self, rng: random.Random) -> Iterable[EngineCase]:
        from vllm_harness.strategies.draw import draw_examples
        from vllm_harness.strategies.engine.run_strategies import run_cases

        drawn = draw_examples(run_cases(base=self.bases[0]), count=50 * _RUN, seed=rng.getrandbits(32))
        return () if self.options.models else rng.sample(drawn, min(len(drawn), _RUN))


def _distinct(cases: Iterable[EngineCase]) -> list[EngineCase]:
    """Configs first: they share a process, which each build replaces."""
    marked = {case.key(): case for case in map(marked_if_odd, cases)}
    return sorted(marked.values(), key=lambda case: case.upto != "config")
