"""A finding as a report for vLLM's issue tracker, with steps that need nothing of ours."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass

from vllm_harness.records.finding import Finding
from vllm_harness.reports.kernel_script import kernel_script
from vllm_harness.reports.markup import code, fenced
from vllm_harness.reports.serve_script import serve_script, what_it_lacks
from vllm_harness.reports.standalone import Ours, standalone
from vllm_harness.reports.values_script import is_scriptable, script_notes, values_script
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.gpus import GPUS
from vllm_harness.strategies.kernel.case import KernelCase
from vllm_harness.strategies.operator.case import OperatorCase
from vllm_harness.strategies.speculative.case import RunCase
from vllm_harness.strategies.speculative.sampler_cases import DistributionCase, VerifyCase
from vllm_harness.strategies.tree_cases import TreeTest, UndoneFix

_EXPECTED = {
    "fail-open": "It works, or it is refused at start-up with a message.",
    "ignored-option": "The option takes effect, or a warning names it.",
    "crash": "It works, or it is refused with a message that names the cause.",
    "assert-guard": "It is refused with an exception, also under `python -O`.",
    "bad-advice": "Following the error's advice leads past the error.",
    "inconsistent": "Equivalent inputs give the same result.",
    "mismatch": "The result agrees with the reference.",
    "out-of-bounds": "The kernel touches no memory outside its arguments.",
    "regression": "It behaves as it did once this was fixed.",
    "lost-fix": "The fix stays, or a commit message says that it is reverted.",
    "test-failure": "The test passes.",
}


@dataclass(frozen=True)
class Reproducer:
    language: str
    script: str
    notes: tuple[str, ...] = ()  # what a reader needs besides


def reproducer(case: Case) -> Reproducer:
    match case:
        case EngineCase() if is_scriptable(case):
            lacking = [f"It also needs {part}." for part in what_it_lacks(case)]
            return Reproducer("python", values_script(case), (*script_notes(case), *lacking))
        case EngineCase():
            gpu = GPUS[case.gpu]
            hardware = f"Seen on a simulated {gpu.device_name} (SM{gpu.sm}), {case.gpus} to a node."
            late = ["If it starts, send it a request."] if case.upto not in ("config", "build") else []
            late += [f"Send one of {request.describe()} tokens." for request in case.requests]
            late += [f"Then do this, and send one again: {name}." for name in case.exercises]
            needs = [f"It also needs {part}." for part in what_it_lacks(case)]
            return Reproducer("sh", serve_script(case), (hardware, *late, *needs))
        case RunCase():
            engine = case.engine_case()
            requests = [f"Then send a request with {request.describe()}." for request in case.requests]
            requests += [f"Then send one of {request.describe()} tokens." for request in case.sampled]
            weights = "Dummy weights show a crash; wrong output shows only with weights of a realistic size."
            needs = [f"It also needs {part}." for part in what_it_lacks(engine)]
            return Reproducer("sh", serve_script(engine), (*requests, weights, *needs))
        case KernelCase() if case.spec:
            return Reproducer("python", kernel_script(case))
        case OperatorCase():
            return Reproducer("json", case.key(), (f"It stands for a call of {case.describe()}.",))
        case TreeTest():
            return Reproducer(
                "sh", shlex.join(["pytest", case.test]), ("Take the test from the base.",) * case.of_base
            )
        case UndoneFix():
            return Reproducer("sh", shlex.join(["git", "show", case.commit]))
        case VerifyCase() | DistributionCase():
            name = "check_round" if isinstance(case, VerifyCase) else "check_distribution"
            return Reproducer(
                "python", standalone(case.describe(), Ours("inside.drivers.sampler", name), {"case": case})
            )
    return Reproducer(
        "json", case.key(), ("This is not vLLM's own code, so only `vllm-harness replay` runs it.",)
    )


def bug_report(finding: Finding, target: Mapping[str, str]) -> str:
    """Markdown."""
    steps = reproducer(finding.case)
    version = target.get("commit") or target.get("version") or target.get("description", "unknown")
    parts = [
        f"### [Bug]: {finding.kind} in {code(finding.where)}",
        f"vLLM: {code(version)}",
        "**What happens**",
        fenced(finding.summary),
        "**What should happen**",
        _EXPECTED[finding.kind],
        "**To reproduce**",
        fenced(steps.script, steps.language),
        *([fenced("\n".join(steps.notes))] if steps.notes else []),
    ]
    return "\n\n".join(parts) + "\n"
