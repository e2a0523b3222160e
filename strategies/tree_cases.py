"""What a finding of the `tests` or the `history` suite is about. No worker runs these."""

from __future__ import annotations

from dataclasses import dataclass, field

from vllm_harness.strategies.case import Case


@dataclass(frozen=True)
class TreeTest(Case):
    """One of vLLM's own tests."""

    TYPE, SUITE = "test", "tests"

    test: str  # pytest's id for it
    of_base: bool = False  # as the base has it, since the change deletes or edits it

    def describe(self) -> str:
        return self.test + ", as the base has it" * self.of_base


@dataclass(frozen=True)
class UndoneFix(Case):
    TYPE, SUITE = "fix", "history"

    commit: str
    title: str
    pull_request: int | None = None
    lines: dict[str, list[int]] = field(default_factory=dict)  # where it is undone, by file

    def describe(self) -> str:
        return f"{self.commit[:10]} {self.title}"
