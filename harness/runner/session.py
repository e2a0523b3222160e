"""A target with its workers: the object through which every case is run."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.trial import Trial, always
from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.runner.scheduling import map_by_group
from vllm_harness.strategies.case import Case
from vllm_harness.suites.base import Suite, SuiteOptions
from vllm_harness.suites.evidence import backed_by_evidence
from vllm_harness.suites.registry import suite_class
from vllm_harness.suites.shared_oracles import SHARED_ORACLES
from vllm_harness.targets.target import Target
from vllm_harness.workers.cluster import ClusterPool
from vllm_harness.workers.machine import default_jobs
from vllm_harness.workers.pool import Pool

T = TypeVar("T")


class Session:
    """Thread-safe. Close it, or use it as a context manager, to end its workers."""

    def __init__(
        self,
        target: Target,
        options: SuiteOptions | None = None,
        jobs: int | None = None,
        ray: str | None = None,
    ) -> None:
        """With `ray`, the address of a Ray cluster, the workers run there."""
        self.target = target
        self.options = options or SuiteOptions()
        self._pool: Pool | ClusterPool
        if ray:
            self._pool = ClusterPool(ray, target, jobs, gpu=self.options.device == "cuda")
        else:
            self._pool = Pool(target, jobs or default_jobs())
        self.jobs = self._pool.jobs
        self._suites: dict[str, Suite] = {}
        self._lender: Session | None = None
        self.since = target.base  # what a change to the target is measured from
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.close()
        if self._lender:
            self._lender.close()

    def lender(self) -> Session | None:
        """For a source tree, the base that it stands on."""
        with self._lock:
            if self._lender is None and self.target.base:
                self._lender = Session(self.target.base, self.options, self.jobs)
            return self._lender

    def suite(self, name: str) -> Suite:
        with self._lock:
            if name not in self._suites:
                self._suites[name] = suite = suite_class(name)(self.options, self.run)
                lender = self.lender()
                suite.target, suite.run_on_base = self.target, lender.run if lender else None
                suite.since = self.since
            return self._suites[name]

    def worker_for(self, case: Case) -> WorkerSpec:
        return self.suite(case.SUITE).worker(case)

    def run(self, case: Case, *, fresh: bool = False) -> Outcome:
        """With `fresh`, the case runs in a process that has run no other."""
        spec, timeout = self.worker_for(case), self.suite(case.SUITE).timeout(case)
        outcome = self._pool.run(spec, case, timeout, fresh=fresh)
        # The case sets a variable that vLLM also reads while it is imported. A search can do without that
        # part of its effect; whatever is reported comes from a worker that had it from the start.
        if fresh and (variables := outcome.facts.get("restart_with_env")):
            spec = dataclasses.replace(spec, env=(*spec.env, *sorted(variables.items())))
            outcome = self._pool.run(spec, case, timeout, fresh=fresh)
        return outcome

    def examine(
        self, suite: str, case: Case, *, fresh: bool = False, wanted: Callable[[Violation], bool] = always
    ) -> tuple[Trial[Case], list[Violation]]:
        """Run a case and apply a suite's oracles. That a case is `unsupported` is never a finding.

        A case in which they see nothing wrong is a pass only if it has its evidence.
        """
        run = functools.partial(self.run, fresh=fresh)
        trial = Trial(case, self.suite(case.SUITE).established(case, run(case)), run, wanted)
        oracles = () if trial.outcome.verdict == "unsupported" else self.suite(suite).oracles(case)
        violations = [violation for oracle in (*SHARED_ORACLES, *oracles) for violation in oracle(trial)]
        if not violations:
            trial = dataclasses.replace(trial, outcome=backed_by_evidence(case, trial.outcome))
        return trial, violations

    def verdict_on(self, case: Case, *, fresh: bool = False) -> Outcome:
        """Run a case for a caller that judges the outcome itself. It is `accepted` only with its evidence."""
        return backed_by_evidence(case, self.run(case, fresh=fresh))

    def judge(self, suite: str, case: Case, *, fresh: bool = False) -> list[Violation]:
        return self.examine(suite, case, fresh=fresh)[1]

    def map(
        self, job: Callable[[int], T], cases: Sequence[Case], stop: Callable[[], bool] = lambda: False
    ) -> dict[int, T]:
        """`job(index)` for each case, on `jobs` threads. Once `stop()` is true, the rest are left out."""
        return map_by_group(job, [self.worker_for(case) for case in cases], self.jobs, stop)
