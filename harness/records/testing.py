"""What the gate asks of a pytest process, and what comes back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from vllm_harness.strategies.gpus import DEFAULT_GPU

PROBES_VARIABLE = "SOFTWARE_GPU_PROBES"  # the file in which a test's processes record what they run
MADE_UP_REVISION = "ade0" * 10  # of each model in suites/tests/made_up_hub.py


@dataclass(frozen=True)
class PytestJob:
    file: str
    wanted: tuple[str, ...]  # ids of functions, the most telling first; or of single tests
    seconds: float  # after which no more tests start
    is_guess: bool = False  # give up on the file if its first tests run nothing that changed
    done: tuple[str, ...] = ()
    hints: tuple[str, ...] = ()  # parameters with one of these in their id come first
    with_weights: tuple[str, ...] = ()  # the functions that load a model, for which no made-up one will do
    gpu: str = DEFAULT_GPU


@dataclass(frozen=True)
class PytestResult:
    test: str  # only the file, if that could not be imported
    outcome: Literal["passed", "failed", "skipped", "unsupported", "hung", "died"]
    message: str = ""
    exception: str = ""  # its class
    seconds: float = 0.0
    own: str = ""  # the probes that it ran, as in records/probes.py
    carried: str = ""  # those that ran on import
    made_up: str = ""  # a model of which its process has read made-up files
    gpu: str = DEFAULT_GPU

    @property
    def function(self) -> str:
        return self.test.partition("[")[0]
