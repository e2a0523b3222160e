"""Which methods a run tests, and with which draft."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from vllm_harness.errors import HarnessError
from vllm_harness.files.models import read_model
from vllm_harness.records.methods import Method, Survey
from vllm_harness.records.outcome import Outcome
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.engine.profiles import PROFILES, Config
from vllm_harness.strategies.plain import from_plain, suggestion
from vllm_harness.strategies.speculative.case import DRAFT_LENGTH, MethodSurvey, RunCase
from vllm_harness.strategies.speculative.method_setups import KNOWN_METHODS, MethodSetup
from vllm_harness.suites.base import SuiteOptions

Run = Callable[[Case], Outcome]


@dataclasses.dataclass(frozen=True)
class Subject:
    method: Method
    setup: MethodSetup
    obstacle: str = ""  # why it cannot generate tokens here
    starts: bool = True  # with this setup; otherwise only its plainest case says anything about dispatch


def take_survey(run: Run, plugins: tuple[str, ...]) -> Survey:
    outcome = run(MethodSurvey(plugins))
    if outcome.verdict != "accepted":
        raise HarnessError(f"cannot list the target's speculative methods: {outcome.message}")
    return from_plain(Survey, outcome.facts)


def plain_setup(method: Method, survey: Survey, plugins: tuple[str, ...]) -> MethodSetup:
    """A method takes after its nearest known ancestor. Failing that, it is offered a plain Llama draft."""
    fallback = "" if method.needs_draft is False else "eagle"
    like = next((name for name in (method.name, *method.lineage) if name in KNOWN_METHODS), fallback)
    # With two runners, a method that the newer one lacks would fall back to the older, and prove nothing.
    env = {"VLLM_USE_V2_MODEL_RUNNER": "1"} if survey.has_two_runners else {}
    return MethodSetup(method.name, like, plugins=plugins, env=env)


def choose_subjects(options: SuiteOptions, survey: Survey, run: Run) -> list[Subject]:
    names = [method.name for method in survey.methods]
    if options.method and options.method not in names:
        hint = "" if options.plugins else " (a plugin's method needs --plugin)"
        raise HarnessError(
            f"the target has no method {options.method!r}{hint}; {suggestion(options.method, names)}"
        )
    methods = [method for method in survey.methods if options.method in (None, method.name)]
    own_draft = _read_draft(options.models)
    if own_draft and len(methods) > 1:
        raise HarnessError("in the speculative suite --model is a method's draft, so it needs --method")
    subjects = []
    for method in methods:
        if method.broken:
            raise HarnessError(f"cannot load the config class of the method {method.name!r}: {method.broken}")
        setup = dataclasses.replace(plain_setup(method, survey, options.plugins), draft=own_draft)
        subjects.append(_try_out(method, setup, survey, run))
    return subjects


def _read_draft(models: Sequence[str]) -> Config | None:
    if len(models) > 1:
        raise HarnessError("in the speculative suite --model is a method's draft, so it can be given once")
    if not models:
        return None
    name, config = read_model(models[0])
    return config or PROFILES[name]


def _try_out(method: Method, setup: MethodSetup, survey: Survey, run: Run) -> Subject:
    if not survey.can_run:
        return Subject(method, setup, "the run stage needs vLLM 0.34.0 or later", method.has_speculator)
    if method.name in KNOWN_METHODS and not setup.draft:
        return Subject(method, setup)
    for length in (2, 1):
        outcome = run(setup.run_case(RunCase(options={DRAFT_LENGTH: length})))
        if outcome.stage == "run" and outcome.verdict != "unsupported":
            return Subject(method, setup)
    obstacle = outcome.message.partition("\n")[0].rstrip(".")
    if outcome.verdict != "unsupported":
        draft = "its draft" if setup.draft else f"the tiny models of {setup.like or 'ngram'}"
        obstacle = f"it does not start with {draft}: {obstacle}"
        if method.has_speculator and not setup.draft:
            obstacle += ". If it needs a draft of its own, give the folder of its config.json as --model"
    return Subject(method, setup, obstacle, starts=False)
