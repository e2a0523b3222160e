"""What a run of the speculative suite did and did not check."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from vllm_harness.records.facts import facts_of
from vllm_harness.records.facts.speculative import RunFacts
from vllm_harness.records.methods import Survey
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.trial import Trial
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.plain import Table
from vllm_harness.strategies.speculative.case import METHOD, RunCase
from vllm_harness.strategies.speculative.sampler_cases import LOSSY_MODES, DistributionCase
from vllm_harness.suites.speculative.methods import Subject
from vllm_harness.suites.speculative.oracles.drafter_health import drafter_of
from vllm_harness.suites.speculative.oracles.evidence import FALSE_ALARM, smallest_detectable_bias
from vllm_harness.suites.speculative.oracles.sampler import output_is_unbiased, transition_groups

_DISPATCHED = "gate cases"  # the key that released reports have
_COLUMNS = ("method", "dispatch cases", "runs", "drafts verified", "draft logits compared")
_EVENTS = ("preemptions", "prefix-cache hits", "prefill chunks")


class Tally:
    def __init__(self) -> None:
        self._counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        self._last_failure: dict[str, str] = {}
        self._biases: dict[str, float] = {}  # by mode
        self._controls: dict[str, bool] = {}  # by mode: whether its bias was seen
        self._tests = 0

    def add(self, trial: Trial[Case]) -> None:
        case, outcome = trial.case, trial.outcome
        if isinstance(case, EngineCase):
            self._counts[case.options[METHOD]][_DISPATCHED] += 1
        elif isinstance(case, RunCase) and outcome.verdict != "accepted":
            self._last_failure[case.method] = outcome.message
        elif isinstance(case, RunCase):
            self._add_run(self._counts[case.method], outcome)
        elif isinstance(case, DistributionCase) and case.mode in LOSSY_MODES:
            self._controls[case.mode] = any(output_is_unbiased(Trial(case, outcome, trial.run)))
        elif isinstance(case, DistributionCase) and outcome.verdict == "accepted":
            self._tests += 2  # the output, and the rate of acceptance
            groups = [
                (sum(counts), odds) for counts, odds in transition_groups(Trial(case, outcome, trial.run))
            ]
            if bias := smallest_detectable_bias(groups):
                self._biases[case.mode] = min(bias, self._biases.get(case.mode, 1))

    def _add_run(self, counts: collections.Counter[str], outcome: Outcome) -> None:
        facts, drafter = facts_of(RunFacts, outcome), drafter_of(outcome)
        weighed = drafter["draft_likelihoods"]["draws"] if drafter else 0
        counts.update(facts["seen"], runs=1)
        counts["requests with features"] += facts["with_features"]
        counts["logits compared"] += len(drafter["logit_gaps"]) if drafter else 0
        counts["drafts weighed"] += weighed
        self._tests += bool(weighed) + bool(facts["output_likelihoods"]["draws"])

    def notes(self, subjects: Sequence[Subject], survey: Survey) -> Table:
        return {
            "lines": [*self._method_lines(subjects), *self._sampler_lines(survey)],
            "methods": {
                subject.method.name: {
                    **self._counts[subject.method.name],
                    "obstacle": self._obstacle(subject),
                }
                for subject in subjects
            },
            "smallest_detectable_bias": dict(self._biases),
            "false_alarm_rate": self._tests * FALSE_ALARM,
        }

    def problems(self, required: Sequence[Subject]) -> Iterator[str]:
        for subject in required:
            if obstacle := self._obstacle(subject):
                yield f"the method {subject.method.name} was not exercised: {obstacle}"
        for mode, seen in self._controls.items():
            if not seen:
                yield f"the sampler test missed the bias of {mode}, a lossy mode, so it proves nothing"

    def gaps(self, subjects: Sequence[Subject], survey: Survey, *, whole: bool) -> Iterator[str]:
        for subject in subjects:
            name = subject.method.name
            if obstacle := self._obstacle(subject) if whole else subject.obstacle:
                yield f"the method {name} was not exercised: {obstacle}"
            elif whole and not (self._counts[name]["logits compared"] or subject.method.plugged):
                yield f"the method {name} showed no draft logits"
        yield from (f"{mode} verification cannot be called" for mode, can in survey.modes.items() if not can)

    def _obstacle(self, subject: Subject) -> str:
        name = subject.method.name
        if self._counts[name]["drafts verified"]:
            return ""
        if self._counts[name]["runs"]:
            return "none of its drafts reached verification"
        return subject.obstacle or self._last_failure.get(name, "the search ended before its turn")

    def _method_lines(self, subjects: Sequence[Subject]) -> Iterator[str]:
        unexercised, rows = collections.defaultdict(list), []
        for subject in subjects:
            name, counts = subject.method.name, self._counts[subject.method.name]
            if obstacle := self._obstacle(subject):
                unexercised[obstacle].append(name)
                continue
            logits = counts["logits compared"] or "draft logits NOT CHECKED (it showed none)"
            rows.append((name, counts[_DISPATCHED], counts["runs"], counts["drafts verified"], logits))
        width = max(len(str(row[0])) for row in (_COLUMNS, *rows))
        for name, *cells in (_COLUMNS, *rows) if rows else ():
            padded = (f"{cell:>{len(title)}}" for cell, title in zip(cells, _COLUMNS[1:], strict=True))
            yield "  ".join([f"{name:<{width}}", *padded])
        for obstacle, names in unexercised.items():
            yield f"{', '.join(names)}: NOT EXERCISED beyond dispatch: {obstacle}"
        total = sum(self._counts.values(), collections.Counter())
        if total["runs"]:
            yield f"the runs met {', '.join(f'{total[event]} {event}' for event in _EVENTS)}"

    def _sampler_lines(self, survey: Survey) -> Iterator[str]:
        for mode, bias in self._biases.items():
            yield f"{mode} verification: a bias of {bias:g} in total variation would have shown half the time"
        if controls := [mode for mode, seen in self._controls.items() if seen]:
            yield f"controls: the bias of each lossy mode showed ({', '.join(controls)})"
        if unknown := [mode for mode, callable_ in survey.modes.items() if not callable_]:
            yield f"{', '.join(unknown)} verification NOT CHECKED: the harness does not know how to call it"
        if self._tests:
            rate = self._tests * FALSE_ALARM
            yield f"{self._tests} statistical tests; the chance of any false alarm is at most {rate:.1e}"
