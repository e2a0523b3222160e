"""Runs the tree's own tests for a change. One that fails is run again, and then on the base."""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
import math
import shlex
import threading
import time
from collections.abc import Iterator
from typing import Self

from vllm_harness.errors import HarnessError
from vllm_harness.records.change import Change, Side
from vllm_harness.records.changed import LeftOut
from vllm_harness.records.events import (
    CaseFinished,
    CaseStarted,
    ChangeConfirmed,
    FindingConfirmed,
    Listener,
    PhaseStarted,
)
from vllm_harness.records.finding import Finding, Violation
from vllm_harness.records.outcome import Outcome, Verdict
from vllm_harness.records.report import Report, SuiteResult
from vllm_harness.records.testing import PytestJob, PytestResult
from vllm_harness.reports.text import plural
from vllm_harness.runner.following.reach import Nearness
from vllm_harness.runner.following.record import key_of
from vllm_harness.runner.following.watching import WatchedSession
from vllm_harness.runner.loop import Budget, Stop, Stream
from vllm_harness.runner.scheduling import map_by_group
from vllm_harness.runner.search import count_outcome
from vllm_harness.strategies.tree_cases import TreeTest
from vllm_harness.suites.tests.oracles import Meaning, error_of, meaning_of
from vllm_harness.suites.tests.plan import PytestPlan, case_of
from vllm_harness.targets.releases import Say
from vllm_harness.workers.pytest_server import PytestServer

_GUESS_SECONDS = 60.0  # with no budget, for the tests that the change does not touch
_MOST_CONFIRMED = 3  # of one file's failures
_BASE_SECONDS = 20.0
_VERDICTS: dict[str, Verdict] = {"passed": "accepted", "failed": "crashed"}
_RECORDED = "tests: "  # before a test function's id, as its key in the record


