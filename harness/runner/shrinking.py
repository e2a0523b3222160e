"""Shrinks a case through its own `simpler()`.

Hypothesis can shrink only what it drew, and most cases come from a corpus, steering, a file or a diff. On
those that it did draw it ends about as small, after twice the runs of vLLM (benchmarks/shrinking). The
matcher also needs `simpler()`, to take one need away from a case.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import TypeVar

from vllm_harness.strategies.case import Case

C = TypeVar("C", bound=Case)


def shrink(
    case: C, still_fails: Callable[[C], bool], steps: int, is_overdue: Callable[[], bool] = lambda: False
) -> C:
    """Return the simplest failing case found in at most `steps` tries. Overdue, none starts an engine."""
    tried = {case.key()}
    position = 0
    while len(tried) <= steps:
        # Carry on from where the last success was: the candidates before it have just failed to help.
        candidates = list(enumerate(case.simpler()))
        for position, candidate in itertools.chain(candidates[position:], candidates[:position]):  # noqa: B007, B020
            if len(tried) > steps or (key := candidate.key()) in tried:
                continue
            tried.add(key)
            if is_overdue() and getattr(candidate, "upto", "") != "config":
                continue
            if still_fails(candidate):
                case = candidate
                break
        else:
            break
    return case
