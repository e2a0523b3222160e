"""Goldens and suites as test items."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from vllm_harness.cli.shared import parse_suites
from vllm_harness.commands.check import run_check
from vllm_harness.errors import HarnessError
from vllm_harness.pytest_plugin.context import as_failure, context_of
from vllm_harness.records.report import Report
from vllm_harness.reports.terminal import report_lines
from vllm_harness.reports.text import printable
from vllm_harness.runner.goldens import run_goldens
from vllm_harness.runner.session import Session
from vllm_harness.suites.golden.format import Golden, read_golden, read_goldens


def assert_golden_holds(session: Session, golden: Golden) -> None:
    report = Report("check", session.target.to_json())
    with as_failure():
        run_goldens(session, [golden], report)
    (result,) = report.goldens
    if result.status == "not applicable":
        pytest.skip(printable("; ".join(result.details)))
    if result.status != "holds":
        lines = [golden.summary, *result.details, *(finding.replay for finding in report.findings)]
        pytest.fail(printable("\n".join(lines)), pytrace=False)


class _NamedItem(pytest.Item):
    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class GoldenItem(_NamedItem):
    def __init__(self, *, golden: Golden, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.golden = golden

    def runtest(self) -> None:
        assert_golden_holds(context_of(self.config).session(), self.golden)


class GoldenFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        try:
            golden = read_golden(self.path)
        except HarnessError as error:
            raise self.CollectError(printable(str(error))) from None
        yield GoldenItem.from_parent(self, name=golden.name, golden=golden)


class SuiteItem(_NamedItem):
    """One suite of `check`. It is one test, since its cases are known only once the target has been asked."""

    def runtest(self) -> None:
        context = context_of(self.config)
        with as_failure():
            report = run_check(context.session(), [self.name], known=context.known)
        report.fail_on = context.fail_on
        text = printable("\n".join(line for line, _ in report_lines(report)))
        if report.exit_status:
            pytest.fail(text, pytrace=False)
        self.add_report_section("call", "vllm-harness", text)


def suite_items(session: pytest.Session, names: str) -> Iterator[pytest.Item]:
    """A user's own goldens are not among them: those are collected as the files that they are."""
    try:
        suites = parse_suites(names)
    except HarnessError as error:
        raise pytest.UsageError(f"--vllm-suites: {printable(str(error))}") from None
    for suite in suites:
        if suite != "golden":
            yield SuiteItem.from_parent(session, name=suite, nodeid=f"vllm-harness::{suite}")
            continue
        for golden in read_goldens():
            name = f"golden[{golden.name}]"
            yield GoldenItem.from_parent(session, name=name, nodeid=f"vllm-harness::{name}", golden=golden)
