"""The results of `golden prove`, for the terminal, as a report, and as the table of the manual."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from vllm_harness.commands.golden.proving import ProofStep
from vllm_harness.records.report import GoldenResult, Report
from vllm_harness.reports.terminal import Line
from vllm_harness.reports.text import clipped
from vllm_harness.suites.golden.format import Golden

_STYLES = {"proved": "green", "NOT PROVED": "bold red", "error": "bold yellow"}
_CLAIMS = {"bad": "fails on {}", "good": "holds on {}", "revert": "fails when {}"}


def step_text(step: ProofStep) -> str:
    claim = _CLAIMS[step.role].format(step.subject)
    lead = claim if step.result == "as stated" else f"{step.result.upper()}, that it {claim}"
    return f"{lead}: {clipped(step.detail, 120 if step.result == 'as stated' else 600)}"


def standing(golden: Golden, steps: Sequence[ProofStep]) -> str:
    own = [step for step in steps if step.golden == golden.name]
    if any(step.result == "not as stated" for step in own):
        return "NOT PROVED"
    if any(step.result == "error" for step in own):
        return "error"
    if any(step.role != "good" for step in own):
        return "proved"
    return "not run" if golden.proof.bad or golden.proof.revert else "unproved"


def proof_lines(goldens: Sequence[Golden], steps: Sequence[ProofStep]) -> Iterator[Line]:
    standings = [standing(golden, steps) for golden in goldens]
    for golden, word in zip(goldens, standings, strict=True):
        yield f"{word:<11} {golden.name}", _STYLES.get(word, "yellow")
        yield from ((f"    {step_text(step)}", "") for step in steps if step.golden == golden.name)
    yield (
        "\n" + ", ".join(f"{standings.count(word)} {word}" for word in dict.fromkeys(standings)) + ".",
        "bold",
    )


def proof_report(goldens: Sequence[Golden], steps: Sequence[ProofStep]) -> Report:
    report = Report("golden prove", {"description": "the releases and reverts that the goldens name"})
    standings = {golden.name: standing(golden, steps) for golden in goldens}
    for name, word in standings.items():
        details = (word, *(step_text(step) for step in steps if step.golden == name))
        if word == "proved":
            report.goldens.append(GoldenResult(name, "holds", details))
        else:
            report.goldens.append(
                GoldenResult(name, "fails" if word == "NOT PROVED" else "not applicable", details)
            )
    report.failed = "NOT PROVED" in standings.values()
    report.problems = [f"{step.golden}: {step_text(step)}" for step in steps if step.result == "error"]
    report.problems += [] if steps else ["none of these goldens has a proof to run"]
    report.extra = {"standings": standings, "proofs": [dataclasses.asdict(step) for step in steps]}
    return report


def history_table(goldens: Sequence[Golden], steps: Sequence[ProofStep]) -> str:
    """Only what was seen as stated is entered."""

    def seen(golden: Golden, role: str) -> list[str]:
        return [
            step.subject
            for step in steps
            if (step.golden, step.role, step.result) == (golden.name, role, "as stated")
        ]

    rows: list[tuple[str, ...]] = [
        ("Golden", "vLLM pull requests", "Fails on", "Holds on", "Reverts caught", "Standing"),
        ("---",) * 6,
    ]
    for golden in goldens:
        releases = [", ".join(seen(golden, role)) for role in ("bad", "good")]
        reverts = (
            f"{len(seen(golden, 'revert'))} of {len(golden.proof.revert)}" if golden.proof.revert else ""
        )
        upstream = ", ".join(map(str, golden.upstream))
        rows.append((f"`{golden.name}`", upstream, *releases, reverts, standing(golden, steps)))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)
