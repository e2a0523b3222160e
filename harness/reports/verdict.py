"""The terminal report of `try`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import get_args

from vllm_harness.records.facts import facts_of
from vllm_harness.records.facts.engine import ServeFacts
from vllm_harness.records.facts.values import RunFacts
from vllm_harness.records.finding import worst_first
from vllm_harness.records.outcome import RUNNING_STAGES, Outcome
from vllm_harness.records.report import Report
from vllm_harness.reports.memory import memory_notes
from vllm_harness.reports.terminal import Line
from vllm_harness.reports.text import clipped, plural
from vllm_harness.strategies.engine.case import EngineCase, Exercise
from vllm_harness.strategies.engine.profiles import PROFILES
from vllm_harness.strategies.models.case import ModelCase
from vllm_harness.strategies.models.parts import missing_parts

_STYLES = {
    "accepted": "bold green",
    "refused": "bold red",
    "crashed": "bold red",
    "unsupported": "bold yellow",
}
_IMPORT_NOISE = re.compile(
    r"Traceback \(most|C\+\+ trace|(?i:(failed to|could not|cannot) import)|fails? to import"
)
_HEADLINES = {"wrong-output": "wrong output", "outage": "an outage", "rough-edge": "a rough edge"}
_LONGEST_WARNING, _LONGEST_HEADLINE = 400, 200
_NEXT = {
    "model's own code": "if you trust the model's Python files, pass --trust to try",
    "tokenizer or processor": "give a folder or a Hub id that has the tokenizer's and the processor's files",
    "from the Hub": "download what the command names, and give its folder",
    "derived config": "give the folder or the Hub id of a real checkpoint",
    "cannot import": "install it in an environment with vLLM, and name that with --vllm",
}
_COMPARISONS = {
    "reference": "against transformers",
    "prefill": "decoding against prefill",
    "alone": "alone against in a batch",
    "image": "an image, against transformers",
    **{name: f"after {name}" for name in get_args(Exercise)},
}


def verdict_lines(
    report: Report, case: EngineCase, outcome: Outcome, *, verbose: bool = False
) -> Iterator[Line]:
    machine = outcome.facts.get("hardware") or f"{case.gpus} x {case.gpu} (simulated)"
    yield f"Target: {report.target['description']}, on {machine}", ""
    preposition = "through" if outcome.verdict == "accepted" else "at"
    ending = f"{outcome.verdict} {preposition} {outcome.stage}"
    if outcome.verdict == "accepted" and (findings := worst_first(report.findings)):
        worst = findings[0]
        yield f"\n{_HEADLINES[str(worst.severity)]}: {clipped(worst.summary, _LONGEST_HEADLINE)}", "bold red"
        yield f"  vLLM raised no error up to the end of {outcome.stage}", ""
    else:
        yield f"\n{ending}", _STYLES[outcome.verdict]
    if outcome.message:
        message = outcome.message if verbose else outcome.message.partition("C++ trace")[0].rstrip()
        yield "  " + message.replace("\n", "\n  "), ""
    if outcome.error and outcome.error.line:
        yield f"  ({outcome.error.file}:{outcome.error.line}, in {outcome.error.function})", "dim"
    yield from ((f"  {name.replace('_', ' ')}: {value}", "") for name, value in outcome.chosen.items())
    yield from ((f"  {note}", "") for note in _notes(case, outcome))
    yield from ((f"  {note}", "") for note in memory_notes(case, outcome))
    if outcome.verdict == "accepted" and (idle := report.extra["not_exercised"]):
        yield f"  not exercised, since no request made use of them: {', '.join(idle)}", "yellow"
    yield from _warnings(outcome, verbose)
    if verbose and outcome.error and outcome.error.traceback:
        yield f"\n{outcome.error.traceback}", "dim"
    for finding in report.findings:
        yield (
            f"\n{finding.id}{' (known)' if finding.known else ''}  {finding.severity}, in {finding.where}",
            "bold red",
        )
        yield from ((f"  {text}", "") for text in (finding.summary, finding.reason) if text)
        yield f"  {finding.replay}", "cyan"
    if report.problems:
        yield "\nThe simulation could not finish, so this is no verdict on the command.", "bold yellow"
        yield from ((f"  {line}", "") for line in _after_a_gap(outcome))


def _warnings(outcome: Outcome, verbose: bool) -> Iterator[Line]:
    """What libraries say as they load is about this machine, and not about the command."""
    own = [text for text in outcome.warnings if not _IMPORT_NOISE.search(text)]
    shown = list(outcome.warnings) if verbose else [clipped(text, _LONGEST_WARNING) for text in own]
    if shown:
        yield "\nvLLM's warnings:", "bold"
        yield from ((f"  {warning}", "yellow") for warning in shown)
    if hidden := len(outcome.warnings) - len(shown):
        yield f"  {plural(hidden, 'warning')} from importing libraries: see --verbose", "dim"


def _after_a_gap(outcome: Outcome) -> Iterator[str]:
    passed = {"config": "", "build": "config"}.get(
        outcome.stage, "serve" if outcome.stage == "run" else "build"
    )
    if outcome.stage in RUNNING_STAGES:  # the model first runs before the last of start-up's checks
        yield "Established: vLLM accepts the options, and builds the model."
    else:
        yield f"Established: the command passes {passed}." if passed else "Established: nothing yet."
    advice = [text for cause, text in _NEXT.items() if cause in outcome.message]
    advice += [f"--upto {passed} gives the verdict that far"] if passed else []
    yield f"Next: {'; '.join([*advice, '--verbose shows where it stopped'])}."


def _notes(case: EngineCase, outcome: Outcome) -> Iterator[str]:
    facts, gpu = outcome.facts, case.simulated_gpu
    if isinstance(case, ModelCase):
        yield "the config is its class's defaults, with few layers: memory is not the real model's"
    elif case.model not in PROFILES and outcome.stage != "config" and (missing := missing_parts(case)):
        yield f"made up, since the model came with none: its {' and '.join(missing)}"
    for name in dict.fromkeys(facts.get("checkpoints", ())):
        yield f"vLLM's loader was given the names, shapes and dtypes of the {name}'s checkpoint"
    if "gaps" in facts:
        if not case.real_weights:
            yield "the weights are made up: this judges vLLM's arithmetic, and not a checkpoint's values"
        yield from _compared(facts_of(RunFacts, outcome))
    if "hardware" in facts:
        return
    if "traffic" in facts:
        served = facts_of(ServeFacts, outcome)
        yield what_ran(served)
        if layers := facts.get("traced_layers"):
            yield f"Dynamo traced the first {layers[0]} of {layers[1]} layers; all of them served, untraced"
        if shared := served["shared_memory"]:
            yield f"shared memory: up to {max(shared.values()):,} of {gpu.shared_memory:,} bytes"
        yield from (
            f"a request was turned away, as the command or the model demands: {reason}"
            for reason in dict.fromkeys(served["refused_requests"])
        )
    elif (weights := facts.get("weight_bytes", 0) / 2**30) >= 1:
        size = f"{weights:.1f} GiB on each GPU of {gpu.memory_mib / 1024:.0f} GiB"
        yield f"weights: {size}; this stage takes no account of memory"


def _compared(ran: RunFacts) -> Iterator[str]:
    for name, what in _COMPARISONS.items():
        if gap := ran["gaps"].get(name):
            size = f"{gap['size']:.2g} apart at most, of {gap['allowed']:.2g} allowed"
            yield f"{what}: {plural(gap['rows'], 'position')}, {size}"
    if ran["features"]:
        yield f"features of sampling, against the logits: {', '.join(sorted(ran['features']))}"
    if ran["no_reference"]:
        yield f"not compared with transformers: {ran['no_reference']}"
    if tied := sum(map(len, ran["tied"])):
        yield f"not judged: {plural(tied, 'position')} at which rounding may choose other experts"


def what_ran(served: ServeFacts) -> str:
    ran = ["start-up", *served["sampled"], *(["Dynamo and vLLM's passes"] if served["traced"] else [])]
    ran += [f"{kind} ({count})" for kind, count in served["traffic"].items()]
    ran += [
        plural(len(served["launches"]), "Triton kernel"),
        plural(len(served["operators"]), "compiled operator"),
    ]
    missed = [*served["not_run"], *([] if served["traced"] else ["torch.compile"])]
    return f"ran: {', '.join(ran)}. Did not run: {', '.join(missed) or 'nothing'}"
