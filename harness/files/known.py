"""Lists of known findings: open defects that are shown, and do not fail a run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Literal

from vllm_harness.files.reading import decode, read_toml, versioned
from vllm_harness.records.finding import is_finding_id
from vllm_harness.strategies.case import Case


@dataclass(frozen=True)
class KnownFinding:
    id: str
    suite: Literal["config", "kernels", "speculative"]
    reason: str
    case: Case
    affects: str = ""  # who can be hit
    upstream: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not is_finding_id(self.id):
            raise ValueError(f"{self.id!r} is not a finding's id; copy it from the report")
        if not self.reason.strip():
            raise ValueError("the reason is empty")


@dataclass(frozen=True)
class _KnownFile:
    finding: tuple[KnownFinding, ...] = ()


def built_in_list() -> Path:
    return Path(str(resources.files("vllm_harness.golden") / "known.toml"))


def read_known(path: Path) -> tuple[KnownFinding, ...]:
    return decode(_KnownFile, versioned(path, read_toml(path)), path).finding


def known_lists(choices: Sequence[str]) -> list[Path]:
    """The files that `--known` stands for: ours and the user's, and ours not if one choice is "none"."""
    users = [Path(choice) for choice in choices if choice != "none"]
    return users if "none" in choices else [built_in_list(), *users]
