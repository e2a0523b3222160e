"""Examples from a Hypothesis strategy, as a list, so that a search can run them without raising.

`target()` has no part in it: a round is drawn before any case runs, so that all workers can share it, and a
kernel's error gives no slope toward its bugs (benchmarks/shrinking).
"""

from __future__ import annotations

from typing import TypeVar

import hypothesis
from hypothesis import strategies as st

T = TypeVar("T")


def draw_examples(strategy: st.SearchStrategy[T], *, count: int, seed: int) -> list[T]:
    """Up to `count` examples. A seed repeats only for one strategy, Hypothesis version and install mode."""
    examples: list[T] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count + 1,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def collect(example: T) -> None:
        examples.append(example)

    collect()
    # The first example is the simplest one under every seed; a search would rerun it each round.
    return examples[1:] or examples
