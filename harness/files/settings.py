"""Defaults for options, from `[tool.vllm-harness]` in the nearest pyproject.toml."""

from __future__ import annotations

import dataclasses
import difflib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from vllm_harness.errors import HarnessError
from vllm_harness.files.reading import decode, read_text, read_toml
from vllm_harness.records.finding import Severity
from vllm_harness.strategies.plain import Json, Table


@dataclass(frozen=True)
class _Settings:
    vllm: str | None = None
    base: str | None = None
    seed: int | None = None
    jobs: int | None = None
    fail_on: Severity | None = None
    device: Literal["cpu", "cuda"] | None = None
    only: tuple[str, ...] | str | None = None
    known: tuple[str, ...] | str | None = None
    goldens: tuple[str, ...] | str | None = None
    acknowledged: tuple[str, ...] | str | None = None
    plugin: tuple[str, ...] | str | None = None
    oracles: tuple[str, ...] | str | None = None
    model: tuple[str, ...] | str | None = None

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise ValueError(f"jobs is {self.jobs}; it must be at least 1")


def read_settings(start: Path) -> dict[str, Any]:
    """Defaults by option name. A path is taken from the folder of the file, wherever the command is run."""
    candidates = (folder / "pyproject.toml" for folder in (start, *start.parents))
    path = next((candidate for candidate in candidates if candidate.is_file()), None)
    if path is None or not re.search(r"vllm.?harn|tool\.vll", read_text(path), re.IGNORECASE):
        return {}
    table = _own_table(path)
    if isinstance(table, dict):
        table = {key.replace("fail-on", "fail_on"): value for key, value in table.items()}
    settings = decode(_Settings, table, path, "tool.vllm-harness")

    def located(value: str) -> str:
        return str(path.parent / value) if (path.parent / value).exists() else value

    defaults = {name: value for name, value in dataclasses.asdict(settings).items() if value is not None}
    for name, value in defaults.items():
        values = [value] if isinstance(value, str) else value
        if name in ("vllm", "base"):
            defaults[name] = located(value)
        elif name in ("known", "goldens", "acknowledged", "model"):
            defaults[name] = [located(item) for item in values]
        elif name in ("plugin", "oracles"):
            defaults[name] = [located(item) if item.endswith(".py") else item for item in values]
        elif name == "only":
            defaults[name] = ",".join(values)
    return defaults


def _own_table(path: Path) -> Json:
    tools = decode(Table, read_toml(path).get("tool", {}), path, "tool")
    for name, table in tools.items():
        spelling = name.lower().replace("_", "-")
        if spelling == "vllm-harness":
            return table
        if difflib.get_close_matches(spelling, ["vllm-harness"], cutoff=0.9):
            raise HarnessError(f"{path}: unknown table [tool.{name}]; did you mean [tool.vllm-harness]?")
    return {}
