"""Compares an outcome with what a golden expects."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import Outcome
from vllm_harness.suites.golden.format import Expectation

_ABSENT = "nothing"


def differences(expect: Expectation, outcome: Outcome, violations: Sequence[Violation]) -> list[str]:
    """Empty if the expectation holds."""
    got = f"{outcome.verdict} at {outcome.stage}" + (f": {outcome.message}" if outcome.message else "")
    if expect.verdict not in (None, outcome.verdict) or expect.stage not in (None, outcome.stage):
        wanted = " at ".join(filter(None, (expect.verdict, expect.stage)))
        return [f"expected {wanted}, got {got}"]
    return list(_details(expect, outcome, violations if expect.clean else (), got))


def _details(
    expect: Expectation, outcome: Outcome, violations: Sequence[Violation], got: str
) -> Iterator[str]:
    exception = outcome.error.exception if outcome.error else "no exception"
    if expect.exception not in (None, exception):
        yield f"expected {expect.exception}, got {exception} ({got})"
    if lacking := [words for words in expect.message if not says(outcome.message, words)]:
        yield f"expected the message to say {', '.join(map(repr, lacking))}, got {got}"
    if present := [words for words in expect.message_lacks if says(outcome.message, words)]:
        yield f"expected the message not to say {', '.join(map(repr, present))}, got {got}"
    if expect.warning and not any(
        all(says(line, words) for words in expect.warning) for line in outcome.warnings
    ):
        yield f"expected a warning that says {', '.join(map(repr, expect.warning))}, got none"
    if not says(speculator := outcome.chosen.get("speculator", _ABSENT), expect.speculator):
        yield f"expected a speculator named like {expect.speculator!r}, got {speculator}"
    yield from _unequal(expect.chosen, outcome.chosen)
    yield from _unequal(expect.facts, outcome.facts)
    yield from (f"{violation.kind}: {violation.message}" for violation in violations)


def says(text: str, words: str) -> bool:
    return any(choice in text.casefold() for choice in words.casefold().split("|"))


def _unequal(expected: Mapping[str, object], actual: Mapping[str, object]) -> Iterator[str]:
    for name, value in expected.items():
        found = actual.get(name, _ABSENT)
        if isinstance(value, dict):
            yield from _unequal(value, found if isinstance(found, dict) else {})
        elif found != value:
            yield f"expected {name} to be {value!r}, got {found if found is _ABSENT else repr(found)}"
