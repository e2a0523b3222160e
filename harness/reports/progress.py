"""Progress on standard error: one live line on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import collections
import threading
import time
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from vllm_harness.records.events import CaseFinished, Event, FindingConfirmed, PhaseStarted, StatusChanged
from vllm_harness.reports.text import clipped, plural, printable

_PLAIN_INTERVAL_SECONDS = 20.0


class Progress:
    """A listener. Use it as a context manager."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(stderr=True, soft_wrap=True)
        self._spinner = Spinner("dots")
        self._live = Live(self._spinner, console=self._console, transient=True, refresh_per_second=4)
        self._lock = threading.Lock()
        self._new_findings = 0
        self._begin(PhaseStarted("", "starting"))

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def __call__(self, event: Event) -> None:
        with self._lock:
            match event:
                case PhaseStarted():
                    self._begin(event)
                    self.say(self._line())
                case CaseFinished(verdict=verdict):
                    self._verdicts[verdict] += 1
                case StatusChanged(status=status):
                    self._status = status
                case FindingConfirmed(finding=finding) if not finding.known:
                    self._new_findings += 1
                    self.say(f"  found {finding.id}: {clipped(finding.summary, 140)}")
            if self._console.is_terminal:
                self._spinner.text = Text(printable(self._line()), no_wrap=True, overflow="ellipsis")
            elif time.monotonic() - self._last_said > _PLAIN_INTERVAL_SECONDS:
                self.say(self._line())

    def say(self, line: str) -> None:
        self._last_said = time.monotonic()
        self._console.print(Text(printable(line), style="dim"))

    def _begin(self, phase: PhaseStarted) -> None:
        self._phase, self._status = phase, ""
        self._verdicts: collections.Counter[str] = collections.Counter()
        self._began = self._last_said = time.monotonic()

    def _line(self) -> str:
        phase, done = self._phase, self._verdicts.total()
        title = f"{phase.suite}: {phase.title}"
        if not done:
            return title
        parts = [
            f"{done:,}/{phase.total:,}" if phase.total else plural(done, "case"),
            f"{done / max(time.monotonic() - self._began, 1e-3):.1f} a second",
            *(f"{count / done:.0%} {verdict}" for verdict, count in sorted(self._verdicts.items())),
            self._status,
            plural(self._new_findings, "new finding"),
        ]
        return f"{title}: {', '.join(filter(None, parts))}"
