"""`check --since`: history first, which needs no target, and then the gate."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vllm_harness.commands.check import run_check
from vllm_harness.commands.gate.gate import Gate, acknowledge
from vllm_harness.commands.gate.own_tests import OwnTests
from vllm_harness.errors import HarnessError
from vllm_harness.files.known import KnownList
from vllm_harness.records.report import Report, interruptible
from vllm_harness.records.suite_names import CHANGE_SUITES
from vllm_harness.reports.progress import Progress
from vllm_harness.runner.comparing.pair import Pair
from vllm_harness.runner.loop import Budget
from vllm_harness.runner.session import Session
from vllm_harness.source.checkout import Checkout
from vllm_harness.source.edited_tests import TEST_FILE
from vllm_harness.source.edits import NEEDS_A_CHANGE, Edits, can_follow
from vllm_harness.suites.base import SuiteOptions
from vllm_harness.suites.golden.format import Golden
from vllm_harness.suites.history.judging import check_history
from vllm_harness.suites.tests.plan import PytestPlan
from vllm_harness.targets.resolve import resolve_pair
from vllm_harness.targets.target import Target


@dataclass(frozen=True)
class CheckSince:
    head: str | None  # targets, as the user names them
    base: str
    lender: str | None
    suites: Sequence[str]
    goldens: Sequence[Golden]
    known: KnownList
    acknowledged: Mapping[str, str]
    options: SuiteOptions
    jobs: int | None = None
    seed: int = 0
    seconds: float | None = None
    required: float | None = None  # the share of changed statements that must run
    downloads: bool = False

    def run(self, progress: Progress) -> Report:
        head, base = Checkout.named(self.head), Checkout.named(self.base)
        report = Report("check", _described(head, self.head), extra={"base": _described(base, self.base)})
        with interruptible(report):
            spent = Budget(self.seconds)
            if "history" in self.suites:
                self._say_if_unchecked(report, "history", check_history(base, head, report, progress))
            if set(self.suites) != {"history"}:
                left = spent.left()  # installing a target is no part of the budget
                targets = resolve_pair(self.head, self.base, self.lender, progress.say)
                report.target, report.extra["base"] = (target.to_json() for target in targets)
                if can_follow(targets[1], targets[0]):
                    self._follow(Budget(left), Edits(targets[1], targets[0]), base, head, report, progress)
                else:
                    self._check_all(*targets, report, progress)
        acknowledge(report, self.acknowledged)
        return report

    def _follow(
        self,
        budget: Budget,
        edits: Edits,
        base: Checkout | None,
        head: Checkout | None,
        report: Report,
        progress: Progress,
    ) -> None:
        options = self.options.focused_on(edits.words)
        with Pair(edits, options, self.jobs, checks=True) as pair, contextlib.ExitStack() as stack:
            tests = None
            if "tests" in self.suites and pair.watched and head and any(map(TEST_FILE.fullmatch, head.blobs)):
                plan = PytestPlan(edits, base, head)
                own = OwnTests(
                    plan, pair.watched, report, progress, budget, progress.say, downloads=self.downloads
                )
                tests = stack.enter_context(own)
            elif "tests" in self.suites:
                self._say_if_unchecked(report, "tests", "the target has no tests/ folder")
            gate = Gate(pair, report, self.known, progress, budget, self.acknowledged, self.required)
            gate.run(self._with_cases, self.seed, self.goldens, tests)

    def _check_all(self, head: Target, base: Target, report: Report, progress: Progress) -> None:
        """Between two installed releases."""
        if self.seconds or self.required is not None:
            raise HarnessError(f"{'--budget' if self.seconds else '--require-coverage'} {NEEDS_A_CHANGE}")
        if "tests" in self.suites:
            self._say_if_unchecked(report, "tests", "the target has no tests/ folder")
        if self._with_cases:
            with (
                Session(base, self.options, self.jobs) as before,
                Session(head, self.options, self.jobs) as session,
            ):
                run_check(session, self._with_cases, self.goldens, self.known, progress, before, into=report)

    @property
    def _with_cases(self) -> list[str]:
        return [name for name in self.suites if name not in CHANGE_SUITES]

    def _say_if_unchecked(self, report: Report, suite: str, why: str) -> None:
        """That is no pass if the run has no other suites to go on."""
        if why:
            (report.remarks if self._with_cases else report.problems).append(
                f"{suite}: not checked, since {why}"
            )


def _described(checkout: Checkout | None, spec: str | None) -> dict[str, str]:
    name = checkout.name if checkout else spec or "the default target"
    return {"name": name, "description": f"the source tree {name}" if checkout else name}
