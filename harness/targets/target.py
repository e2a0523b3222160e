"""A vLLM that workers can import."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

PINNED_RELEASE = "0.36.0"


@dataclass(frozen=True)
class Target:
    name: str  # what `--vllm` takes to get this target again
    python: Path
    package: Path  # the `vllm` folder that gets imported
    version: str  # of the installed distribution: a source tree has its base's
    base: Target | None = None  # for a source tree, where its compiled parts and dependencies come from
    commit: str = ""
    extras: Path | None = None  # the packages that a source tree requires, and that its base lacks
    schemas: tuple[str, ...] | None = None  # of the operators in a tree's C++, if it borrows its binaries

    def describe(self) -> str:
        if self.base:
            commit = f" at {self.commit[:12]}" if self.commit else ""
            path = self.name.removesuffix(f"@{self.commit}")
            return f"the source tree {path}{commit}, on {self.base.describe()}"
        return f"vLLM {self.version}" + ("" if self.name == self.version else f" in {self.name}")

    def is_at_least(self, release: str) -> bool:
        """False for no release. A checkout with no tags calls itself 0.1.dev1, and is taken to be recent."""
        version = release_numbers(self.version)
        return bool(release) and (len(version) < 3 or version >= release_numbers(release))

    def arguments(self) -> list[str]:
        """The command-line options that select this target."""
        return ["--vllm", self.name, *(["--base", self.base.name] if self.base else [])]

    def to_json(self) -> dict[str, str]:
        fields = {"name": self.name, "version": self.version, "description": self.describe()}
        return fields | ({"base": self.base.name, "commit": self.commit} if self.base else {})


def release_numbers(version: str) -> tuple[int, ...]:
    release = re.match(r"\d+(\.\d+)*", version.removeprefix("v"))
    return tuple(map(int, release[0].split("."))) if release else ()
