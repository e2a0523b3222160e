"""The terminal report of `try`."""

from __future__ import annotations

from collections.abc import Iterator

from vllm_harness.records.facts import facts_of
from vllm_harness.records.facts.engine import ServeFacts
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.report import Report
from vllm_harness.reports.terminal import Line
from vllm_harness.reports.text import plural
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.gpus import GPUS

_STYLES = {
    "accepted": "bold green",
    "refused": "bold red",
    "crashed": "bold red",
    "unsupported": "bold yellow",
}


def verdict_lines(report: Report, case: EngineCase, outcome: Outcome) -> Iterator[Line]:
    yield f"Target: {report.target['description']}, on {case.gpus} x {case.gpu} (simulated)", ""
    preposition = "through" if outcome.verdict == "accepted" else "at"
    yield f"\n{outcome.verdict} {preposition} {outcome.stage}", _STYLES[outcome.verdict]
    if outcome.message:
        yield "  " + outcome.message.replace("\n", "\n  "), ""
    if outcome.error and outcome.error.line:
        yield f"  ({outcome.error.file}:{outcome.error.line}, in {outcome.error.function})", "dim"
    yield from ((f"  {name.replace('_', ' ')}: {value}", "") for name, value in outcome.chosen.items())
    yield from ((f"  {note}", "") for note in _notes(case, outcome))
    if outcome.warnings:
        yield "\nvLLM's warnings:", "bold"
        yield from ((f"  {warning}", "yellow") for warning in outcome.warnings)
    for finding in report.findings:
        yield (
            f"\n{finding.id}{' (known)' if finding.known else ''}  {finding.severity}, in {finding.where}",
            "bold red",
        )
        yield from ((f"  {text}", "") for text in (finding.summary, finding.reason) if text)
        yield f"  {finding.replay}", "cyan"
    if report.problems:
        yield "\nThe simulation could not finish, so this is no verdict on the command.", "bold yellow"


def _notes(case: EngineCase, outcome: Outcome) -> Iterator[str]:
    facts, gpu = outcome.facts, GPUS[case.gpu]
    if tokens := sum(len(request["tokens"]) for request in facts.get("requests", ())):
        yield f"those are the choices for that GPU; {plural(tokens, 'token')} came eagerly, on TRITON_ATTN"
    elif outcome.stage == "run":
        yield "no token was generated"
    if "traffic" in facts:
        served = facts_of(ServeFacts, outcome)
        yield what_ran(served)
        if shared := served["shared_memory"]:
            yield f"shared memory: up to {max(shared.values()):,} of {gpu.shared_memory:,} bytes"
        yield from (
            f"a request was turned away: {reason}" for reason in dict.fromkeys(served["refused_requests"])
        )
    elif (weights := facts.get("weight_bytes", 0) / 2**30) >= 1:
        size = f"{weights:.1f} GiB on each GPU of {gpu.memory_mib / 1024:.0f} GiB"
        yield f"weights: {size}; this stage takes no account of memory"


def what_ran(served: ServeFacts) -> str:
    ran = ["start-up", *served["sampled"], *(["Dynamo and vLLM's passes"] if served["traced"] else [])]
    ran += [f"{kind} ({count})" for kind, count in served["traffic"].items()]
    ran += [
        plural(len(served["launches"]), "Triton kernel"),
        plural(len(served["operators"]), "compiled operator"),
    ]
    missed = [*served["not_run"], *([] if served["traced"] else ["torch.compile"])]
    return f"ran: {', '.join(ran)}. Did not run: {', '.join(missed) or 'nothing'}"