class OwnTests:
    """Use it as a context manager."""

    def __init__(
        self,
        plan: PytestPlan,
        watched: WatchedSession,
        report: Report,
        listener: Listener,
        budget: Budget,
        say: Say,
        *,
        downloads: bool,
    ) -> None:
        self._plan, self._watched, self._report, self._listener = plan, watched, report, listener
        self._budget, self._say, self._downloads = budget, say, downloads
        self._result = SuiteResult()
        self._servers: dict[str, PytestServer] = {}
        self._lock = threading.Lock()
        self._counts = collections.Counter[str]()
        self._failures: list[PytestResult] = []
        self._guesses_end = math.inf
        self.changes: list[Change] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._servers:
            self._servers.popitem()[1].close()

    def stream(self) -> Stream:
        return Stream(self._advance, 40)

    def left_out(self) -> Iterator[LeftOut]:
        """Only the tests that the change touches must run."""
        untried = [job for job in self._waiting if not (job.is_guess or job.done)]
        yield LeftOut("tests", sum(len(job.wanted) for job in untried), may_reach=True)

    @functools.cached_property
    def _waiting(self) -> list[PytestJob]:
        reach = self._watched.reach
        keys = (key for key in reach.record.traces if key.startswith(_RECORDED))
        recorded = [key.removeprefix(_RECORDED) for key in keys if reach.nearness(key) == Nearness.REACHES]
        return [*self._plan.edited_jobs(), *self._plan.guessed_jobs(recorded, has_models=self._downloads)]

    def _advance(self, stop: Stop) -> bool:
        began = time.monotonic()
        self._report.suites["tests"] = self._result
        try:
            # The tests that the change touches have the whole budget, and are judged before the others start.
            self._run_all(is_guess=False, stop=self._budget.is_spent)
            self._run_all(is_guess=True, stop=lambda: stop() or time.monotonic() > self._guesses_end)
        except HarnessError as error:
            self._report.problems.append(f"the tree's tests could not be run: {error}")
            self._waiting.clear()
        finally:
            self._result.seconds += time.monotonic() - began
            self._result.notes = {"lines": list(self._lines())}
        return bool(self._waiting)

    def _run_all(self, *, is_guess: bool, stop: Stop) -> None:
        jobs = [
            job
            for job in self._waiting
            if job.is_guess == is_guess and (is_guess or not job.done or self._is_spare())
        ]
        if jobs and not stop():
            self._listener(PhaseStarted("tests", "running the tree's own tests"))
            self._server("watched")
            with self._budget:
                # Groups are taken from the last.
                map_by_group(lambda at: self._run(jobs[-1 - at]), range(len(jobs)), self._watched.jobs, stop)
        self._settle()

    def _is_spare(self) -> bool:
        """Whether every file has had its first turn."""
        return all(job.done for job in self._waiting)

    def _run(self, job: PytestJob) -> None:
        done = list(job.done)

        def take(result: PytestResult) -> None:
            done.append(result.test)
            with self._lock:
                self._take(result)
                if job.is_guess and not self._budget.is_limited:
                    self._guesses_end = min(self._guesses_end, time.monotonic() + _GUESS_SECONDS)

        left = self._servers["watched"].run(job, lambda test: self._listener(CaseStarted(lambda: test)), take)
        with self._lock:
            self._waiting.remove(job)
            self._waiting += [dataclasses.replace(job, done=tuple(done))] * bool(left)
            self._counts["files"] += not job.done

    def _take(self, result: PytestResult) -> None:
        if result.outcome == "skipped":
            self._counts["skipped"] += 1
            return
        case, has_run = case_of(result.test), result.outcome in ("passed", "failed")
        function = _RECORDED + result.function
        for key in (key_of("tests", case), function):
            self._watched.add_run(key, result.own, result.carried, counts=has_run)
        if has_run and not case.of_base:
            self._watched.remember(function)
        self._counts["reaching"] += has_run and bool(self._watched.seen[key_of("tests", case)].lines)
        verdict = _VERDICTS.get(result.outcome, "unsupported")
        count_outcome(self._result, Outcome(verdict, "run", result.message.partition(":")[0]))
        self._listener(CaseFinished("tests", verdict))
        self._failures += [result] * (result.outcome in ("failed", "hung", "died"))

    def _settle(self) -> None:
        """Each file's first few failures stand for the others."""
        by_file: dict[str, list[PytestResult]] = {}
        while self._failures:
            by_file.setdefault(self._failures[0].test.partition("::")[0], []).append(self._failures.pop(0))
        groups = [sorted(own, key=lambda item: item.outcome != "failed") for own in by_file.values()]
        if groups:
            self._listener(PhaseStarted("tests", "confirming failures, and running them on the base"))
            map_by_group(
                lambda at: self._settle_file(groups[at]), range(len(groups)), self._watched.jobs, bool
            )

    def _settle_file(self, failures: list[PytestResult]) -> None:
        confirmed = 0
        for failure in failures:
            case = case_of(failure.test)
            meaning = meaning_of(case, failure, self._on_base(case), self._plan.edited)
            if meaning in ("broken", "new", "changed") and not self._repeats(failure):
                self._report.remarks.append(
                    f"not reported, since it passed when run alone: {case.describe()}"
                )
            elif meaning == "old":
                self._counts["old"] += 1
            elif meaning != "unknown":
                self._report_failure(case, failure, meaning)
                confirmed += 1
            if confirmed == _MOST_CONFIRMED or (confirmed and self._budget.is_spent()):
                return

    def _on_base(self, case: TreeTest) -> list[PytestResult]:
        """If the base lacks those parameters, or the whole file failed, its other tests stand in."""
        file, function = case.test.partition("::")[0], case.test.partition("[")[0]
        if not case.of_base and function in self._plan.edited.added:
            return []
        others = (function,) if function != file else tuple(self._plan.base_functions(file))
        same = self._results("base", PytestJob(file, (case.test,), _BASE_SECONDS)) if function != file else []
        return same or (self._results("base", PytestJob(file, others, _BASE_SECONDS / 4)) if others else [])

    def _repeats(self, failure: PytestResult) -> bool:
        """In a process that has run no other test, on vLLM exactly as it is written."""
        job = PytestJob(failure.test.partition("::")[0], (failure.test,), _BASE_SECONDS)
        return any(result.outcome == failure.outcome for result in self._results("head", job))

    def _results(self, side: str, job: PytestJob) -> list[PytestResult]:
        results: list[PytestResult] = []
        self._server(side).run(job, lambda test: self._listener(CaseStarted(lambda: test)), results.append)
        return results

    def _server(self, side: str) -> PytestServer:
        edits = self._watched.edits
        with self._lock:
            if side not in self._servers:
                target = (edits.base if side == "base" else edits.head).target
                files = self._plan.base_files() if side == "base" else self._plan.head_files
                probes = edits.probes(everywhere=True) if side == "watched" else None
                self._servers[side] = PytestServer(target, files, probes, self._downloads, self._say)
            return self._servers[side]

    def _report_failure(self, case: TreeTest, failure: PytestResult, meaning: Meaning) -> None:
        error, function = error_of(failure), case.test.partition("[")[0]
        if meaning == "changed":
            name = f"result-{hashlib.sha256(function.encode(errors='replace')).hexdigest()[:10]}"
            summary = f"{function}, which the change rewrites or removes, would now fail: {error}"
            sides = Side("accepted", "run"), Side("crashed", "run", error, function, failure.exception)
            self.changes.append(Change(name, "result", "tests", summary, case, *sides, self._replay(case)))
            self._listener(ChangeConfirmed(name, summary))
            return
        how = "is new, and fails" if meaning == "new" else "passes on the base, and now fails"
        dropped = "; the change deletes or weakens that test" * case.of_base
        finding = Finding(
            id=Violation("test-failure", function.partition("::")[0], function, "").id_for(case),
            kind="test-failure",
            suite="tests",
            summary=f"{case.test} {how}: {error}{dropped}",
            where=function.replace("::", ":", 1),
            known=False,
            case=case,
            replay=self._replay(case),
        )
        self._report.findings.append(finding)
        self._listener(FindingConfirmed(finding))

    def _replay(self, case: TreeTest) -> str:
        base, head = self._watched.edits.base.target, self._watched.edits.head.target
        if case.of_base or head.commit:
            return shlex.join(
                ["vllm-harness", "check", "--only", "tests", *head.arguments(), "--since", base.name]
            )
        run = shlex.join(["vllm-harness", "exec", *head.arguments(), "--", "pytest", case.test])
        return f"cd {shlex.quote(head.name)} && {run}"

    def _lines(self) -> Iterator[str]:
        counts = self._counts
        yield f"of {plural(counts['files'], 'file')}, {plural(counts['reaching'], 'test')} ran changed code"
        yield from [f"vLLM itself skips {counts['skipped']:,} more"] * bool(counts["skipped"])
        yield from [f"{counts['old']:,} fail on the base too"] * bool(counts["old"])
        if untried := sum(not job.done for job in self._waiting):
            yield f"there was no time for {plural(untried, 'less likely file')}"
        if not self._downloads and any("Hub" in cause for cause in self._result.unsupported):
            yield "--allow-downloads lets tests fetch what your Hub cache lacks"
