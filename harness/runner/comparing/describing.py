"""From the differences that a shrunk case shows to the record of one change."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from vllm_harness.records.change import Change, OutputChange, Side
from vllm_harness.reports.text import clipped
from vllm_harness.runner.comparing.behaviour import Behaviour, Place
from vllm_harness.runner.comparing.differences import Difference
from vllm_harness.runner.comparing.outputs import output_gap
from vllm_harness.runner.comparing.pair import Comparison
from vllm_harness.strategies.plain import Json, Table

_VALUES_NAMED = 3


def change_of(suite: str, comparison: Comparison, found: Sequence[Difference]) -> Change:
    """`found` is one difference, or several values that changed together; the first gives the kind."""
    places = [place for difference in found if (place := difference.place)]
    base, head = _side(comparison.base, places), _side(comparison.head, places)
    features = sorted(comparison.case.features()) if found[0].by_features else []
    # The values are part of it, so that acknowledging one new default does not cover the next.
    identity = repr(([(item.cause, item.variant) for item in found], features, head.values))
    gap = output_gap(comparison.base.outcome, comparison.head.outcome) if found[0].kind == "output" else None
    return Change(
        id=f"{found[0].kind}-{hashlib.sha256(identity.encode()).hexdigest()[:10]}",
        kind=found[0].kind,
        suite=suite,
        summary=gap.describe() if gap else _summary(found[0], base, head),
        case=comparison.case,
        base=base,
        head=head,
        output=OutputChange(gap.size, gap.first, gap.is_rounding) if gap else None,
    )


def _side(behaviour: Behaviour, places: Sequence[Place]) -> Side:
    def values(table: str) -> Table:
        return {place[1]: behaviour.value(place) for place in places if place[0] == table}

    outcome, settings = behaviour.outcome, values("settings")
    return Side(
        verdict=outcome.verdict,
        stage=outcome.stage,
        message=outcome.message,
        where=outcome.error.where if outcome.error else "",
        exception=outcome.error.exception if outcome.error else "",
        chosen={name: str(value) for name, value in values("chosen").items() if value is not None},
        facts=values("facts") | ({"settings": settings} if settings else {}),
        faults=tuple(f"{item.kind} in {item.where}: {item.message}" for item in behaviour.violations),
    )


def _summary(difference: Difference, base: Side, head: Side) -> str:
    cause = difference.cause
    if difference.kind == "option":
        return f"{cause[1]} exists only on the {cause[0]}"
    if difference.kind == "result":
        return f"{cause[2]} is {'now wrong' if cause[0] == 'broken' else 'no longer wrong'} ({cause[1]})"
    if difference.place:
        names = list(base.values | head.values)
        shown = [_told(name, base.values.get(name), head.values.get(name)) for name in names[:_VALUES_NAMED]]
        more = [f"and {len(names) - _VALUES_NAMED} more"] if names[_VALUES_NAMED:] else []
        return "; ".join(shown + more)
    responsible, tense = (head, "now") if cause[0] in ("added", "head") else (base, "was")
    return f"{tense} {responsible.verdict} at {responsible.stage}: {clipped(responsible.message, 200)}"


def _told(name: str, old: Json, new: Json) -> str:
    if isinstance(old, dict) and isinstance(new, dict):
        keys = [key for key in old | new if old.get(key) != new.get(key)]
        old, new = (
            {key: old[key] for key in keys if key in old},
            {key: new[key] for key in keys if key in new},
        )
    return f"{name} is {new!s:.60}, was {old!s:.60}"
