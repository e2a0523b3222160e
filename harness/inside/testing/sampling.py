"""A pytest plugin that runs as much of a file as fits in its time, and tells how each test ends."""

from __future__ import annotations

import array
import collections
import importlib
import math
import random
import re
import sys
import time
import traceback
from collections.abc import Callable, Generator, Iterable
from typing import Any

import pytest

from vllm_harness.inside import probes
from vllm_harness.inside.executing.missing import what_is_missing
from vllm_harness.records.probes import ARRAY_TYPE, LINE, kind_of
from vllm_harness.records.testing import MADE_UP_REVISION, PytestJob, PytestResult

_QUICK_SECONDS = 0.2  # a test that takes longer gets more parameters only if it runs changed code
_MADE_UP = re.compile(rf"models--([^/]+)/snapshots/{MADE_UP_REVISION}")
_PATIENCE = 0.4  # of a guess's time, by when some test must have run changed code


class Sampler:
    """Each function gets its first parameters, then each its second, and so on."""

    def __init__(
        self, job: PytestJob, send: Callable[[dict[str, object]], None], on_import: set[int]
    ) -> None:
        self._job, self._send, self._carried = job, send, set(on_import)
        self._reports: list[Any] = []
        self._exception = ""
        self._waiting: dict[str, list[pytest.Item]] = {}
        self._has_started = self._needs_weights = False
        self._made_up = ""

    def note_made_up_model(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An audit hook, which sees each file that is opened."""
        if event == "open" and (found := _MADE_UP.search(str(arguments[0]))):
            self._made_up = found[1].replace("--", "/")
            if self._needs_weights:
                pytest.skip(f"unsupported: a file from the Hub is missing: the weights of {self._made_up}")

    def pytest_sessionstart(self) -> None:
        self._has_started = True

    def pytest_exception_interact(self, call: pytest.CallInfo[Any]) -> None:
        error = call.excinfo and call.excinfo.value
        is_wrapped = isinstance(error, pytest.Collector.CollectError)
        self._exception = type(error.__cause__ if error and is_wrapped else error).__name__

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._tell(self._job.file, [report], 0)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        self._seed()
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._carried |= probes.taken()
        self._waiting, began, has_hit = self._queues(session.items), time.monotonic(), False
        hitting: set[str] = set()
        while self._waiting:
            for name, queue in list(self._waiting.items()):
                spent = (time.monotonic() - began) / self._job.seconds
                if self._job.is_guess and not has_hit and spent > _PATIENCE:
                    self._waiting.clear()
                if spent >= 1 or not self._waiting:
                    return True
                result, hits = self._run(queue.pop(0))
                hitting |= {name} if hits else set()
                has_hit |= hits
                is_idle = self._job.is_guess and name not in hitting and result.seconds > _QUICK_SECONDS
                if not queue or is_idle or result.outcome == "failed":
                    del self._waiting[name]
        return True

    def finish(self) -> None:
        if not self._has_started:
            self._send({"result": vars(self._conftest_failure())})
        self._send({"left": sum(map(len, self._waiting.values()))})

    def _conftest_failure(self) -> PytestResult:
        """pytest only prints it, so it is met once more."""
        parts = self._job.file.split("/")
        for depth in range(1, len(parts)):
            try:
                importlib.import_module(name := ".".join([*parts[:depth], "conftest"]))
            except Exception as error:
                if reason := what_is_missing(error):
                    return PytestResult(self._job.file, "unsupported", reason)
                if getattr(error, "name", "") != name:
                    message = "".join(traceback.format_exception(error, limit=-2))
                    return PytestResult(self._job.file, "failed", message, type(error).__name__)
        return PytestResult(self._job.file, "unsupported", "pytest does not start in this tree")

    def _queues(self, items: Iterable[pytest.Item]) -> dict[str, list[pytest.Item]]:
        """A grid starts with its smallest sizes. What the change names comes next, the rest at random."""
        found, done = collections.defaultdict(list), set(self._job.done)
        for item in (item for item in items if item.nodeid not in done):
            for name in {item.nodeid, item.nodeid.partition("[")[0]}:
                found[name].append(item)
        queues = {name: found[name] for name in self._job.wanted if name in found}
        for name, queue in queues.items():
            random.Random(name).shuffle(queue)
            smallest = min(queue, key=_size)
            queue.sort(
                key=lambda item: (item is not smallest, not any(map(item.name.count, self._job.hints)))
            )
        return queues

    def _run(self, item: pytest.Item) -> tuple[PytestResult, bool]:
        self._send({"started": item.nodeid})
        self._reports, self._exception, began = [], "", time.monotonic()
        self._needs_weights = item.nodeid.partition("[")[0] in self._job.with_weights
        probes.begin_case()
        self._seed()
        # pytest keeps the fixtures that the next item shares, and asks only for its parents.
        item.ihook.pytest_runtest_protocol(item=item, nextitem=item.getparent(pytest.Module))
        return self._tell(item.nodeid, self._reports, time.monotonic() - began)

    def _seed(self) -> None:
        """Both sides then draw the same inputs."""
        random.seed(0)
        for module, function in (("numpy.random", "seed"), ("torch", "manual_seed")):
            if module in sys.modules:
                getattr(sys.modules[module], function)(0)

    def _tell(self, test: str, reports: list[Any], seconds: float) -> tuple[PytestResult, bool]:
        worst = min(reports, key=lambda report: ("failed", "skipped", "passed").index(report.outcome))
        message = worst.longrepr[2] if isinstance(worst.longrepr, tuple) else worst.longreprtext[-3000:]
        message = message.removeprefix("Skipped: ")
        outcome: Any = (
            "unsupported" if worst.skipped and message.startswith("unsupported: ") else worst.outcome
        )
        own = probes.taken()
        result = PytestResult(
            test,
            outcome,
            message.removeprefix("unsupported: "),
            self._exception,
            seconds,
            own=array.array(ARRAY_TYPE, own).tobytes().hex(),
            carried=array.array(ARRAY_TYPE, self._carried).tobytes().hex(),
            made_up=self._made_up,
            gpu=self._job.gpu,
        )
        self._send({"result": vars(result)})
        return result, outcome != "unsupported" and any(kind_of(number) == LINE for number in own)


def _size(item: pytest.Item) -> float:
    numbers = re.findall(r"(?<![A-Za-z_.\d])\d+", item.name.partition("[")[2])
    return sum(math.log1p(int(number)) for number in numbers)
