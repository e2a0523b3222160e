"""The `models` suite: each architecture that the target registers serves, and agrees with transformers."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

from vllm_harness.files.known import ExpectedGap
from vllm_harness.files.models import is_architecture
from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.trial import Oracle, Trial
from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.models.case import Architecture, ModelCase, RegistrySurvey
from vllm_harness.strategies.models.deriving import (
    compared_case,
    derived_case,
    obstacle,
    other_paths,
    run_case,
)
from vllm_harness.suites.base import Suite
from vllm_harness.suites.config.plan import ConfigSuite
from vllm_harness.suites.models.catalogue import Catalogue
from vllm_harness.suites.models.oracles import differs, does_not_serve, established, never_filled
from vllm_harness.suites.models.tally import Matrix

# One of each sort. A target that lacks one simply does without it.
SPREAD = (
    *("Qwen3ForCausalLM", "Qwen3MoeForCausalLM", "Gemma3ForCausalLM", "GPT2LMHeadModel", "Phi3ForCausalLM"),
    *("DeepseekV3ForCausalLM", "ModernBertModel", "Qwen3VLForConditionalGeneration"),
)
_WITH_OPTIONS, _VARIANTS = 12, 6  # cases in a round


class ModelsSuite(Suite):
    NAME = "models"
    FIRST_ROUNDS = 8
    SHRINK_STEPS = 8
    SOURCE = r"vllm/((model_executor/)?models|transformers_utils/(configs|processors))/"

    def worker(self, case: ModelCase) -> WorkerSpec:
        return self._engines.worker(case)

    def timeout(self, case: Any) -> float:
        return 300.0

    def established(self, case: Case, outcome: Outcome) -> Outcome:
        if not isinstance(case, ModelCase):
            return outcome
        return established(case, outcome, self.run, self.run_on_base)

    def oracles(self, case: Case) -> Sequence[Oracle]:
        return (does_not_serve, never_filled, differs) if isinstance(case, ModelCase) else ()

    @functools.cached_property
    def catalogue(self) -> Catalogue:
        return Catalogue(self.run, RegistrySurvey(plugins=self.options.plugins))

    def check_cases(self) -> Sequence[Case]:
        if self._named:
            return self._cases(self._named)
        own = self.catalogue.added(self.since)
        changed = self._changed
        spread = [name for name in SPREAD if name in self.catalogue.all]
        edited = self._derivable(list(dict.fromkeys([*changed, *own])))
        entered = [
            case.replace(plugins=self.options.plugins) for item in edited for case in other_paths(item)
        ]
        return [*self._cases(list(dict.fromkeys([*changed, *own, *spread]))), *entered]

    def exact_cases(self) -> Sequence[Case]:
        changed = [item for item in self._derivable(self._changed) if not compared_case(item)]
        return [run_case(item).replace(plugins=self.options.plugins, has_reference=False) for item in changed]

    @functools.cached_property
    def _changed(self) -> list[str]:
        return self.catalogue.changed(self.since, self.target) if self.since and self.target else []

    def first_round(self, number: int) -> Sequence[Case]:
        return self._cases(self._searched[number :: self.FIRST_ROUNDS])

    def fuzz_cases(self, seed: int, round_number: int) -> Sequence[Case]:
        # Here, because `try` and `check` need no Hypothesis, and it takes a while to import.
        from vllm_harness.strategies.draw import draw_examples
        from vllm_harness.strategies.models.strategies import model_cases, model_variants

        # Options are tried only where the sizes are those of a published model.
        usable = [item for item in self._derivable(self._searched) if item.config_class and not item.host]
        if not usable:
            return ()
        drawn = [
            *draw_examples(model_cases(architectures=usable), count=_WITH_OPTIONS, seed=seed),
            *draw_examples(model_variants(architectures=usable), count=_VARIANTS, seed=seed),
        ]
        return list({case.key(): case.replace(plugins=self.options.plugins) for case in drawn}.values())

    @functools.cached_property
    def _engines(self) -> ConfigSuite:
        return ConfigSuite(self.options, self.run)

    def bears_on_run(self, case: Any) -> bool:
        return not self._named or case.model in self._named

    def observe(self, trial: Trial[Any]) -> None:
        case = trial.case
        is_judged = case.is_plain and case.has_reference and not case.varied
        if is_judged and (architecture := self.catalogue.all.get(case.model)):
            self._matrix.add(trial, architecture)

    def note_violations(self, trial: Trial[Any], violations: Sequence[Violation]) -> None:
        if violations and (architecture := self.catalogue.all.get(trial.case.model)):
            self._matrix.mark_failed(trial, architecture, violations[0])

    def expected_gaps(self) -> Sequence[ExpectedGap]:
        """A sweep is expected to have gaps. What was asked for, is new, or stands for many, may have none."""
        new = self.catalogue.added(self.since)
        required = "|".join(map(re.escape, (*SPREAD, *self._named, *new)))
        return [
            dataclasses.replace(gap, cause=f"(?!({required}) ){gap.cause}") for gap in super().expected_gaps()
        ]

    def gaps(self, *, whole: bool) -> Sequence[str]:
        return sorted(self._left_out)

    def notes(self) -> dict[str, Any]:
        return self._matrix.notes(len(self.catalogue.all))

    @functools.cached_property
    def _matrix(self) -> Matrix:
        return Matrix()

    @functools.cached_property
    def _left_out(self) -> set[str]:
        return set()

    @property
    def _named(self) -> list[str]:
        """A folder or a profile is for the other suites."""
        return list(filter(is_architecture, self.options.models))

    @property
    def _searched(self) -> list[str]:
        return self._named or list(self.catalogue.all)

    def _derivable(self, names: Sequence[str]) -> list[Architecture]:
        return [item for item in self.catalogue.described(names) if not obstacle(item)]

    def _cases(self, names: Sequence[str]) -> list[Case]:
        for item in self.catalogue.described(names):
            if cause := obstacle(item):
                self._left_out.add(f"{item.name} at serve: {cause}")
                self._matrix.leave_out(item, cause)
        cases = (make(item) for make in (derived_case, compared_case) for item in self._derivable(names))
        return [case.replace(plugins=self.options.plugins) for case in cases if case]
