"""A pytest plugin that judges each test by what happened on the software GPU while it ran.

A test that needed what the software GPU or the machine lacks is skipped, whether it passed or failed.
A test in which a kernel went out of bounds fails. Both hold for the processes that a test starts.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from vllm_harness.gpu import installed
from vllm_harness.gpu.errors import Unsupported
from vllm_harness.inside.executing.collecting import freeze_imports
from vllm_harness.inside.executing.journal import Journal
from vllm_harness.inside.executing.missing import is_downloaded, watch_hub, what_is_missing
from vllm_harness.records.execution import JOURNAL_VARIABLE, Entry, read_journal


class _UnsupportedSkip(pytest.skip.Exception, Unsupported):  # type: ignore[misc, name-defined]
    """pytest then remembers it for each test that shares the fixture in which it arose."""


def pytest_configure(config: pytest.Config) -> None:
    if (gpu := installed()) and isinstance(gpu.log, Journal):
        # The Hub's client is a pytest plugin, so pytest imports it with its own loader, past our hook.
        with contextlib.suppress(ImportError):
            watch_hub(importlib.import_module("huggingface_hub.errors"), gpu.log.add_hub_error)
        config.pluginmanager.register(_Judge(gpu.log), "software-gpu")


class _Judge:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._read = journal, 0
        self._before = journal.own, journal.stop
        descriptor, path = tempfile.mkstemp(dir=journal.shared.parent, prefix="journal-")
        os.close(descriptor)
        self._use(Path(path), _UnsupportedSkip)
        self._lost_servers: dict[str, str] = {}  # by test file: why a process that its tests share has ended
        self._raised: list[tuple[BaseException, str]] = []  # a fixture's error is raised again for each test

    def _use(self, path: Path, stop: type[BaseException]) -> None:
        self._journal.own, self._journal.stop = path, stop
        os.environ[JOURNAL_VARIABLE] = str(path)

    def pytest_unconfigure(self) -> None:
        self._use(*self._before)

    def pytest_collection_finish(self) -> None:
        freeze_imports()

    def _news(self) -> list[Entry]:
        entries, self._read = read_journal(self._journal.own, self._read)
        return entries

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        call = getattr(report, "call", None)
        self._judge(report, collector.path, 0, self._news(), call and call.excinfo and call.excinfo.value)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        entries, error = self._news(), call.excinfo and call.excinfo.value
        lost = [
            entry.text for entry in entries if entry.kind == "unsupported" and entry.process != os.getpid()
        ]
        if _shares_a_fixture(item):
            if lost:
                self._lost_servers[str(item.path)] = lost[0]
            elif report.failed and (reason := self._lost_servers.get(str(item.path))):
                entries.append(Entry("unsupported", reason, 0))
        self._judge(report, item.path, (item.location[1] or 0) + 1, entries, error)
        return report

    def _judge(
        self, report: Any, path: Path, line: int, entries: list[Entry], error: BaseException | None
    ) -> None:
        reasons = [entry.text for entry in entries if entry.kind == "unsupported"]
        faults = list(dict.fromkeys(entry.text for entry in entries if entry.kind == "fault"))
        reasons += [reason for earlier, reason in self._raised if earlier is error]
        if error and not reasons and (reason := _lack_behind(error)):
            reasons.append(reason)
        if report.failed:
            asked = dict.fromkeys(entry.text for entry in entries if entry.kind == "hub-error")
            reasons += [
                f"a file from the Hub is missing: {name}" for name in asked if not is_downloaded(name)
            ]
        if faults:
            vars(report).pop("wasxfail", None)
            text = "\n".join(f"A kernel went out of bounds: {fault}" for fault in faults)
            report.longrepr = f"{text}\n\n{report.longreprtext}" if report.failed else text
            report.outcome = "failed"
        elif reasons:
            vars(report).pop("wasxfail", None)
            report.outcome, report.longrepr = "skipped", (str(path), line, f"unsupported: {reasons[0]}")
            if error and report.when == "setup":
                self._raised.append((error, reasons[0]))


def _lack_behind(error: BaseException) -> str:
    if isinstance(error, pytest.skip.Exception) and not isinstance(error, Unsupported):
        said = str(error)  # `importorskip` says this
        return f"a package is missing: {said}" if said.startswith("could not import") else ""
    return what_is_missing(error)


def _shares_a_fixture(item: pytest.Item) -> bool:
    definitions = item._fixtureinfo.name2fixturedefs.values() if isinstance(item, pytest.Function) else ()
    return any(own[-1].scope in ("class", "module", "package") for own in definitions)
