"""What a run of the `config` suite reached: guards, and the matrix of GPU, backend and cache dtype."""

from __future__ import annotations

import collections
from typing import Any

from vllm_harness.records.outcome import Outcome
from vllm_harness.records.trial import Trial
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.factors import BACKEND, CACHE_DTYPE
from vllm_harness.strategies.engine.option_space import OptionSpace


def fired_sites(outcome: Outcome) -> list[tuple[str, int]]:
    """The statement that ended the case, then those whose errors vLLM caught and turned into that one."""
    last = [(outcome.error.file, outcome.error.line)] if outcome.error else []
    return last + [(file, line) for file, line in outcome.facts.get("raised_first", ())]


class Coverage:
    def __init__(self, space: OptionSpace) -> None:
        self._space = space
        self._fired: set[tuple[str, int]] = set()
        self._matrix: dict[tuple[str, str, str], collections.Counter[str]] = collections.defaultdict(
            collections.Counter
        )
        self._not_compiled: set[str] = set()
        self.builds: collections.Counter[str] = collections.Counter()  # verdicts past `config`

    def add(self, trial: Trial[EngineCase]) -> None:
        case, outcome = trial.case, trial.outcome
        self._fired.update(fired_sites(outcome))
        if outcome.stage == "config":
            return
        self.builds[outcome.verdict] += 1
        self._not_compiled.update(outcome.facts.get("not_compiled", ()))
        if backend := outcome.chosen.get("backend") or case.options.get(BACKEND):
            self._matrix[case.gpu, str(backend), str(case.options.get(CACHE_DTYPE, "auto"))][
                outcome.verdict
            ] += 1

    def notes(self) -> dict[str, Any]:
        guards = [
            {
                "file": guard.file,
                "line": guard.line,
                "function": guard.function,
                "message": guard.template[:160],
                "fired": (guard.file, guard.line) in self._fired,
            }
            for guard in self._space.guards
        ]
        fired = sum(bool(guard["fired"]) for guard in guards)
        status = f"{fired} of {len(guards)} guards fired ({fired / max(len(guards), 1):.0%})"
        options = f"{len(self._space.options)} options searched, {len(self._space.left_out)} left out"
        lines = [f"{status}; {options}; --json lists both"]
        lines.append(
            f"{self.builds.total():,} cases reached build, {self.builds['unsupported']:,} of them unsupported"
        )
        if self._not_compiled:
            lines.append(f"not Triton, so not compiled: {', '.join(sorted(self._not_compiled))}")
        return {
            "lines": lines,
            "status": status,
            "guards": guards,
            "left_out": dict(self._space.left_out),
            "builds": dict(self.builds),
            "matrix": [
                {"gpu": gpu, "backend": backend, "cache_dtype": cache, "verdicts": dict(verdicts)}
                for (gpu, backend, cache), verdicts in sorted(self._matrix.items())
            ],
        }
