"""Progress on standard error: one live line on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import collections
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from vllm_harness.records.events import (
    BudgetSet,
    CaseFinished,
    CaseStarted,
    ChangeConfirmed,
    Event,
    FindingConfirmed,
    PhaseStarted,
    StatusChanged,
)
from vllm_harness.reports.terminal import ForgivingConsole
from vllm_harness.reports.text import clipped, plural, printable

_PLAIN_INTERVAL_SECONDS = 20.0


@dataclass
class _Tally:
    verdicts: collections.Counter[str] = field(default_factory=collections.Counter)
    seconds: float = 0.0


class Progress:
    """A listener. Use it as a context manager."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console or ForgivingConsole(stderr=True, soft_wrap=True)
        self._spinner = Spinner("dots")
        self._live = Live(self._spinner, console=self._console, transient=True, refresh_per_second=4)
        self._lock = threading.Lock()
        self._new_findings = 0
        # By phase, since a search comes back to one after shrinking, or after another suite's turn.
        self._tallies: dict[PhaseStarted, _Tally] = collections.defaultdict(_Tally)
        self._statuses: dict[str, str] = {}
        self._phase = PhaseStarted("", "starting")
        self._last_event = self._last_said = time.monotonic()
        self._ended = threading.Event()
        self._ends = math.inf
        self._running: Callable[[], str] = str

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        else:
            threading.Thread(target=self._break_silences, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._live.stop()

    def _break_silences(self) -> None:
        """Say that the run goes on, while one long case or install sends no event."""
        while not self._ended.wait(_PLAIN_INTERVAL_SECONDS / 4):
            with self._lock:
                now = time.monotonic()
                if now - max(self._last_said, self._last_event) > _PLAIN_INTERVAL_SECONDS:
                    self.say(
                        f"{self._line().removeprefix(': ')} (still working, {now - self._last_event:.0f} s)"
                    )

    def __call__(self, event: Event) -> None:
        with self._lock:
            now = time.monotonic()
            self._tallies[self._phase].seconds += now - self._last_event
            self._last_event = now
            match event:
                case PhaseStarted():
                    self._phase, self._running = event, str
                    if event not in self._tallies:
                        self.say(self._line())
                case BudgetSet(ends=ends):
                    self._ends = ends
                case CaseStarted(describe=describe):
                    self._running = describe
                case ChangeConfirmed(id=name, summary=summary):
                    self.say(f"  found {name}: {clipped(summary, 140)}")
                case CaseFinished(verdict=verdict):
                    self._tallies[self._phase].verdicts[verdict] += 1
                case StatusChanged(suite=suite, status=status):
                    self._statuses[suite] = status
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

    def _line(self) -> str:
        phase, tally = self._phase, self._tallies[self._phase]
        done = tally.verdicts.total()
        title = f"{phase.suite}: {phase.title}"
        now = "" if self._ends == math.inf else f"; {max(0, self._ends - time.monotonic()):.0f} s left"
        now += f"; running {clipped(case, 100)}" if (case := self._running()) else ""
        if not done:
            return title + now
        parts = [
            f"{done:,}/{phase.total:,}" if phase.total else plural(done, "case"),
            f"{done / max(tally.seconds, 1e-3):.1f} a second",
            *(f"{count / done:.0%} {verdict}" for verdict, count in sorted(tally.verdicts.items())),
            self._statuses.get(phase.suite),
            plural(self._new_findings, "new finding"),
        ]
        return f"{title}: {', '.join(filter(None, parts))}{now}"
