"""The interface between a worker's loop and the code that runs one family of cases."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from vllm_harness.records.outcome import Outcome


class Handler(ABC):
    """Built once in a worker, which then forks a child to run cases; a dead child is simply forked again.

    So `__init__` does the slow imports, and starts no CUDA or thread. If it raises, the target is broken.
    """

    def __init__(self, setup: dict[str, str]) -> None:
        self.setup = setup

    @abstractmethod
    def run(self, case: Any) -> Outcome:
        """Run a case in the child. Turn vLLM's exceptions into outcomes with `errors.outcome_of`."""

    def parts(self, case: Any) -> set[str]:
        """Return the parts of the table of touchpoints that the case needs."""
        return set()

    def reusable(self, case: Any, outcome: Outcome) -> bool:
        """Whether the child is left as it was found, and so may take another case."""
        return False

    def needs_fresh_child(self, case: Any) -> bool:
        """Whether this case must not run in a child that has run others."""
        return False

    def prepare(self, case: Any) -> None:  # noqa: B027
        """Called in the parent before it forks a child for `case`: import what later children will share."""
