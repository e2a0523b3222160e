"""Finds the first of a row of targets at which a probe reads differently."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vllm_harness.commands.bisect.probes import Probe, Reading, Unreadable
from vllm_harness.errors import HarnessError
from vllm_harness.runner.session import Session
from vllm_harness.targets.history import Step


@dataclass(frozen=True)
class Boundary:
    name: str
    last_unchanged: Step
    first_changed: Step
    untested: tuple[Step, ...]  # between those two, so any of them may be the true first
    before: dict[str, str]
    after: dict[str, str]


class Bisection:
    """Each target is started once, and then read by every probe."""

    def __init__(
        self,
        steps: Sequence[Step],
        probes: Sequence[Probe],
        open_session: Callable[[Step], contextlib.AbstractContextManager[Session]],
    ) -> None:
        self._steps, self._probes, self._open_session = steps, probes, open_session
        self._readings: dict[int, dict[str, Reading]] = {}
        self.skipped: dict[Step, str] = {}

    def boundary(self, probe: Probe) -> Boundary | None:
        """None if the probe reads the same at both ends."""
        low, high = 0, len(self._steps) - 1
        oldest, newest = (self._read_end(index, probe) for index in (low, high))
        differing = (_differing(old, new) for old, new in zip(oldest, newest, strict=True))
        aspect, names = next(((index, names) for index, names in enumerate(differing) if names), (0, []))
        if not names:
            return None

        def watched(reading: Reading) -> dict[str, str]:
            return {name: reading[aspect].get(name, "absent") for name in names}

        changed, untried = newest, set(range(low + 1, high))
        while candidates := sorted(index for index in untried if low < index < high):
            untried.remove(middle := candidates[len(candidates) // 2])
            if (reading := self._read(middle, probe)) is None:
                continue
            if watched(reading) == watched(oldest):
                low = middle
            else:
                high, changed = middle, reading
        steps = self._steps
        return Boundary(
            probe.name,
            steps[low],
            steps[high],
            tuple(steps[low + 1 : high]),
            watched(oldest),
            watched(changed),
        )

    def _read_end(self, index: int, probe: Probe) -> Reading:
        if (reading := self._read(index, probe)) is None:
            step = self._steps[index]
            raise HarnessError(
                f"{step.label} is an end of the range, and cannot be tested: {self.skipped[step]}"
            )
        return reading

    def _read(self, index: int, probe: Probe) -> Reading | None:
        if index not in self._readings:
            self._readings[index] = self._visit(self._steps[index])
        return self._readings[index].get(probe.name)

    def _visit(self, step: Step) -> dict[str, Reading]:
        readings = {}
        try:
            with self._open_session(step) as session:
                for probe in self._probes:
                    try:
                        readings[probe.name] = probe.read(session)
                    except Unreadable as cause:
                        self.skipped[step] = str(cause)
        except HarnessError as error:
            self.skipped[step] = str(error)
        return readings


def _differing(old: dict[str, str], new: dict[str, str]) -> list[str]:
    return [name for name, value in old.items() if new.get(name, value) != value]
