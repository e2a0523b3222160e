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
from vllm_harness.files.known import KnownFinding, known_lists, read_known
from vllm_harness.files.settings import read_settings
from vllm_harness.goldens.golden import USER_FOLDER
from vllm_harness.records.events import ignore
from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.report import Report
from vllm_harness.reports.text import printable
from vllm_harness.runner.session import Session
from vllm_harness.runner.triage import Triage
from vllm_harness.strategies.case import Case
from vllm_harness.suites.base import SuiteOptions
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
        self._defects: dict[str, list[tuple[Case, Violation]]] = {}  # known ones, as this target shows them

    def session(self) -> Session:
        if self._session is None:
            with as_failure():
                target = resolve_target(
                    self._config.getoption("--vllm") or self._settings.get("vllm"), self._option("base")
                )
            options = SuiteOptions(
                device=self._option("device") or "cpu",
                plugins=_modules(self._option("plugin")),
                models=tuple(self._settings.get("model", ())),
                oracles=_modules(self._settings.get("oracles")),
            )
            # Under xdist, each process has workers of its own.
            share = default_jobs() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
            self._session = Session(target, options, self._settings.get("jobs") or max(1, share))
            self._config.add_cleanup(self._session.close)
        return self._session

    @functools.cached_property
    def known(self) -> list[KnownFinding]:
        return [entry for path in known_lists(self._option("known") or ()) for entry in read_known(path)]

    def is_golden(self, path: Path) -> bool:
        folders = [Path(folder).resolve() for folder in self._settings.get("goldens", ())]
        return path.name != "known.toml" and (
            path.parent.name == USER_FOLDER or path.parent.resolve() in folders
        )

    def run(self, case: Case) -> Outcome:
        with as_failure():
            outcome = self.session().run(case)
        if outcome.verdict == "unsupported":
            warnings.warn(UnsupportedCaseWarning(printable(outcome.message)), stacklevel=2)
        return outcome

    def check(self, case: Case) -> Outcome:
        __tracebackhide__ = True
        with as_failure():
            trial, violations = self.session().examine(case.SUITE, case)
            new = [item for item in violations if not self._is_known(case, item)]
        if trial.outcome.verdict == "unsupported":
            _discard(printable(f"unsupported: {trial.outcome.message}"))
        if new:
            lines = (f"{item.kind} in {item.where}: {item.message}" for item in new)
            raise AssertionError(printable("\n".join([*lines, f"[{case.describe()}]"])))
        return trial.outcome

    def _is_known(self, case: Case, violation: Violation) -> bool:
        """The list is replayed only once there is something to excuse."""
        if case.SUITE not in self._defects:
            entries = [entry for entry in self.known if entry.suite == case.SUITE]
            replayed = Triage(self.session(), case.SUITE, Report("check", {}), ignore).retry(entries)
            self._defects[case.SUITE] = [
                (entry.case, found) for entry, (_, found) in zip(entries, replayed, strict=True) if found
            ]
        return any(
            found.cause == violation.cause and (not found.by_features or pinned.features() <= case.features())
            for pinned, found in self._defects[case.SUITE]
        )

    def _option(self, name: str) -> Any:
        return self._config.getoption(f"--vllm-{name}") or self._settings.get(name)


def _modules(names: list[str] | None) -> tuple[str, ...]:
    return tuple(str(Path(name).absolute()) if name.endswith(".py") else name for name in names or ())


def _discard(reason: str) -> None:
    """Hypothesis draws another example, and complains if too few are left. A plain test is skipped."""
    import hypothesis

    if hypothesis.currently_in_test_context():
        hypothesis.event(reason)
        hypothesis.reject()
    pytest.skip(reason)
