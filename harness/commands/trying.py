"""The verdict on one `vllm serve` command."""

from __future__ import annotations

import collections
import dataclasses

import yaml

from vllm_harness.commands.exercising import not_exercised, with_exercises, with_requests
from vllm_harness.errors import HarnessError
from vllm_harness.files.known import NOTHING_KNOWN, KnownList
from vllm_harness.records.events import Listener, PhaseStarted, ignore
from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.report import Report, SuiteResult
from vllm_harness.runner.search import count_outcome
from vllm_harness.runner.session import Session
from vllm_harness.runner.triage import Triage
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.profiles import PROFILES
from vllm_harness.strategies.engine.runs import hardware_obstacle
from vllm_harness.strategies.models.case import ModelCase, RegistrySurvey
from vllm_harness.strategies.models.deriving import derived_case, obstacle
from vllm_harness.strategies.models.sizes import depth_of, first_layers
from vllm_harness.strategies.plain import to_plain
from vllm_harness.suites.models.catalogue import Catalogue


def architecture_case(session: Session, gpu: str, name: str, stages: int) -> ModelCase:
    """With its published widths, so that what is said of an option holds for the real model."""
    (architecture,) = Catalogue(
        session.run, RegistrySurvey(gpu=gpu, plugins=session.options.plugins)
    ).described([name])
    if cause := obstacle(architecture):
        raise HarnessError(f"no config can be derived for {name}: {cause}; give a model's folder instead")
    return derived_case(architecture, narrow=False, stages=stages)


def run_try(
    session: Session,
    case: EngineCase,
    *,
    generate: bool = False,
    known: KnownList = NOTHING_KNOWN,
    listener: Listener = ignore,
) -> tuple[Report, Outcome]:
    """With `generate`, an accepted case goes on to the `run` stage. Nothing is shrunk."""
    report = Report("try", session.target.to_json())
    on_hardware = session.options.device == "cuda"
    if on_hardware and (cause := hardware_obstacle(case)):
        raise HarnessError(f"--device cuda cannot take this command: {cause}")
    listener(
        PhaseStarted("config", f"starting vLLM on {'the GPU' if on_hardware else f'a simulated {case.gpu}'}")
    )
    case = with_exercises(case)
    outcome = _with_all_weights(session, case, _started(session, case, known, report))
    if case.yaml and outcome.verdict == "accepted":
        _compare_file_with_flags(session, case, known, report)
    if generate and outcome.verdict == "accepted":
        listener(PhaseStarted("config", "generating tokens, and comparing them"))
        ran = _generate(session, case.replace(upto="run"), known, report)
        traffic = collections.Counter(outcome.facts["traffic"]) + collections.Counter(
            ran.facts.get("traffic")
        )
        refused = [*outcome.facts["refused_requests"], *ran.facts.get("refused_requests", ())]
        facts = ran.facts | outcome.facts | {"traffic": dict(traffic), "refused_requests": refused}
        outcome = dataclasses.replace(ran, warnings=outcome.warnings, chosen=outcome.chosen, facts=facts)
    if outcome.verdict == "unsupported":
        report.problems.append(f"the simulation cannot finish the {outcome.stage} stage: {outcome.message}")
    report.failed = outcome.verdict in ("refused", "crashed")
    report.extra = {
        "verdict": outcome.verdict,
        "stage": outcome.stage,
        "message": outcome.message,
        "warnings": list(outcome.warnings),
        "chosen": outcome.chosen,
        "case": case.to_json(),
        "outcome": to_plain(outcome),
    }
    if outcome.stage != "config":
        has_headers = "model" in outcome.facts.get("checkpoints", ())
        is_real = case.real_weights and outcome.stage == "run"
        report.extra["weights"] = "real" if is_real else "headers" if has_headers else "made up"
    report.extra["not_exercised"] = not_exercised(case, outcome.facts)
    if memory := outcome.facts.get("memory"):
        report.extra["memory"] = memory
    return report, outcome


def _started(session: Session, case: EngineCase, known: KnownList, report: Report) -> Outcome:
    """Dynamo takes seconds for each layer. A deep model is served whole, and traced in its first layers."""
    stages = case.options.get("pipeline-parallel-size")
    shallow = first_layers(case.model_config, stages if isinstance(stages, int) and stages > 0 else 1)
    few, all_layers = depth_of(shallow), depth_of(case.model_config)
    if not case.traced or case.model in PROFILES or all_layers <= 2 * few:
        return _examine(session, case, known, report)
    outcome = _examine(session, case.replace(traced=False), known, report)
    if outcome.verdict != "accepted":
        return outcome
    cut = case.replace(model_config=shallow, exercises=())
    has_checkpoint = outcome.facts["checkpoints"]  # which has all the layers
    traced = session.run(cut.with_options({"load-format": "dummy"}) if has_checkpoint else cut, fresh=True)
    if traced.verdict != "accepted":  # perhaps only because of the cut, so the whole model decides
        return _examine(session, case, known, report)
    facts = {
        "traced": True,
        "traced_layers": [few, all_layers],
        "not_run": sorted({*outcome.facts["not_run"], *traced.facts["not_run"]}),
    }
    return dataclasses.replace(outcome, facts=outcome.facts | facts)


def _generate(session: Session, case: EngineCase, known: KnownList, report: Report) -> Outcome:
    """Untraced first, since only then can a wrong answer be followed to its layer."""
    untraced, before = case.replace(traced=False), len(report.findings)
    outcome = _examine(session, with_requests(untraced), known, report)
    if case.traced and outcome.verdict == "accepted" and len(report.findings) == before:
        traced = _examine(session, case.replace(exercises=()), known, report)
        return outcome if traced.verdict == "accepted" and len(report.findings) == before else traced
    return outcome


def _compare_file_with_flags(session: Session, case: EngineCase, known: KnownList, report: Report) -> None:
    """What a --config file sets must take effect as the same flags would, unless a flag overrides it."""
    overridden = {"model", *(name.partition(".")[0] for name in case.all_options(""))}
    stated = {str(name).replace("_", "-"): value for name, value in yaml.safe_load(case.yaml).items()}
    options = {name: value for name, value in stated.items() if name not in overridden and value is not None}
    alone = case.replace(upto="config", traced=False, yaml="", arguments=(), draft="", draft_config={})
    # One at a time, since a flag such as --headless has no way to say false.
    for name, value in options.items():
        as_flag = alone.replace(options={name: value})
        if session.run(as_flag).verdict == "accepted":
            through_file = as_flag.replace(via="yaml")
            _record(session, through_file, session.judge("config", through_file), known, report)


def _with_all_weights(session: Session, case: EngineCase, outcome: Outcome) -> Outcome:
    """Where the weights filled the GPU before all were loaded, `build`, which has no limit, counts them."""
    memory = outcome.facts.get("memory")
    if memory and not memory["weights"]:
        counted = session.run(case.replace(upto="build")).facts.get("weight_bytes", 0)
        return dataclasses.replace(outcome, facts=outcome.facts | {"memory": memory | {"weights": counted}})
    return outcome


def _examine(session: Session, case: Case, known: KnownList, report: Report) -> Outcome:
    trial, violations = session.examine(case.SUITE, case, fresh=True)
    count_outcome(report.suites.setdefault(case.SUITE, SuiteResult()), trial.outcome)
    _record(session, case, violations, known, report)
    return trial.outcome


def _record(
    session: Session, case: Case, violations: list[Violation], known: KnownList, report: Report
) -> None:
    triage = Triage(session, case.SUITE, report, ignore, known.finding)
    for violation in violations:
        triage.record(case, violation)
