"""A log that every process of a command shares, and that stops a process before it uses a missing value."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import NoReturn

from vllm_harness.gpu.errors import Unsupported
from vllm_harness.gpu.log import KernelFault, Log, fault_message
from vllm_harness.records.execution import JOURNAL_VARIABLE, Entry, Kind


class Journal(Log):
    """Each entry is written at once, since a process may be killed at any time."""

    def __init__(self, shared: Path) -> None:
        super().__init__()
        self.shared = shared
        self.own = Path(os.environ.get(JOURNAL_VARIABLE, shared))
        self.stop: type[BaseException] = Unsupported

    def add_operator(self, name: str) -> None:
        if name not in self.operators:
            self.operators.add(name)
            self._write(self.shared, "replaced", name)

    def add_unsupported(self, what: str) -> None:
        self.refuse(f"no reference for {what}")

    def add_fault(self, fault: KernelFault) -> None:
        self._write(self.own, "fault", f"{fault['where']}: {fault_message(fault)}")

    def add_hub_error(self, repository: str) -> None:
        self._write(self.own, "hub-error", repository)

    def refuse(self, reason: str) -> NoReturn:
        self._write(self.own, "unsupported", reason)
        raise self.stop(f"unsupported: {reason}")

    def _write(self, path: Path, kind: Kind, text: str) -> None:
        with path.open("ab", buffering=0) as file:
            file.write(json.dumps(Entry(kind, text, os.getpid())).encode() + b"\n")
