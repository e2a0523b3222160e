"""What the gate asks of a pytest process, and what comes back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

PROBES_VARIABLE = "SOFTWARE_GPU_PROBES"  # the file in which a test's processes record what they run


@dataclass(frozen=True)
class PytestJob:
    file: str
    wanted: tuple[str, ...]  # ids of functions, the most telling first; or of single tests
    seconds: float  # after which no more tests start
    is_guess: bool = False  # give up on the file if its first tests run nothing that changed
    done: tuple[str, ...] = ()
    hints: tuple[str, ...] = ()  # parameters with one of these in their id come first


@dataclass(frozen=True)
class PytestResult:
    test: str  # only the file, if that could not be imported
    outcome: Literal["passed", "failed", "skipped", "unsupported", "hung", "died"]
    message: str = ""
    exception: str = ""  # its class
    seconds: float = 0.0
    own: str = ""  # the probes that it ran, as in records/probes.py
    carried: str = ""  # those that ran on import

    @property
    def function(self) -> str:
        return self.test.partition("[")[0]
