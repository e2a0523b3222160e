"""Files that name the changes that were meant, so that the gate passes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from vllm_harness.files.reading import decode, read_toml, versioned


@dataclass(frozen=True)
class _Entry:
    id: str
    reason: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z-]+-[0-9a-f]{10}|(lost-fix|test-failure)-[0-9a-f]{4}-[0-9a-f]{8}", self.id):
            raise ValueError(f"{self.id!r} is not a change's id; copy it from the report")
        if not self.reason.strip():
            raise ValueError("the reason is empty")


@dataclass(frozen=True)
class _File:
    change: tuple[_Entry, ...] = ()


def read_acknowledged(paths: Iterable[Path]) -> dict[str, str]:
    """Reasons by id."""
    files = (decode(_File, versioned(path, read_toml(path)), path) for path in paths)
    return {entry.id: entry.reason for file in files for entry in file.change}
