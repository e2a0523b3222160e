"""Judges the tree's tests that fail on the head: each is run on the base, and then again by itself."""

from __future__ import annotations

import dataclasses
import hashlib
import shlex
from collections.abc import Sequence

from vllm_harness.commands.gate.pytest_servers import PytestServers
from vllm_harness.records.change import Change, Side
from vllm_harness.records.events import ChangeConfirmed, FindingConfirmed, Listener
from vllm_harness.records.finding import Finding, Violation
from vllm_harness.records.report import Report
from vllm_harness.records.testing import PytestJob, PytestResult
from vllm_harness.runner.loop import Budget
from vllm_harness.source.edits import Edits
from vllm_harness.strategies.gpus import DEFAULT_GPU
from vllm_harness.strategies.tree_cases import TreeTest
from vllm_harness.suites.tests.oracles import Meaning, error_of, meaning_of
from vllm_harness.suites.tests.plan import PytestPlan, case_of

_MOST_CONFIRMED = 3  # of one file's failures, which stand for its others
_SECONDS = 20.0  # for each test


class FailedTests:
    def __init__(
        self,
        plan: PytestPlan,
        edits: Edits,
        servers: PytestServers,
        report: Report,
        listener: Listener,
        budget: Budget,
    ) -> None:
        self._plan, self._edits, self._servers = plan, edits, servers
        self._report, self._listener, self._budget = report, listener, budget
        self.changes: list[Change] = []
        self.old: list[str] = []  # the tests that fail on the base too

    def judge(self, failures: Sequence[PytestResult]) -> None:
        """These are of one file and one GPU."""
        confirmed, on_base = 0, self._same_on_base(failures)
        for failure in sorted(failures, key=lambda item: item.outcome != "failed"):
            case = case_of(failure.test)
            before = [item for item in on_base if item.test == case.test] or self._others_on_base(
                case, failure.gpu
            )
            # An earlier test of its process may be what read a made-up model.
            meaning = meaning_of(case, dataclasses.replace(failure, made_up=""), before, self._plan.edited)
            if meaning == "old":
                self.old += [case.test] * (not failure.made_up)
            elif meaning != "unknown" and (alone := self._alone(failure)):
                meaning = meaning_of(case, alone, before, self._plan.edited)
                if meaning == "changed":
                    self._add_change(case, alone)
                elif meaning != "unknown":
                    self._add_finding(case, alone, meaning)
                confirmed += meaning != "unknown"
            if confirmed == _MOST_CONFIRMED or (confirmed and self._budget.is_spent()):
                return

    def _is_added(self, case: TreeTest) -> bool:
        return not case.of_base and case.test.partition("[")[0] in self._plan.edited.added

    def _same_on_base(self, failures: Sequence[PytestResult]) -> list[PytestResult]:
        cases = [case_of(failure.test) for failure in failures]
        tests = tuple(case.test for case in cases if "::" in case.test and not self._is_added(case))
        job = PytestJob(cases[0].test.partition("::")[0], tests, _SECONDS * len(tests), gpu=failures[0].gpu)
        return self._servers.results("base", job) if tests else []

    def _others_on_base(self, case: TreeTest, gpu: str) -> list[PytestResult]:
        """If the base lacks those parameters, or the whole file failed, its other tests stand in."""
        file, function = case.test.partition("::")[0], case.test.partition("[")[0]
        others = (function,) if function != file else tuple(self._plan.base_functions(file))
        if self._is_added(case) or not others:
            return []
        return self._servers.results("base", PytestJob(file, others, _SECONDS / 4, gpu=gpu))

    def _alone(self, failure: PytestResult) -> PytestResult | None:
        """Repeat a failure in a process that has run no other test, on vLLM exactly as it is written."""
        job = PytestJob(failure.test.partition("::")[0], (failure.test,), _SECONDS, gpu=failure.gpu)
        for result in self._servers.results("head", job):
            if result.outcome == failure.outcome:
                return dataclasses.replace(result, test=failure.test)
        self._report.remarks.append(
            f"not reported, since it passed when run alone: {case_of(failure.test).describe()}"
        )
        return None

    def _add_change(self, case: TreeTest, failure: PytestResult) -> None:
        error, function = error_of(failure), case.test.partition("[")[0]
        name = f"result-{hashlib.sha256(function.encode(errors='replace')).hexdigest()[:10]}"
        summary = f"{function}, which the change rewrites or removes, would now fail: {error}"
        if failure.made_up and not case.of_base:
            how = f"with made-up files for {failure.made_up}"
            summary = f"{case.test} passes on the base and now fails, {how}: {error}"
        sides = Side("accepted", "run"), Side("crashed", "run", error, function, failure.exception)
        self.changes.append(
            Change(name, "result", "tests", summary, case, *sides, self._replay(case, failure))
        )
        self._listener(ChangeConfirmed(name, summary))

    def _add_finding(self, case: TreeTest, failure: PytestResult, meaning: Meaning) -> None:
        function = case.test.partition("[")[0]
        how = "is new, and fails" if meaning == "new" else "passes on the base, and now fails"
        on_gpu = f" on {failure.gpu}" * (failure.gpu != DEFAULT_GPU)
        dropped = "; the change deletes or weakens that test" * case.of_base
        finding = Finding(
            id=Violation("test-failure", function.partition("::")[0], function, "").id_for(case),
            kind="test-failure",
            suite="tests",
            summary=f"{case.test} {how}{on_gpu}: {error_of(failure)}{dropped}",
            where=function.replace("::", ":", 1),
            known=False,
            case=case,
            replay=self._replay(case, failure),
        )
        self._report.findings.append(finding)
        self._listener(FindingConfirmed(finding))

    def _replay(self, case: TreeTest, failure: PytestResult) -> str:
        base, head = self._edits.base.target, self._edits.head.target
        if case.of_base or head.commit or failure.made_up:
            return shlex.join(
                ["vllm-harness", "check", "--only", "tests", *head.arguments(), "--since", base.name]
            )
        gpu = ["--gpu", failure.gpu] * (failure.gpu != DEFAULT_GPU)
        run = shlex.join(["vllm-harness", "exec", *head.arguments(), *gpu, "--", "pytest", case.test])
        return f"cd {shlex.quote(head.name)} && {run}"
