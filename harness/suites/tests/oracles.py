"""Says what it means that a test fails on the head, given what the base does with it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal

from vllm_harness.records.testing import PytestResult
from vllm_harness.source.edited_tests import EditedTests
from vllm_harness.strategies.tree_cases import TreeTest
from vllm_harness.suites.tests.plan import OF_BASE

Meaning = Literal["broken", "new", "changed", "old", "unknown"]

_GONE = re.compile(
    r"(?m)^E\s+(ImportError|ModuleNotFoundError|fixture '\w+' not found"
    r"|AttributeError: (?!'NoneType')|TypeError: .*\(\) (got|missing|takes) )"
)
_QUICK_SECONDS = 15  # a test that the base ends this soon does not outlast its limit by chance


def meaning_of(
    case: TreeTest, failure: PytestResult, on_base: Sequence[PytestResult], edited: EditedTests
) -> Meaning:
    """Return one of these.

    broken: it passes on the base, so the change breaks it.
    new: the change adds it, and it fails.
    changed: it is the base's version of a test that the change rewrites, or of one whose subject it removes.
        Or it passes on the base with a made-up model, and the real one might pass on both sides.
    old: it does not pass on the base either.
    unknown: it was stopped, or died, or read a made-up model, and the base does not blame the change.
    """
    function = case.test.partition("[")[0]
    is_new = not case.of_base and any(f"{name}::".startswith(f"{function}::") for name in edited.added)
    is_telling = failure.outcome == "failed" and not failure.made_up
    if is_new and not on_base:
        return "new" if is_telling else "unknown"
    outcomes = {result.outcome for result in on_base}
    if "passed" not in outcomes or outcomes - {"passed", "skipped", "unsupported"}:
        return "old" if is_telling else "unknown"
    if failure.made_up:
        is_same_test = all(item.test == case.test for item in on_base) and (
            case.of_base or function not in edited.edited
        )
        return "changed" if is_same_test else "unknown"
    if failure.outcome == "hung" and not all(
        item.test == case.test and item.seconds < _QUICK_SECONDS for item in on_base
    ):
        return "unknown"
    if case.of_base and (function not in edited.dropped or _GONE.search(failure.message)):
        return "changed"
    return "broken"


def error_of(failure: PytestResult) -> str:
    """Return the gist of pytest's report: the error, and the last line of vLLM or the test that led to it."""
    lines = failure.message.strip().splitlines()
    errors = [line[1:].strip() for line in lines if re.match(r"E\s+\S", line)]
    places = re.findall(r"(?m)^(?:\S*/)?((?:vllm|tests)/\S+\.py:\d+)", failure.message)
    gist = " ".join(errors[:3] or lines[-1:])[:400]
    return f"{gist} (at {places[-1].replace(OF_BASE, '.py')})" if places else gist
