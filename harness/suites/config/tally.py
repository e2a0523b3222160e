"""What a run of the `config` suite reached: guards, and the matrix of GPU, backend and cache dtype."""

from __future__ import annotations

import collections

from vllm_harness.records.facts import facts_of
from vllm_harness.records.facts.engine import ServeFacts
from vllm_harness.records.outcome import RUNNING_STAGES, Outcome
from vllm_harness.records.trial import Trial
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.factors import BACKEND, CACHE_DTYPE
from vllm_harness.strategies.engine.option_space import OptionSpace
from vllm_harness.strategies.plain import Table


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
        self._compared = 0
        self._hardware: collections.Counter[str] = collections.Counter()
        self._not_run: set[str] = set()
        self._launched: set[str] = set()
        self.builds: collections.Counter[str] = collections.Counter()  # verdicts past `config`

    def add(self, trial: Trial[EngineCase]) -> None:
        case, outcome = trial.case, trial.outcome
        self._fired.update(fired_sites(outcome))
        if outcome.stage == "config":
            return
        self.builds[outcome.verdict] += 1
        self._compared += "gaps" in outcome.facts and outcome.verdict == "accepted"
        self._hardware.update(filter(None, [outcome.facts.get("hardware")]))
        if outcome.verdict == "accepted" and outcome.stage in RUNNING_STAGES:
            served = facts_of(ServeFacts, outcome)
            self._not_run.update(served["not_run"])
            self._launched.update(served["launches"])
        if backend := outcome.chosen.get("backend") or case.options.get(BACKEND):
            self._matrix[case.gpu, str(backend), str(case.options.get(CACHE_DTYPE, "auto"))][
                outcome.verdict
            ] += 1

    def notes(self) -> Table:
        guards: list[Table] = [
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
        lines.append(f"{self._compared:,} cases had their output compared")
        lines += [f"{count:,} cases ran on a real {name}" for name, count in self._hardware.items()]
        never = sorted(set(self._space.triton_kernels) - self._launched)
        lines.append(
            f"{len(self._launched)} Triton kernels were launched, and {len(never)} never; --json lists both"
        )
        if self._not_run:
            lines.append(f"{len(self._not_run)} calls have no stand-in, and did not run; --json lists them")
        return {
            "lines": lines,
            "status": status,
            "guards": guards,
            "left_out": dict(self._space.left_out),
            "not_run": sorted(self._not_run),
            "launched": sorted(self._launched),
            "never_launched": never,
            "builds": dict(self.builds),
            "matrix": [
                {"gpu": gpu, "backend": backend, "cache_dtype": cache, "verdicts": dict(verdicts)}
                for (gpu, backend, cache), verdicts in sorted(self._matrix.items())
            ],
        }
