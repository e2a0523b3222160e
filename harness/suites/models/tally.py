"""The matrix of a run of the `models` suite: how far each architecture got, and why no further."""

from __future__ import annotations

from typing import Any

from vllm_harness.records.finding import Violation
from vllm_harness.records.trial import Trial
from vllm_harness.strategies.models.case import Architecture, ModelCase

STAGES = ("config", "build", "serve", "run")


class Matrix:
    def __init__(self) -> None:
        self._rows: dict[str, dict[str, str]] = {}

    def add(self, trial: Trial[ModelCase], architecture: Architecture) -> None:
        case, outcome = trial.case, trial.outcome
        row = self._row(architecture)
        if case.upto == "run":  # of another, narrower config, which says nothing more of the stages before
            row["run"] = outcome.verdict
        else:
            reached = STAGES.index(outcome.stage if outcome.stage in STAGES else "serve")
            row |= dict.fromkeys(STAGES[:reached], "accepted") | {STAGES[reached]: outcome.verdict}
        row["cause"] = row["cause"] or outcome.message.removeprefix(f"{case.model} ")[:300]

    def mark_failed(self, trial: Trial[ModelCase], architecture: Architecture, violation: Violation) -> None:
        """vLLM may raise no error, and still be wrong."""
        if trial.outcome.verdict == "accepted":
            stage = "run" if trial.case.upto == "run" else "serve"
            self._row(architecture).update({stage: "wrong", "cause": violation.message[:300]})

    def leave_out(self, architecture: Architecture, cause: str) -> None:
        self._row(architecture).update(config="unsupported", cause=cause)

    def notes(self, registered: int) -> dict[str, Any]:
        rows = [self._rows[name] for name in sorted(self._rows)]
        text = [row for row in rows if row["kind"] == "text"]
        rest = [row for row in rows if row["kind"] != "text"]
        served = [f"{_count(part, 'serve')} of {len(part)}" for part in (text, rest)]
        lines = [
            f"{len(rows)} of {registered} architectures were tried; --html and --json give the matrix",
            f"{served[0]} text-generation architectures reach serve, and {served[1]} others; "
            f"{_count(rows, 'run')} were compared with transformers",
        ]
        if failed := [row["name"] for row in rows if {"wrong", "crashed"} & set(row.values())]:
            lines.append(f"failed: {', '.join(failed)}")
        return {"lines": lines, "architectures": rows}

    def _row(self, architecture: Architecture) -> dict[str, str]:
        empty = {
            "name": architecture.name,
            "kind": architecture.kind,
            **dict.fromkeys((*STAGES, "cause"), ""),
        }
        return self._rows.setdefault(architecture.name, empty)


def _count(rows: list[dict[str, str]], stage: str) -> int:
    return sum(row[stage] == "accepted" for row in rows)
