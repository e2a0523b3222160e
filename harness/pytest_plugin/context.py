"""The target and the settings of one pytest process."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from vllm_harness.errors import HarnessError
from vllm_harness.files.known import NOTHING_KNOWN, KnownList, known_lists, read_known
from vllm_harness.files.settings import read_settings
from vllm_harness.records.finding import SEVERITIES, Severity, Violation, severity_of
from vllm_harness.records.outcome import Outcome
from vllm_harness.reports.text import printable
from vllm_harness.runner.gaps import Gaps
from vllm_harness.runner.matching import Matcher
from vllm_harness.runner.session import Session
from vllm_harness.strategies.case import Case
from vllm_harness.suites.base import SuiteOptions, absolute_modules
from vllm_harness.suites.golden.format import USER_FOLDER
from vllm_harness.targets.resolve import resolve_target
from vllm_harness.workers.machine import default_jobs

_KEY = pytest.StashKey["Context"]()


class UnsupportedCaseWarning(UserWarning):
    """The simulation could not run a case, so whatever the test asserted about it means little."""


@contextlib.contextmanager
def as_failure() -> Iterator[None]:
    """The harness's own errors are messages for the user, and need no traceback."""
    try:
        yield
    except HarnessError as error:
        raise pytest.fail.Exception(f"vllm-harness: {printable(str(error))}", pytrace=False) from None


def context_of(config: pytest.Config) -> Context:
    if _KEY not in config.stash:
        config.stash[_KEY] = Context(config)
    return config.stash[_KEY]


class Context:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        try:
            # pytest takes the path in `--vllm PATH` for a test's, and may then choose another root.
            self._settings = read_settings(config.invocation_params.dir) or read_settings(config.rootpath)
        except HarnessError as error:
            raise pytest.UsageError(printable(str(error))) from None
        self._session: Session | None = None
        self._matchers: dict[str, Matcher] = {}
        self.fail_on: Severity = config.getoption("--vllm-fail-on") or self._settings.get(
            "fail_on", SEVERITIES[-1]
        )

    def session(self) -> Session:
        if self._session is None:
            with as_failure():
                target = resolve_target(
                    self._config.getoption("--vllm") or self._settings.get("vllm"), self._option("base")
                )
            options = SuiteOptions(
                device=self._option("device") or "cpu",
                plugins=absolute_modules(self._option("plugin") or ()),
                models=tuple(self._settings.get("model", ())),
                oracles=absolute_modules(self._settings.get("oracles", ())),
            )
            # Under xdist, each process has workers of its own.
            share = default_jobs() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
            self._session = Session(target, options, self._settings.get("jobs") or max(1, share))
            self._config.add_cleanup(self._session.close)
        return self._session

    @functools.cached_property
    def known(self) -> KnownList:
        return sum(map(read_known, known_lists(self._option("known") or ())), NOTHING_KNOWN)

    def is_golden(self, path: Path) -> bool:
        folders = [Path(folder).resolve() for folder in self._settings.get("goldens", ())]
        return path.name != "known.toml" and (
            path.parent.name == USER_FOLDER or path.parent.resolve() in folders
        )

    def run(self, case: Case) -> Outcome:
        with as_failure():
            outcome = self.session().verdict_on(case)
        if outcome.verdict == "unsupported":
            warnings.warn(UnsupportedCaseWarning(printable(outcome.message)), stacklevel=2)
        return outcome

    def check(self, case: Case) -> Outcome:
        __tracebackhide__ = True
        with as_failure():
            trial, violations = self.session().examine(case.SUITE, case)
            new = [item for item in violations if self._fails(case, item)]
            if trial.outcome.verdict == "unsupported":
                gaps = Gaps(self.session(), case.SUITE, self.known.unsupported)
                gaps.note(case, trial.outcome.message)
                for problem in gaps.problems():
                    raise HarnessError(problem)
                _discard(printable(f"unsupported: {trial.outcome.message}"))
        if new:
            lines = (f"{item.kind} in {item.where}: {item.message}" for item in new)
            raise AssertionError(printable("\n".join([*lines, f"[{case.describe()}]"])))
        return trial.outcome

    def _fails(self, case: Case, violation: Violation) -> bool:
        if SEVERITIES.index(severity_of(violation.kind, violation.severity)) > SEVERITIES.index(self.fail_on):
            return False
        if case.SUITE not in self._matchers:
            self._matchers[case.SUITE] = Matcher(self.session(), case.SUITE, self.known.finding)
        return self._matchers[case.SUITE].excuse(case, violation) is None

    def _option(self, name: str) -> Any:
        return self._config.getoption(f"--vllm-{name}") or self._settings.get(name)


def _discard(reason: str) -> None:
    """Hypothesis draws another example, and complains if too few are left. A plain test is skipped."""
    import hypothesis

    if hypothesis.currently_in_test_context():
        hypothesis.event(reason)
        hypothesis.reject()
    pytest.skip(reason)
