"""Finds a stored defect again among what its case shows now, though it has been moved or reworded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from vllm_harness.inside.statements import expressions_in, guards_of
from vllm_harness.records.finding import FindingId, Violation
from vllm_harness.strategies.case import Case
from vllm_harness.targets.target import Target

# These are named after one statement of vLLM, which can be reworded. Other signatures are our own words.
_OF_A_STATEMENT = ("crash", "assert-guard", "bad-advice")


def recognise(stored: str, case: Case, violations: Sequence[Violation], target: Target) -> Violation | None:
    """The same defect in the same place; or else elsewhere; or else what has taken its statement's place."""
    if (wanted := FindingId.parse(stored)) is None:
        return None
    alike = [item for item in violations if item.kind == wanted.kind]
    exact = (item for item in alike if is_named(item, case, stored))
    moved = (item for item in alike if any(name[2:] == wanted[2:] for name in _names(item, case)))
    reworded = (
        item
        for item in alike
        if item.kind in _OF_A_STATEMENT
        and item.identity(case).place == wanted.place
        and not _still_stands(wanted, item, case, target)
    )
    return next(exact, None) or next(moved, None) or next(reworded, None)


def is_named(violation: Violation, case: Case, stored: str) -> bool:
    return stored in map(str, _names(violation, case))


def _names(violation: Violation, case: Case) -> Iterator[FindingId]:
    yield violation.identity(case)
    yield violation.identity(case, own_way=True)
    yield violation.identity(case)._replace(detail="")  # as format 1 had it


def _still_stands(wanted: FindingId, seen: Violation, case: Case, target: Target) -> bool:
    """Whether the stored statement is in the function still, so that the case has met another before it."""
    file, _, function = seen.where.partition(":")
    path = str(target.package.parent / file)
    templates = (guard.template for guard in guards_of(path) if guard.function == function)
    if any(replace(seen, signature=text).identity(case).cause == wanted.cause for text in templates):
        return True
    return bool(wanted.detail) and any(
        name.detail == wanted.detail
        for text in expressions_in(path, function)
        for name in _names(replace(seen, expression=text), case)
    )
