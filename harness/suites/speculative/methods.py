"""Which methods a run tests, and with which draft."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from vllm_harness.errors import HarnessError
from vllm_harness.files.models import read_model
from vllm_harness.records.methods import Method, Survey
from vllm_harness.records.outcome import Outcome
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.engine.profiles import PROFILES, Config
from vllm_harness.strategies.models.case import RegistrySurvey
from vllm_harness.strategies.models.deriving import compared_case, derived_case
from vllm_harness.strategies.plain import DataError, from_plain, suggestion
from vllm_harness.strategies.speculative.case import DRAFT_LENGTH, MethodSurvey, RunCase
from vllm_harness.strategies.speculative.method_setups import KNOWN_METHODS, MethodSetup
from vllm_harness.strategies.speculative.new_methods import Supplied, setups_to_try
from vllm_harness.suites.base import SuiteOptions
from vllm_harness.suites.models.catalogue import Catalogue

Run = Callable[[Case], Outcome]

_ADVICE = (
    "If it needs a draft of its own, give the folder of its config.json as --model. Or say what it needs in "
    'its config class, with any of these keys: fuzz_setup = {"target": {KEY: VALUE for the config.json}, '
    '"draft": {its config.json}, "options": {FLAG: VALUE}, "gpu": NAME}'
)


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


def _plain_setup(method: Method, survey: Survey, plugins: tuple[str, ...]) -> MethodSetup:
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
    return [subject_of(method, survey, run, options.plugins, own_draft) for method in methods]


def _read_draft(models: Sequence[str]) -> Config | None:
    if len(models) > 1:
        raise HarnessError("in the speculative suite --model is a method's draft, so it can be given once")
    if not models:
        return None
    name, config = read_model(models[0])
    return config or PROFILES[name]


def subject_of(
    method: Method, survey: Survey, run: Run, plugins: tuple[str, ...], draft: Config | None = None
) -> Subject:
    """Find a set-up with which the method generates tokens. A method that we know needs no trial."""
    if method.broken:
        raise HarnessError(f"cannot load the config class of the method {method.name!r}: {method.broken}")
    plain = dataclasses.replace(_plain_setup(method, survey, plugins), draft=draft)
    if not survey.can_run:
        return Subject(method, plain, "the run stage needs vLLM 0.34.0 or later", method.has_speculator)
    if method.name in KNOWN_METHODS and not (draft or method.supplied):
        return Subject(method, plain)
    trials = []
    for setup in _setups(method, plain, run):
        for length in (2, 1):
            outcome = run(setup.run_case(RunCase(options={DRAFT_LENGTH: length})))
            trials.append((setup, outcome))
            if outcome.verdict == "accepted":
                return Subject(method, setup)
            if outcome.verdict != "refused":
                break
    return _least_hindered(method, trials)


def _setups(method: Method, plain: MethodSetup, run: Run) -> Iterator[MethodSetup]:
    try:
        supplied = from_plain(Supplied, method.supplied, "fuzz_setup")
    except DataError as error:
        raise HarnessError(f"the config class of the method {method.name!r} has a bad {error}") from None
    host = None
    if name := next(iter(supplied.target.get("architectures", ())), method.host):
        [architecture] = Catalogue(run, RegistrySurvey(plugins=plain.plugins)).described([name])
        case = compared_case(architecture) or derived_case(architecture)
        host = case.model_config
    return setups_to_try(plain, host, method.target_keys, supplied)


def _least_hindered(method: Method, trials: Sequence[tuple[MethodSetup, Outcome]]) -> Subject:
    """No set-up served. A failure while generating is reported, unless a guessed key may be its cause."""
    for setup, outcome in () if method.target_keys and not method.supplied else trials:
        if outcome.stage == "run" and outcome.verdict != "unsupported":
            return Subject(method, setup)
    setup, outcome = next((item for item in reversed(trials) if item[1].stage == "run"), trials[0])
    obstacle = outcome.message.partition("\n")[0].rstrip(".")
    if outcome.verdict != "unsupported":
        draft = "its draft" if setup.draft else f"the tiny models of {method.host or setup.like or 'ngram'}"
        obstacle = f"it does not start with {draft}: {obstacle}"
        obstacle += f". {_ADVICE}" * method.has_speculator
    return Subject(method, setup, obstacle, starts=False)
