"""Runs the tree's own tests for a change."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import re
import threading
import time
from collections.abc import Iterator
from typing import Self

from vllm_harness.commands.gate.failed_tests import FailedTests
from vllm_harness.commands.gate.pytest_servers import PytestServers
from vllm_harness.errors import HarnessError
from vllm_harness.records.changed import LeftOut
from vllm_harness.records.events import (
    CaseFinished,
    Listener,
    PhaseStarted,
)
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
from vllm_harness.strategies.gpus import DEFAULT_GPU
from vllm_harness.suites.tests.plan import PytestPlan, case_of
from vllm_harness.targets.releases import Say

_GUESS_SECONDS = 60.0  # with no budget, for the tests that the change does not touch
# A test that vLLM skips with one of these words is given a Blackwell GPU.
_WANTS_BLACKWELL = re.compile(
    r"blackwell|b200|sm[ _-]?10\d?|capability\D{0,24}10(0|\.[0x]|\b)", re.IGNORECASE
)
_BLACKWELL = "B200"
_MADE_UP = "a file from the Hub is missing, and the test fails with a made-up one"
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
        self._budget, self._result = budget, SuiteResult()
        self._servers = PytestServers(plan, watched.edits, listener, say, downloads=downloads)
        self._failed = FailedTests(plan, watched.edits, self._servers, report, listener, budget)
        self._lock = threading.Lock()
        self._counts = collections.Counter[str]()
        self._failures: dict[tuple[str, str], list[PytestResult]] = {}  # by file and GPU
        self._guesses_end = math.inf
        self.changes = self._failed.changes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._servers.close()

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
        return [
            *self._plan.edited_jobs(),
            *self._plan.guessed_jobs(recorded, has_models=self._servers.downloads),
        ]

    def _advance(self, stop: Stop) -> bool:
        began = time.monotonic()
        self._report.suites["tests"] = self._result
        try:
            # The tests that the change touches have the whole budget, and are judged before the others start.
            for is_guess in (False, True):
                ended = functools.partial(self._is_time_up, stop, is_guess=is_guess)
                for gpu in (DEFAULT_GPU, _BLACKWELL):
                    self._run_all(gpu, is_guess=is_guess, stop=ended)
        except HarnessError as error:
            self._report.problems.append(f"the tree's tests could not be run: {error}")
            self._waiting.clear()
        finally:
            self._result.seconds += time.monotonic() - began
            self._result.notes = {"lines": list(self._lines())}
        return bool(self._waiting)

    def _is_time_up(self, stop: Stop, *, is_guess: bool) -> bool:
        return stop() or time.monotonic() > self._guesses_end if is_guess else self._budget.is_spent()

    def _run_all(self, gpu: str, *, is_guess: bool, stop: Stop) -> None:
        jobs = [
            job
            for job in self._waiting
            if (job.gpu, job.is_guess) == (gpu, is_guess) and (is_guess or not job.done or self._is_spare())
        ]
        if is_guess and gpu == _BLACKWELL and jobs and not self._counts["reaching"]:
            self._guesses_end = math.inf  # these are the last hope, so they get a turn of their own
        if jobs and not stop():
            self._listener(PhaseStarted("tests", "running the tree's own tests"))
            self._servers.start("watched", gpu)
            with self._budget:
                # Groups are taken from the last.
                map_by_group(lambda at: self._run(jobs[-1 - at]), range(len(jobs)), self._watched.jobs, stop)
        self._settle()

    def _is_spare(self) -> bool:
        """Whether every file has had its first turn."""
        return all(job.done for job in self._waiting)

    def _run(self, job: PytestJob) -> None:
        done, skipped = list(job.done), list[str]()

        def take(result: PytestResult) -> None:
            done.append(result.test)
            if (
                job.gpu != _BLACKWELL
                and result.outcome == "skipped"
                and _WANTS_BLACKWELL.search(result.message)
            ):
                skipped.extend([result.function] if "::" in result.test else job.wanted)
                return
            with self._lock:
                self._take(result)
                if job.is_guess and not self._budget.is_limited:
                    self._guesses_end = min(self._guesses_end, time.monotonic() + _GUESS_SECONDS)

        left = self._servers.run("watched", job, take)
        with self._lock:
            self._waiting.remove(job)
            self._waiting += [dataclasses.replace(job, done=tuple(done))] * bool(left)
            if skipped:
                self._waiting.append(
                    dataclasses.replace(job, wanted=tuple(dict.fromkeys(skipped)), done=(), gpu=_BLACKWELL)
                )
            self._counts["files"] += not job.done and job.gpu != _BLACKWELL

    def _take(self, result: PytestResult) -> None:
        if result.outcome == "skipped":
            self._counts["skipped"] += 1
            return
        case, watched = case_of(result.test), self._watched
        is_doubtful = result.outcome == "failed" and bool(result.made_up)
        has_run = result.outcome in ("passed", "failed") and not is_doubtful
        key, function = key_of("tests", case), _RECORDED + result.function
        for name in (key, function):
            watched.add_run(name, result.own, result.carried, counts=has_run)
        if has_run and not case.of_base:
            watched.remember(function)
        self._counts["reaching"] += has_run and bool(watched.seen[key].lines)
        self._counts["made up"] += has_run and bool(result.made_up)
        verdict = _VERDICTS[result.outcome] if has_run else "unsupported"
        cause = _MADE_UP if is_doubtful else re.split(": |; add it", result.message)[0]
        count_outcome(self._result, Outcome(verdict, "run", cause))
        self._listener(CaseFinished("tests", verdict))
        is_moot = (
            is_doubtful and result.function not in self._plan.edited.added and not watched.met_the_change(key)
        )
        if result.outcome in ("failed", "hung", "died") and not is_moot:
            self._failures.setdefault((result.test.partition("::")[0], result.gpu), []).append(result)

    def _settle(self) -> None:
        groups, self._failures = list(self._failures.values()), {}
        if groups:
            self._listener(PhaseStarted("tests", "confirming failures, and running them on the base"))
            map_by_group(
                lambda at: self._failed.judge(groups[at]), range(len(groups)), self._watched.jobs, bool
            )

    def _lines(self) -> Iterator[str]:
        counts = self._counts
        yield f"of {plural(counts['files'], 'file')}, {plural(counts['reaching'], 'test')} ran changed code"
        yield from [f"vLLM itself skips {counts['skipped']:,} more"] * bool(counts["skipped"])
        if made_up := counts["made up"]:
            yield f"{made_up:,} ran with a made-up config and tokenizer"
        yield from [f"{len(self._failed.old):,} fail on the base too"] * bool(self._failed.old)
        if untried := sum(not job.done for job in self._waiting):
            yield f"there was no time for {plural(untried, 'less likely file')}"
        if not self._servers.downloads and any("Hub" in cause for cause in self._result.unsupported):
            yield "--allow-downloads lets tests fetch what your Hub cache lacks"
