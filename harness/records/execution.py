"""What `exec` tells the processes of its command, and what they write back."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

JOURNAL_VARIABLE = (
    "SOFTWARE_GPU_JOURNAL"  # pytest names a journal of its own here, and judges each test by it
)
Kind = Literal["unsupported", "fault", "replaced", "hub-error"]


@dataclass(frozen=True)
class ExecSetup:
    gpu: str  # empty for the machine's own
    memory_mib: int
    count: int
    folder: str  # of this command alone
    checkout: str  # the folder that the target's files are edited in, if it has one
    offline: bool = False
    probes: dict[str, Any] | None = None  # for the gate, which records the code that runs


class Entry(NamedTuple):
    """A line of a journal, to which any process may append."""

    kind: Kind
    text: str
    process: int


def read_journal(path: Path, start: int = 0) -> tuple[list[Entry], int]:
    """Return the entries from the byte `start` on, and the byte after them."""
    with path.open("rb") as file:
        file.seek(start)
        lines = [line for line in file if line.endswith(b"\n")]
    return [Entry(*json.loads(line)) for line in lines], start + sum(map(len, lines))
