"""The words in which every format tells of a diff's changes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from vllm_harness.records.change import SET_APART, Change, ChangeKind, Side
from vllm_harness.records.report import Report
from vllm_harness.reports.text import clipped, plural
from vllm_harness.strategies.plain import from_plain

_TITLES: dict[ChangeKind, str] = {
    "newly-accepted": "Newly accepted",
    "newly-refused": "Newly refused",
    "newly-crashes": "Newly crashing",
    "result": "Results of kernels, runs and tests",
    "output": "Output",
    "choice": "Chosen runner, backend, graph mode or speculator",
    "setting": "Resolved settings",
    "stage": "Stopped at another stage",
    "no-longer-crashes": "Refused where it used to crash",
    "option": "Options that only one side has",
    "wording": "Wording",
}
_VALUE_WIDTH = 200
HOW_TO_ACKNOWLEDGE = (
    "To accept a change that was meant, add it to a file with format = 1 and pass --acknowledged FILE:"
)


def sections(changes: Sequence[Change]) -> Iterator[tuple[str, list[Change]]]:
    """Titled groups, of changes that are in order."""
    for kind, group in itertools.groupby(changes, key=lambda change: change.kind):
        members = list(group)
        aside = ", which does not fail the run" if kind in SET_APART or members[0].advisory else ""
        yield f"{_TITLES[kind]}{aside} ({len(members)})", members


def side_texts(change: Change) -> tuple[str, str]:
    """The base's and the head's."""
    return _side_text(change.base, change.head), _side_text(change.head, change.base)


def change_text(change: Change) -> str:
    base, head = (text.replace("\n", "\n      ") for text in side_texts(change))
    sides = change.summary if change.output or change.suite == "tests" else f"base: {base}\nhead: {head}"
    return "\n".join(filter(None, [f"case: {change.case.describe()}", sides, change.cause]))


def outputs_text(report: Report) -> str:
    """Say in how many cases the two sides computed the same bits. Empty if none was compared."""
    runs = from_plain(list[dict[str, int]], report.extra.get("outputs", []))
    compared, identical = (sum(run.get(key, 0) for run in runs) for key in ("compared", "identical"))
    if identical < compared:
        return f"output differs in {compared - identical:,} of {plural(compared, 'case')}"
    return f"output is bit-identical in {plural(compared, 'case')}" if compared else ""


def acknowledgement(change: Change) -> str:
    return f'[[change]]\nid = "{change.id}"\nreason = "why it was meant"'


def changes_conclusion(changes: Sequence[Change]) -> str:
    failing = sum(change.fails_gate for change in changes)
    set_apart = sum(change.kind in SET_APART for change in changes)
    meant = len(changes) - failing - set_apart
    rest = [
        f"{count} {label}" for count, label in ((meant, "acknowledged"), (set_apart, "set apart")) if count
    ]
    if failing:
        return f"Behaviour changed: {', '.join([plural(failing, 'change'), *rest])}."
    return f"Passed: {', '.join(['no unexpected change' if meant else 'no change of behaviour', *rest])}."


def _side_text(side: Side, other: Side) -> str:
    ending = f"{side.verdict} at {side.stage}"
    if side.message:
        return f"{ending}: {clipped(side.message, 600)} ({side.exception} in {side.where})"
    values = (_value_text(name, value, other.values.get(name)) for name, value in side.values.items())
    return "\n".join([ending, *side.faults, *values])


def _value_text(name: str, value: object, other: object) -> str:
    """Two long lists would be cut off before the place where they differ."""
    if isinstance(value, list) and isinstance(other, list) and len(str(value)) > _VALUE_WIDTH:
        own = [item for item in value if item not in other]
        return f"{name} has {plural(len(value), 'item')}; only here: {clipped(str(own), _VALUE_WIDTH)}"
    return f"{name} = {clipped(str(value), _VALUE_WIDTH)}"
